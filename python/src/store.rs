//! The keyed store.

use std::ops::Bound as Edge;
use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::{PyRange, PyRangeMethods};
use tutti::{Direction, StorageRuntime, Stream};
use tutti_store::{Options, Value};

use crate::convert::{self, OrRaise, byte_size, invalid, report, wrong_type};
use crate::detached::Detached;
use crate::lending::Lending;
use crate::mailbox::call;
use crate::paged::PagedCache;
use crate::pending::{Keys, Pending, bools};
use crate::region::Region;
use crate::runtime::{self, Runtime};

type Object<'py> = Bound<'py, PyAny>;

/// Values by key, checksummed, within a hard capacity. `location` is a directory, a list of
/// directories (striped), a YAML file or a `Runtime`.
#[pyclass(frozen, weakref, module = "tutti_storage")]
pub(crate) struct Store(Detached<Open>);

struct Open {
    store: tutti_store::Store,
    runtime: Arc<StorageRuntime>,
    owns_runtime: bool,
}

/// The arguments of a put or a get.
struct Call {
    keys: Vec<Vec<u8>>,
    values: Vec<Value>,
    stream: Option<Stream>,
}

impl Store {
    fn lend(
        &self,
        direction: Direction,
        keys: &Object<'_>,
        buffers: &Object<'_>,
    ) -> PyResult<Call> {
        let py = keys.py();
        // Otherwise the fault in a closed store would be laid on its runtime.
        let closed = |error| self.0.store.statistics().or_raise(py).err().unwrap_or(error);
        let mut lending = Lending::new(py, &self.0.runtime, direction)?;
        let (keys, values) = (convert::keys(keys)?, lending.values(buffers).map_err(closed)?);
        Ok(Call { keys, values, stream: lending.stream()? })
    }
}

fn part_range(parts: Option<&Object<'_>>) -> PyResult<(Edge<usize>, Edge<usize>)> {
    let Some(parts) = parts else { return Ok((Edge::Unbounded, Edge::Unbounded)) };
    let (start, stop, step) = match parts.cast::<PyRange>() {
        Ok(range) => (range.start()?, range.stop()?, range.step()?),
        Err(_) => {
            let part = parts.extract::<isize>();
            let part =
                part.map_err(|_| wrong_type("`parts`", parts, "a part's number or a range"))?;
            (part, part.saturating_add(1), 1)
        }
    };
    if start < 0 || start >= stop || step != 1 {
        let fault = format!("`parts` cannot be {parts}; pass one or more parts in a row, from 0");
        return Err(invalid(parts.py(), fault));
    }
    Ok((Edge::Included(start as usize), Edge::Excluded(stop as usize)))
}

#[pymethods]
impl Store {
    #[new]
    #[pyo3(signature = (location, capacity, *, namespace="", name="kv", scheme=None, write_queue=None))]
    fn new(
        location: &Object<'_>,
        capacity: &Object<'_>,
        namespace: &str,
        name: &str,
        scheme: Option<&str>,
        write_queue: Option<&Object<'_>>,
    ) -> PyResult<Py<Self>> {
        let py = location.py();
        let mut options =
            Options::new(byte_size("capacity", capacity)?).namespace(namespace).name(name);
        if let Some(scheme) = scheme {
            options = options.scheme(scheme);
        }
        if let Some(size) = write_queue {
            options = options.write_queue_bytes(byte_size("write_queue", size)?);
        }
        let (runtime, owns_runtime) = match location.cast::<Runtime>() {
            Ok(shared) => (Arc::clone(&shared.get().0), false),
            Err(_) => (runtime::start(location, false)?, true),
        };
        let store = call(py, || tutti_store::Store::open(runtime.clone(), &options))?;
        let this = Py::new(py, Self(Detached::new(Open { store, runtime, owns_runtime })))?;
        py.import("tutti_storage._process")?.call_method1("flush_at_exit", (&this,))?;
        Ok(this)
    }

    /// Stores a value for each key, and waits. `False` is a failure, whose cause is logged.
    fn put(&self, py: Python<'_>, keys: &Object<'_>, buffers: &Object<'_>) -> PyResult<Vec<bool>> {
        let Call { keys, values, stream } = self.lend(Direction::Write, keys, buffers)?;
        let results = call(py, || match stream {
            Some(stream) => Ok(self.0.store.submit_put_on(&stream, &keys, values)?.wait()),
            None => self.0.store.put(&keys, values),
        })?;
        bools(py, results.into_iter().map(|result| result.map(|()| true)).collect())
    }

