//! Checks and registers the buffers that one call passes, and keeps them alive for its I/O.

use std::ops::Range;
use std::sync::Arc;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes, PyList, PyMapping, PySet, PyTuple};
use tutti::{Direction, StorageRuntime, Stream};
use tutti_store::{Span, Value};

use crate::autograd::{FilledTensors, Tensor, check_fillable};
use crate::buffer::{Buffer, Storage, current_stream};
use crate::convert::{Name, Object, invalid, wrong_type};
use crate::gil::{GilQueue, release_objects, without_gil};
use crate::interrupt;
use crate::region::Region;

pub(crate) struct CallBuffers<'a, 'py> {
    py: Python<'py>,
    runtime: &'a StorageRuntime,
    gil_queue: Arc<GilQueue>,
    direction: Direction,
    /// `torch.Tensor`, if the program has imported it.
    tensor_type: Option<Object<'py>>,
    gpu: Option<i32>,
    /// The last storage found not to have moved, so that many slices of a region cost one check.
    last_checked: Option<Arc<Storage>>,
    /// Whether the user has promised to leave the buffers on the same pages.
    pin: bool,
    addresses: Vec<Range<usize>>,
    filled: Vec<(usize, Tensor)>,
}

/// What a call needs to submit its I/O, besides its regions.
pub(crate) struct Prepared {
    /// Torch's current stream, if any buffer is on a GPU.
    pub(crate) stream: Option<Stream>,
    /// The addresses that a read fills.
    pub(crate) destinations: Vec<Range<usize>>,
    pub(crate) filled: FilledTensors,
}

impl<'a, 'py> CallBuffers<'a, 'py> {
    pub(crate) fn new(
        py: Python<'py>,
        runtime: &'a StorageRuntime,
        direction: Direction,
    ) -> PyResult<Self> {
        let gil_queue = GilQueue::open(py)?;
        let modules = py.import(intern!(py, "sys"))?.getattr(intern!(py, "modules"))?;
        let torch = modules.call_method1(intern!(py, "get"), (intern!(py, "torch"),))?;
        let tensor_type = torch.getattr_opt(intern!(py, "Tensor"))?;
        Ok(Self {
            py,
            runtime,
            gil_queue,
            direction,
            tensor_type,
            gpu: None,
            last_checked: None,
            pin: false,
            addresses: Vec::new(),
            filled: Vec::new(),
        })
    }

    /// Adds one buffer, tensor or `Region` to the call.
    pub(crate) fn add(&mut self, object: &Object<'py>, what: Name<'_>) -> PyResult<Region> {
        let region = self.register(object, what)?;
        self.addresses.extend(region.addresses());
        if let Some(storage) = region.storage.as_ref().filter(|_| self.direction == Direction::Read)
            && !self.filled.last().is_some_and(|(_, last)| Arc::ptr_eq(last, &storage.tensor))
        {
            check_fillable(storage.tensor.bind(self.py), what)?;
            self.filled.push((0, storage.tensor.clone()));
        }
        Ok(region)
    }

    fn register(&mut self, object: &Object<'py>, what: Name<'_>) -> PyResult<Region> {
        if let Ok(region) = object.cast::<Region>() {
            let region = region.get();
            region.storage.iter().try_for_each(|storage| self.check_not_moved(storage, what))?;
            self.check_access(region.is_writable, region.gpu, what)?;
            return Ok(region.clone());
        }
        let buffer = match &self.tensor_type {
            Some(tensor) if object.is_instance(tensor)? => Buffer::of_tensor(object, what)?,
            _ => Buffer::of_object(object, what)?,
        };
        let (is_writable, gpu, storage) = (buffer.is_writable, buffer.gpu, buffer.storage.clone());
        self.check_access(is_writable, gpu, what)?;
        let memory = buffer.register(self.runtime, &self.gil_queue, self.pin)?;
        let range = 0..memory.as_ref().map_or(0, |memory| memory.len());
        Ok(Region { memory, range, is_writable, gpu, storage })
    }

