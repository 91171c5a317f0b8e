//! Work that Ctrl-C has left with a slow drive.
//!
//! Nothing can take a command back from a drive. So later calls wait for such work if they use its
//! runtime or its buffers, and it cannot overwrite their bytes.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{process, ptr, thread};

use pyo3::prelude::*;
use tutti::StorageRuntime;

use crate::blocking::{still_running, wait};

/// How long an interrupted call waits for the commands that drives already have.
const GRACE: Duration = Duration::from_millis(500);
const POLL_INTERVAL: Duration = Duration::from_millis(1);

struct Unfinished {
    process: u32,
    /// Its address, which is only compared.
    runtime: usize,
    /// The addresses that it may still fill.
    buffers: Vec<Range<usize>>,
    has_ended: Box<dyn Fn() -> bool + Send + Sync>,
}

/// The list is locked only with the GIL, so a forked child never finds it locked.
fn list(_: Python<'_>) -> MutexGuard<'static, Vec<Arc<Unfinished>>> {
    static LIST: Mutex<Vec<Arc<Unfinished>>> = Mutex::new(Vec::new());
    let mut list = LIST.lock().unwrap_or_else(PoisonError::into_inner);
    list.retain(|work| work.process == process::id() && !(work.has_ended)());
    list
}

fn ends_within(has_ended: impl Fn() -> bool, timeout: Duration) -> bool {
    let start = Instant::now();
    while !has_ended() && start.elapsed() < timeout {
        thread::sleep(POLL_INTERVAL);
    }
    has_ended()
}

/// Gives interrupted work a moment to end. If it does not, a note on the exception `stop` says so.
pub(crate) fn leave(
    py: Python<'_>,
    stop: &PyErr,
    runtime: &StorageRuntime,
    buffers: Vec<Range<usize>>,
    has_ended: impl Fn() -> bool + Send + Sync + 'static,
) {
    if py.detach(|| ends_within(&has_ended, GRACE)) {
        return;
    }
    let note = match buffers.is_empty() {
        true => "A drive has not answered yet, so the interrupted call may still take effect.",
        false => {
            "A drive has not answered yet, so it may still fill the interrupted call's buffers."
        }
    };
    let _ = stop.value(py).call_method1("add_note", (note,));
    let (process, runtime) = (process::id(), ptr::from_ref(runtime).addr());
    list(py).push(Arc::new(Unfinished {
        process,
        runtime,
        buffers,
        has_ended: Box::new(has_ended),
    }));
}

fn wait_for(py: Python<'_>, conflicts: impl Fn(&Unfinished) -> bool) -> PyResult<()> {
    let conflicting: Vec<_> = list(py).iter().filter(|work| conflicts(work)).cloned().collect();
    conflicting.iter().try_for_each(|work| {
        wait(py, None, |time| {
            ends_within(&work.has_ended, time).then_some(()).ok_or_else(still_running)
        })
    })
}

pub(crate) fn wait_for_runtime(py: Python<'_>, runtime: &StorageRuntime) -> PyResult<()> {
    wait_for(py, |work| work.runtime == ptr::from_ref(runtime).addr())
}

pub(crate) fn wait_for_buffers(py: Python<'_>, buffers: &[Range<usize>]) -> PyResult<()> {
    let is_ours = |filled: &Range<usize>| {
        buffers.iter().any(|buffer| buffer.start < filled.end && filled.start < buffer.end)
    };
    wait_for(py, |work| work.buffers.iter().any(is_ours))
}
