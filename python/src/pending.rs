//! Work in flight: a store's keys, and a runtime's requests.

use std::process;
use std::sync::{Arc, Mutex};

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use tutti::{Code, Direction, Result};

use crate::autograd::Filled;
use crate::blocking::wait;
use crate::convert::{OrRaise, exception};
use crate::event::EventFd;
use crate::region::Region;
use crate::transfers;

/// A bool for each key of a get. A fault of the caller's is raised, and any other is `False`.
pub(crate) fn hits(py: Python<'_>, results: Vec<Result<bool>>) -> PyResult<Vec<bool>> {
    let judge = |(index, result): (usize, Result<bool>)| match result {
        Err(error) if matches!(error.code(), Code::InvalidArgument | Code::OutOfRange) => {
            Err(exception(py, &error.context(format_args!("key {index}"))))
        }
        result => Ok(result.unwrap_or(false)),
    };
    results.into_iter().enumerate().map(judge).collect()
}

/// A bool or an exception for each.
fn objects(py: Python<'_>, results: Vec<Result<bool>>) -> PyResult<Vec<Py<PyAny>>> {
    let object = |result: Result<bool>| match result {
        Ok(value) => value.into_py_any(py),
        Err(error) => Ok(exception(py, &error).into_value(py).into_any()),
    };
    results.into_iter().map(object).collect()
}

pub(crate) enum Keys {
    Put(tutti_store::Pending<()>),
    Get(tutti_store::Pending<bool>),
    Pages(Arc<tutti_store::Transfer>),
}

/// Calls the same method of any kind.
macro_rules! either {
    ($keys:expr, $($call:tt)+) => {
        match $keys {
            Keys::Put(pending) => pending.$($call)+,
            Keys::Get(pending) => pending.$($call)+,
            Keys::Pages(pending) => pending.$($call)+,
        }
    };
}

/// A store's put or get. Dropping it cancels nothing, and its buffers stay alive.
#[pyclass(frozen, subclass, module = "tutti_storage")]
pub(crate) struct Pending {
    keys: Keys,
    direction: Direction,
    pub(crate) filled: Filled,
    process: u32,
}

impl Pending {
    pub(crate) fn new(keys: Keys, direction: Direction, filled: Filled) -> Self {
        Self { keys, direction, filled, process: process::id() }
    }

    fn ended(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Vec<Result<bool>>> {
        let results = wait(py, timeout, |time| match &self.keys {
            Keys::Get(pending) => pending.wait_timeout(time),
            Keys::Pages(pending) => pending.wait_timeout(time),
            Keys::Put(pending) => {
                let results = pending.wait_timeout(time)?.into_iter();
                Ok(results.map(|result| result.map(|()| true)).collect())
            }
        })?;
        self.filled.end(py).map(|()| results)
    }
}

#[pymethods]
impl Pending {
    /// Blocks until it has ended, and gives what `put` or `get` would.
    #[pyo3(signature = (timeout=None))]
    pub(crate) fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Vec<bool>> {
        let results = self.ended(py, timeout)?;
        // A put's arguments were checked as it started. Only a fork can be the caller's fault since.
        match self.direction == Direction::Write && self.process == process::id() {
            true => Ok(results.into_iter().map(|result| result.unwrap_or(false)).collect()),
            false => hits(py, results),
        }
    }

    /// As `wait`, but each key that failed has its exception, and none is raised.
    #[pyo3(signature = (timeout=None))]
    fn results(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Vec<Py<PyAny>>> {
        objects(py, self.ended(py, timeout)?)
    }

    /// Whether `wait` would return at once.
    fn done(&self, py: Python<'_>) -> PyResult<bool> {
        let is_done = either!(&self.keys, is_done());
        is_done.then(|| self.filled.end(py)).transpose().map(|_| is_done)
    }

    /// The seconds from its submission to its end, or to now.
    fn elapsed(&self) -> f64 {
        either!(&self.keys, elapsed().as_secs_f64())
    }

    /// Makes `event` readable when it ends, or now if it has.
    fn notify(&self, py: Python<'_>, event: &EventFd) -> PyResult<()> {
        either!(&self.keys, notify(&event.0)).or_raise(py)
    }
}

/// A runtime's reads or writes. Dropping it cancels nothing, and its buffers stay alive.
#[pyclass(frozen, module = "tutti_storage")]
pub(crate) struct Batch {
    pub(crate) batch: tutti::Batch,
    /// For each request, whether it has bytes.
    pub(crate) is_submitted: Vec<bool>,
    /// Kept until a wait sees the end, so that the waiter is the one to release them.
    pub(crate) regions: Mutex<Vec<Region>>,
    pub(crate) filled: Filled,
}

impl Batch {
    fn ended(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Vec<Result<bool>>> {
        let outcome = wait(py, timeout, |time| self.batch.wait_timeout(time))?;
        let regions = self.regions.try_lock().map(|mut regions| std::mem::take(&mut *regions));
        drop(regions.ok());
        self.filled.end(py)?;
        Ok(transfers::results(&outcome, &self.is_submitted))
    }
}

#[pymethods]
impl Batch {
    /// Blocks until it has ended, and raises the first request's failure, if any.
    #[pyo3(signature = (timeout=None))]
    pub(crate) fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<()> {
        transfers::first_failure(self.ended(py, timeout)?).or_raise(py)
    }

    /// Blocks until it has ended, and gives `True` or an exception for each request.
    #[pyo3(signature = (timeout=None))]
    fn results(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Vec<Py<PyAny>>> {
        objects(py, self.ended(py, timeout)?)
    }

    /// Whether `wait` would return at once.
    fn done(&self, py: Python<'_>) -> PyResult<bool> {
        let is_done = self.batch.try_wait().is_some();
        is_done.then(|| self.filled.end(py)).transpose().map(|_| is_done)
    }

    /// Makes `event` readable when it ends, or now if it has.
    fn notify(&self, py: Python<'_>, event: &EventFd) -> PyResult<()> {
        self.batch.notify(&event.0).or_raise(py)
    }
}
