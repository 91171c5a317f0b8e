//! Moving the blocks of a paged cache. A block is one value, and each layer's page is a part of it.
//!
//! The caller only queues a [`Transfer`], and the threads of a `pool` do the rest, through staging
//! buffers that stay in the processor's caches. In `get.rs` a thread reads a few pages and verifies
//! their checksums, and they are then scattered into the cache. `put.rs` does the reverse,
//! and `remote.rs` fills blocks from the remote level.

mod context;
mod get;
mod layout;
mod pool;
mod put;
mod remote;
mod transfer;

use std::fmt;
use std::sync::Arc;

pub use layout::Layer;
use layout::Layout;
use pool::Pool;
use rustix_futex_sync::Mutex;
pub use transfer::Transfer;
use transfer::{TransferSpec, TransferState};
use tutti::{Code, Direction, Result, StorageRuntime, Stream};

use crate::client::Client;
use crate::format::entry::check_keys;
use crate::options::Options;
use crate::remote::Remote;
use crate::remote::upload::Mode;

/// A cache in host or GPU memory whose blocks go to and from a store by their numbers.
///
/// Each call takes a key and a block for each value, and returns at once. With a stream as `after`,
/// the blocks are touched only once the work that is on it now has ended. Later work on the stream
/// does not wait, so wait for the [`Transfer`] before using or changing them.
#[derive(Clone)]
pub struct PagedCache {
    pool: Arc<Pool>,
    layout: Arc<Layout>,
    namespace: Arc<str>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Get,
    GetByLayer,
    Put,
    Insert,
}

impl PagedCache {
    /// Stores blocks. Each key gets its new value at some time before the transfer ends.
    pub fn submit_put(
        &self,
        keys: &[impl AsRef<[u8]>],
        blocks: &[u32],
        after: Option<&Stream>,
    ) -> Result<Transfer> {
        self.submit(Kind::Put, keys, blocks, after)
    }

    /// Like [`submit_put`](Self::submit_put), for keys that name their content. One that is present,
    /// or is being stored already, is left alone and counts as stored.
    pub fn submit_insert(
        &self,
        keys: &[impl AsRef<[u8]>],
        blocks: &[u32],
        after: Option<&Stream>,
    ) -> Result<Transfer> {
        self.submit(Kind::Insert, keys, blocks, after)
    }

    /// Fills blocks, of which no two may be the same. `true` is a hit. A page reaches the cache only
    /// after it has passed its check, though a block that misses may have got some of its pages.
    pub fn submit_get(
        &self,
        keys: &[impl AsRef<[u8]>],
        blocks: &[u32],
        after: Option<&Stream>,
    ) -> Result<Transfer> {
        self.submit(Kind::Get, keys, blocks, after)
    }

    /// Like [`submit_get`](Self::submit_get), but the first layers of every block come first, for
    /// [`Transfer::wait_for_layer`].
    pub fn submit_get_by_layer(
        &self,
        keys: &[impl AsRef<[u8]>],
        blocks: &[u32],
        after: Option<&Stream>,
    ) -> Result<Transfer> {
        self.submit(Kind::GetByLayer, keys, blocks, after)
    }

    /// The same cache, with its keys in another namespace of the store.
    #[must_use]
    pub fn in_namespace(&self, namespace: &str) -> Self {
        Self { namespace: namespace.into(), ..self.clone() }
    }

