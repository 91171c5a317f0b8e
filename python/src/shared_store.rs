//! The store that a server's processes share. Only the package's own adapters use it.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use tutti::StorageRuntime;

use crate::convert::{self, Object, report};
use crate::gil::{DropWithoutGil, without_gil};
use crate::interrupt::interruptible;
use crate::paged::PagedCache;
use crate::runtime::Runtime;
use crate::store::{options, with_ttl};

/// A store for paged caches that any number of processes open at once.
#[pyclass(frozen, module = "tutti_storage._native")]
pub(crate) struct SharedStore {
    store: DropWithoutGil<tutti_store::Store>,
    runtime: DropWithoutGil<Arc<StorageRuntime>>,
}

/// Looks up keys in a `SharedStore` through its socket, for a process that moves no bytes.
#[pyclass(frozen, module = "tutti_storage._native")]
pub(crate) struct Lookups(tutti_store::Lookups);

/// Keeps keys from being evicted while it lives.
#[pyclass(frozen, module = "tutti_storage._native")]
pub(crate) struct Pin {
    _pin: Mutex<tutti_store::Pin>,
}

#[pymethods]
impl SharedStore {
    #[new]
    #[pyo3(signature = (runtime, capacity, name, scheme, may_resize, read_only, *, ttl=None, admission_gate=false))]
    #[expect(clippy::too_many_arguments, reason = "Python passes the last ones by keyword")]
    fn new(
        runtime: &Bound<'_, Runtime>,
        capacity: Option<u64>,
        name: &str,
        scheme: Option<&str>,
        may_resize: bool,
        read_only: bool,
        ttl: Option<&Object<'_>>,
        admission_gate: bool,
    ) -> PyResult<Self> {
        let (py, runtime) = (runtime.py(), Arc::clone(&runtime.get().0));
        let options = options(capacity, name, scheme).read_only(read_only);
        let options = with_ttl(options, ttl)?.admission_gate(admission_gate);
        let for_store = runtime.clone();
        let open = move || {
            tutti_store::Store::open(for_store, &options.keep_capacity(!may_resize).serve_lookups())
        };
        let store = DropWithoutGil::new(interruptible(py, open)?);
        Ok(Self { store, runtime: DropWithoutGil::new(runtime) })
    }

    #[staticmethod]
    fn can_share(runtime: &Bound<'_, Runtime>, name: &str, scheme: Option<&str>) -> PyResult<bool> {
        let (py, runtime) = (runtime.py(), Arc::clone(&runtime.get().0));
        let options = options(None, name, scheme).read_only(true);
        without_gil(py, || tutti_store::Store::can_share(&runtime, &options))
    }

    #[getter]
    fn id(&self) -> Option<String> {
        self.store.id()
    }

    #[getter]
    fn addresses(&self) -> Vec<&OsStr> {
        self.store.addresses().iter().map(|path| path.as_os_str()).collect()
    }

    fn register_pages(this: &Bound<'_, Self>, layers: &Object<'_>) -> PyResult<PagedCache> {
        let Self { store, runtime } = this.get();
        PagedCache::new(this.as_any(), runtime, layers, |layers| store.register_pages(layers))
    }

    fn delete(&self, namespace: String, keys: &Object<'_>) -> PyResult<()> {
        let (py, keys) = (keys.py(), convert::keys(keys)?);
        without_gil(py, || self.store.delete_in(&namespace, &keys).map(drop))
    }

    fn clear(&self, py: Python<'_>, namespace: String) -> PyResult<()> {
        without_gil(py, || self.store.forget(&namespace))
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        without_gil(py, || self.store.close())
    }
}

#[pymethods]
impl Lookups {
    #[new]
    fn new(py: Python<'_>, addresses: Vec<PathBuf>, timeout: f64) -> PyResult<Self> {
        let timeout = convert::timeout(py, Some(timeout))?;
        let attach = move || tutti_store::Lookups::attach(addresses, timeout);
        interruptible(py, attach).map(Self)
    }

    #[getter]
    fn id(&self) -> Option<String> {
        self.0.id()
    }

    fn contains(&self, namespace: String, keys: &Object<'_>) -> PyResult<Vec<bool>> {
        let (py, keys) = (keys.py(), convert::keys(keys)?);
        without_gil(py, || self.0.contains(&namespace, &keys))
    }

    fn touch(
        &self,
        namespace: String,
        keys: &Object<'_>,
        pin: bool,
    ) -> PyResult<(Vec<bool>, Option<Pin>)> {
        let (py, keys) = (keys.py(), convert::keys(keys)?);
        let (present, pin) = without_gil(py, || self.0.touch(&namespace, &keys, pin))?;
        Ok((present, pin.map(|pin| Pin { _pin: pin.into() })))
    }

    fn statistics<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        report(py, &without_gil(py, || self.0.statistics())?)
    }
}
