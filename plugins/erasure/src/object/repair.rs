//! Restores an object's redundancy. A scrub and a rebuild take the same steps: `rejoin_drives`,
//! then `verify` for each leaf's rows, which repairs them as a read does, then `record_verified`.

use std::collections::BTreeSet;
use std::ops::Range;

use tutti_sdk::Result;

use super::headers::HeaderScan;
use super::row_buffer::RowBuffer;
use super::shards::Shards;
use super::{Committer, RowIo};
use crate::members::Members;
use crate::storage::{Drive, Storage};

impl<S: Storage> Committer<'_, S> {
    /// Gives each of `members` a live shard. If any needs a rebuild, returns the row to start at.
    pub(crate) fn rejoin_drives(&mut self, members: &Members<S>) -> Result<Option<u64>> {
        let (object, id) = (self.object, self.object.id);
        // The open files may have been deleted or replaced, so open them again by name.
        let scan = HeaderScan::read(members, id, self.workspace)?;
        let present = || (0..members.drives.len()).filter(|&drive| members.contains(drive));
        let is_live = |drive| object.shards.read().is_live(drive) && scan.shards.is_live(drive);
        let joining: Vec<_> = present().filter(|&drive| !is_live(drive)).collect();
        let is_degraded = present().any(|drive| scan.degraded.contains(&drive));
        if joining.is_empty() && !is_degraded && !scan.has_old_slot && object.is_stable() {
            return Ok(None);
        }

        self.state.outdated.extend(scan.outdated);
        self.prepare_write()?;
        self.flush()?;
        joining.iter().for_each(|&drive| object.shards.write().all[drive] = None);
        // Mark the joining drives stale before they get a header, or after a crash they would
        // pass for complete.
        self.commit(&|_| {})?;
        self.state.lock.extend_to(members);
        let mut locked = self.state.lock.members.clone();
        for drive in (0..locked.drives.len()).filter(|drive| !joining.contains(drive)) {
            locked.drives[drive] = None;
        }
        let opened = Shards::open(&locked, |drive, kind| {
            drive.open(id, kind).or_else(|_| drive.create(id, kind))
        })?;
        let mut shards = object.shards.write();
        for (slot, shard) in shards.all.iter_mut().zip(opened.all).filter(|one| one.1.is_some()) {
            *slot = shard;
        }
        drop(shards);
        let shards = object.shards.read();
        shards.resize_data(self.state.root.mapped_size)?;
        shards.sync_with_names()?;
        let live: BTreeSet<_> = shards.live().map(|(drive, _)| drive as u8).collect();
        drop(shards);
        // An earlier rebuild's progress holds only if it covered all of these drives.
        self.commit(&|root| {
            let rebuildable = &root.stale & &live;
            if !rebuildable.is_subset(&root.rebuilding) {
                (root.rebuilding, root.rebuilt_rows) = (rebuildable, 0);
            }
        })?;
        Ok((!self.state.root.rebuilding.is_empty()).then_some(self.state.root.rebuilt_rows))
    }

    /// Makes repairs durable, and records that `rows` were verified since `rejoin_drives`. Once
    /// every row has been, the drives under rebuild are no longer stale.
    pub(crate) fn record_verified(&mut self, rows: Range<u64>) -> Result<()> {
        let (root, geometry) = (&self.state.root, self.object.array.geometry);
        if !self.state.is_writer() || root.rebuilding.is_empty() || rows.start > root.rebuilt_rows {
            // Only the current map was verified, so a crash must not bring back an older one.
            self.flush()?;
            return self.object.shards.read().sync();
        }
        self.commit(&|root| {
            root.rebuilt_rows = root.rebuilt_rows.max(rows.end);
            if root.rebuilt_rows >= geometry.rows(root.mapped_size) {
                root.stale = &root.stale - &std::mem::take(&mut root.rebuilding);
            }
        })
    }
}

impl<S: Storage> RowIo<'_, S> {
    /// Verifies and repairs, on every live drive, `rows` of one leaf and the map pages above them.
    pub(crate) fn verify(mut self, rows: Range<u64>) -> Result<()> {
        self.verify_pages(rows.start)?;
        let mut buffer = RowBuffer::new(self.object.array.geometry, self.object.id, rows.collect());
        self.look_up(&mut buffer)?;
        let is_wanted = |cell: usize| {
            !buffer.entries[cell].is_hole() && self.shards.is_live(buffer.drive(cell))
        };
        self.read_cells(&buffer, &Vec::from_iter((0..buffer.cells()).map(is_wanted)))?;
        self.repair_error.map_or(Ok(()), Err)
    }
}
