//! `Region`: a registered buffer, or a slice of one.

use std::ops::Range;
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PySlice;
use tutti::{Code, Memory};

use crate::buffer::Storage;
use crate::convert::{exception, invalid, wrong_type};
use crate::exit::guard_against_exit;
use crate::gil::release_objects;

/// A buffer that was registered once. Slice it by bytes to get buffers that cost almost nothing.
#[pyclass(frozen, module = "tutti_storage")]
#[derive(Clone)]
pub(crate) struct Region {
    /// `None` if the buffer was empty.
    pub(crate) memory: Option<Arc<Memory>>,
    pub(crate) range: Range<usize>,
    pub(crate) is_writable: bool,
    pub(crate) gpu: Option<i32>,
    pub(crate) storage: Option<Arc<Storage>>,
}

impl Region {
    pub(crate) fn addresses(&self) -> Option<Range<usize>> {
        let start = self.memory.as_ref()?.as_ptr().addr();
        Some(start + self.range.start..start + self.range.end)
    }
}

/// Dropping the last slice releases the buffer at once, so the caller can unmap or resize it.
impl Drop for Region {
    fn drop(&mut self) {
        if self.memory.take().and_then(Arc::into_inner).map(drop).is_some() {
            Python::try_attach(release_objects);
        }
    }
}

#[pymethods]
impl Region {
    fn __len__(&self) -> usize {
        self.range.len()
    }

    /// Unlike a list, it refuses a slice past the end, which would store a short block as whole.
    fn __getitem__(&self, slice: &Bound<'_, PyAny>) -> PyResult<Self> {
        guard_against_exit();
        let py = slice.py();
        if !slice.is_instance_of::<PySlice>() {
            return Err(wrong_type("a region's index", slice, "a slice of bytes"));
        }
        let bound = |name| slice.getattr(name)?.extract::<Option<i64>>();
        let start = bound(pyo3::intern!(py, "start"))?.unwrap_or(0);
        let stop = bound(pyo3::intern!(py, "stop"))?.unwrap_or(self.range.len() as i64);
        if bound(pyo3::intern!(py, "step"))?.is_some_and(|step| step != 1) {
            return Err(invalid(py, "a region's slice cannot have a step; leave it out"));
        }
        if start < 0 || start > stop || stop as usize > self.range.len() {
            let length = self.range.len();
            let message =
                format!("[{start}:{stop}] is not in the region; stay within [0:{length}]");
            return Err(exception(py, &Code::OutOfRange.error(message)));
        }
        let range = self.range.start + start as usize..self.range.start + stop as usize;
        Ok(Self { range, memory: self.memory.clone(), storage: self.storage.clone(), ..*self })
    }
}
