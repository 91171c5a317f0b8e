//! `PagedCache` and `Transfer`: moving an engine's KV blocks to and from a store.

use std::ops::Range;
use std::sync::Arc;

use pyo3::prelude::*;
use tutti::{Direction, Result, StorageRuntime, Stream};
use tutti_store::{Layer, PagedCache as Cache};

use crate::autograd::{FilledTensors, Tensor, check_fillable};
use crate::buffer::{Storage, current_stream};
use crate::call_buffers::CallBuffers;
use crate::convert::{self, Object, OrRaise, invalid, wrong_type};
use crate::exit::guard_against_exit;
use crate::gil::without_gil;
use crate::interrupt;
use crate::pending::{Operation, Pending};

/// A KV cache that moves blocks to and from a store by number. `register_pages` makes one.
#[pyclass(frozen, module = "tutti_storage")]
pub(crate) struct PagedCache {
    cache: Cache,
    memory: Arc<CacheMemory>,
}

/// The registered layers, which every namespace of one cache shares.
struct CacheMemory {
    runtime: Arc<StorageRuntime>,
    gpu: Option<i32>,
    is_writable: bool,
    storages: Vec<Arc<Storage>>,
    /// The layers that are tensors, with their numbers.
    tensors: Vec<(usize, Tensor)>,
    addresses: Vec<Range<usize>>,
    /// Keeps the store open, as it closes when its last reference goes.
    _store: Py<PyAny>,
}

/// A paged cache's put or get in flight.
#[pyclass(frozen, extends = Pending, module = "tutti_storage")]
pub(crate) struct Transfer(Arc<tutti_store::Transfer>);

type Submit = fn(&Cache, &[Vec<u8>], &[u32], Option<&Stream>) -> Result<tutti_store::Transfer>;

impl PagedCache {
    pub(crate) fn new(
        store: &Object<'_>,
        runtime: &Arc<StorageRuntime>,
        layers: &Object<'_>,
        register: impl FnOnce(Vec<Layer>) -> Result<Cache> + Send,
    ) -> PyResult<Self> {
        let py = store.py();
        let mut buffers = CallBuffers::new(py, runtime, Direction::Write)?;
        let describe = py.import("tutti_storage._pages")?.getattr("describe")?;
        let mut store_layers = Vec::new();
        let mut memory = CacheMemory {
            runtime: runtime.clone(),
            gpu: None,
            is_writable: true,
            storages: Vec::new(),
            tensors: Vec::new(),
            addresses: Vec::new(),
            _store: store.clone().unbind(),
        };
        for (number, layer) in layers.try_iter()?.enumerate() {
            let layer = layer?;
            let (bytes, blocks, page_bytes, stride_bytes): (Object<'_>, usize, usize, usize) =
                describe.call1((number, &layer))?.extract()?;
            let region = buffers.add(&bytes, &|| format!("layer {number}"))?;
            let empty = || invalid(py, format!("layer {number} is empty; leave it out"));
            let pages = Layer::new(region.memory.as_ref().ok_or_else(empty)?, blocks, page_bytes);
            store_layers.push(pages.strided(region.range.start, stride_bytes));
            memory.gpu = memory.gpu.or(region.gpu);
            memory.is_writable &= region.is_writable;
            memory.addresses.extend(region.addresses());
            if let Some(storage) = &region.storage {
                memory.tensors.push((number, Arc::new(layer.unbind())));
                if !memory.storages.iter().any(|known| known.is(storage)) {
                    memory.storages.push(storage.clone());
                }
            }
        }
        Ok(Self { cache: without_gil(py, || register(store_layers))?, memory: Arc::new(memory) })
    }

    fn submit<'py>(
        &self,
        (direction, submit): (Direction, Submit),
        keys: &Object<'py>,
        blocks: &Object<'py>,
        after_stream: bool,
    ) -> PyResult<Bound<'py, Transfer>> {
        guard_against_exit();
        let py = keys.py();
        let CacheMemory { runtime, gpu, storages, tensors, addresses, .. } = &*self.memory;
        for storage in storages {
            if storage.has_moved(py)? {
                let message =
                    "a layer's tensor has since been resized or shared; register it again";
                return Err(invalid(py, message));
            }
        }
        let (keys, blocks) = (convert::keys(keys)?, block_numbers(blocks)?);
        let stream = gpu.filter(|_| after_stream).map(|gpu| current_stream(py, runtime, gpu));
        let stream = stream.transpose()?;
        interrupt::wait_for_buffers(py, addresses)?;
        let filled = if direction == Direction::Read { tensors.clone() } else { Vec::new() };
        for (number, tensor) in &filled {
            check_fillable(tensor.bind(py), &|| format!("layer {number}"))?;
        }
        let filled = FilledTensors::start(py, filled)?;
        // `without_gil` could raise in a log handler, and so lose a transfer that has started.
        let transfer = py.detach(|| submit(&self.cache, &keys, &blocks, stream.as_ref()));
        let transfer = Arc::new(transfer.or_raise(py)?);
        let pending = Pending::new(Operation::Pages(transfer.clone()), direction, filled);
        Bound::new(py, PyClassInitializer::from(pending).add_subclass(Transfer(transfer)))
    }
}

