//! `Runtime`: objects by URI, and batches of byte ranges.

use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyBytes, PyDict, PyMemoryView};
use tutti::{Capability, Direction, StorageRuntime};
use tutti_store::Location;

use crate::bucket;
use crate::call_buffers::{Prepared, register};
use crate::convert::{Object, OrRaise, byte_size, report, wrong_type};
use crate::gil::{DropWithoutGil, GilQueue, without_gil};
use crate::interrupt::{self, SIGNAL_POLL_INTERVAL, interruptible, is_main_thread, start_and_wait};
use crate::location::raw_paths;
use crate::maintenance::{choose_scheme, health_report, parse_task, run_with_progress};
use crate::pending::{Batch, first_failure, request_results};
use crate::region::Region;
use crate::requests::CallRequests;
use crate::target::Target;

/// Reads and writes objects. `location` is a directory, a list of them (striped), a YAML file, or
/// "s3://" for any bucket.
#[pyclass(frozen, module = "tutti_storage")]
pub(crate) struct Runtime(pub(crate) DropWithoutGil<Arc<StorageRuntime>>);

impl Runtime {
    fn submit(&self, direction: Direction, requests: &Object<'_>) -> PyResult<Batch> {
        let (call, Prepared { stream, filled, .. }) =
            CallRequests::parse(&self.0, direction, requests)?;
        let (py, requests) = (requests.py(), call.requests());
        let batch = without_gil(py, || match &stream {
            Some(stream) => self.0.submit_on(stream, &requests),
            None => self.0.submit(&requests),
        })?;
        let (is_submitted, regions) = (call.is_submitted(), call.into_regions().into());
        Ok(Batch { batch, is_submitted, regions, filled })
    }

    fn run(&self, direction: Direction, requests: &Object<'_>) -> PyResult<()> {
        let (call, Prepared { stream, destinations, .. }) =
            CallRequests::parse(&self.0, direction, requests)?;
        let (py, requests) = (requests.py(), call.requests());
        let start = || match &stream {
            Some(stream) => self.0.submit_on(stream, &requests),
            None => self.0.submit_inline(&requests, SIGNAL_POLL_INTERVAL),
        };
        let abandon = |batch: tutti::Batch, stop: &PyErr| {
            batch.cancel();
            let has_ended = move || batch.try_wait().is_some();
            interrupt::track_abandoned(py, stop, &self.0, destinations, has_ended);
        };
        let outcome = match stream.is_some() || is_main_thread() {
            true => start_and_wait(py, start, tutti::Batch::wait_timeout, abandon)?,
            false => without_gil(py, || self.0.run(&requests))?,
        };
        first_failure(request_results(&outcome, &call.is_submitted())).or_raise(py)
    }

    fn in_order<T: Send + 'static>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&StorageRuntime) -> tutti::Result<T> + Send + 'static,
    ) -> PyResult<T> {
        let runtime = Arc::clone(&self.0);
        interrupt::in_order(py, &self.0, move || work(&runtime))
    }
}

