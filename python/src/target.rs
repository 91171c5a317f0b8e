//! `Target`: an open object.

use std::sync::Arc;

use pyo3::prelude::*;
use tutti::StorageRuntime;

use crate::convert::byte_size;
use crate::gil::{DropWithoutGil, without_gil};
use crate::interrupt::{self, in_order};

/// An open object. It closes with its last reference, and keeps its runtime alive until then.
#[pyclass(frozen, module = "tutti_storage")]
pub(crate) struct Target(DropWithoutGil<Arc<(tutti::Target, Arc<StorageRuntime>)>>);

impl Target {
    pub(crate) fn new(target: tutti::Target, runtime: &Arc<StorageRuntime>) -> Self {
        Self(DropWithoutGil::new(Arc::new((target, runtime.clone()))))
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

    /// Its current size in bytes.
    fn size(&self, py: Python<'_>) -> PyResult<u64> {
        interrupt::wait_for_runtime(py, &self.0.1)?;
        without_gil(py, || self.target().size())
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