    fn submit(
        &self,
        kind: Kind,
        keys: &[impl AsRef<[u8]>],
        blocks: &[u32],
        after: Option<&Stream>,
    ) -> Result<Transfer> {
        self.pool.process.check()?;
        check_keys(keys)?;
        let is_get = matches!(kind, Kind::Get | Kind::GetByLayer);
        self.check_blocks(keys.len(), blocks, is_get)?;
        self.pool.check_open()?;
        let memories = self.layout.layers.iter().map(|layer| &*layer.memory);
        let direction = if is_get { Direction::Read } else { Direction::Write };
        let borrowed = self.pool.context.runtime.borrow_memory(memories, direction)?;
        let steps = self.layout.steps(self.pool.context.staging_bytes, kind == Kind::GetByLayer);
        let spec = TransferSpec {
            layout: self.layout.clone(),
            namespace: self.namespace.clone(),
            keys: keys.iter().map(|key| key.as_ref().to_vec()).collect(),
            blocks: blocks.to_vec(),
            steps,
            after: after.map(Stream::mark).transpose()?,
        };
        let (state, transfer) = TransferState::start(spec, borrowed);
        match kind {
            Kind::Get | Kind::GetByLayer => self.pool.add_get(&state, kind == Kind::GetByLayer),
            Kind::Put | Kind::Insert => self.pool.add_put(state, kind == Kind::Put),
        }?;
        if let Some(remote) = self.pool.context.remote.as_ref().filter(|_| !is_get) {
            let mode = if kind == Kind::Put { Mode::Replace } else { Mode::Complete(1) };
            transfer.keep_until_ended(remote.upload(self.namespace.clone(), keys, mode));
        }
        Ok(transfer)
    }

    fn check_blocks(&self, keys: usize, blocks: &[u32], must_differ: bool) -> Result<()> {
        let count = self.layout.blocks();
        if keys != blocks.len() {
            return Err(Code::InvalidArgument.error(format!(
                "there are {keys} keys and {} blocks; pass one block for each key",
                blocks.len()
            )));
        }
        if let Some(block) = blocks.iter().find(|&&block| block as usize >= count) {
            return Err(Code::OutOfRange
                .error(format!("there is no block {block}; choose from 0 to {}", count - 1)));
        }
        let mut sorted = if must_differ { blocks.to_vec() } else { Vec::new() };
        sorted.sort_unstable();
        match sorted.windows(2).find(|pair| pair[0] == pair[1]) {
            None => Ok(()),
            Some(pair) => Err(Code::InvalidArgument
                .error(format!("two keys have block {}; give each a block of its own", pair[0]))),
        }
    }
}

impl fmt::Debug for PagedCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (layers, blocks) = (self.layout.layers.len(), self.layout.blocks());
        f.debug_struct("PagedCache").field("layers", &layers).field("blocks", &blocks).finish()
    }
}

/// A store's pools of threads. Caches share a pool if its buffers suit them.
pub(crate) struct Pools {
    runtime: Arc<StorageRuntime>,
    client: Arc<Client>,
    remote: Option<Arc<Remote>>,
    options: Options,
    /// `None` once it is closed.
    all: Mutex<Option<Vec<Arc<Pool>>>>,
}

impl Pools {
    pub(crate) fn new(
        runtime: Arc<StorageRuntime>,
        client: Arc<Client>,
        remote: Option<Arc<Remote>>,
        options: &Options,
    ) -> Self {
        Self {
            runtime,
            client,
            remote,
            options: options.clone(),
            all: Mutex::new(Some(Vec::new())),
        }
    }

    pub(crate) fn register(&self, layers: Vec<Layer>, namespace: &str) -> Result<PagedCache> {
        let mut all = self.all.lock();
        let all = all.as_mut().ok_or_else(crate::log::closed)?;
        let layout = Arc::new(Layout::new(&self.runtime, layers)?);
        let pool = match all.iter().find(|pool| pool.suits(&layout)) {
            Some(pool) => pool.clone(),
            None => {
                let levels = (self.client.clone(), self.remote.clone());
                let pool = Pool::start(self.runtime.clone(), levels, &self.options, &layout)?;
                all.push_mut(pool).clone()
            }
        };
        Ok(PagedCache { pool, layout, namespace: namespace.into() })
    }

    pub(crate) fn wait_for_puts(&self) {
        let all = self.all.lock().clone();
        all.iter().flatten().for_each(|pool| pool.wait_for_puts());
    }

    /// Refuses new transfers, and waits for the others. It stops waiting if some drive `hangs`.
    pub(crate) fn close(&self, hangs: &dyn Fn() -> bool) {
        let all = self.all.lock().take();
        all.iter().flatten().for_each(|pool| pool.close(hangs));
    }
}