fn block_numbers(blocks: &Object<'_>) -> PyResult<Vec<u32>> {
    let list = match blocks.getattr_opt(pyo3::intern!(blocks.py(), "tolist"))? {
        Some(to_list) => to_list.call0()?,
        None => blocks.clone(),
    };
    let wanted = "a list or an array of block numbers, from 0";
    list.extract().map_err(|_| wrong_type("`blocks`, or one of them,", blocks, wanted))
}

/// Cancels the transfer on Ctrl-C, so that the caller never gets back blocks that are still in use.
fn wait_or_cancel(transfer: &Bound<'_, Transfer>) -> PyResult<Vec<bool>> {
    let (py, inner) = (transfer.py(), &transfer.get().0);
    transfer.as_super().get().wait(py, None).inspect_err(|_| {
        inner.cancel();
        py.detach(|| inner.wait());
    })
}

#[pymethods]
impl PagedCache {
    /// Stores a block for each key, and waits. With `replace=False`, a present key is left alone.
    #[pyo3(signature = (keys, blocks, *, replace=true))]
    fn put(&self, keys: &Object<'_>, blocks: &Object<'_>, replace: bool) -> PyResult<Vec<bool>> {
        wait_or_cancel(&self.submit_put(keys, blocks, replace)?)
    }

    /// Fills a block for each key, and waits. `True` is a hit, whose bytes have been verified.
    fn get(&self, keys: &Object<'_>, blocks: &Object<'_>) -> PyResult<Vec<bool>> {
        wait_or_cancel(&self.submit_get(keys, blocks, false, true)?)
    }

    /// Starts a `put`, and never blocks.
    #[pyo3(signature = (keys, blocks, *, replace=true))]
    fn submit_put<'py>(
        &self,
        keys: &Object<'py>,
        blocks: &Object<'py>,
        replace: bool,
    ) -> PyResult<Bound<'py, Transfer>> {
        let submit = if replace { Cache::submit_put } else { Cache::submit_insert };
        self.submit((Direction::Write, submit), keys, blocks, true)
    }

    /// Starts a `get`. With `by_layer`, layers arrive in order, for `wait_for_layer`. On a GPU it
    /// starts after the work on torch's current stream, unless `after_stream` is false.
    #[pyo3(signature = (keys, blocks, *, by_layer=false, after_stream=true))]
    fn submit_get<'py>(
        &self,
        keys: &Object<'py>,
        blocks: &Object<'py>,
        by_layer: bool,
        after_stream: bool,
    ) -> PyResult<Bound<'py, Transfer>> {
        if !self.memory.is_writable {
            let message = "a layer is read-only; register ones that can be filled";
            return Err(invalid(keys.py(), message));
        }
        let submit = if by_layer { Cache::submit_get_by_layer } else { Cache::submit_get };
        self.submit((Direction::Read, submit), keys, blocks, after_stream)
    }

    /// The same cache, with its keys in another namespace of the store.
    fn in_namespace(&self, namespace: &str) -> Self {
        Self { cache: self.cache.in_namespace(namespace), memory: self.memory.clone() }
    }
}

#[pymethods]
impl Transfer {
    /// Waits for `layer` and those before it. Returns `False` if any key has missed or failed.
    #[pyo3(signature = (layer, timeout=None))]
    fn wait_for_layer(
        this: &Bound<'_, Self>,
        layer: usize,
        timeout: Option<f64>,
    ) -> PyResult<bool> {
        let (py, transfer) = (this.py(), &this.get().0);
        let waited =
            interrupt::wait(py, timeout, |time| match transfer.wait_for_layer(layer, time) {
                Err(error) if error.code() == tutti::Code::Timeout => Err(error),
                ended => Ok(ended),
            });
        let has_all = waited?.or_raise(py)?;
        this.as_super().get().filled.end_through_layer(py, layer).map(|()| has_all)
    }

    /// Ends the transfer as soon as no copy is touching the cache, even if a drive hangs.
    fn cancel(&self) {
        self.0.cancel();
    }

    /// The bytes that have been read or written so far.
    fn moved_bytes(&self) -> u64 {
        self.0.moved_bytes()
    }
}
