//! Makes a write into a tensor count as one of torch's own in-place writes.

use std::sync::{Arc, Mutex, PoisonError};

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::exit::guard_thread;

pub(crate) type Tensor = Arc<Py<PyAny>>;

/// The tensors that one call fills. Each has a number, which for a paged cache is its layer's.
#[derive(Default)]
pub(crate) struct Filled(Mutex<Vec<(usize, Tensor)>>);

/// Refuses a tensor whose history autograd is recording, since I/O cannot be part of that.
pub(crate) fn check_fillable(tensor: &Bound<'_, PyAny>, what: &dyn Fn() -> String) -> PyResult<()> {
    static CHECK: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let py = tensor.py();
    if tensor.getattr(intern!(py, "requires_grad"))?.is_truthy()? {
        CHECK.import(py, "tutti_storage._autograd", "refuse_if_recording")?.call1((what(),))?;
    }
    Ok(())
}

/// Makes `backward` raise if it needs what these tensors held before.
fn mark_changed(py: Python<'_>, tensors: &[(usize, Tensor)]) -> PyResult<()> {
    static MARK: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    if !tensors.is_empty() {
        guard_thread();
        let tensors: Vec<_> = tensors.iter().map(|(_, tensor)| tensor.bind(py)).collect();
        MARK.import(py, "tutti_storage._autograd", "mark_changed")?.call1((tensors,))?;
    }
    Ok(())
}

impl Filled {
    /// Marks the tensors as changed, just before their I/O starts. They are in the order of their
    /// numbers.
    pub(crate) fn start(py: Python<'_>, tensors: Vec<(usize, Tensor)>) -> PyResult<Self> {
        mark_changed(py, &tensors).map(|()| Self(Mutex::new(tensors)))
    }

    /// Marks them again, when the caller first learns that the I/O has ended. A graph that was built
    /// in between may have seen the old bytes.
    pub(crate) fn end(&self, py: Python<'_>) -> PyResult<()> {
        self.end_up_to(py, usize::MAX)
    }

    pub(crate) fn end_up_to(&self, py: Python<'_>, last: usize) -> PyResult<()> {
        let mut tensors = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let count = tensors.partition_point(|&(number, _)| number <= last);
        let ended: Vec<_> = tensors.drain(..count).collect();
        drop(tensors);
        mark_changed(py, &ended)
    }
}
