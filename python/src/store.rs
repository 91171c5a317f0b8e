//! The keyed store.

use std::ops::Bound as Edge;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::{PyRange, PyRangeMethods};
use tutti::{Code, Direction, StorageRuntime, Stream};
use tutti_store::{Options, Value};

use crate::blocking::{SIGNAL_DELAY, interruptible, sees_signals, start_and_wait};
use crate::convert::{self, OrRaise, byte_size, invalid, report, wrong_type};
use crate::detached::Detached;
use crate::exit::guard_thread;
use crate::lending::{Lending, Lent};
use crate::location::{Access, Location, typed_paths};
use crate::mailbox::{Mailbox, call};
use crate::paged::PagedCache;
use crate::pending::{Keys, Pending, hits};
use crate::region::Region;
use crate::runtime::{self, Runtime};
use crate::unfinished;

type Object<'py> = Bound<'py, PyAny>;

/// How long the main thread sleeps before it tries a full write queue again.
const FULL_QUEUE_DELAY: Duration = Duration::from_millis(1);

/// Values by key, checksummed, within a hard capacity. `location` is a directory, a list of
/// directories (striped), a YAML file or a `Runtime`. With no `capacity`, or with `read_only`, it must
/// exist already.
#[pyclass(frozen, weakref, module = "tutti_storage")]
pub(crate) struct Store(Detached<Arc<Open>>);

struct Open {
    store: tutti_store::Store,
    runtime: Arc<StorageRuntime>,
    owns_runtime: bool,
}

impl Open {
    fn on(runtime: Arc<StorageRuntime>, options: &Options) -> tutti::Result<Self> {
        let store = tutti_store::Store::open(runtime.clone(), options)?;
        Ok(Self { store, runtime, owns_runtime: false })
    }

    fn at(typed: &[PathBuf], access: Access, options: &Options) -> tutti::Result<Self> {
        let location = Location::parse(typed)?;
        if access != Access::Create {
            location.expect_contents()?;
        }
        let new = location.absent_directories();
        let open = Self::on(location.start(access)?, options).inspect_err(|error| {
            // A refused argument leaves nothing behind. Only an empty directory can be removed.
            if error.code() == Code::InvalidArgument {
                new.iter().for_each(|directory| drop(std::fs::remove_dir(directory)));
            }
        })?;
        Ok(Self { owns_runtime: true, ..open })
    }

    fn close(&self) -> tutti::Result<()> {
        match (self.store.close(), self.owns_runtime) {
            (closed, true) => closed.and(self.runtime.shutdown(Duration::MAX)),
            (closed, false) => closed,
        }
    }
}

impl Store {
    fn lend(
        &self,
        direction: Direction,
        keys: &Object<'_>,
        buffers: &Object<'_>,
    ) -> PyResult<(Vec<Vec<u8>>, Vec<Value>, Lent)> {
        let py = keys.py();
        // Otherwise the fault in a closed store would be laid on its runtime.
        let closed = |error| self.0.store.statistics().or_raise(py).err().unwrap_or(error);
        let mut lending = Lending::new(py, &self.0.runtime, direction)?;
        let (keys, values) = (convert::keys(keys)?, lending.values(buffers).map_err(closed)?);
        Ok((keys, values, lending.finish()?))
    }

    /// A put that Ctrl-C can end, both while the write queue is full and afterwards.
    fn put_interruptibly(
        &self,
        py: Python<'_>,
        keys: &[Vec<u8>],
        mut values: Vec<Value>,
        stream: Option<&Stream>,
    ) -> PyResult<Vec<tutti::Result<()>>> {
        let store = &self.0.store;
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
            // The caller may now change the buffers, so what is being written must never be a hit.
            let abandon = |_, _: &PyErr| drop(store.delete(keys));
            match start_and_wait(py, start, wait, abandon)? {
                Some(results) => return Ok(results),
                None => py.check_signals()?,
            }
        }
    }
}

