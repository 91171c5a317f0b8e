//! Registering the memory of Python objects, and borrowing torch's streams.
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
use crate::convert::{OrRaise, invalid, wrong_type};
use crate::mailbox::{Hold, Mailbox};

const CU_STREAM_LEGACY: usize = 1;

/// The contiguous bytes of a buffer or a tensor.
pub(crate) struct Buffer<'py> {
    /// While this lives, the bytes stay where they are.
    owner: Bound<'py, PyAny>,
    address: usize,
    length: usize,
    pub(crate) is_writable: bool,
    pub(crate) gpu: Option<i32>,
    pub(crate) storage: Option<Arc<Storage>>,
}

/// A tensor's storage, and where its bytes were. Torch moves them to resize or share them.
pub(crate) struct Storage {
    object: Py<PyAny>,
    extent: Range<usize>,
    /// The view of it that the caller passed.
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
    /// `what` names it in errors.
    pub(crate) fn of_object(
        object: &Bound<'py, PyAny>,
        what: &dyn Fn() -> String,
    ) -> PyResult<Self> {
        let py = object.py();
        // A view of our own, which the caller cannot release.
        let owner = PyMemoryView::from(object).map_err(|error| {
            if error.is_instance_of::<PyTypeError>(py) {
                return wrong_type(&what(), object, "bytes, a memoryview, an array or a tensor");
            }
            let cause = error.value(py);
            invalid(py, format!("{} gives no bytes: {cause}; pass a view of them", what()))
        })?;
        // A scalar has no shape, which the buffer below needs.
        let is_scalar = owner.getattr(intern!(py, "ndim"))?.extract::<usize>()? == 0;
        let format = owner.getattr(intern!(py, "format"))?.extract::<String>()?;
        // Between colons are the names of a record's fields.
        if format.split(':').step_by(2).any(|types| types.contains('O')) {
            return Err(invalid(py, format!("{} holds Python objects; pass numbers", what())));
        }
        let owner = if is_scalar { owner.call_method1("cast", ("B",))? } else { owner.into_any() };
        let view = PyUntypedBuffer::get(&owner)?;
        if !view.is_c_contiguous() {
            return Err(not_contiguous(py, what, "numpy.ascontiguousarray"));
        }
        let (address, length) = (view.buf_ptr() as usize, view.len_bytes());
        Ok(Self { owner, address, length, is_writable: !view.readonly(), gpu: None, storage: None })
    }

    /// `tensor` must be a `torch.Tensor`.
    pub(crate) fn of_tensor(
        tensor: &Bound<'py, PyAny>,
        what: &dyn Fn() -> String,
    ) -> PyResult<Self> {
        let py = tensor.py();
        let asks = |method| tensor.call_method0(method)?.is_truthy();
        let gpu = match tensor.getattr(intern!(py, "is_cuda"))?.is_truthy()? {
            true => Some(tensor.call_method0(intern!(py, "get_device"))?.extract()?),
            false if tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()? => None,
            false => {
                let device = tensor.getattr("device")?;
                let fault = format!("{} is on the device {device}; use CPU or CUDA memory", what());
                return Err(invalid(py, fault));
            }
        };
        let no_bytes =
            || invalid(py, format!("{} has no bytes of its own; pass a dense tensor", what()));
        // The storage, since the tensor can be pointed at another.
        let owner = tensor.call_method0(intern!(py, "untyped_storage")).map_err(|_| no_bytes())?;
        if !asks(intern!(py, "is_contiguous"))? {
            return Err(not_contiguous(py, what, "`.contiguous()`"));
        }
        if asks(intern!(py, "is_conj"))? || asks(intern!(py, "is_neg"))? {
            let remedy = "call `.resolve_conj().resolve_neg()`";
            return Err(invalid(py, format!("{} is a lazy view; {remedy}", what())));
        }
        let length = tensor.getattr(intern!(py, "nbytes"));
        let bytes = length.and_then(|length| extent(tensor, length)).map_err(|_| no_bytes())?;
        let stored = storage_extent(&owner).map_err(|_| no_bytes())?;
        // Sharded training frees a tensor's storage, and leaves it its shape.
        if !bytes.is_empty() && (bytes.start < stored.start.max(1) || bytes.end > stored.end) {
            return Err(no_bytes());
        }
        let (object, tensor) = (owner.clone().unbind(), Arc::new(tensor.clone().unbind()));
        let storage = Some(Arc::new(Storage { object, extent: stored, tensor }));
        Ok(Self {
            owner,
            address: bytes.start,
            length: bytes.len(),
            is_writable: true,
            gpu,
            storage,
        })
    }

    /// `None` if it is empty. It must not be read into unless it `is_writable`. `pin` is the
    /// caller's promise to leave it on the same pages.
    pub(crate) fn register(
        self,
        runtime: &StorageRuntime,
        mailbox: &Arc<Mailbox>,
        pin: bool,
    ) -> PyResult<Option<Arc<Memory>>> {
        if self.length == 0 {
            return Ok(None);
        }
        let kind = if self.gpu.is_some() { MemoryKind::Device } else { MemoryKind::Host };
        let (py, owner) = (self.owner.py(), Hold::new(self.owner, mailbox));
        let register =
            if pin { StorageRuntime::register_raw_pinned } else { StorageRuntime::register_raw };
        // SAFETY: a memoryview holds its exporter's bytes, and a storage its own unless torch moves them,
        // which each call checks and the manual rules out during I/O. Callers read only into writable
        // buffers, and take no Rust view of them, so Python code that races with I/O garbles only them,
        // as does code that breaks the promise of `pin`.
        let memory = unsafe { register(runtime, self.address as _, self.length, kind, owner) };
        Ok(Some(Arc::new(memory.or_raise(py)?)))
    }
}

fn not_contiguous(py: Python<'_>, what: &dyn Fn() -> String, copy: &str) -> PyErr {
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
