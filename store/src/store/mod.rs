//! [`Store`], the public handle: lookups, deletes, flushing and closing. Its other methods are in
//! `open.rs`, `get.rs` and `put.rs`.

mod get;
pub(crate) mod open;
mod put;

use std::fmt;
use std::sync::Arc;
use std::thread::JoinHandle;

use rustix_futex_sync::Mutex;
use tutti::Result;
use tutti_os::fork::ProcessLocal;

use crate::backend::lock::StoreLock;
use crate::format::{KeyHash, Prefix};
use crate::options::Options;
use crate::paged::{Layer, PagedCache, Pools};
use crate::pending::panicked;
use crate::state::StoreCore;
use crate::statistics::Statistics;

/// Values by key, within a capacity. Keys are 1 to 1024 bytes.
///
/// Calls take batches. An invalid argument refuses the whole batch, and any other failure is the
/// result of its own key alone. Changes to one key apply in the order of their submission.
///
/// Every method may be called from any thread. In a forked child they fail, and the drop does
/// nothing. Dropping closes it; call [`close`](Self::close) to see errors.
pub struct Store {
    core: ProcessLocal<Arc<StoreCore>>,
    options: Options,
    prefix: Prefix,
    pools: Pools,
    /// `None` once it is closed.
    running: ProcessLocal<Mutex<Option<Running>>>,
}

struct Running {
    /// `None` if the store is read-only.
    writer: Option<JoinHandle<Result<()>>>,
    _lock: Arc<Mutex<StoreLock>>,
}

impl Store {
    /// Describes a paged cache, so that its blocks can be moved by their numbers.
    pub fn register_pages(&self, layers: Vec<Layer>) -> Result<PagedCache> {
        self.core()?;
        self.pools.register(layers, &self.options.namespace)
    }

    /// Every method starts here, so that it fails in a forked child.
    pub(crate) fn core(&self) -> Result<&Arc<StoreCore>> {
        self.core.get()
    }

    /// Whether each key is present. It does no I/O, so a get may still find the value damaged.
    pub fn contains(&self, keys: &[impl AsRef<[u8]>]) -> Result<Vec<bool>> {
        self.core()?.contains(&self.hashes(keys)?)
    }

    /// For each key that is present, the size in bytes of each of its parts. It does no I/O.
    pub fn part_sizes(&self, keys: &[impl AsRef<[u8]>]) -> Result<Vec<Option<Vec<u64>>>> {
        let hashes = self.hashes(keys)?;
        let index = &self.core()?.open_state()?.index;
        let sizes = |hash| {
            let (segment, record) = index.at(index.find(hash)?);
            Some(segment.part_sizes(record).into_iter().map(u64::from).collect())
        };
        Ok(hashes.into_iter().map(sizes).collect())
    }

    /// Makes keys absent, and says whether each was present. It does no I/O.
    pub fn delete(&self, keys: &[impl AsRef<[u8]>]) -> Result<Vec<bool>> {
        let (core, hashes) = (self.core()?, self.hashes(keys)?);
        Ok(core.delete_for_caller(&mut *core.writable_state()?, &hashes))
    }

    /// Waits for the puts submitted so far, and makes them and all deletes survive a power cut.
    pub fn flush(&self) -> Result<()> {
        let core = self.core()?;
        self.pools.wait_for_puts();
        core.flush()?.wait().remove(0)
    }

    /// Its state and counts now.
    pub fn statistics(&self) -> Result<Statistics> {
        self.core()?.statistics()
    }

    /// [`statistics`](Self::statistics) in Prometheus's text format, labelled with the store's name
    /// and namespace.
    pub fn prometheus(&self) -> Result<String> {
        let Options { name, namespace, .. } = &self.options;
        Ok(self.statistics()?.prometheus(&[("store", name), ("namespace", namespace)]))
    }

    /// Refuses new work, waits for the rest, flushes, and lets others open the store. Even if it
    /// fails the store is closed, and later calls to it do nothing.
    pub fn close(&self) -> Result<()> {
        let (core, mut running) = (self.core()?, self.running.get()?.lock());
        let Some(Running { writer, _lock }) = running.take() else { return Ok(()) };
        self.pools.close();
        core.state().is_closing = true;
        core.work.notify_one();
        core.progress.notify_all();
        let flushed = writer.map_or(Ok(Ok(())), JoinHandle::join);
        // I/O can still be in flight here only if the store is read-only, or its writer panicked.
        let mut state = core.wait_until(|state| {
            state.reads == 0 && state.index.segments.iter().all(|(_, s)| s.reserved_pages == 0)
        });
        state.index = Default::default();
        drop(state);
        core.completions.stop();
        flushed.unwrap_or_else(|_| Err(panicked()))
    }

    fn hashes(&self, keys: &[impl AsRef<[u8]>]) -> Result<Vec<KeyHash>> {
        self.core()?.hashes(&self.prefix, keys)
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        if let Ok(core) = self.core()
            && let Err(error) = self.close()
        {
            tracing::warn!("while closing {}: {error}", core.backend.uri_prefix);
        }
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Store").field(&self.core.peek().backend.uri_prefix).finish()
    }
}