fn part_range(parts: Option<&Object<'_>>) -> PyResult<(Edge<usize>, Edge<usize>)> {
    guard_thread();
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
    #[pyo3(signature = (location, capacity=None, *, read_only=false, namespace="", name="kv", scheme=None, write_queue=None))]
    fn new(
        location: &Object<'_>,
        capacity: Option<&Object<'_>>,
        read_only: bool,
        namespace: &str,
        name: &str,
        scheme: Option<&str>,
        write_queue: Option<&Object<'_>>,
    ) -> PyResult<Py<Self>> {
        let py = location.py();
        let capacity = capacity.map(|size| byte_size("capacity", size)).transpose()?;
        let access = match capacity {
            _ if read_only => Access::Read,
            Some(_) => Access::Create,
            None => Access::Write,
        };
        let options = capacity.map_or_else(Options::existing, Options::new);
        let mut options = options.read_only(read_only).namespace(namespace).name(name);
        if let Some(scheme) = scheme {
            options = options.scheme(scheme);
        }
        if let Some(size) = write_queue {
            options = options.write_queue_bytes(byte_size("write_queue", size)?);
        }
        let open = match location.cast::<Runtime>() {
            Ok(shared) => {
                let runtime = Arc::clone(&shared.get().0);
                interruptible(py, move || Open::on(runtime, &options))?
            }
            Err(_) => {
                let typed = typed_paths(location)?;
                Mailbox::open(py)?;
                interruptible(py, move || Open::at(&typed, access, &options))?
            }
        };
        let this = Py::new(py, Self(Detached::new(Arc::new(open))))?;
        py.import("tutti_storage._process")?.call_method1("flush_at_exit", (&this,))?;
        Ok(this)
    }

    /// Stores a value for each key, and waits. `False` is a failure, whose cause is logged.
    fn put(&self, py: Python<'_>, keys: &Object<'_>, buffers: &Object<'_>) -> PyResult<Vec<bool>> {
        let (keys, values, Lent { stream, .. }) = self.lend(Direction::Write, keys, buffers)?;
        let results = match stream.is_some() || sees_signals() {
            true => self.put_interruptibly(py, &keys, values, stream.as_ref())?,
            false => call(py, || self.0.store.put(&keys, values))?,
        };
        Ok(results.iter().map(Result::is_ok).collect())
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
        let (keys, values, lent) = self.lend(Direction::Read, keys, buffers)?;
        let (Open { store, runtime, .. }, Lent { stream, buffers, .. }) = (&**self.0, lent);
        if stream.is_none() && !sees_signals() {
            return hits(py, call(py, || store.get(&keys, values, parts))?);
        }
        let start = || match &stream {
            Some(stream) => store.submit_get_on(stream, &keys, values, parts),
            None => store.submit_get_inline(&keys, values, parts, SIGNAL_DELAY),
        };
        let abandon = |get: tutti_store::Pending<bool>, stop: &PyErr| {
            get.cancel_reads();
            unfinished::leave(py, stop, runtime, buffers, move || get.is_done());
        };
        hits(py, start_and_wait(py, start, tutti_store::Pending::wait_timeout, abandon)?)
    }

    /// Starts a `put`. With host memory it never blocks, and a full queue raises `BusyError`.
    fn submit_put(&self, keys: &Object<'_>, buffers: &Object<'_>) -> PyResult<Pending> {
        let py = keys.py();
        let (keys, values, Lent { stream, filled, .. }) =
            self.lend(Direction::Write, keys, buffers)?;
        let pending = call(py, || match stream {
            Some(stream) => self.0.store.submit_put_on(&stream, &keys, values),
            None => self.0.store.submit_put(&keys, values),
        })?;
        Ok(Pending::new(Keys::Put(pending), Direction::Write, filled))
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
        let (keys, values, Lent { stream, filled, .. }) =
            self.lend(Direction::Read, keys, buffers)?;
        let pending = call(py, || match stream {
            Some(stream) => self.0.store.submit_get_on(&stream, &keys, values, parts),
            None => self.0.store.submit_get(&keys, values, parts),
        })?;
        Ok(Pending::new(Keys::Get(pending), Direction::Read, filled))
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
        let open = Arc::clone(&self.0);
        interruptible(py, move || open.store.flush())
    }

    /// Registers a buffer once, for use in slices. `pin` promises that it stays on the same pages.
    #[pyo3(signature = (buffer, *, pin=false))]
    fn register(&self, buffer: &Object<'_>, pin: bool) -> PyResult<Region> {
        runtime::register(&self.0.runtime, buffer, pin)
    }

    /// Describes a paged cache, as an array or a tensor for each layer with a row for each block.
    fn register_pages(this: &Bound<'_, Self>, layers: &Object<'_>) -> PyResult<PagedCache> {
        let Open { store, runtime, .. } = &**this.get().0;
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