    /// Fills each key's buffers, with all its parts or with `parts`, and waits. `True` is a hit,
    /// whose bytes have been verified.
    #[pyo3(signature = (keys, buffers, *, parts=None))]
    fn get(
        &self,
        keys: &Object<'_>,
        buffers: &Object<'_>,
        parts: Option<&Object<'_>>,
    ) -> PyResult<Vec<bool>> {
        let (py, parts) = (keys.py(), part_range(parts)?);
        let Call { keys, values, stream } = self.lend(Direction::Read, keys, buffers)?;
        let results = call(py, || match stream {
            Some(stream) => Ok(self.0.store.submit_get_on(&stream, &keys, values, parts)?.wait()),
            None => self.0.store.get(&keys, values, parts),
        })?;
        bools(py, results)
    }

    /// Starts a `put`. With host memory it never blocks, and a full queue raises `BusyError`.
    fn submit_put(&self, keys: &Object<'_>, buffers: &Object<'_>) -> PyResult<Pending> {
        let py = keys.py();
        let Call { keys, values, stream } = self.lend(Direction::Write, keys, buffers)?;
        let pending = call(py, || match stream {
            Some(stream) => self.0.store.submit_put_on(&stream, &keys, values),
            None => self.0.store.submit_put(&keys, values),
        })?;
        Ok(Pending(Keys::Put(pending)))
    }

    /// Starts a `get`.
    #[pyo3(signature = (keys, buffers, *, parts=None))]
    fn submit_get(
        &self,
        keys: &Object<'_>,
        buffers: &Object<'_>,
        parts: Option<&Object<'_>>,
    ) -> PyResult<Pending> {
        let (py, parts) = (keys.py(), part_range(parts)?);
        let Call { keys, values, stream } = self.lend(Direction::Read, keys, buffers)?;
        let pending = call(py, || match stream {
            Some(stream) => self.0.store.submit_get_on(&stream, &keys, values, parts),
            None => self.0.store.submit_get(&keys, values, parts),
        })?;
        Ok(Pending(Keys::Get(pending)))
    }

    /// Whether each key is present. It does no I/O, so a get may still find the value damaged.
    fn contains(&self, keys: &Object<'_>) -> PyResult<Vec<bool>> {
        self.0.store.contains(&convert::keys(keys)?).or_raise(keys.py())
    }

    /// For each key, the size in bytes of each of its parts, or `None`. It does no I/O.
    fn part_sizes(&self, keys: &Object<'_>) -> PyResult<Vec<Option<Vec<u64>>>> {
        self.0.store.part_sizes(&convert::keys(keys)?).or_raise(keys.py())
    }

    /// Makes keys absent, and says whether each was present. It does no I/O.
    fn delete(&self, keys: &Object<'_>) -> PyResult<Vec<bool>> {
        self.0.store.delete(&convert::keys(keys)?).or_raise(keys.py())
    }

    /// Waits for the puts so far, and makes them and all deletes survive a power cut.
    fn flush(&self, py: Python<'_>) -> PyResult<()> {
        call(py, || self.0.store.flush())
    }

    /// Registers a buffer once, for use in slices.
    fn register(&self, buffer: &Object<'_>) -> PyResult<Region> {
        runtime::register(&self.0.runtime, buffer)
    }

    /// Describes a paged cache, as an array or a tensor for each layer with a row for each block.
    fn register_pages(this: &Bound<'_, Self>, layers: &Object<'_>) -> PyResult<PagedCache> {
        let Open { store, runtime, .. } = &*this.get().0;
        PagedCache::new(this.as_any(), runtime, layers, |layers| store.register_pages(layers))
    }

    /// Its state, and its counts since it was opened.
    fn statistics<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        report(py, &self.0.store.statistics().or_raise(py)?)
    }

    /// `statistics` in Prometheus's text format.
    fn prometheus(&self, py: Python<'_>) -> PyResult<String> {
        self.0.store.prometheus().or_raise(py)
    }

    /// Waits for all I/O, flushes, and lets others open the store. A second call does nothing.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let Open { store, runtime, owns_runtime } = &*self.0;
        call(py, || match (store.close(), owns_runtime) {
            (closed, true) => closed.and(runtime.shutdown(Duration::MAX)),
            (closed, false) => closed,
        })
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_details))]
    fn __exit__(&self, py: Python<'_>, _details: &Object<'_>) -> PyResult<()> {
        self.close(py)
    }
}
