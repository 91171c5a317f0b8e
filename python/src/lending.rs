//! The buffers of one call.

use std::ops::Range;
use std::sync::Arc;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes, PyList, PyMapping, PySet, PyTuple};
use tutti::{Direction, StorageRuntime, Stream};
use tutti_store::{Span, Value};

use crate::autograd::{Filled, Tensor, check_fillable};
use crate::buffer::{Buffer, Storage, current_stream};
use crate::convert::{invalid, wrong_type};
use crate::mailbox::{self, Mailbox};
use crate::region::Region;
use crate::unfinished;

pub(crate) struct Lending<'a, 'py> {
    py: Python<'py>,
    runtime: &'a StorageRuntime,
    mailbox: Arc<Mailbox>,
    direction: Direction,
    /// `torch.Tensor`, if the program has imported it.
    tensor_type: Option<Bound<'py, PyAny>>,
    gpu: Option<i32>,
    /// The last storage that was found in place.
    checked: Option<Arc<Storage>>,
    /// The caller has promised to leave its buffers on the same pages.
    pub(crate) pin: bool,
    addresses: Vec<Range<usize>>,
    filled: Vec<(usize, Tensor)>,
}

/// What a call needs, besides its regions, once they have all been checked.
pub(crate) struct Lent {
    /// Torch's current stream, if any buffer is on a GPU.
    pub(crate) stream: Option<Stream>,
    /// The addresses that a read fills.
    pub(crate) buffers: Vec<Range<usize>>,
    pub(crate) filled: Filled,
}

impl<'a, 'py> Lending<'a, 'py> {
    pub(crate) fn new(
        py: Python<'py>,
        runtime: &'a StorageRuntime,
        direction: Direction,
    ) -> PyResult<Self> {
        let mailbox = Mailbox::open(py)?;
        let modules = py.import(intern!(py, "sys"))?.getattr(intern!(py, "modules"))?;
        let torch = modules.call_method1(intern!(py, "get"), (intern!(py, "torch"),))?;
        let tensor_type = torch.getattr_opt(intern!(py, "Tensor"))?;
        Ok(Self {
            py,
            runtime,
            mailbox,
            direction,
            tensor_type,
            gpu: None,
            checked: None,
            pin: false,
            addresses: Vec::new(),
            filled: Vec::new(),
        })
    }

    /// `what` names the buffer in errors.
    pub(crate) fn region(
        &mut self,
        object: &Bound<'py, PyAny>,
        what: &dyn Fn() -> String,
    ) -> PyResult<Region> {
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

    fn register(
        &mut self,
        object: &Bound<'py, PyAny>,
        what: &dyn Fn() -> String,
    ) -> PyResult<Region> {
        if let Ok(region) = object.cast::<Region>() {
            let region = region.get();
            region.storage.iter().try_for_each(|storage| self.check_in_place(storage, what))?;
            return self.admit(region.is_writable, region.gpu, what).map(|()| region.clone());
        }
        let buffer = match &self.tensor_type {
            Some(tensor) if object.is_instance(tensor)? => Buffer::of_tensor(object, what)?,
            _ => Buffer::of_object(object, what)?,
        };
        let (is_writable, gpu, storage) = (buffer.is_writable, buffer.gpu, buffer.storage.clone());
        self.admit(is_writable, gpu, what)?;
        let memory = buffer.register(self.runtime, &self.mailbox, self.pin)?;
        let range = 0..memory.as_ref().map_or(0, |memory| memory.len());
        Ok(Region { memory, range, is_writable, gpu, storage })
    }

    fn check_in_place(
        &mut self,
        storage: &Arc<Storage>,
        what: &dyn Fn() -> String,
    ) -> PyResult<()> {
        let last = self.checked.replace(storage.clone());
        if last.is_some_and(|last| Arc::ptr_eq(&last, storage)) || !storage.has_moved(self.py)? {
            return Ok(());
        }
        let fault = "is of a tensor that has since been resized or shared; register it again";
        Err(invalid(self.py, format!("{} {fault}", what())))
    }

    fn admit(
        &mut self,
        is_writable: bool,
        gpu: Option<i32>,
        what: &dyn Fn() -> String,
    ) -> PyResult<()> {
        if self.direction == Direction::Read && !is_writable {
            let remedy = "pass one that can be filled, such as a bytearray";
            return Err(invalid(self.py, format!("{} is read-only; {remedy}", what())));
        }
        if let Some(gpu) = gpu.filter(|&gpu| self.gpu != Some(gpu)) {
            let runtime = self.runtime;
            mailbox::call(self.py, || runtime.attach_gpu(gpu))?;
            self.gpu = Some(gpu);
        }
        Ok(())
    }

    /// Each value is a buffer or a list of parts, and each part a buffer or a list of them.
    pub(crate) fn values(&mut self, values: &Bound<'py, PyAny>) -> PyResult<Vec<Value>> {
        let is_one = values.is_instance_of::<PyBytes>() || values.is_instance_of::<PyByteArray>();
        if is_one || values.cast::<PyMapping>().is_ok() || values.is_instance_of::<PySet>() {
            return Err(wrong_type("`buffers`", values, "a list in the order of the keys"));
        }
        let value = |(index, value): (usize, PyResult<_>)| {
            let (mut parts, what) = (Value::new(), || format!("a buffer of key {index}"));
            for part in items(value?)? {
                let mut spans = Vec::new();
                for buffer in items(part)? {
                    let Region { memory, range, .. } = &self.region(&buffer, &what)?;
                    spans.extend(memory.iter().map(|memory| Span::new(memory, range.clone())));
                }
                parts = parts.part(spans);
            }
            Ok(parts)
        };
        let values = values.try_iter()?.enumerate().map(value).collect::<PyResult<_>>();
        values.inspect_err(|_| mailbox::release_objects(self.py))
    }

    /// Call this just before the I/O starts.
    pub(crate) fn finish(self) -> PyResult<Lent> {
        let Self { py, runtime, mut addresses, .. } = self;
        unfinished::wait_for_runtime(py, runtime)?;
        unfinished::wait_for_buffers(py, &addresses)?;
        if self.direction == Direction::Write {
            addresses.clear();
        }
        let stream = self.gpu.map(|gpu| current_stream(py, runtime, gpu)).transpose()?;
        let filled = Filled::start(py, self.filled)?;
        // Later kernels wait for I/O on a stream, so a graph that is built from now on is right.
        let filled = if stream.is_some() { Filled::default() } else { filled };
        Ok(Lent { stream, buffers: addresses, filled })
    }
}

/// Those of a list or a tuple, and otherwise the object alone.
fn items(object: Bound<'_, PyAny>) -> PyResult<Vec<Bound<'_, PyAny>>> {
    match object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>() {
        true => object.try_iter()?.collect(),
        false => Ok(vec![object]),
    }
}
