//! `Store`: values by key.

use std::ops::Bound as Edge;
use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::{PyRange, PyRangeMethods};
use tutti::{Code, Direction, Stream};
use tutti_store::{Location, Options, Value};

use crate::call_buffers::{self, CallBuffers, Prepared};
use crate::convert::{self, Object, OrRaise, byte_size, invalid, report, wrong_type};
use crate::exit::guard_against_exit;
use crate::gil::{DropWithoutGil, GilQueue, without_gil};
use crate::interrupt::{self, SIGNAL_POLL_INTERVAL, interruptible, is_main_thread, start_and_wait};
use crate::location::raw_paths;
use crate::paged::PagedCache;
use crate::pending::{Operation, Pending, hits};
use crate::region::Region;
use crate::runtime::Runtime;

/// How long the main thread sleeps before it tries a full write queue again.
const FULL_QUEUE_DELAY: Duration = Duration::from_millis(1);

/// A checksummed key-value store with a hard capacity. `location` is a directory, a list of them
/// (one for each drive), a YAML file or a `Runtime`. With `read_only` or no `capacity`, the store must exist.
#[pyclass(frozen, weakref, module = "tutti_storage")]
pub(crate) struct Store(DropWithoutGil<Arc<tutti_store::Store>>);

impl Store {
    fn prepare(
        &self,
        direction: Direction,
        keys: &Object<'_>,
        buffers: &Object<'_>,
    ) -> PyResult<(Vec<Vec<u8>>, Vec<Value>, Prepared)> {
        let py = keys.py();
        // A closed store's runtime refuses to register buffers. Report the store's error instead.
        let closed = |error| self.0.statistics().or_raise(py).err().unwrap_or(error);
        let mut call = CallBuffers::new(py, self.0.runtime(), direction)?;
        let (keys, values) = (convert::keys(keys)?, call.add_values(buffers).map_err(closed)?);
        Ok((keys, values, call.finish()?))
    }

    /// A put that Ctrl-C can end, both while the write queue is full and afterwards.
    fn put_interruptibly(
        &self,
        py: Python<'_>,
        keys: &[Vec<u8>],
        mut values: Vec<Value>,
        stream: Option<&Stream>,
    ) -> PyResult<Vec<tutti::Result<()>>> {
        let store = &**self.0;
        loop {
            let start = || {
                let started = match stream {
                    Some(stream) => store.submit_put_on(stream, keys, values.clone()),
                    None => store.submit_put(keys, values.clone()),
                };
                match started {
                    Err(error) if error.code() == Code::Busy && stream.is_none() => {
                        std::thread::sleep(FULL_QUEUE_DELAY);
                        Ok(None)
                    }
                    started => {
                        values.clear();
                        started.map(Some)
                    }
                }
            };
            let wait = |put: &Option<tutti_store::Pending<()>>, time| {
                put.as_ref().map(|put| put.wait_timeout(time)).transpose()
            };
            // The caller may change the buffers after Ctrl-C, so the values must never be found.
            let abandon = |_, _: &PyErr| drop(store.delete(keys));
            match start_and_wait(py, start, wait, abandon)? {
                Some(results) => return Ok(results),
                None => py.check_signals()?,
            }
        }
    }
}

pub(crate) fn options(capacity: Option<u64>, name: &str, scheme: Option<&str>) -> Options {
    let options = capacity.map_or_else(Options::existing, Options::new);
    scheme.into_iter().fold(options.name(name), Options::scheme)
}

pub(crate) fn with_ttl(options: Options, ttl: Option<&Object<'_>>) -> PyResult<Options> {
    let ttl = ttl.map(|ttl| convert::ttl("`ttl`", ttl)).transpose()?;
    Ok(ttl.into_iter().fold(options, Options::ttl))
}

fn part_range(parts: Option<&Object<'_>>) -> PyResult<(Edge<usize>, Edge<usize>)> {
    guard_against_exit();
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
        let message = format!("`parts` cannot be {parts}; pass one or more parts in a row, from 0");
        return Err(invalid(parts.py(), message));
    }
    Ok((Edge::Included(start as usize), Edge::Excluded(stop as usize)))
}

#[pymethods]
impl Store {
    #[new]
    #[pyo3(signature = (location, capacity=None, *, read_only=false, namespace="", name="kv", scheme=None, write_queue=None, ttl=None, admission_gate=false))]
    #[expect(clippy::too_many_arguments, reason = "Python passes them by keyword")]
    fn new(
        location: &Object<'_>,
        capacity: Option<&Object<'_>>,
        read_only: bool,
        namespace: &str,
        name: &str,
        scheme: Option<&str>,
        write_queue: Option<&Object<'_>>,
        ttl: Option<&Object<'_>>,
        admission_gate: bool,
    ) -> PyResult<Py<Self>> {
        let py = location.py();
        let capacity = capacity.map(|size| byte_size("capacity", size)).transpose()?;
        let options = options(capacity, name, scheme).read_only(read_only).namespace(namespace);
        let mut options = with_ttl(options, ttl)?.admission_gate(admission_gate);
        if let Some(size) = write_queue {
            options = options.write_queue_bytes(byte_size("write_queue", size)?);
        }
        let open = match location.cast::<Runtime>() {
            Ok(shared) => {
                let runtime = Arc::clone(&shared.get().0);
                interruptible(py, move || tutti_store::Store::open(runtime, &options))?
            }
            Err(_) => {
                let raw = raw_paths(location)?;
                GilQueue::open(py)?;
                interruptible(py, move || {
                    tutti_store::Store::open_at(&Location::parse(&raw)?, &options)
                })?
            }
        };
        let this = Py::new(py, Self(DropWithoutGil::new(Arc::new(open))))?;
        py.import("tutti_storage._process")?.call_method1("flush_at_exit", (&this,))?;
        Ok(this)
    }

