//! Makes a write into a tensor count as one of torch's own in-place writes.

use std::sync::{Arc, Mutex, PoisonError};

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::convert::Name;
use crate::exit::guard_against_exit;

pub(crate) type Tensor = Arc<Py<PyAny>>;

/// The tensors that one read fills, each with its layer number (0 outside a paged cache).
#[derive(Default)]
pub(crate) struct FilledTensors(Mutex<Vec<(usize, Tensor)>>);

/// Refuses a tensor that autograd is recording, since I/O cannot be part of its graph.
pub(crate) fn check_fillable(tensor: &Bound<'_, PyAny>, what: Name<'_>) -> PyResult<()> {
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
        guard_against_exit();
        let tensors: Vec<_> = tensors.iter().map(|(_, tensor)| tensor.bind(py)).collect();
        MARK.import(py, "tutti_storage._autograd", "mark_changed")?.call1((tensors,))?;
    }
    Ok(())
}

impl FilledTensors {
    /// Marks the tensors as changed, just before their I/O starts. They must be sorted by layer.
    pub(crate) fn start(py: Python<'_>, tensors: Vec<(usize, Tensor)>) -> PyResult<Self> {
        mark_changed(py, &tensors).map(|()| Self(Mutex::new(tensors)))
    }

    /// Marks the tensors again when the caller first learns that the I/O has ended, because a graph
    /// that was built during the I/O may have seen the old bytes.
    pub(crate) fn end(&self, py: Python<'_>) -> PyResult<()> {
        self.end_through_layer(py, usize::MAX)
    }

    /// Calls `end` if the I/O `has_ended`, and returns that flag.
    pub(crate) fn end_if(&self, py: Python<'_>, has_ended: bool) -> PyResult<bool> {
        if has_ended { self.end(py).map(|()| true) } else { Ok(false) }
    }

    pub(crate) fn end_through_layer(&self, py: Python<'_>, last: usize) -> PyResult<()> {
        let mut tensors = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let count = tensors.partition_point(|&(number, _)| number <= last);
        let ended: Vec<_> = tensors.drain(..count).collect();
        drop(tensors);
        mark_changed(py, &ended)
    }
}
