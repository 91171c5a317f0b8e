//! The runtime: objects by URI, and batches of byte ranges.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;
use tutti::{Direction, StorageRuntime};

use crate::blocking::{SIGNAL_DELAY, in_order, interruptible, sees_signals, start_and_wait};
use crate::convert::{OrRaise, byte_size, invalid, report};
use crate::detached::Detached;
use crate::lending::{Lending, Lent};
use crate::location::{Access, Location, typed_paths};
use crate::mailbox::{Mailbox, call};
use crate::pending::Batch;
use crate::region::Region;
use crate::target::Target;
use crate::transfers::{self, Transfers};
use crate::unfinished;

/// Running backends, from a directory, a list of directories (striped) or a YAML file.
#[pyclass(frozen, module = "tutti_storage")]
pub(crate) struct Runtime(pub(crate) Detached<Arc<StorageRuntime>>);

pub(crate) fn register(
    runtime: &StorageRuntime,
    buffer: &Bound<'_, PyAny>,
    pin: bool,
) -> PyResult<Region> {
    if pin && buffer.is_instance_of::<Region>() {
        return Err(invalid(buffer.py(), "a Region is registered already; pin its buffer"));
    }
    let mut lending = Lending::new(buffer.py(), runtime, Direction::Write)?;
    lending.pin = pin;
    lending.region(buffer, &|| "the buffer".into())
}

impl Runtime {
    fn submit(&self, direction: Direction, requests: &Bound<'_, PyAny>) -> PyResult<Batch> {
        let (lent, Lent { stream, filled, .. }) = Transfers::lend(&self.0, direction, requests)?;
        let (py, requests) = (requests.py(), lent.requests());
        let batch = call(py, || match &stream {
            Some(stream) => self.0.submit_on(stream, &requests),
            None => self.0.submit(&requests),
        })?;
        let (is_submitted, regions) = (lent.is_submitted(), lent.into_regions().into());
        Ok(Batch { batch, is_submitted, regions, filled })
    }

    fn run(&self, direction: Direction, requests: &Bound<'_, PyAny>) -> PyResult<()> {
        let (lent, Lent { stream, buffers, .. }) = Transfers::lend(&self.0, direction, requests)?;
        let (py, requests) = (requests.py(), lent.requests());
        let start = || match &stream {
            Some(stream) => self.0.submit_on(stream, &requests),
            None => self.0.submit_inline(&requests, SIGNAL_DELAY),
        };
        let abandon = |batch: tutti::Batch, stop: &PyErr| {
            batch.cancel();
            unfinished::leave(py, stop, &self.0, buffers, move || batch.try_wait().is_some());
        };
        let outcome = match stream.is_some() || sees_signals() {
            true => start_and_wait(py, start, tutti::Batch::wait_timeout, abandon)?,
            false => call(py, || self.0.run(&requests))?,
        };
        transfers::first_failure(transfers::results(&outcome, &lent.is_submitted())).or_raise(py)
    }

    fn in_order<T: Send + 'static>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&StorageRuntime) -> tutti::Result<T> + Send + 'static,
    ) -> PyResult<T> {
        let runtime = Arc::clone(&self.0);
        in_order(py, &self.0, move || work(&runtime))
    }
}

#[pymethods]
impl Runtime {
    #[pyo3(name = "_backends")]
    fn backends<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        report(py, &self.0.backends().collect::<Vec<_>>())
    }

    #[new]
    #[pyo3(signature = (location, *, read_only=false))]
    fn new(location: &Bound<'_, PyAny>, read_only: bool) -> PyResult<Self> {
        let (py, typed) = (location.py(), typed_paths(location)?);
        Mailbox::open(py)?;
        let start = move || match Location::parse(&typed)? {
            Location::Config(_) if read_only => Err(tutti::Code::InvalidArgument
                .error("`read_only` is for directories; set `provider.read_only` in the config")),
            location => location.start(if read_only { Access::Read } else { Access::Create }),
        };
        Ok(Self(Detached::new(interruptible(py, start)?)))
    }

    /// Opens an object.
    fn open(&self, py: Python<'_>, uri: String) -> PyResult<Target> {
        Ok(Target::new(self.in_order(py, move |runtime| runtime.open(&uri))?, &self.0))
    }

    /// Creates and opens an object of zeros.
    fn create(&self, py: Python<'_>, uri: String, size: &Bound<'_, PyAny>) -> PyResult<Target> {
        let size = byte_size("size", size)?;
        Ok(Target::new(self.in_order(py, move |runtime| runtime.create(&uri, size))?, &self.0))
    }

    /// Removes an object's name. Targets that are open on it keep working.
    fn remove(&self, py: Python<'_>, uri: String) -> PyResult<()> {
        self.in_order(py, move |runtime| runtime.remove(&uri))
    }

    /// Renames an object, atomically replacing any at `destination`.
    fn rename(&self, py: Python<'_>, source: String, destination: String) -> PyResult<()> {
        self.in_order(py, move |runtime| runtime.rename(&source, &destination))
    }

    /// The size of each object whose URI starts with `prefix`, by URI.
    fn list(&self, py: Python<'_>, prefix: String) -> PyResult<BTreeMap<String, u64>> {
        let objects = self.in_order(py, move |runtime| runtime.list(&prefix))?;
        Ok(objects.into_iter().map(|object| (object.uri, object.size)).collect())
    }

    /// Registers a buffer once, for use in slices. `pin` promises that it stays on the same pages.
    #[pyo3(signature = (buffer, *, pin=false))]
    fn register(&self, buffer: &Bound<'_, PyAny>, pin: bool) -> PyResult<Region> {
        register(&self.0, buffer, pin)
    }

    /// Fills the buffer of each `(target, offset, buffer)`, and waits.
    fn read(&self, requests: &Bound<'_, PyAny>) -> PyResult<()> {
        self.run(Direction::Read, requests)
    }

    /// Stores the buffer of each `(target, offset, buffer)`, and waits.
    fn write(&self, requests: &Bound<'_, PyAny>) -> PyResult<()> {
        self.run(Direction::Write, requests)
    }

    /// Starts a `read`.
    fn submit_read(&self, requests: &Bound<'_, PyAny>) -> PyResult<Batch> {
        self.submit(Direction::Read, requests)
    }

    /// Starts a `write`.
    fn submit_write(&self, requests: &Bound<'_, PyAny>) -> PyResult<Batch> {
        self.submit(Direction::Write, requests)
    }

    /// Each backend's counts, engine and fallbacks.
    fn statistics<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        report(py, &self.0.statistics().or_raise(py)?)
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
    fn __exit__(&self, py: Python<'_>, _details: &Bound<'_, PyAny>) -> PyResult<()> {
        self.close(py)
    }
}
