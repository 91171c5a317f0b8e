//! Work in flight: a store's keys, and a runtime's requests.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use tutti::{Code, Result};

use crate::convert::{self, OrRaise, exception};
use crate::event::EventFd;
use crate::mailbox::deliver;
use crate::region::Region;
use crate::transfers;

/// How long a wait goes without looking for Ctrl-C.
const SIGNAL_DELAY: Duration = Duration::from_millis(100);

/// Calls `wait` in slices until it succeeds, a signal's handler raises, or `timeout` has passed.
pub(crate) fn wait<T: Send>(
    py: Python<'_>,
    timeout: Option<f64>,
    wait: impl Fn(Duration) -> Result<T> + Sync,
) -> PyResult<T> {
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

/// A bool for each key. A fault of the caller's is raised, and one of the drive's is `False`.
pub(crate) fn bools(py: Python<'_>, results: Vec<Result<bool>>) -> PyResult<Vec<bool>> {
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
pub(crate) struct Pending(pub(crate) Keys);

impl Pending {
    fn ended(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Vec<Result<bool>>> {
        wait(py, timeout, |time| match &self.0 {
            Keys::Get(pending) => pending.wait_timeout(time),
            Keys::Pages(pending) => pending.wait_timeout(time),
            Keys::Put(pending) => {
                let results = pending.wait_timeout(time)?.into_iter();
                Ok(results.map(|result| result.map(|()| true)).collect())
            }
        })
    }
}

#[pymethods]
impl Pending {
    /// Blocks until it has ended, and gives what `put` or `get` would.
    #[pyo3(signature = (timeout=None))]
    pub(crate) fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Vec<bool>> {
        bools(py, self.ended(py, timeout)?)
    }

    /// As `wait`, but each key that failed has its exception, and none is raised.
    #[pyo3(signature = (timeout=None))]
    fn results(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Vec<Py<PyAny>>> {
        objects(py, self.ended(py, timeout)?)
    }

    /// Whether `wait` would return at once.
    fn done(&self) -> bool {
        either!(&self.0, is_done())
    }

    /// The seconds from its submission to its end, or to now.
    fn elapsed(&self) -> f64 {
        either!(&self.0, elapsed().as_secs_f64())
    }

    /// Makes `event` readable when it ends, or now if it has.
    fn notify(&self, py: Python<'_>, event: &EventFd) -> PyResult<()> {
        either!(&self.0, notify(&event.0)).or_raise(py)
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
}

impl Batch {
    fn ended(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Vec<Result<bool>>> {
        let outcome = wait(py, timeout, |time| self.batch.wait_timeout(time))?;
        let regions = self.regions.try_lock().map(|mut regions| std::mem::take(&mut *regions));
        drop(regions.ok());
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
    fn done(&self) -> bool {
        self.batch.try_wait().is_some()
    }

    /// Makes `event` readable when it ends, or now if it has.
    fn notify(&self, py: Python<'_>, event: &EventFd) -> PyResult<()> {
        self.batch.notify(&event.0).or_raise(py)
    }
}
