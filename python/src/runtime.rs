//! The runtime: objects by URI, and batches of byte ranges.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;
use tutti::{Direction, StorageRuntime};

use crate::convert::{OrRaise, byte_size, report};
use crate::detached::Detached;
use crate::lending::Lending;
use crate::location::Location;
use crate::mailbox::{Mailbox, call};
use crate::pending::Batch;
use crate::region::Region;
use crate::target::Target;
use crate::transfers::{self, Transfers};

/// Running backends, from a directory, a list of directories (striped) or a YAML file.
#[pyclass(frozen, module = "tutti_storage")]
pub(crate) struct Runtime(pub(crate) Detached<Arc<StorageRuntime>>);

pub(crate) fn start(location: &Bound<'_, PyAny>, read_only: bool) -> PyResult<Arc<StorageRuntime>> {
    let (py, location) = (location.py(), Location::new(location)?);
    Mailbox::open(py)?;
    call(py, || StorageRuntime::new(&location.spec(read_only)?)).map(Arc::new)
}

pub(crate) fn register(runtime: &StorageRuntime, buffer: &Bound<'_, PyAny>) -> PyResult<Region> {
    Lending::new(buffer.py(), runtime, Direction::Write)?.region(buffer, &|| "the buffer".into())
}

impl Runtime {
    fn submit(&self, direction: Direction, requests: &Bound<'_, PyAny>) -> PyResult<Batch> {
        let lent = Transfers::lend(&self.0, direction, requests)?;
        let (py, requests) = (requests.py(), lent.requests());
        let batch = call(py, || match &lent.stream {
            Some(stream) => self.0.submit_on(stream, &requests),
            None => self.0.submit(&requests),
        })?;
        Ok(Batch { batch, is_submitted: lent.is_submitted(), regions: lent.into_regions().into() })
    }

    /// Ctrl-C waits too, so that the caller never gets back a buffer that is still in use.
    fn run(&self, direction: Direction, requests: &Bound<'_, PyAny>) -> PyResult<()> {
        let lent = Transfers::lend(&self.0, direction, requests)?;
        let (py, requests) = (requests.py(), lent.requests());
        call(py, || {
            let outcome = match &lent.stream {
                Some(stream) => self.0.submit_on(stream, &requests)?.wait(),
                None => self.0.run(&requests)?,
            };
            transfers::first_failure(transfers::results(&outcome, &lent.is_submitted()))
        })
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
        Ok(Self(Detached::new(start(location, read_only)?)))
    }

    /// Opens an object.
    fn open(&self, py: Python<'_>, uri: &str) -> PyResult<Target> {
        Ok(Target::new(call(py, || self.0.open(uri))?, &self.0))
    }

    /// Creates and opens an object of zeros.
    fn create(&self, py: Python<'_>, uri: &str, size: &Bound<'_, PyAny>) -> PyResult<Target> {
        let size = byte_size("size", size)?;
        Ok(Target::new(call(py, || self.0.create(uri, size))?, &self.0))
    }

    /// Removes an object's name. Targets that are open on it keep working.
    fn remove(&self, py: Python<'_>, uri: &str) -> PyResult<()> {
        call(py, || self.0.remove(uri))
    }

    /// Renames an object, atomically replacing any at `destination`.
    fn rename(&self, py: Python<'_>, source: &str, destination: &str) -> PyResult<()> {
        call(py, || self.0.rename(source, destination))
    }

    /// The size of each object whose URI starts with `prefix`, by URI.
    fn list(&self, py: Python<'_>, prefix: &str) -> PyResult<BTreeMap<String, u64>> {
        let objects = call(py, || self.0.list(prefix))?;
        Ok(objects.into_iter().map(|object| (object.uri, object.size)).collect())
    }

    /// Registers a buffer once, for use in slices.
    fn register(&self, buffer: &Bound<'_, PyAny>) -> PyResult<Region> {
        register(&self.0, buffer)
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
        call(py, || self.0.shutdown(Duration::MAX))
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_details))]
    fn __exit__(&self, py: Python<'_>, _details: &Bound<'_, PyAny>) -> PyResult<()> {
        self.close(py)
    }
}
