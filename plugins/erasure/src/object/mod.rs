//! One object: a tree of checksums over sectors that are never overwritten while it needs them.
//!
//! The [`Root`] in each shard's header holds the top of the *map*, whose leaves have an entry for
//! every sector, data or parity. A sector is trusted only if it matches its entry, and a map page
//! only if it matches the entry above it. So a torn, lost, misdirected, stale or foreign write is a
//! mismatch like any other, and the sector is decoded from the rest of its row.
//!
//! A write puts a sector that was a hole at its home in the data file, and any other in a free slot
//! of the log. The committed root uses neither, so there is no write hole: a crash leaves that
//! root's rows intact. A commit then makes the changes the new root.
//!
//! Read `read.rs`, `write.rs` and `commit.rs` next. `headers.rs` finds the root at an open.

mod checkpoint;
mod commit;
pub(crate) mod headers;
pub(crate) mod locks;
mod map_io;
mod read;
mod repair;
mod resize;
mod row_buffer;
mod shards;
mod write;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use headers::HeaderScan;
use locks::{ObjectLock, RowLocks};
use rustix_futex_sync::{Mutex, RwLock, RwLockReadGuard, RwLockWriteGuard};
use shards::Shards;
use tutti_sdk::{Code, Error, Result};

use crate::array::{Array, Workspace};
use crate::format::Root;
use crate::map::Map;
use crate::members::Members;
use crate::storage::{LockMode, Storage};

/// An open object. A runtime has one of these for it, however many targets are open on it.
///
/// Locks are taken in the order `state`, `shards`, `rows`, `map`.
pub(crate) struct Object<S: Storage> {
    pub(crate) array: Arc<Array<S>>,
    id: u64,
    size: AtomicU64,
    /// The log slots in use, counting those of uncommitted writes.
    log_rows: AtomicU64,
    /// Whether every later open will find our root or a successor of it. After a crash, and until a
    /// commit, an absent drive may hold a newer root that would win instead.
    stable: AtomicBool,
    /// Writes share this lock and a commit takes it exclusively. Reads do not take it.
    state: RwLock<CommitState<S>>,
    /// All I/O shares this lock, so taking it exclusively waits for the I/O that is under way.
    shards: RwLock<Shards<S>>,
    rows: RowLocks,
    map: Arc<Mutex<Map>>,
}

struct CommitState<S: Storage> {
    lock: ObjectLock<S>,
    /// The last committed root.
    root: Root,
    /// The epoch of our next root.
    epoch: u64,
    /// N drives have durably promised `epoch`.
    claimed: bool,
    /// A commit must precede any write, as a root on disk may use a sector that looks free.
    needs_commit: bool,
    /// Drives that accept writes but have missed earlier ones. The next root marks them stale.
    outdated: Vec<usize>,
}

impl<S: Storage> CommitState<S> {
    fn is_writer(&self) -> bool {
        self.lock.mode == LockMode::Exclusive
    }
}

/// One thread's access to an object's rows and map pages. Many may exist at once.
pub(crate) struct RowIo<'a, S: Storage> {
    object: &'a Object<S>,
    shards: RwLockReadGuard<'a, Shards<S>>,
    workspace: &'a mut Workspace<S>,
    /// Why a damaged sector could not be rewritten. A read ignores it; a scrub reports it.
    repair_error: Option<Error>,
}

/// One thread's right to commit. While it exists no write is under way, but reads continue.
pub(crate) struct Committer<'a, S: Storage> {
    object: &'a Object<S>,
    state: RwLockWriteGuard<'a, CommitState<S>>,
    workspace: &'a mut Workspace<S>,
}

impl<S: Storage> Object<S> {
    /// Opens the object that `lock` is held on. It writes nothing unless the last writer died.
    pub(crate) fn open(lock: ObjectLock<S>, workspace: &mut Workspace<S>) -> Result<Self> {
        let scan = HeaderScan::read(&lock.members, lock.object, workspace)?;
        let mut object = Self::new(lock, scan.shards, scan.root, scan.promised);
        object.state.get_mut().outdated = scan.outdated;
        if !scan.stable {
            object.stable = false.into();
            object.state.get_mut().needs_commit = true;
            // This fails beside another reader or on read-only drives, but reads work regardless.
            let _ = object.committer(workspace).recover();
        }
        Ok(object)
    }

