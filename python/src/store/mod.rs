//! `Store`: values by key. This file has its Python methods, which `open.rs` and `values.rs` serve.

pub(crate) mod listing;
mod open;
mod values;

use std::ffi::OsStr;
use std::sync::Arc;

use open::{MissingDirectory, open, options, with_remote};
use pyo3::prelude::*;

use crate::call_buffers;
use crate::convert::{self, Object, byte_size, report};
use crate::gil::{DropWithoutGil, without_gil};
use crate::interrupt::{in_order, interruptible};
use crate::maintenance::{health_report, parse_task, run_with_progress};
use crate::paged::PagedCache;
use crate::pending::Pending;
use crate::region::Region;
use crate::runtime::Runtime;

/// A checksummed key-value store with a hard capacity, which any number of processes may share.
/// `location` is a directory, a list of them (one for each drive), a YAML file or a `Runtime`. With
/// `read_only` or no `capacity`, the store must exist. `remote` is a bucket that other nodes share.
#[pyclass(frozen, weakref, module = "tutti_storage")]
pub(crate) struct Store(DropWithoutGil<Arc<tutti_store::Store>>);

impl Store {
    fn interruptible<T: Send + 'static>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&tutti_store::Store) -> tutti::Result<T> + Send + 'static,
    ) -> PyResult<T> {
        let store = Arc::clone(&self.0);
        interruptible(py, move || work(&store))
    }
}

