//! Commits, which make a new root, and checkpoints, which empty the log.
//!
//! A commit has four steps. A crash in any leaves the old root or the new, each of them whole.
//!
//! 1. Write the map's dirty pages. A new writer also *claims* an epoch in the headers. As in Paxos,
//!    once N drives have that claim, no root that a dead writer left on an absent drive can outrank
//!    ours.
//! 2. Sync every live drive. This is the barrier: no header names a sector that is not durable.
//! 3. Write the root to each drive's spare header slot, and sync. It is now committed.
//! 4. Copy it to the other slot, so that damage to one cannot bring back the old root.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use tutti_sdk::{Code, Result};

use super::locks::Patience;
use super::map::leads_to_log;
use super::shards::Shard;
use super::sheet::Sheet;
use super::{Access, Alone};
use crate::array::Counter;
use crate::disk::{Disk, File, LockMode, Part};
use crate::format::{Header, Root};

impl<D: Disk> Alone<'_, D> {
    /// Makes this runtime the object's one writer.
    pub(super) fn own(&mut self, patience: Patience) -> Result<()> {
        self.ledger.locks.set(LockMode::Exclusive, patience)?;
        let shards = self.object.shards.read();
        for (drive, _) in shards.live().filter(|&(drive, _)| !self.ledger.locks.covers(drive)) {
            shards.evict(drive, &Code::DeviceError.error("it cannot be locked for writing"));
        }
        shards.expect_quorum()
    }

    /// Gets ready for a write.
    pub(super) fn prepare(&mut self) -> Result<()> {
        self.own(Patience::BRIEF)?;
        let is_due = self.ledger.owes_commit || self.object.has_many_dirty_pages();
        if is_due { self.commit(|_| {}) } else { Ok(()) }
    }

    /// Makes the root that we found the one that every later open finds.
    pub(super) fn settle(&mut self) -> Result<()> {
        let hold = self.ledger.locks.hold();
        let settled =
            self.own(Patience::NONE).and_then(|()| self.commit(|root| root.closed = true));
        settled.and(self.ledger.locks.set(hold, Patience::NONE))
    }

    pub(super) fn commit_changes(&mut self) -> Result<()> {
        let has_changes = self.ledger.owes_commit || self.object.map.lock().dirty_pages() > 0;
        if has_changes { self.commit(|_| {}) } else { Ok(()) }
    }

    /// Commits the map as it is, in a root that `edit` has had its way with.
    ///
    /// After a failure, either no new root was written or too few shards are left to write at all.
    pub(super) fn commit(&mut self, edit: impl FnOnce(&mut Root)) -> Result<()> {
        assert_eq!(self.ledger.locks.hold(), LockMode::Exclusive);
        let (object, ledger) = (self.object, &mut *self.ledger);
        if ledger.epoch.max(ledger.root.sequence) == u64::MAX {
            return Err(
                Code::DataLoss.error("its header has no later version; copy it to a new object")
            );
        }
        object.drain();
        let mut access = object.access(self.workspace);
        // Past this point, a write or a sync that fails costs its drive.
        let _open = access.shards.keep_open()?;
        let sealed = access.write_pages()?;
        let (set, promised, root) = (object.set, ledger.epoch, ledger.root.clone());
        let mut header = Header { set, object: object.id, index: 0, promised, root };
        if !ledger.claimed {
            // The slot that we keep may so far be only in a cache.
            access.shards.sync()?;
            access.write_spare_slots(&header)?;
        }
        access.barrier()?;
        ledger.claimed = true;

        let root = &mut header.root;
        (root.epoch, root.sequence, root.closed) = (ledger.epoch, root.sequence + 1, false);
        (root.top, root.log_rows) = (object.map.lock().top(), object.log_rows.load(Relaxed));
        edit(root);
        for drive in access.shards.dead().chain(ledger.behind.iter().copied()) {
            root.stale.insert(drive as u8);
            root.mending.remove(&(drive as u8));
        }
        access.write_spare_slots(&header)?;
        access.shards.sync()?;
        // It stays the spare slot, so nothing depends on this write.
        let _ = access.shards.write_headers(access.workspace, &header, spare_slot);

        object.map.lock().committed(&sealed);
        object.settled.store(true, Relaxed);
        object.array.add(Counter::Commits, 1);
        if header.root.closed {
            (ledger.epoch, ledger.claimed) = (ledger.epoch + 1, false);
        }
        (ledger.root, ledger.owes_commit, ledger.behind) = (header.root, false, Vec::new());
        Ok(())
    }

    /// Moves every logged sector home, and frees the log.
    pub(super) fn checkpoint(&mut self, closing: bool) -> Result<()> {
        // Until this commit, the root on disk may need what is at home.
        self.commit_changes()?;
        let geometry = self.object.array.geometry;
        let mut rest = 0..geometry.rows(self.ledger.root.extent);
        while !rest.is_empty() {
            let mut rows = Vec::new();
            while (rows.len() as u64) < geometry.band_rows() && !rest.is_empty() {
                let mut access = self.access();
                let leaf = access.seek(rest.clone(), leads_to_log)?.unwrap_or(rest.end..rest.end);
                rest.start = leaf.end;
                let leaf: Vec<_> = leaf.collect();
                let entries = access.entries(&leaf)?;
                let lines = leaf.into_iter().zip(entries.chunks(geometry.width()));
                rows.extend(
                    lines.filter(|line| line.1.iter().any(|e| e.place() != 0)).map(|l| l.0),
                );
            }
            self.access().move_home(rows)?;
            if self.object.has_many_dirty_pages() {
                self.commit(|_| {})?;
            }
        }
        self.commit(|root| (root.log_rows, root.closed) = (0, closing))?;
        self.object.log_rows.store(0, Relaxed);
        self.object.array.add(Counter::Checkpoints, 1);
        Ok(())
    }

    pub(super) fn close(&mut self) -> Result<()> {
        if self.object.log_rows.load(Relaxed) == 0 {
            return self.commit(|root| root.closed = true);
        }
        self.checkpoint(true)?;
        let geometry = &self.object.array.geometry;
        let log = geometry.bytes(geometry.log().start)..geometry.bytes(geometry.log().end);
        let shards = self.object.shards.read();
        shards.live().for_each(|(_, shard)| drop(shard.file(Part::Meta).free(log.clone())));
        Ok(())
    }
}

