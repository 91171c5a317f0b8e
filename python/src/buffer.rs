//! Finds and registers the memory of Python buffers and torch tensors, and borrows torch's stream.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use pyo3::buffer::PyUntypedBuffer;
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;
use tutti::{Memory, MemoryKind, StorageRuntime, Stream};

use crate::autograd::Tensor;
use crate::convert::{Name, OrRaise, invalid, wrong_type};
use crate::gil::{GilQueue, KeepAlive};

const CU_STREAM_LEGACY: usize = 1;

/// The contiguous bytes of a buffer or a tensor.
pub(crate) struct Buffer<'py> {
    /// While this lives, the bytes stay where they are.
    owner: Bound<'py, PyAny>,
    bytes: Range<usize>,
    pub(crate) is_writable: bool,
    pub(crate) gpu: Option<i32>,
    pub(crate) storage: Option<Arc<Storage>>,
}

/// A tensor's storage, and its addresses when registered. Torch moves it to resize or share it.
pub(crate) struct Storage {
    object: Py<PyAny>,
    extent: Range<usize>,
    /// The tensor that the caller passed, which is a view of this storage.
    pub(crate) tensor: Tensor,
}

impl Storage {
    pub(crate) fn is(&self, other: &Self) -> bool {
        self.object.is(&other.object)
    }

    pub(crate) fn has_moved(&self, py: Python<'_>) -> PyResult<bool> {
        Ok(storage_extent(self.object.bind(py))? != self.extent)
    }
}

fn extent(object: &Bound<'_, PyAny>, length: Bound<'_, PyAny>) -> PyResult<Range<usize>> {
    let address: usize = object.call_method0(intern!(object.py(), "data_ptr"))?.extract()?;
    Ok(address..address.saturating_add(length.extract()?))
}

fn storage_extent(storage: &Bound<'_, PyAny>) -> PyResult<Range<usize>> {
    extent(storage, storage.call_method0(intern!(storage.py(), "nbytes"))?)
}

impl<'py> Buffer<'py> {
    /// `object` must have the buffer protocol.
    pub(crate) fn of_object(object: &Bound<'py, PyAny>, what: Name<'_>) -> PyResult<Self> {
        let py = object.py();
        // Take a new memoryview, since the caller could release its own during the I/O.
        let owner = PyMemoryView::from(object).map_err(|error| {
            if error.is_instance_of::<PyTypeError>(py) {
                return wrong_type(&what(), object, "bytes, a memoryview, an array or a tensor");
            }
            let cause = error.value(py);
            invalid(py, format!("{} gives no bytes: {cause}; pass a view of them", what()))
        })?;
        // `PyUntypedBuffer` needs a shape, so a scalar is cast to bytes.
        let is_scalar = owner.getattr(intern!(py, "ndim"))?.extract::<usize>()? == 0;
        let format = owner.getattr(intern!(py, "format"))?.extract::<String>()?;
        // Skip the text between colons, which names a record's fields.
        if format.split(':').step_by(2).any(|types| types.contains('O')) {
            return Err(invalid(py, format!("{} holds Python objects; pass numbers", what())));
        }
        let owner = if is_scalar { owner.call_method1("cast", ("B",))? } else { owner.into_any() };
        let view = PyUntypedBuffer::get(&owner)?;
        if !view.is_c_contiguous() {
            return Err(not_contiguous(py, what, "numpy.ascontiguousarray"));
        }
        let bytes = view.buf_ptr() as usize..view.buf_ptr() as usize + view.len_bytes();
        Ok(Self { owner, bytes, is_writable: !view.readonly(), gpu: None, storage: None })
    }

