//! `Lookups`: asking a store which keys it has. Only vLLM's scheduler uses it.

use std::path::PathBuf;
use std::sync::Mutex;

use pyo3::prelude::*;

use crate::convert::{self, Object, report};
use crate::gil::{DropWithoutGil, GilQueue, without_gil};
use crate::interrupt::interruptible;

/// Looks up keys in a `Store` through its socket, for a process that moves no bytes.
#[pyclass(frozen, module = "tutti_storage._native")]
pub(crate) struct Lookups(DropWithoutGil<tutti_store::Lookups>);

/// Keeps keys from being evicted while it lives.
#[pyclass(frozen, module = "tutti_storage._native")]
pub(crate) struct Pin {
    _pin: Mutex<tutti_store::Pin>,
}

#[pymethods]
impl Lookups {
    #[new]
    fn new(py: Python<'_>, addresses: Vec<PathBuf>, timeout: f64) -> PyResult<Self> {
        let timeout = convert::timeout(py, Some(timeout))?;
        GilQueue::open(py)?;
        let attach = move || tutti_store::Lookups::attach(addresses, timeout);
        interruptible(py, attach).map(DropWithoutGil::new).map(Self)
    }

    #[getter]
    fn id(&self) -> Option<String> {
        self.0.id()
    }

    fn contains(&self, namespace: String, keys: &Object<'_>) -> PyResult<Vec<bool>> {
        let (py, keys) = (keys.py(), convert::keys(keys)?);
        without_gil(py, || self.0.contains(&namespace, &keys))
    }

    fn touch(
        &self,
        namespace: String,
        keys: &Object<'_>,
        pin: bool,
    ) -> PyResult<(Vec<bool>, Option<Pin>)> {
        let (py, keys) = (keys.py(), convert::keys(keys)?);
        let (present, pin) = without_gil(py, || self.0.touch(&namespace, &keys, pin))?;
        Ok((present, pin.map(|pin| Pin { _pin: pin.into() })))
    }

    fn statistics<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        report(py, &without_gil(py, || self.0.statistics())?)
    }
}
