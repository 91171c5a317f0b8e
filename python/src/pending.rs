//! Handles to I/O in flight: `Pending` for a store's keys, and `Batch` for a runtime's requests.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Arc, Mutex};

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use tutti::{Code, Direction, Outcome, Result};
use tutti_os::fork::Process;

use crate::autograd::FilledTensors;
use crate::convert::{Object, OrRaise, exception};
use crate::exit::guard_against_exit;
use crate::interrupt::wait;
use crate::region::Region;

/// A result for each key or request. `Ok(false)` is a get's miss.
type Results = Vec<Result<bool>>;

/// Whether each key of a get hit. Raises for a bad argument, and counts other failures as misses.
pub(crate) fn hits(py: Python<'_>, results: Results) -> PyResult<Vec<bool>> {
    let is_hit = |(index, result): (usize, Result<bool>)| match result {
        Err(error) if matches!(error.code(), Code::InvalidArgument | Code::OutOfRange) => {
            Err(exception(py, &error.context(format_args!("key {index}"))))
        }
        result => Ok(result.unwrap_or(false)),
    };
    results.into_iter().enumerate().map(is_hit).collect()
}

/// Converts each result to a bool or an exception object.
fn to_python(py: Python<'_>, results: Results) -> PyResult<Vec<Py<PyAny>>> {
    let object = |result: Result<bool>| match result {
        Ok(value) => value.into_py_any(py),
        Err(error) => Ok(exception(py, &error).into_value(py).into_any()),
    };
    results.into_iter().map(object).collect()
}

/// Implements `__await__` for a `Pending` and a `Batch`.
fn awaitable<'py>(handle: &Object<'py>) -> PyResult<Object<'py>> {
    guard_against_exit();
    let module = handle.py().import("tutti_storage._asyncio")?;
    module.call_method1("wait", (handle,))?.call_method0("__await__")
}

pub(crate) enum Operation {
    Put(tutti_store::Pending<()>),
    Get(tutti_store::Pending<bool>),
    Pages(Arc<tutti_store::Transfer>),
}

/// Calls the same method on whichever handle an `Operation` has.
macro_rules! dispatch {
    ($operation:expr, $($call:tt)+) => {
        match $operation {
            Operation::Put(pending) => pending.$($call)+,
            Operation::Get(pending) => pending.$($call)+,
            Operation::Pages(pending) => pending.$($call)+,
        }
    };
}

/// A store's put or get in flight, to `wait` for or `await`. Dropping it cancels nothing, and its
/// buffers stay alive.
#[pyclass(frozen, subclass, module = "tutti_storage")]
pub(crate) struct Pending {
    operation: Operation,
    direction: Direction,
    pub(crate) filled: FilledTensors,
    process: Process,
}

impl Pending {
    pub(crate) fn new(operation: Operation, direction: Direction, filled: FilledTensors) -> Self {
        Self { operation, direction, filled, process: Process::current() }
    }

    /// A download fills none of the caller's memory.
    pub(crate) fn of_download(pending: tutti_store::Pending<bool>) -> Self {
        Self::new(Operation::Get(pending), Direction::Read, FilledTensors::default())
    }

    fn wait_for_results(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Results> {
        let results = wait(py, timeout, |time| match &self.operation {
            Operation::Get(pending) => pending.wait_timeout(time),
            Operation::Pages(pending) => pending.wait_timeout(time),
            Operation::Put(pending) => {
                let results = pending.wait_timeout(time)?.into_iter();
                Ok(results.map(|result| result.map(|()| true)).collect())
            }
        })?;
        self.filled.end(py).map(|()| results)
    }
}

#[pymethods]
impl Pending {
    /// Waits up to `timeout` seconds for the I/O, and returns what `put` or `get` would.
    #[pyo3(signature = (timeout=None))]
    pub(crate) fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Vec<bool>> {
        let results = self.wait_for_results(py, timeout)?;
        // A put's arguments were checked at submission, so it raises only in a forked child.
        match self.direction == Direction::Write && self.process.is_current() {
            true => Ok(results.into_iter().map(|result| result.unwrap_or(false)).collect()),
            false => hits(py, results),
        }
    }

