//! Commits, which make a new root durable.
//!
//! A commit has four steps. A crash in any of them leaves the old root or the new one, intact.
//!
//! 1. Write the map's dirty pages, to the sides that the old root does not use. A new writer also
//!    *claims* an epoch above all that it has seen, by writing it to the headers. As in Paxos, once
//!    N drives hold the claim, every later writer sees it and picks a higher one. So no root that a
//!    dead writer left on an absent drive can outrank a root that is written after it.
//! 2. Sync every live drive. This barrier keeps a root from naming a sector that is not durable.
//! 3. Write the root to each drive's spare header slot, and sync. A torn write spares the old root
//!    in the other slot. The commit has now reached N drives, so every later open will see it.
//! 4. Copy the root to the other slot, so that damage to one slot cannot bring back the old root.

use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use tutti_sdk::{Code, Result};

use super::locks::OPEN_TIMEOUT;
use super::shards::Shard;
use super::{Committer, RowIo, headers};
use crate::array::Counter;
use crate::format::{Header, Root};
use crate::storage::{FileKind, LockMode, Storage};

impl<S: Storage> Committer<'_, S> {
    /// Makes every completed write durable.
    pub(crate) fn flush(&mut self) -> Result<()> {
        let has_changes = self.state.needs_commit || self.object.map.lock().dirty_pages() > 0;
        if self.state.is_writer() && has_changes { self.commit(&|_| {}) } else { Ok(()) }
    }

    /// Commits every completed write atomically with `user_data`, and ends this writer's epoch.
    pub(crate) fn commit_user_data(&mut self, user_data: &[u8]) -> Result<()> {
        self.commit(&|root| (root.user_data, root.closed) = (user_data.to_vec(), true))
    }

    /// Commits what was written, ends the epoch, and frees the log's space.
    pub(crate) fn close(&mut self) -> Result<()> {
        if !self.object.has_written(&self.state) {
            return Ok(());
        }
        if self.object.log_rows.load(Relaxed) == 0 {
            return self.commit(&|root| root.closed = true);
        }
        self.checkpoint(true)?;
        self.object.shards.read().free(FileKind::Meta, self.object.array.geometry.log());
        Ok(())
    }

    /// Makes this runtime the object's only writer. Drives that it cannot lock get no writes.
    fn become_writer(&mut self, timeout: Duration) -> Result<()> {
        self.state.lock.set(LockMode::Exclusive, timeout)?;
        let shards = self.object.shards.read();
        let locked = &self.state.lock.members;
        for (drive, _) in shards.live().filter(|&(drive, _)| !locked.contains(drive)) {
            shards.evict(drive, &Code::DeviceError.error("it cannot be locked for writing"));
        }
        shards.check_quorum()
    }

    /// Becomes the writer, and makes any commit that must precede a write.
    pub(super) fn prepare_write(&mut self) -> Result<()> {
        self.become_writer(OPEN_TIMEOUT)?;
        let is_due = self.state.needs_commit || self.object.has_many_dirty_pages();
        if is_due { self.commit(&|_| {}) } else { Ok(()) }
    }

    /// After a crash, commits the root that was found under a new epoch, so that every later open
    /// agrees with this one whichever drives it sees. Nothing needs replaying.
    pub(super) fn recover(&mut self) -> Result<()> {
        let mode = self.state.lock.mode;
        let result = self.become_writer(Duration::ZERO);
        let result = result.and_then(|()| self.commit(&|root| root.closed = true));
        result.and(self.state.lock.set(mode, Duration::ZERO))
    }

    /// Commits the map as it is now, in a new root that `edit` may change first.
    ///
    /// After a failure, either no new root was written or too few shards are left to write at all.
    /// So no later write can overwrite a sector that a half-written root needs.
    pub(super) fn commit(&mut self, edit: &dyn Fn(&mut Root)) -> Result<()> {
        assert!(self.state.is_writer());
        let (object, state) = (self.object, &mut *self.state);
        if state.epoch.max(state.root.sequence) == u64::MAX {
            let problem = "its header has no later version; copy it to a new object";
            return Err(Code::DataLoss.error(problem));
        }
        // An earlier read may still be using a sector that this commit overwrites or frees.
        object.wait_for_reads();
        let mut io = object.row_io(self.workspace);
        // A failed header write or sync evicts its drive, so rule out a lack of descriptors first.
        let _open = io.shards.keep_open()?;

        // Step 1: the dirty pages, and a new writer's claim beside the old root.
        let pages = io.write_pages()?;
        let (set, promised, root) = (state.lock.members.set, state.epoch, state.root.clone());
        let mut header = Header { set, object: object.id, index: 0, promised, root };
        if !state.claimed {
            // A killed writer may have left the other slot unsynced. Make it durable before the
            // spare is overwritten, or a power cut could lose both.
            io.shards.sync()?;
            io.write_spare_slots(&header)?;
        }
        // Step 2.
        io.barrier()?;
        state.claimed = true;

        // Step 3.
        let root = &mut header.root;
        (root.epoch, root.sequence, root.closed) = (state.epoch, root.sequence + 1, false);
        (root.top, root.log_rows) = (object.map.lock().top(), object.log_rows.load(Relaxed));
        edit(root);
        for drive in io.shards.dead().chain(state.outdated.iter().copied()) {
            root.stale.insert(drive as u8);
            root.rebuilding.remove(&(drive as u8));
        }
        io.write_spare_slots(&header)?;
        io.shards.sync()?;
        // Step 4. This slot remains the spare, so the write may fail and needs no sync.
        let _ = headers::write(&io.shards, io.workspace, &header, spare_slot);

        object.map.lock().mark_committed(&pages);
        object.stable.store(true, Relaxed);
        object.array.add(Counter::Commits, 1);
        if header.root.closed {
            (state.epoch, state.claimed) = (state.epoch + 1, false);
        }
        (state.root, state.needs_commit, state.outdated) = (header.root, false, Vec::new());
        Ok(())
    }
}

impl<S: Storage> RowIo<'_, S> {
    fn barrier(&self) -> Result<()> {
        #[cfg(test)]
        if crate::storage::SABOTAGE.get() == Some(crate::storage::Sabotage::NoBarrier) {
            return Ok(());
        }
        self.shards.sync()
    }

    /// Writes `header` to each spare slot, and makes the other slot the spare. A failed write may
    /// still have landed, so it evicts its shard even if the cause was only a lack of space.
    fn write_spare_slots(&mut self, header: &Header) -> Result<()> {
        let shards = &*self.shards;
        let failures = headers::write(shards, self.workspace, header, spare_slot)
            .inspect_err(|error| shards.present().for_each(|one| shards.evict(one.0, error)))?;
        failures.iter().for_each(|(drive, error)| shards.evict(*drive, error));
        shards.live().for_each(|(_, shard)| _ = shard.spare_slot.fetch_xor(1, SeqCst));
        shards.check_quorum()
    }
}

fn spare_slot<S: Storage>(shard: &Shard<S>) -> Range<u64> {
    let slot = shard.spare_slot.load(SeqCst);
    slot..slot + 1
}
