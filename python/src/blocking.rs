//! Waits that Ctrl-C can end.
//!
//! Python runs a signal's handler on the main thread, and only when asked. So that thread waits in
//! slices, while another does whatever could block for long.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use tutti::{Code, Error, Result, StorageRuntime};

use crate::convert::{self, OrRaise, exception};
use crate::exit::guard_thread;
use crate::mailbox::{call, deliver};
use crate::unfinished;

/// How long a wait goes without looking for Ctrl-C.
pub(crate) const SIGNAL_DELAY: Duration = Duration::from_millis(20);
/// What a main thread usually has.
const HELPER_STACK_BYTES: usize = 8 << 20;

pub(crate) fn sees_signals() -> bool {
    rustix::thread::gettid() == rustix::process::getpid()
}

/// Calls `wait` in slices until it succeeds, a signal's handler raises, or `timeout` has passed.
pub(crate) fn wait<T: Send>(
    py: Python<'_>,
    timeout: Option<f64>,
    wait: impl Fn(Duration) -> Result<T> + Sync,
) -> PyResult<T> {
    guard_thread();
    let (timeout, start) = (convert::timeout(py, timeout)?, Instant::now());
    // Giving up the GIL can cost a switch interval, so work that has ended keeps it.
    let mut ended = wait(Duration::ZERO);
    while ended.is_err() {
        let left = timeout.saturating_sub(start.elapsed());
        if left.is_zero() {
            let message = format!("the I/O is still in flight after {timeout:?}; wait again");
            return Err(exception(py, &Code::Timeout.error(message)));
        }
        py.check_signals()?;
        ended = py.detach(|| wait(left.min(SIGNAL_DELAY)));
    }
    deliver(py)?;
    ended.or_raise(py)
}

/// Starts some work and waits for it. If a signal's handler raises first, `abandon` gets the work.
pub(crate) fn start_and_wait<W: Send + Sync, T: Send>(
    py: Python<'_>,
    start: impl FnOnce() -> Result<W> + Send,
    wait_timeout: impl Fn(&W, Duration) -> Result<T> + Sync,
    abandon: impl FnOnce(W, &PyErr),
) -> PyResult<T> {
    guard_thread();
    // Work that ends within one slice gives up the GIL only once.
    let started = py.detach(|| start().map(|work| (wait_timeout(&work, SIGNAL_DELAY), work)));
    match started {
        Ok((Ok(ended), _)) => deliver(py).map(|()| ended),
        Ok((Err(_), work)) => {
            wait(py, None, |time| wait_timeout(&work, time)).inspect_err(|stop| abandon(work, stop))
        }
        Err(error) => deliver(py).and_then(|()| Err(exception(py, &error))),
    }
}

/// A call that a helper thread makes for the main one.
struct Task<F, T> {
    work: Mutex<Option<F>>,
    result: Mutex<Option<Result<T>>>,
    ended: Condvar,
}

impl<F: FnOnce() -> Result<T>, T> Task<F, T> {
    fn run(&self) {
        let work = self.work.lock().unwrap_or_else(PoisonError::into_inner).take();
        let panicked = |_| Err(Code::Internal.error("the call panicked; report it"));
        let result = work.map(|work| {
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).unwrap_or_else(panicked)
        });
        *self.result.lock().unwrap_or_else(PoisonError::into_inner) = result;
        self.ended.notify_one();
    }

    fn take(&self, timeout: Duration) -> Result<Result<T>> {
        let result = self.result.lock().unwrap_or_else(PoisonError::into_inner);
        let waited = self.ended.wait_timeout_while(result, timeout, |result| result.is_none());
        waited.unwrap_or_else(PoisonError::into_inner).0.take().ok_or_else(still_running)
    }
}

pub(crate) fn still_running() -> Error {
    Code::Timeout.error("it is still running")
}

fn run<T: Send + 'static>(
    py: Python<'_>,
    changed: Option<&StorageRuntime>,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> PyResult<T> {
    if !sees_signals() {
        return call(py, work);
    }
    let start = || {
        let (work, result, ended) = (Mutex::new(Some(work)), Mutex::new(None), Condvar::new());
        let task = Arc::new(Task { work, result, ended });
        let (helper, theirs) = (thread::Builder::new().name("tutti-call".into()), task.clone());
        // A process that is out of threads must still be able to flush and close.
        if helper.stack_size(HELPER_STACK_BYTES).spawn(move || theirs.run()).is_err() {
            task.run();
        }
        Ok(task)
    };
    let abandon = |task: Arc<_>, stop: &PyErr| {
        let running = Arc::downgrade(&task);
        py.detach(|| drop(task));
        if let Some(runtime) = changed {
            unfinished::leave(py, stop, runtime, Vec::new(), move || running.strong_count() == 0);
        }
    };
    start_and_wait(py, start, |task, time| task.take(time), abandon)?.or_raise(py)
}

/// Runs `work` without the GIL. After Ctrl-C it goes on in the background, and its result is dropped.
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
    unfinished::wait_for_runtime(py, runtime)?;
    run(py, Some(runtime), work)
}
