//! One object: a tree of checksums over sectors that are never overwritten while it needs them.
//!
//! The [`Root`] in each shard's header holds the top of the *map*, whose leaves have an [`Entry`]
//! for every sector, data or parity. A sector is believed only if it matches its entry, and a map
//! page only if it matches the entry above it. So a torn, lost, misdirected, stale or foreign write
//! is a mismatch like any other, and is decoded from the rest of its row.
//!
//! A write puts a sector that was a hole in its home, and any other in a free slot of the log.
//! Neither place is part of the last root, so there is no write hole: a crash leaves that root's
//! rows whole. `commit` makes the changes the new root.
//!
//! [`Entry`]: crate::format::Entry

mod cache;
mod commit;
mod locks;
mod map;
mod mend;
mod pages;
mod read;
mod shards;
mod sheet;
mod space;
mod survey;
mod write;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

pub(crate) use cache::PageCache;
use locks::RowLocks;
pub(crate) use locks::{Locks, Patience};
use map::Map;
use rustix_futex_sync::{Mutex, RwLock, RwLockReadGuard, RwLockWriteGuard};
use shards::Shards;
pub(crate) use survey::Survey;
use tutti_sdk::{Code, Error, Result};

use crate::array::{Array, Workspace};
use crate::disk::{Disk, LockMode};
use crate::format::Root;
use crate::set::Members;

/// The id of the object that holds the names of the others.
pub(crate) const CATALOG: u64 = 0;

/// An open object. A runtime has one of these for it, however many targets are open on it.
///
/// Locks are taken in the order `ledger`, `shards`, `rows`, `map`.
pub(crate) struct Object<D: Disk> {
    pub(crate) array: Arc<Array<D>>,
    set: u64,
    id: u64,
    size: AtomicU64,
    log_rows: AtomicU64,
    /// Whether every later open will find our root or a successor of it.
    settled: AtomicBool,
    /// Shared by writes, and held alone by a commit. Reads go on regardless.
    ledger: RwLock<Ledger<D>>,
    /// Shared by all I/O, so that taking it alone waits for those who may know of an older place.
    shards: RwLock<Shards<D>>,
    rows: RowLocks,
    map: Arc<Mutex<Map>>,
}

struct Ledger<D: Disk> {
    locks: Locks<D>,
    /// The last root that was written.
    root: Root,
    /// Ours, or the one that we will claim.
    epoch: u64,
    /// N drives have durably promised `epoch`.
    claimed: bool,
    /// A place that looks free may be part of a root on disk, so nothing is written before a commit.
    owes_commit: bool,
    /// Drives that the next root must call stale, although they take writes.
    behind: Vec<usize>,
}

/// One thread's turn at an object's sectors.
struct Access<'a, D: Disk> {
    object: &'a Object<D>,
    shards: RwLockReadGuard<'a, Shards<D>>,
    workspace: &'a mut Workspace<D>,
    /// Why a sector that was found damaged is still so.
    unrepaired: Option<Error>,
}

/// One thread's turn at an object, with no write under way.
struct Alone<'a, D: Disk> {
    object: &'a Object<D>,
    ledger: RwLockWriteGuard<'a, Ledger<D>>,
    workspace: &'a mut Workspace<D>,
}

impl<D: Disk> Object<D> {
    /// Opens the object that `locks` are held on. It changes nothing unless its last writer died.
    pub(crate) fn open(
        members: &Members<D>,
        locks: Locks<D>,
        workspace: &mut Workspace<D>,
    ) -> Result<Self> {
        let survey = Survey::take(&locks.narrow(members), locks.object(), workspace)?;
        let object = Self::new(members, locks, survey);
        if !object.is_settled() {
            // Others may be reading, or the drives may be read-only. Reads are right regardless.
            let _ = object.alone(workspace).settle();
        }
        Ok(object)
    }

