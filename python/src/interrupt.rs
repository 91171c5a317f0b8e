//! Waits that Ctrl-C can end, and the I/O that they abandon.
//!
//! Python runs signal handlers only on the main thread, and only when asked. So that thread waits
//! in short slices and asks in between, while a helper thread makes any call that has no timeout.
//!
//! A command that a drive already has cannot be cancelled. So an abandoned call is tracked until it
//! ends, and later calls on its runtime or buffers wait for it, or it could overwrite their bytes.

use std::any::Any;
use std::ops::Range;
use std::sync::mpsc::RecvTimeoutError::{Disconnected, Timeout};
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{ptr, thread};

use pyo3::prelude::*;
use tutti::{Code, Error, Result, StorageRuntime};
use tutti_os::fork::Process;

use crate::convert::{self, OrRaise, exception};
use crate::exit::guard_against_exit;
use crate::gil::{drain_gil_queue, without_gil};

/// How long a wait goes without looking for Ctrl-C.
pub(crate) const SIGNAL_POLL_INTERVAL: Duration = Duration::from_millis(20);
/// How long an interrupted call waits for the commands that drives already have.
const ABANDON_TIMEOUT: Duration = Duration::from_millis(500);
const ABANDON_POLL_INTERVAL: Duration = Duration::from_millis(1);
/// The usual stack of a main thread, whose calls the helper makes.
const HELPER_STACK_BYTES: usize = 8 << 20;

pub(crate) fn is_main_thread() -> bool {
    rustix::thread::gettid() == rustix::process::getpid()
}

/// Calls `wait` in slices until it succeeds, a signal's handler raises, or `timeout` has passed.
pub(crate) fn wait<T: Send>(
    py: Python<'_>,
    timeout: Option<f64>,
    wait: impl Fn(Duration) -> Result<T> + Sync,
) -> PyResult<T> {
    guard_against_exit();
    let (timeout, start) = (convert::timeout(py, timeout)?, Instant::now());
    // Taking the GIL back can cost a whole switch interval, so try once without releasing it.
    let mut ended = wait(Duration::ZERO);
    while ended.is_err() {
        let left = timeout.saturating_sub(start.elapsed());
        if left.is_zero() {
            let message = format!("the I/O is still in flight after {timeout:?}; wait again");
            return Err(exception(py, &Code::Timeout.error(message)));
        }
        py.check_signals()?;
        ended = py.detach(|| wait(left.min(SIGNAL_POLL_INTERVAL)));
    }
    drain_gil_queue(py)?;
    ended.or_raise(py)
}

/// Starts some work and waits for it. If a signal's handler raises first, `abandon` gets the work.
pub(crate) fn start_and_wait<W: Send + Sync, T: Send>(
    py: Python<'_>,
    start: impl FnOnce() -> Result<W> + Send,
    wait_timeout: impl Fn(&W, Duration) -> Result<T> + Sync,
    abandon: impl FnOnce(W, &PyErr),
) -> PyResult<T> {
    guard_against_exit();
    // Start and wait in one step, so that quick work releases the GIL only once.
    let started =
        py.detach(|| start().map(|work| (wait_timeout(&work, SIGNAL_POLL_INTERVAL), work)));
    match started {
        Ok((Ok(ended), _)) => drain_gil_queue(py).map(|()| ended),
        Ok((Err(_), work)) => {
            wait(py, None, |time| wait_timeout(&work, time)).inspect_err(|stop| abandon(work, stop))
        }
        Err(error) => drain_gil_queue(py).and_then(|()| Err(exception(py, &error))),
    }
}

pub(crate) fn panicked() -> Error {
    Code::Internal.error("the call panicked; report it")
}

pub(crate) fn still_running() -> Error {
    Code::Timeout.error("it is still running")
}

/// Runs `work` without the GIL, on a helper thread if this is the main one.
fn run<T: Send + 'static>(
    py: Python<'_>,
    ordered_on: Option<&StorageRuntime>,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> PyResult<T> {
    if !is_main_thread() {
        return without_gil(py, work);
    }
    let result = run_on_helper(py, ordered_on, Box::new(|| Ok(Box::new(work()?))))?;
    Ok(*result.downcast().expect("`work` returns a `T`"))
}