#[pymethods]
impl Runtime {
    #[pyo3(name = "_backends")]
    fn backends<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        report(py, &self.0.backends().collect::<Vec<_>>())
    }

    #[new]
    #[pyo3(signature = (location, *, read_only=false))]
    fn new(location: &Object<'_>, read_only: bool) -> PyResult<Self> {
        let (py, raw) = (location.py(), raw_paths(location)?);
        GilQueue::open(py)?;
        if let Some(spec) = bucket::spec(&raw, read_only).or_raise(py)? {
            let runtime = interruptible(py, move || StorageRuntime::new(&spec))?;
            return Ok(Self(DropWithoutGil::new(Arc::new(runtime))));
        }
        let start = move || match Location::parse(&raw)? {
            Location::Config(_) if read_only => Err(tutti::Code::InvalidArgument
                .error("`read_only` is for directories; set `provider.read_only` in the config")),
            location => location.start_runtime(read_only),
        };
        Ok(Self(DropWithoutGil::new(interruptible(py, start)?)))
    }

    /// Opens the object at `uri`, such as `file://NAME`.
    fn open(&self, py: Python<'_>, uri: String) -> PyResult<Target> {
        Ok(Target::new(self.in_order(py, move |runtime| runtime.open(&uri))?, &self.0))
    }

    /// Creates and opens an object of zeros.
    fn create(&self, py: Python<'_>, uri: String, size: &Object<'_>) -> PyResult<Target> {
        let size = byte_size("size", size)?;
        Ok(Target::new(self.in_order(py, move |runtime| runtime.create(&uri, size))?, &self.0))
    }

    /// The bytes of an object in a bucket, from `offset` to its end or for at most `length`.
    #[pyo3(signature = (uri, offset=None, length=None), text_signature = "($self, uri, offset=0, length=None)")]
    fn read_object(
        &self,
        py: Python<'_>,
        uri: String,
        offset: Option<&Object<'_>>,
        length: Option<&Object<'_>>,
    ) -> PyResult<Vec<u8>> {
        let offset = offset.map_or(Ok(0), |offset| byte_size("offset", offset))?;
        let length = length.map_or(Ok(u64::MAX), |length| byte_size("length", length))?;
        self.in_order(py, move |runtime| bucket::read(runtime, &uri, offset, length))
    }

    /// Stores a copy of `data` as an object in a bucket, atomically replacing any at `uri`.
    fn write_object(&self, py: Python<'_>, uri: String, data: &Object<'_>) -> PyResult<()> {
        let view = PyMemoryView::from(data);
        let view =
            view.map_err(|_| wrong_type("`data`", data, "bytes, a memoryview or an array"))?;
        let bytes = view.call_method0("tobytes")?.cast::<PyBytes>()?.as_bytes().to_vec();
        self.in_order(py, move |runtime| runtime.write_object(&uri, &bytes))
    }

    /// Removes an object's name. Targets that are open on it keep working, except in a bucket.
    fn remove(&self, py: Python<'_>, uri: String) -> PyResult<()> {
        self.in_order(py, move |runtime| runtime.remove(&uri))
    }

    /// Renames an object, atomically replacing any at `destination`.
    fn rename(&self, py: Python<'_>, source: String, destination: String) -> PyResult<()> {
        self.in_order(py, move |runtime| runtime.rename(&source, &destination))
    }

    /// The size of each object whose URI starts with `prefix`, by URI.
    fn list<'py>(&self, py: Python<'py>, prefix: String) -> PyResult<Bound<'py, PyDict>> {
        let objects = self.in_order(py, move |runtime| runtime.list(&prefix))?;
        objects.into_iter().map(|object| (object.uri, object.size)).into_py_dict(py)
    }

    /// Registers a buffer once, for use in slices. `pin` promises that it stays on the same pages.
    #[pyo3(signature = (buffer, *, pin=false))]
    fn register(&self, buffer: &Object<'_>, pin: bool) -> PyResult<Region> {
        register(&self.0, buffer, pin)
    }

    /// Fills the buffer of each `(target, offset, buffer)`, and waits.
    fn read(&self, requests: &Object<'_>) -> PyResult<()> {
        self.run(Direction::Read, requests)
    }

    /// Writes the buffer of each `(target, offset, buffer)`, and waits.
    fn write(&self, requests: &Object<'_>) -> PyResult<()> {
        self.run(Direction::Write, requests)
    }

    /// Starts a `read`.
    fn submit_read(&self, requests: &Object<'_>) -> PyResult<Batch> {
        self.submit(Direction::Read, requests)
    }

    /// Starts a `write`.
    fn submit_write(&self, requests: &Object<'_>) -> PyResult<Batch> {
        self.submit(Direction::Write, requests)
    }

    /// Each backend's counters, I/O engine and fallbacks.
    fn statistics<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        report(py, &self.0.statistics().or_raise(py)?)
    }

    /// Whether a backend with redundancy is `healthy`, and the `problem` of each of its `drives`.
    #[pyo3(signature = (*, scheme=None))]
    fn health<'py>(&self, py: Python<'py>, scheme: Option<String>) -> PyResult<Object<'py>> {
        let scheme = choose_scheme(&self.0, scheme, Capability::HEALTH).or_raise(py)?;
        let runtime = Arc::clone(&self.0);
        health_report(py, &interruptible(py, move || runtime.health(&scheme))?)
    }

    /// Runs the task "rebuild" or "scrub" on a backend with redundancy, as `Store.maintain` does.
    #[pyo3(
        signature = (task="rebuild", *, replace=None, progress=None, scheme=None),
        text_signature = "($self, task='rebuild', *, replace=(), progress=None, scheme=None)"
    )]
    fn maintain<'py>(
        &self,
        py: Python<'py>,
        task: &str,
        replace: Option<&Object<'py>>,
        progress: Option<&Object<'py>>,
        scheme: Option<String>,
    ) -> PyResult<Object<'py>> {
        let (runtime, task) = (Arc::clone(&self.0), parse_task(py, task, replace)?);
        let scheme = choose_scheme(&runtime, scheme, task.capability()).or_raise(py)?;
        run_with_progress(py, progress, move |on_step| runtime.maintain(&scheme, &task, on_step))
    }

    /// Waits for all I/O, and releases the drives. Close its stores first.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let runtime = Arc::clone(&self.0);
        interruptible(py, move || runtime.shutdown(Duration::MAX))
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_details))]
    fn __exit__(&self, py: Python<'_>, _details: &Object<'_>) -> PyResult<()> {
        self.close(py)
    }
}