    /// Like `wait`, but returns the exception of each key that failed in place of its bool.
    #[pyo3(signature = (timeout=None))]
    fn results(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Vec<Py<PyAny>>> {
        to_python(py, self.wait_for_results(py, timeout)?)
    }

    /// Whether `wait` would return at once.
    fn done(&self, py: Python<'_>) -> PyResult<bool> {
        self.filled.end_if(py, dispatch!(&self.operation, is_done()))
    }

    /// The seconds that the I/O took, or has taken so far.
    fn elapsed(&self) -> f64 {
        dispatch!(&self.operation, elapsed().as_secs_f64())
    }

    /// Makes `event` readable when the I/O ends, or at once if it has ended.
    fn notify(&self, py: Python<'_>, event: &EventFd) -> PyResult<()> {
        dispatch!(&self.operation, notify(&event.0)).or_raise(py)
    }

    fn __await__<'py>(this: &Bound<'py, Self>) -> PyResult<Object<'py>> {
        awaitable(this.as_any())
    }
}

/// A result for each of the caller's requests. An empty one, which was not submitted, succeeds.
pub(crate) fn request_results(outcome: &Outcome, is_submitted: &[bool]) -> Results {
    let mut results = outcome.results();
    let result = |&is_submitted: &bool| match is_submitted.then(|| results.next()).flatten() {
        Some(Err(error)) => Err(error.clone()),
        _ => Ok(true),
    };
    is_submitted.iter().map(result).collect()
}

pub(crate) fn first_failure(results: Results) -> Result<()> {
    results.into_iter().enumerate().try_for_each(|(index, result)| {
        result.map(drop).map_err(|error| error.context(format!("request {index}")))
    })
}

/// A runtime's reads or writes in flight, to `wait` for or `await`. Dropping it cancels nothing, and
/// its buffers stay alive.
#[pyclass(frozen, module = "tutti_storage")]
pub(crate) struct Batch {
    pub(crate) batch: tutti::Batch,
    /// Whether each of the caller's requests is in `batch`, which leaves out empty ones.
    pub(crate) is_submitted: Vec<bool>,
    /// Kept until a wait sees the batch end, so that the buffers are free when it returns.
    pub(crate) regions: Mutex<Vec<Region>>,
    pub(crate) filled: FilledTensors,
}

impl Batch {
    fn wait_for_results(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Results> {
        let outcome = wait(py, timeout, |time| self.batch.wait_timeout(time))?;
        let regions = self.regions.try_lock().map(|mut regions| std::mem::take(&mut *regions));
        drop(regions.ok());
        self.filled.end(py)?;
        Ok(request_results(&outcome, &self.is_submitted))
    }
}

#[pymethods]
impl Batch {
    /// Waits up to `timeout` seconds for the I/O, and raises the first request's failure, if any.
    #[pyo3(signature = (timeout=None))]
    pub(crate) fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<()> {
        first_failure(self.wait_for_results(py, timeout)?).or_raise(py)
    }

    /// Like `wait`, but returns `True` or an exception for each request.
    #[pyo3(signature = (timeout=None))]
    fn results(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Vec<Py<PyAny>>> {
        to_python(py, self.wait_for_results(py, timeout)?)
    }

    /// Whether `wait` would return at once.
    fn done(&self, py: Python<'_>) -> PyResult<bool> {
        self.filled.end_if(py, self.batch.try_wait().is_some())
    }

    /// Makes `event` readable when the I/O ends, or at once if it has ended.
    fn notify(&self, py: Python<'_>, event: &EventFd) -> PyResult<()> {
        self.batch.notify(&event.0).or_raise(py)
    }

    fn __await__<'py>(this: &Bound<'py, Self>) -> PyResult<Object<'py>> {
        awaitable(this.as_any())
    }
}

/// An eventfd for `select`, `poll` or `asyncio`. Pass it to `notify` to learn when I/O ends.
#[pyclass(frozen, module = "tutti_storage")]
pub(crate) struct EventFd(tutti::EventFd);

#[pymethods]
impl EventFd {
    #[new]
    fn new(py: Python<'_>) -> PyResult<Self> {
        tutti::EventFd::new().map(Self).or_raise(py)
    }

    /// The descriptor, which is open for as long as this object lives.
    fn fileno(&self) -> i32 {
        self.0.as_fd().as_raw_fd()
    }

    /// How many notifications have come since the last call. It never blocks.
    fn take(&self, py: Python<'_>) -> PyResult<u64> {
        self.0.take().or_raise(py)
    }
}