/// After Ctrl-C, later calls on the runtime `ordered_on` wait for `work`. The boxes keep the thread
/// and its channel from being compiled again for each caller.
fn run_on_helper(
    py: Python<'_>,
    ordered_on: Option<&StorageRuntime>,
    work: Box<dyn FnOnce() -> Result<Box<dyn Any + Send>> + Send>,
) -> PyResult<Box<dyn Any + Send>> {
    let (sender, receiver) = mpsc::sync_channel(1);
    // The task is shared so that it survives a failed spawn.
    let task = Arc::new(Mutex::new(Some(move || drop(sender.send(work())))));
    let running = Arc::downgrade(&task);
    let run_task = move || lock(&task).take().map(|task| task());
    let start = move || {
        let helper = thread::Builder::new().name("tutti-call".into());
        // A process that is out of threads must still be able to flush and close.
        if helper.stack_size(HELPER_STACK_BYTES).spawn(run_task.clone()).is_err() {
            run_task();
        }
        Ok(Mutex::new(receiver))
    };
    let receive = |receiver: &Mutex<Receiver<_>>, time| match lock(receiver).recv_timeout(time) {
        Ok(result) => Ok(result),
        Err(Timeout) => Err(still_running()),
        Err(Disconnected) => Ok(Err(panicked())),
    };
    let abandon = |receiver, stop: &PyErr| {
        // The result may have just arrived, and dropping it may wait for drives.
        py.detach(|| drop(receiver));
        if let Some(runtime) = ordered_on {
            track_abandoned(py, stop, runtime, Vec::new(), move || running.strong_count() == 0);
        }
    };
    start_and_wait(py, start, receive, abandon)?.or_raise(py)
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `work` without the GIL. After Ctrl-C it runs on in the background, and its result is lost.
pub(crate) fn interruptible<T: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> PyResult<T> {
    run(py, None, work)
}

/// As [`interruptible`], for work on `runtime`'s objects. Calls keep their order despite Ctrl-C.
pub(crate) fn in_order<T: Send + 'static>(
    py: Python<'_>,
    runtime: &StorageRuntime,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> PyResult<T> {
    wait_for_runtime(py, runtime)?;
    run(py, Some(runtime), work)
}

/// An interrupted call that a slow drive has not finished.
struct Abandoned {
    process: Process,
    /// The address of its runtime, which is only compared.
    runtime: usize,
    /// The addresses that it may still write to.
    buffers: Vec<Range<usize>>,
    has_ended: Box<dyn Fn() -> bool + Send + Sync>,
}

/// The calls still running. Only the GIL's holder locks them, so no fork finds them locked.
fn abandoned(_: Python<'_>) -> MutexGuard<'static, Vec<Arc<Abandoned>>> {
    static CALLS: Mutex<Vec<Arc<Abandoned>>> = Mutex::new(Vec::new());
    let mut calls = lock(&CALLS);
    calls.retain(|call| call.process.is_current() && !(call.has_ended)());
    calls
}

fn ends_within(has_ended: impl Fn() -> bool, timeout: Duration) -> bool {
    let start = Instant::now();
    while !has_ended() && start.elapsed() < timeout {
        thread::sleep(ABANDON_POLL_INTERVAL);
    }
    has_ended()
}

/// Gives an interrupted call a moment to end, or else tracks it and says so in a note on `stop`.
pub(crate) fn track_abandoned(
    py: Python<'_>,
    stop: &PyErr,
    runtime: &StorageRuntime,
    buffers: Vec<Range<usize>>,
    has_ended: impl Fn() -> bool + Send + Sync + 'static,
) {
    if py.detach(|| ends_within(&has_ended, ABANDON_TIMEOUT)) {
        return;
    }
    let note = match buffers.is_empty() {
        true => "A drive has not answered yet, so the interrupted call may still take effect.",
        false => {
            "A drive has not answered yet, so it may still fill the interrupted call's buffers."
        }
    };
    let _ = stop.value(py).call_method1("add_note", (note,));
    let (process, runtime) = (Process::current(), ptr::from_ref(runtime).addr());
    let has_ended = Box::new(has_ended);
    abandoned(py).push(Arc::new(Abandoned { process, runtime, buffers, has_ended }));
}

/// Waits for each abandoned call that `conflicts` with the call about to start.
fn wait_for(py: Python<'_>, conflicts: impl Fn(&Abandoned) -> bool) -> PyResult<()> {
    let calls: Vec<_> = abandoned(py).iter().filter(|call| conflicts(call)).cloned().collect();
    calls.iter().try_for_each(|call| {
        wait(py, None, |time| {
            ends_within(&call.has_ended, time).then_some(()).ok_or_else(still_running)
        })
    })
}

pub(crate) fn wait_for_runtime(py: Python<'_>, runtime: &StorageRuntime) -> PyResult<()> {
    wait_for(py, |call| call.runtime == ptr::from_ref(runtime).addr())
}

pub(crate) fn wait_for_buffers(py: Python<'_>, buffers: &[Range<usize>]) -> PyResult<()> {
    let overlaps = |filled: &Range<usize>| {
        buffers.iter().any(|buffer| buffer.start < filled.end && filled.start < buffer.end)
    };
    wait_for(py, |call| call.buffers.iter().any(overlaps))
}