    /// Makes the files of an empty object durably, or leaves files that nothing refers to.
    pub(crate) fn create(
        members: &Members<D>,
        locks: Locks<D>,
        size: u64,
        workspace: &mut Workspace<D>,
    ) -> Result<Self> {
        let survey = Survey::found(&locks.narrow(members), locks.object(), size, workspace)?;
        let has_lost_a_drive = survey.lacking.len() > survey.root.stale.len();
        let object = Self::new(members, locks, survey);
        if has_lost_a_drive {
            // Its files may look whole although their names are not durable, so the root must say.
            object.alone(workspace).commit(|root| root.closed = true)?;
        }
        Ok(object)
    }

    fn new(members: &Members<D>, locks: Locks<D>, survey: Survey<D>) -> Self {
        let Survey { shards, root, promised, settled, behind, .. } = survey;
        Self {
            array: members.array.clone(),
            set: members.set,
            id: locks.object(),
            size: root.size.into(),
            log_rows: root.log_rows.into(),
            settled: settled.into(),
            shards: RwLock::new(shards),
            rows: RowLocks::default(),
            map: members
                .array
                .pages
                .admit(|clock| Map::new(&members.array.geometry, &root.top, clock)),
            ledger: RwLock::new(Ledger {
                locks,
                root,
                epoch: promised.saturating_add(1),
                claimed: false,
                owes_commit: !settled,
                behind,
            }),
        }
    }

    pub(crate) fn size(&self) -> u64 {
        self.size.load(Relaxed)
    }

    pub(crate) fn is_settled(&self) -> bool {
        self.settled.load(Relaxed)
    }

    pub(crate) fn note(&self) -> Vec<u8> {
        self.ledger.read().root.note.clone()
    }

    pub(crate) fn visit_files(&self, visit: impl FnMut(&D::File)) {
        self.shards.read().present().flat_map(|(_, shard)| shard.files()).for_each(visit);
    }

    /// Makes every completed write durable.
    pub(crate) fn flush(&self, workspace: &mut Workspace<D>) -> Result<()> {
        let mut alone = self.alone(workspace);
        if alone.ledger.locks.hold() == LockMode::Exclusive {
            alone.commit_changes()
        } else {
            Ok(())
        }
    }

    /// Makes every completed write and `note` durable together, as this writer's last act.
    pub(crate) fn conclude(&self, workspace: &mut Workspace<D>, note: Vec<u8>) -> Result<()> {
        self.alone(workspace).commit(|root| (root.note, root.closed) = (note, true))
    }

    /// Commits what was written, and gives the log's space back.
    pub(crate) fn close(&self, workspace: &mut Workspace<D>) -> Result<()> {
        let mut alone = self.alone(workspace);
        if self.has_written(&alone.ledger) { alone.close() } else { Ok(()) }
    }

    /// Lets other runtimes read an object that was just made, unless a thread has written it since.
    pub(crate) fn share(&self) -> Result<()> {
        let mut ledger = self.ledger.write();
        if self.has_written(&ledger) {
            Ok(())
        } else {
            ledger.locks.set(LockMode::Shared, Patience::NONE)
        }
    }

    fn has_written(&self, ledger: &Ledger<D>) -> bool {
        let is_writer = ledger.locks.hold() == LockMode::Exclusive;
        is_writer && (ledger.claimed || self.map.lock().dirty_pages() > 0)
    }

    fn access<'a>(&'a self, workspace: &'a mut Workspace<D>) -> Access<'a, D> {
        Access { object: self, shards: self.shards.read(), workspace, unrepaired: None }
    }

    fn alone<'a>(&'a self, workspace: &'a mut Workspace<D>) -> Alone<'a, D> {
        Alone { object: self, ledger: self.ledger.write(), workspace }
    }

    /// Waits for the reads that have begun. Later ones see the map and size as they are now.
    fn drain(&self) {
        drop(self.shards.write());
    }

    fn expect_inside(&self, ranges: &[Range<u64>]) -> Result<()> {
        let size = self.size();
        ranges.iter().find(|range| range.end > size).map_or(Ok(()), |range| {
            Err(Code::OutOfRange.error(format!(
                "bytes {range:?} end past the object, which now has {size}; resize it first"
            )))
        })
    }
}

impl<D: Disk> Alone<'_, D> {
    fn access(&mut self) -> Access<'_, D> {
        self.object.access(self.workspace)
    }
}