#[pymethods]
impl Store {
    #[new]
    #[pyo3(signature = (location, capacity=None, *, read_only=false, namespace="", name="kv", scheme=None, write_queue=None, ttl=None, admission_gate=false, remote=None, remote_ttl=None))]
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
        remote: Option<&Object<'_>>,
        remote_ttl: Option<&Object<'_>>,
    ) -> PyResult<Py<Self>> {
        let options = options(name, scheme, capacity, write_queue, ttl)?.namespace(namespace);
        let options = options.read_only(read_only).admission_gate(admission_gate);
        open(location, with_remote(options, remote, remote_ttl)?, MissingDirectory::Create)
    }

    /// Stores a value for each key, and waits. `False` marks a key that failed, and is logged.
    fn put(&self, py: Python<'_>, keys: &Object<'_>, buffers: &Object<'_>) -> PyResult<Vec<bool>> {
        self.put_values(py, keys, buffers)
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
        self.get_values(keys, buffers, parts)
    }

    /// Starts a `put`. With host memory it never blocks, and a full queue raises `BusyError`.
    fn submit_put(&self, keys: &Object<'_>, buffers: &Object<'_>) -> PyResult<Pending> {
        self.start_put(keys, buffers)
    }

    /// Starts a `get`.
    #[pyo3(signature = (keys, buffers, *, parts=None))]
    fn submit_get(
        &self,
        keys: &Object<'_>,
        buffers: &Object<'_>,
        parts: Option<&Object<'_>>,
    ) -> PyResult<Pending> {
        self.start_get(keys, buffers, parts)
    }

    /// Starts copying from the bucket those keys that the drives lack. A result of `True` says that
    /// the drives then have the key.
    fn submit_prefetch(&self, py: Python<'_>, keys: &Object<'_>) -> PyResult<Pending> {
        let keys = convert::keys(keys)?;
        without_gil(py, || self.0.submit_prefetch(&keys)).map(Pending::of_download)
    }

    /// Whether each key is present. It reads no value, so a get may still find one damaged. With
    /// `remote=False`, it does not ask the bucket for keys that the drives lack.
    #[pyo3(signature = (keys, *, remote=true))]
    fn contains(&self, py: Python<'_>, keys: &Object<'_>, remote: bool) -> PyResult<Vec<bool>> {
        let keys = convert::keys(keys)?;
        without_gil(py, || {
            if remote { self.0.contains(&keys) } else { self.0.contains_locally(&keys) }
        })
    }

    /// For each key, the size in bytes of each of its parts, or `None`. `remote` is as in `contains`.
    #[pyo3(signature = (keys, *, remote=true))]
    fn part_sizes(
        &self,
        py: Python<'_>,
        keys: &Object<'_>,
        remote: bool,
    ) -> PyResult<Vec<Option<Vec<u64>>>> {
        let keys = convert::keys(keys)?;
        without_gil(py, || {
            if remote { self.0.part_sizes(&keys) } else { self.0.local_part_sizes(&keys) }
        })
    }

    /// Deletes keys, and returns whether each was present.
    fn delete(&self, py: Python<'_>, keys: &Object<'_>) -> PyResult<Vec<bool>> {
        let keys = convert::keys(keys)?;
        without_gil(py, || self.0.delete(&keys))
    }

    /// Waits for the puts so far, and makes them and all deletes survive a power cut. It also waits
    /// for their uploads, unless the bucket is failing.
    fn flush(&self, py: Python<'_>) -> PyResult<()> {
        self.interruptible(py, tutti_store::Store::flush)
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

    /// The store's state, and its counters since its owner opened it.
    fn statistics<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        report(py, &self.interruptible(py, tutti_store::Store::statistics)?)
    }

    /// `statistics` and each drive's health, in Prometheus's text format.
    fn prometheus(&self, py: Python<'_>) -> PyResult<String> {
        self.interruptible(py, tutti_store::Store::prometheus)
    }

    /// `statistics`, with the store's drives, namespaces and processes. It goes through the whole index.
    fn stat<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        report(py, &self.interruptible(py, tutti_store::Store::status)?)
    }

    /// Whether the store is `healthy`, and the `problem` of each of its `drives`.
    fn health<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        health_report(py, &self.interruptible(py, tutti_store::Store::health)?)
    }

    /// Reads and checks every value of every namespace, and drops those that are damaged. Returns
    /// its counts, which `progress` also gets as it goes.
    #[pyo3(signature = (*, progress=None))]
    fn verify<'py>(
        &self,
        py: Python<'py>,
        progress: Option<&Object<'py>>,
    ) -> PyResult<Object<'py>> {
        let store = Arc::clone(&self.0);
        run_with_progress(py, progress, move |on_step| store.verify(on_step))
    }

    /// Deletes the values of `namespace`, and erases their bytes from the files. With `None` it
    /// clears the whole store: every namespace, and not only the one that it was opened with. With
    /// `remote`, it also removes their objects from the bucket, for every node.
    #[pyo3(signature = (namespace=None))]
    fn clear(&self, py: Python<'_>, namespace: Option<String>) -> PyResult<()> {
        let store = Arc::clone(&self.0);
        in_order(py, self.0.runtime(), move || store.clear(namespace.as_deref()))
    }

    /// Changes the capacity for every process, and evicts the oldest values until the store fits it.
    fn resize(&self, py: Python<'_>, capacity: &Object<'_>) -> PyResult<()> {
        let (store, bytes) = (Arc::clone(&self.0), byte_size("capacity", capacity)?);
        in_order(py, self.0.runtime(), move || store.resize(bytes))
    }

    /// Runs the task "rebuild" or "scrub" while the store serves. `replace` names empty directories
    /// that take the place of lost drives. Returns its counts, which `progress` also gets as it goes.
    #[pyo3(
        signature = (task="rebuild", *, replace=None, progress=None),
        text_signature = "($self, task='rebuild', *, replace=(), progress=None)"
    )]
    fn maintain<'py>(
        &self,
        py: Python<'py>,
        task: &str,
        replace: Option<&Object<'py>>,
        progress: Option<&Object<'py>>,
    ) -> PyResult<Object<'py>> {
        let (store, task) = (Arc::clone(&self.0), parse_task(py, task, replace)?);
        run_with_progress(py, progress, move |on_step| store.maintain(&task, on_step))
    }

    /// Waits for all I/O, flushes, and lets another process take over. A second call does nothing.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.interruptible(py, tutti_store::Store::close)
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_details))]
    fn __exit__(&self, py: Python<'_>, _details: &Object<'_>) -> PyResult<()> {
        self.close(py)
    }

    // The rest is for the package's own adapters.

    /// Opens a store whose keys name their content. It makes no missing directory, as its drive may be
    /// unmounted. With `for_engine`, it serves `Lookups`, and uses the bucket only on request.
    #[staticmethod]
    #[pyo3(signature = (location, capacity, *, name, scheme, ttl, admission_gate, read_only=false, namespace="", write_queue=None, keep_capacity=false, for_engine=false, remote=None, remote_ttl=None))]
    #[expect(clippy::too_many_arguments, reason = "Python passes them by keyword")]
    fn _for_server(
        location: &Object<'_>,
        capacity: Option<&Object<'_>>,
        name: &str,
        scheme: Option<&str>,
        ttl: Option<&Object<'_>>,
        admission_gate: bool,
        read_only: bool,
        namespace: &str,
        write_queue: Option<&Object<'_>>,
        keep_capacity: bool,
        for_engine: bool,
        remote: Option<&Object<'_>>,
        remote_ttl: Option<&Object<'_>>,
    ) -> PyResult<Py<Self>> {
        let options = options(name, scheme, capacity, write_queue, ttl)?.namespace(namespace);
        let options = options.read_only(read_only).admission_gate(admission_gate);
        let options = with_remote(options, remote, remote_ttl)?.content_addressed();
        let options =
            if for_engine { options.serve_lookups().remote_on_request() } else { options };
        open(location, options.keep_capacity(keep_capacity), MissingDirectory::Leave)
    }

    /// Whether several processes can put and get at once in a store on this runtime's backend.
    #[staticmethod]
    fn _can_share(
        runtime: &Bound<'_, Runtime>,
        name: &str,
        scheme: Option<&str>,
    ) -> PyResult<bool> {
        let options = options(name, scheme, None, None, None)?.read_only(true);
        let (py, runtime) = (runtime.py(), &*runtime.get().0);
        without_gil(py, || tutti_store::Store::can_share(runtime, &options))
    }

    /// As `flush`, but it waits for uploads only as long as `close` does.
    fn _flush_at_exit(&self, py: Python<'_>) -> PyResult<()> {
        self.interruptible(py, tutti_store::Store::flush_at_exit)
    }

    /// The store's random identity. `None` until an owner has answered.
    fn _id(&self) -> Option<String> {
        self.0.id()
    }

    /// The sockets at which `Lookups` reaches the store.
    fn _addresses(&self) -> Vec<&OsStr> {
        self.0.addresses().iter().map(|path| path.as_os_str()).collect()
    }

    /// As `submit_prefetch`, in another namespace. With `chain_value_bytes`, `keys` are a request's.
    fn _submit_download(
        &self,
        namespace: &str,
        keys: &Object<'_>,
        chain_value_bytes: Option<u64>,
    ) -> PyResult<Pending> {
        let (py, keys) = (keys.py(), convert::keys(keys)?);
        let start = || self.0.submit_download(namespace, &keys, chain_value_bytes);
        without_gil(py, start).map(Pending::of_download)
    }

    /// Starts copying keys to the bucket, for `_submit_download` to find.
    fn _upload(
        &self,
        namespace: &str,
        keys: &Object<'_>,
        chain_value_bytes: Option<u64>,
    ) -> PyResult<()> {
        let (py, keys) = (keys.py(), convert::keys(keys)?);
        without_gil(py, || self.0.upload(namespace, &keys, chain_value_bytes))
    }

    /// As `delete`, in another namespace, and only from the drives.
    fn _delete_in(
        &self,
        py: Python<'_>,
        namespace: &str,
        keys: &Object<'_>,
    ) -> PyResult<Vec<bool>> {
        let keys = convert::keys(keys)?;
        without_gil(py, || self.0.delete_in(namespace, &keys))
    }

    /// Stores a key whose presence is all that it says.
    fn _put_marker(&self, py: Python<'_>, namespace: &str, key: &str) -> PyResult<()> {
        without_gil(py, || self.0.put_marker(namespace, key))
    }

    fn _has_marker(&self, py: Python<'_>, namespace: &str, key: &str) -> PyResult<bool> {
        without_gil(py, || self.0.has_marker(namespace, key))
    }

    /// As `clear`, but the bytes stay until they are evicted, so it is quick.
    fn _forget(&self, py: Python<'_>, namespace: &str) -> PyResult<()> {
        without_gil(py, || self.0.forget(namespace))
    }
}
