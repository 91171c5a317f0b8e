//! Open objects.

use std::sync::Arc;

use pyo3::prelude::*;

use crate::blocking::in_order;
use crate::convert::byte_size;
use crate::detached::Detached;
use crate::mailbox::call;
use crate::unfinished;
use tutti::StorageRuntime;

/// An open object. It closes when it is dropped, and keeps its runtime from closing that way.
#[pyclass(frozen, module = "tutti_storage")]
pub(crate) struct Target(Detached<Arc<(tutti::Target, Arc<StorageRuntime>)>>);

impl Target {
    pub(crate) fn new(target: tutti::Target, runtime: &Arc<StorageRuntime>) -> Self {
        Self(Detached::new(Arc::new((target, runtime.clone()))))
    }

    pub(crate) fn target(&self) -> &tutti::Target {
        &self.0.0
    }

    fn in_order<T: Send + 'static>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&tutti::Target) -> tutti::Result<T> + Send + 'static,
    ) -> PyResult<T> {
        let open = Arc::clone(&self.0);
        in_order(py, &self.0.1, move || work(&open.0))
    }
}

#[pymethods]
impl Target {
    /// The URI that it was opened by.
    #[getter]
    fn uri(&self) -> &str {
        self.target().uri()
    }

    /// Its size in bytes now.
    fn size(&self, py: Python<'_>) -> PyResult<u64> {
        unfinished::wait_for_runtime(py, &self.0.1)?;
        call(py, || self.target().size())
    }

    /// Changes its size. Added bytes read as zeros.
    fn resize(&self, py: Python<'_>, size: &Bound<'_, PyAny>) -> PyResult<()> {
        let size = byte_size("size", size)?;
        self.in_order(py, move |target| target.resize(size))
    }

    /// Makes a range read as zeros, and frees its space where the backend can.
    fn discard(&self, offset: &Bound<'_, PyAny>, length: &Bound<'_, PyAny>) -> PyResult<()> {
        let (start, bytes) = (byte_size("offset", offset)?, byte_size("length", length)?);
        self.in_order(offset.py(), move |target| target.discard(start, bytes))
    }

    /// Makes its creation and every completed write durable.
    fn flush(&self, py: Python<'_>) -> PyResult<()> {
        self.in_order(py, tutti::Target::flush)
    }

    fn __repr__(&self) -> String {
        format!("<tutti_storage.Target {}>", self.uri())
    }
}