    /// Creates an empty object durably. A failure may leave files that no name refers to.
    pub(crate) fn create(lock: ObjectLock<S>, size: u64) -> Result<Self> {
        lock.members.array.clone().with_workspace(|workspace| {
            let (shards, root) = headers::create(&lock.members, lock.object, size, workspace)?;
            let has_lost_a_drive = shards.dead().count() > root.stale.len();
            let object = Self::new(lock, shards, root, 0);
            if has_lost_a_drive {
                // Its files may look complete yet not be durable, so a root must mark it stale.
                object.committer(workspace).commit(&|root| root.closed = true)?;
            }
            Ok(object)
        })
    }

    fn new(lock: ObjectLock<S>, shards: Shards<S>, root: Root, promised: u64) -> Self {
        let (array, id) = (lock.members.array.clone(), lock.object);
        let (epoch, outdated) = (promised.saturating_add(1), Vec::new());
        let state =
            CommitState { lock, root, epoch, claimed: false, needs_commit: false, outdated };
        Self {
            id,
            size: state.root.size.into(),
            log_rows: state.root.log_rows.into(),
            stable: true.into(),
            shards: RwLock::new(shards),
            rows: RowLocks::default(),
            map: array.page_cache.new_map(array.geometry, &state.root.top),
            state: RwLock::new(state),
            array,
        }
    }

    pub(crate) fn size(&self) -> u64 {
        self.size.load(Relaxed)
    }

    /// How many rows the map may have entries for.
    pub(crate) fn mapped_rows(&self) -> u64 {
        self.array.geometry.rows(self.state.read().root.mapped_size)
    }

    pub(crate) fn is_stable(&self) -> bool {
        self.stable.load(Relaxed)
    }

    pub(crate) fn user_data(&self) -> Vec<u8> {
        self.state.read().root.user_data.clone()
    }

    pub(crate) fn visit_files(&self, visit: impl FnMut(&S::File)) {
        self.shards.read().present().flat_map(|(_, shard)| &shard.files).for_each(visit);
    }

    /// The first of `members` that this object does not write to, if any.
    pub(crate) fn evicted_member(&self, members: &Members<S>) -> Option<usize> {
        self.shards.read().dead().find(|&drive| members.contains(drive))
    }

    pub(crate) fn row_io<'a>(&'a self, workspace: &'a mut Workspace<S>) -> RowIo<'a, S> {
        RowIo { object: self, shards: self.shards.read(), workspace, repair_error: None }
    }

    pub(crate) fn committer<'a>(&'a self, workspace: &'a mut Workspace<S>) -> Committer<'a, S> {
        Committer { object: self, state: self.state.write(), workspace }
    }

    /// Runs `job` with a [`Committer`] whose workspace comes from the pool.
    pub(crate) fn with_committer<T>(
        &self,
        job: impl FnOnce(&mut Committer<'_, S>) -> Result<T>,
    ) -> Result<T> {
        self.array.with_workspace(|workspace| job(&mut self.committer(workspace)))
    }

    /// Lets other runtimes read a newly created object, unless a thread has already written to it.
    pub(crate) fn downgrade_lock(&self) -> Result<()> {
        let mut state = self.state.write();
        if self.has_written(&state) {
            return Ok(());
        }
        state.lock.set(LockMode::Shared, std::time::Duration::ZERO)
    }

    fn has_written(&self, state: &CommitState<S>) -> bool {
        state.is_writer() && (state.claimed || self.map.lock().dirty_pages() > 0)
    }

    /// Dirty pages cannot be dropped from the cache, so too many of them call for a commit.
    fn has_many_dirty_pages(&self) -> bool {
        self.map.lock().dirty_pages() > self.array.geometry.cached_pages_max / 4
    }

    /// Waits for the reads that have begun. Later ones see the map and size as they are now.
    fn wait_for_reads(&self) {
        drop(self.shards.write());
    }

    fn check_bounds(&self, ranges: &[Range<u64>]) -> Result<()> {
        let size = self.size();
        ranges.iter().find(|range| range.end > size).map_or(Ok(()), |range| {
            Err(Code::OutOfRange.error(format!(
                "bytes {range:?} end past the object, which now has {size}; resize it first"
            )))
        })
    }
}