    fn check_not_moved(&mut self, storage: &Arc<Storage>, what: Name<'_>) -> PyResult<()> {
        let last = self.last_checked.replace(storage.clone());
        if last.is_some_and(|last| Arc::ptr_eq(&last, storage)) || !storage.has_moved(self.py)? {
            return Ok(());
        }
        let message = "is of a tensor that has since been resized or shared; register it again";
        Err(invalid(self.py, format!("{} {message}", what())))
    }

    /// Refuses a read into a read-only buffer, and attaches the buffer's GPU if it has one.
    fn check_access(
        &mut self,
        is_writable: bool,
        gpu: Option<i32>,
        what: Name<'_>,
    ) -> PyResult<()> {
        if self.direction == Direction::Read && !is_writable {
            let remedy = "pass one that can be filled, such as a bytearray";
            return Err(invalid(self.py, format!("{} is read-only; {remedy}", what())));
        }
        if let Some(gpu) = gpu.filter(|&gpu| self.gpu != Some(gpu)) {
            let runtime = self.runtime;
            without_gil(self.py, || runtime.attach_gpu(gpu))?;
            self.gpu = Some(gpu);
        }
        Ok(())
    }

    /// Adds a store's values. Each is a buffer or a list of parts, which are buffers or lists.
    pub(crate) fn add_values(&mut self, values: &Object<'py>) -> PyResult<Vec<Value>> {
        let is_one = values.is_instance_of::<PyBytes>() || values.is_instance_of::<PyByteArray>();
        if is_one || values.cast::<PyMapping>().is_ok() || values.is_instance_of::<PySet>() {
            return Err(wrong_type("`buffers`", values, "a list in the order of the keys"));
        }
        let value = |(index, value): (usize, PyResult<_>)| {
            let (mut parts, what) = (Value::new(), || format!("a buffer of key {index}"));
            for part in items(value?)? {
                let mut spans = Vec::new();
                for buffer in items(part)? {
                    let Region { memory, range, .. } = &self.add(&buffer, &what)?;
                    spans.extend(memory.iter().map(|memory| Span::new(memory, range.clone())));
                }
                parts = parts.part(spans);
            }
            Ok(parts)
        };
        let values = values.try_iter()?.enumerate().map(value).collect::<PyResult<_>>();
        values.inspect_err(|_| release_objects(self.py))
    }

    /// Waits for any abandoned I/O that conflicts with the call. Submit the call's I/O right after.
    pub(crate) fn finish(self) -> PyResult<Prepared> {
        let Self { py, runtime, mut addresses, .. } = self;
        interrupt::wait_for_runtime(py, runtime)?;
        interrupt::wait_for_buffers(py, &addresses)?;
        if self.direction == Direction::Write {
            addresses.clear();
        }
        let stream = self.gpu.map(|gpu| current_stream(py, runtime, gpu)).transpose()?;
        let filled = FilledTensors::start(py, self.filled)?;
        // Later kernels wait for I/O on a stream, so its tensors need no second mark when it ends.
        let filled = if stream.is_some() { FilledTensors::default() } else { filled };
        Ok(Prepared { stream, destinations: addresses, filled })
    }
}

/// Implements the `register` method of a store and of a runtime.
pub(crate) fn register(
    runtime: &StorageRuntime,
    buffer: &Object<'_>,
    pin: bool,
) -> PyResult<Region> {
    if pin && buffer.is_instance_of::<Region>() {
        return Err(invalid(buffer.py(), "a Region is registered already; pin its buffer"));
    }
    let buffers = CallBuffers::new(buffer.py(), runtime, Direction::Write)?;
    CallBuffers { pin, ..buffers }.add(buffer, &|| "the buffer".into())
}

/// The items of a list or a tuple. Any other object is its own only item.
fn items(object: Object<'_>) -> PyResult<Vec<Object<'_>>> {
    match object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>() {
        true => object.try_iter()?.collect(),
        false => Ok(vec![object]),
    }
}