    /// `tensor` must be a `torch.Tensor`.
    pub(crate) fn of_tensor(tensor: &Bound<'py, PyAny>, what: Name<'_>) -> PyResult<Self> {
        let py = tensor.py();
        let is_true = |method| tensor.call_method0(method)?.is_truthy();
        let gpu = match tensor.getattr(intern!(py, "is_cuda"))?.is_truthy()? {
            true => Some(tensor.call_method0(intern!(py, "get_device"))?.extract()?),
            false if tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()? => None,
            false => {
                let device = tensor.getattr("device")?;
                let message =
                    format!("{} is on the device {device}; use CPU or CUDA memory", what());
                return Err(invalid(py, message));
            }
        };
        let no_bytes =
            || invalid(py, format!("{} has no bytes of its own; pass a dense tensor", what()));
        // Keep the storage alive and not the tensor, which can be pointed at another storage.
        let owner = tensor.call_method0(intern!(py, "untyped_storage")).map_err(|_| no_bytes())?;
        if !is_true(intern!(py, "is_contiguous"))? {
            return Err(not_contiguous(py, what, "`.contiguous()`"));
        }
        if is_true(intern!(py, "is_conj"))? || is_true(intern!(py, "is_neg"))? {
            let remedy = "call `.resolve_conj().resolve_neg()`";
            return Err(invalid(py, format!("{} is a lazy view; {remedy}", what())));
        }
        let length = tensor.getattr(intern!(py, "nbytes"));
        let bytes = length.and_then(|length| extent(tensor, length)).map_err(|_| no_bytes())?;
        let storage_bytes = storage_extent(&owner).map_err(|_| no_bytes())?;
        // Sharded training frees a tensor's storage while the tensor keeps its shape.
        if !bytes.is_empty()
            && (bytes.start < storage_bytes.start.max(1) || bytes.end > storage_bytes.end)
        {
            return Err(no_bytes());
        }
        let (object, tensor) = (owner.clone().unbind(), Arc::new(tensor.clone().unbind()));
        let storage = Some(Arc::new(Storage { object, extent: storage_bytes, tensor }));
        Ok(Self { owner, bytes, is_writable: true, gpu, storage })
    }

    /// Registers the bytes, or returns `None` if there are none. Read into them only if
    /// `is_writable`. `pin` is the user's promise to leave them on the same pages.
    pub(crate) fn register(
        self,
        runtime: &StorageRuntime,
        gil_queue: &Arc<GilQueue>,
        pin: bool,
    ) -> PyResult<Option<Arc<Memory>>> {
        if self.bytes.is_empty() {
            return Ok(None);
        }
        let kind = if self.gpu.is_some() { MemoryKind::Device } else { MemoryKind::Host };
        let (py, bytes, owner) =
            (self.owner.py(), self.bytes, KeepAlive::new(self.owner, gil_queue));
        let register =
            if pin { StorageRuntime::register_raw_pinned } else { StorageRuntime::register_raw };
        // SAFETY: `owner` keeps the bytes valid. A memoryview always does, and so does a storage
        // unless torch moves it, which each call checks and the manual rules out during I/O.
        // Callers read only into writable buffers and make no Rust reference to them. So Python
        // code that races with I/O, or breaks the promise of `pin`, garbles only those bytes.
        let memory = unsafe { register(runtime, bytes.start as _, bytes.len(), kind, owner) };
        Ok(Some(Arc::new(memory.or_raise(py)?)))
    }
}

fn not_contiguous(py: Python<'_>, what: Name<'_>, copy: &str) -> PyErr {
    let remedy = format!("pass its contiguous pieces, or a copy made by {copy}");
    invalid(py, format!("{} is not contiguous; {remedy}", what()))
}

/// The calling thread's current stream on `gpu`.
pub(crate) fn current_stream(
    py: Python<'_>,
    runtime: &StorageRuntime,
    gpu: i32,
) -> PyResult<Stream> {
    let stream = py.import(intern!(py, "torch.cuda"))?.call_method1("current_stream", (gpu,))?;
    let raw = stream.getattr(intern!(py, "cuda_stream"))?.extract::<usize>()?.max(CU_STREAM_LEGACY);
    // SAFETY: torch never destroys its streams, and a foreign one must live while it is current.
    // Callers drop the result before they return to Python.
    unsafe { runtime.stream_from_raw(raw as _) }.or_raise(py)
}