    /// Stores a value for each key, and waits. `False` marks a key that failed, and is logged.
    fn put(&self, py: Python<'_>, keys: &Object<'_>, buffers: &Object<'_>) -> PyResult<Vec<bool>> {
        let (keys, values, Prepared { stream, .. }) =
            self.prepare(Direction::Write, keys, buffers)?;
        let results = match stream.is_some() || is_main_thread() {
            true => self.put_interruptibly(py, &keys, values, stream.as_ref())?,
            false => without_gil(py, || self.0.put(&keys, values))?,
        };
        Ok(results.iter().map(Result::is_ok).collect())
    }

    /// Reads each key's value, or only its `parts`, into its buffers, and waits. Returns whether
    /// each key hit. A hit's bytes have been verified.
    #[pyo3(signature = (keys, buffers, *, parts=None))]
    fn get(
        &self,
        keys: &Object<'_>,
        buffers: &Object<'_>,
        parts: Option<&Object<'_>>,
    ) -> PyResult<Vec<bool>> {
        let (py, parts) = (keys.py(), part_range(parts)?);
        let (keys, values, Prepared { stream, destinations, .. }) =
            self.prepare(Direction::Read, keys, buffers)?;
        let (store, runtime) = (&**self.0, self.0.runtime());
        if stream.is_none() && !is_main_thread() {
            return hits(py, without_gil(py, || store.get(&keys, values, parts))?);
        }
        let start = || match &stream {
            Some(stream) => store.submit_get_on(stream, &keys, values, parts),
            None => store.submit_get_inline(&keys, values, parts, SIGNAL_POLL_INTERVAL),
        };
        let abandon = |get: tutti_store::Pending<bool>, stop: &PyErr| {
            get.cancel_reads();
            interrupt::track_abandoned(py, stop, runtime, destinations, move || get.is_done());
        };
        hits(py, start_and_wait(py, start, tutti_store::Pending::wait_timeout, abandon)?)
    }

    /// Starts a `put`. With host memory it never blocks, and a full queue raises `BusyError`.
    fn submit_put(&self, keys: &Object<'_>, buffers: &Object<'_>) -> PyResult<Pending> {
        let py = keys.py();
        let (keys, values, Prepared { stream, filled, .. }) =
            self.prepare(Direction::Write, keys, buffers)?;
        let pending = without_gil(py, || match stream {
            Some(stream) => self.0.submit_put_on(&stream, &keys, values),
            None => self.0.submit_put(&keys, values),
        })?;
        Ok(Pending::new(Operation::Put(pending), Direction::Write, filled))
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
        let (keys, values, Prepared { stream, filled, .. }) =
            self.prepare(Direction::Read, keys, buffers)?;
        let pending = without_gil(py, || match stream {
            Some(stream) => self.0.submit_get_on(&stream, &keys, values, parts),
            None => self.0.submit_get(&keys, values, parts),
        })?;
        Ok(Pending::new(Operation::Get(pending), Direction::Read, filled))
    }

    /// Whether each key is present. It does no I/O, so a get may still find the value damaged.
    fn contains(&self, keys: &Object<'_>) -> PyResult<Vec<bool>> {
        self.0.contains(&convert::keys(keys)?).or_raise(keys.py())
    }

    /// For each key, the size in bytes of each of its parts, or `None`. It does no I/O.
    fn part_sizes(&self, keys: &Object<'_>) -> PyResult<Vec<Option<Vec<u64>>>> {
        self.0.part_sizes(&convert::keys(keys)?).or_raise(keys.py())
    }

    /// Deletes keys, and returns whether each was present. It does no I/O.
    fn delete(&self, keys: &Object<'_>) -> PyResult<Vec<bool>> {
        self.0.delete(&convert::keys(keys)?).or_raise(keys.py())
    }

    /// Waits for the puts so far, and makes them and all deletes survive a power cut.
    fn flush(&self, py: Python<'_>) -> PyResult<()> {
        let open = Arc::clone(&self.0);
        interruptible(py, move || open.flush())
    }

    /// Registers a buffer once, for use in slices. `pin` promises that it stays on the same pages.
    #[pyo3(signature = (buffer, *, pin=false))]
    fn register(&self, buffer: &Object<'_>, pin: bool) -> PyResult<Region> {
        call_buffers::register(self.0.runtime(), buffer, pin)
    }

    /// Registers a paged cache. Each layer is an array or a tensor with a row for each block.
    fn register_pages(this: &Bound<'_, Self>, layers: &Object<'_>) -> PyResult<PagedCache> {
        let (store, runtime) = (&**this.get().0, this.get().0.runtime());
        PagedCache::new(this.as_any(), runtime, layers, |layers| store.register_pages(layers))
    }

    /// The store's state, and its counters since it was opened.
    fn statistics<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        report(py, &self.0.statistics().or_raise(py)?)
    }

    /// `statistics` in Prometheus's text format.
    fn prometheus(&self, py: Python<'_>) -> PyResult<String> {
        self.0.prometheus().or_raise(py)
    }

    /// Waits for all I/O, flushes, and lets others open the store. A second call does nothing.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let open = Arc::clone(&self.0);
        interruptible(py, move || open.close())
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_details))]
    fn __exit__(&self, py: Python<'_>, _details: &Object<'_>) -> PyResult<()> {
        self.close(py)
    }
}