impl<D: Disk> Access<'_, D> {
    fn barrier(&self) -> Result<()> {
        #[cfg(test)]
        if crate::sim::Sabotage::NoBarrier.is_on() {
            return Ok(());
        }
        self.shards.sync()
    }

    /// A shard that may or may not have the header is evicted, even if only space ran out.
    fn write_spare_slots(&mut self, header: &Header) -> Result<()> {
        let failures =
            self.shards.write_headers(self.workspace, header, spare_slot).inspect_err(|error| {
                self.shards.present().for_each(|(drive, _)| self.shards.evict(drive, error))
            })?;
        failures.iter().for_each(|(drive, error)| self.shards.evict(*drive, error));
        self.shards.live().for_each(|(_, shard)| _ = shard.spare_slot.fetch_xor(1, SeqCst));
        self.shards.expect_quorum()
    }

    fn move_home(&mut self, rows: Vec<u64>) -> Result<()> {
        let mut sheet = Sheet::new(self.object.array.geometry, self.object.id, rows);
        self.look_up(&mut sheet)?;
        let logged: Vec<_> = sheet.entries.iter().map(|entry| entry.place() != 0).collect();
        let is_wanted = |cell: usize| logged[cell] && self.shards.is_live(sheet.drive(cell));
        let wanted: Vec<_> = (0..sheet.cells()).map(is_wanted).collect();
        self.fill(&sheet, &wanted)?;
        sheet.entries.iter_mut().for_each(|entry| *entry = entry.at(0));
        let moves = (0..sheet.cells()).filter(|&cell| wanted[cell]).map(|cell| sheet.way(cell));
        self.shards.write(&mut self.workspace.port, &mut self.workspace.rows, moves.collect())?;
        self.adopt(&sheet, &logged, &wanted)
    }
}

fn spare_slot<D: Disk>(shard: &Shard<D>) -> std::ops::Range<u64> {
    let slot = shard.spare_slot.load(SeqCst);
    slot..slot + 1
}
