//! [`Store`], the public handle: lookups, deletes, flushing and closing. Its other methods are in
//! `open.rs`, `get.rs`, `put.rs`, `remote.rs`, `listing.rs` and `maintenance.rs`.

mod get;
pub(crate) mod listing;
mod maintenance;
mod open;
mod put;
mod remote;

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use rustix_futex_sync::Mutex;
use tutti::{Result, StorageRuntime};
use tutti_os::fork::ProcessLocal;

use crate::client::link::Link;
use crate::client::{Client, Patience, or_miss};
use crate::drives::{self, ListedDrive};
use crate::format::entry::check_keys;
use crate::index::Shape;
use crate::options::Options;
use crate::paged::{Layer, PagedCache, Pools};
use crate::protocol::message::{Reply, Request, expect_reply};
use crate::remote::{CLOSE_WAIT, Remote};

/// Values by key, within a capacity. Keys are 1 to 1024 bytes.
///
/// Calls take batches. An invalid argument refuses the whole batch, and any other failure is the
/// result of its own key alone. Changes to one key apply in the order of their submission.
///
/// Any number of processes may have a store open. One of them is its *owner*, which keeps the index, and
/// another takes over when that ends. While no owner answers, gets miss and puts fail.
///
/// Every method may be called from any thread. In a forked child they fail, and the drop does
/// nothing. Dropping closes it; call [`close`](Self::close) to see errors.
pub struct Store {
    client: ProcessLocal<Arc<Client>>,
    remote: ProcessLocal<Option<Arc<Remote>>>,
    runtime: Arc<StorageRuntime>,
    owns_runtime: bool,
    options: Options,
    addresses: Vec<PathBuf>,
    pools: Pools,
    is_open: ProcessLocal<Mutex<bool>>,
}

impl Store {
    /// The runtime with which the memory of its values must be registered.
    pub fn runtime(&self) -> &Arc<StorageRuntime> {
        &self.runtime
    }

    /// The store's random identity, in hexadecimal. `None` if its owner has never answered.
    #[doc(hidden)]
    pub fn id(&self) -> Option<String> {
        self.client.peek().id()
    }

    /// The sockets at which [`Lookups::attach`](crate::Lookups::attach) reaches the store.
    #[doc(hidden)]
    pub fn addresses(&self) -> &[PathBuf] {
        &self.addresses
    }

    /// Whether several processes can put and get at once in a store on this backend.
    #[doc(hidden)]
    pub fn can_share(runtime: &Arc<StorageRuntime>, options: &Options) -> Result<bool> {
        let drives = ListedDrive::of_runtime(runtime, options)?;
        Ok(drives::backends(&drives).all(|backend| backend.is_shareable))
    }

    /// Describes a paged cache, so that its blocks can be moved by their numbers.
    pub fn register_pages(&self, layers: Vec<Layer>) -> Result<PagedCache> {
        self.client()?;
        self.options.check_moves_bytes()?;
        self.pools.register(layers, &self.options.namespace)
    }

    /// Every method starts here, so that it fails in a forked child.
    fn client(&self) -> Result<&Arc<Client>> {
        self.client.get()
    }

    /// Makes a request that has no way to miss.
    fn call<T>(&self, call: impl FnMut(&Arc<Link>) -> Result<T>) -> Result<T> {
        Ok(self.client()?.with_link(Patience::Long, call)?)
    }

    /// As [`contains`](Self::contains), but it never asks the remote level.
    pub fn contains_locally(&self, keys: &[impl AsRef<[u8]>]) -> Result<Vec<bool>> {
        self.contains_in(&self.options.namespace, keys)
    }

    fn contains_in(&self, namespace: &str, keys: &[impl AsRef<[u8]>]) -> Result<Vec<bool>> {
        let (client, ()) = (self.client()?, check_keys(keys)?);
        let contains = |link: &Arc<Link>| link.contains(namespace, keys);
        or_miss(client.with_link(Patience::Handover, contains), || vec![false; keys.len()])
    }

    /// As [`part_sizes`](Self::part_sizes), but it never asks the remote level.
    pub fn local_part_sizes(&self, keys: &[impl AsRef<[u8]>]) -> Result<Vec<Option<Vec<u64>>>> {
        let (client, ()) = (self.client()?, check_keys(keys)?);
        let shapes = client.with_link(Patience::Handover, |link| {
            let reply = link.call(Request::Shapes(link.hashes(&self.options.namespace, keys)?))?;
            expect_reply!(reply, Reply::Shapes(shapes) if shapes.len() == keys.len() => shapes)
        });
        let sizes = |shape: Shape| shape.sizes().into_iter().map(u64::from).collect();
        let shapes = or_miss(shapes, || vec![None; keys.len()])?;
        Ok(shapes.into_iter().map(|shape| shape.map(sizes)).collect())
    }

    /// Makes keys absent, and says whether each was present. Once another process has shared the store,
    /// it waits for the journal, so that the keys stay absent if the owner is killed. This node then
    /// ignores their copies in the remote level, which other nodes still find.
    pub fn delete(&self, keys: &[impl AsRef<[u8]>]) -> Result<Vec<bool>> {
        self.remove(&self.options.namespace, keys, true)
    }

    /// As [`delete`](Self::delete), in another namespace, and only from the drives.
    #[doc(hidden)]
    pub fn delete_in(&self, namespace: &str, keys: &[impl AsRef<[u8]>]) -> Result<Vec<bool>> {
        self.remove(namespace, keys, false)
    }

    fn remove(&self, namespace: &str, keys: &[impl AsRef<[u8]>], cuts: bool) -> Result<Vec<bool>> {
        let (client, ()) = (self.client()?, check_keys(keys)?);
        self.options.check_writable()?;
        client.traffic.set_has_changes(true);
        self.call(|link| {
            let reply =
                link.call(Request::Delete { hashes: link.hashes(namespace, keys)?, cuts })?;
            expect_reply!(reply, Reply::Present(present) if present.len() == keys.len() => present)
        })
    }

    /// Waits for the puts that this handle has submitted so far. It then makes them, and every put and
    /// delete that has ended in any process, survive a power cut. Last, it waits for their uploads,
    /// unless the bucket is failing.
    pub fn flush(&self) -> Result<()> {
        self.flush_within(None)
    }

    /// As [`flush`](Self::flush), but it gives uploads only as long as [`close`](Self::close) does.
    #[doc(hidden)]
    pub fn flush_at_exit(&self) -> Result<()> {
        self.flush_within(Some(CLOSE_WAIT))
    }

    fn flush_within(&self, upload_time: Option<Duration>) -> Result<()> {
        self.client()?.traffic.check_open()?;
        self.flush_changes()?;
        // The second flush records that the uploaded keys need no cutoffs.
        match self.remote().is_some_and(|remote| remote.flush(upload_time)) {
            true => self.flush_changes(),
            false => Ok(()),
        }
    }

    fn flush_changes(&self) -> Result<()> {
        let traffic = &self.client()?.traffic;
        if self.options.is_read_only {
            return Ok(());
        }
        let had_changes = traffic.set_has_changes(false);
        self.pools.wait_for_puts();
        traffic.wait_for_puts();
        let flushed = self.call(|link| link.call(Request::Flush).map(drop));
        flushed.inspect_err(|_| _ = had_changes.then(|| traffic.set_has_changes(true)))
    }

    /// Refuses new work, waits for the rest, flushes, and lets another process take over. Even if it
    /// fails the store is closed, and later calls to it do nothing.
    pub fn close(&self) -> Result<()> {
        let (client, mut is_open) = (self.client()?, self.is_open.get()?.lock());
        if !std::mem::replace(&mut *is_open, false) {
            return Ok(());
        }
        let hangs = || (0..client.drives.len()).any(|drive| client.hangs(drive));
        self.pools.close(&hangs);
        client.traffic.close(hangs);
        self.remote().inspect(|remote| remote.close(&hangs));
        // A process that has changed nothing need not wait for an owner, or expel an absent drive.
        let must_flush = client.traffic.set_has_changes(false);
        let closed = if must_flush { self.flush_changes() } else { Ok(()) }.and(client.close());
        match self.owns_runtime && !hangs() {
            true => closed.and(self.runtime.shutdown(Duration::MAX)),
            false => closed,
        }
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        // Memory that outlives the store needs its runtime, which shuts down when it is dropped.
        self.owns_runtime = false;
        if self.client().is_ok()
            && let Err(error) = self.close()
        {
            tracing::warn!("while closing {self:?}: {error}");
        }
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut tuple = f.debug_tuple("Store");
        self.client.peek().drives.iter().for_each(|drive| _ = tuple.field(&drive.name));
        tuple.finish()
    }
}
