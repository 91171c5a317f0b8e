//! Restoring an object's redundancy. Scrubbing and rebuilding are one loop: verify, decode, repair.

use std::collections::BTreeSet;
use std::ops::Range;

use tutti_sdk::Result;

use super::shards::{Shard, Shards};
use super::sheet::Sheet;
use super::{Object, Survey};
use crate::array::Workspace;
use crate::disk::{Disk, File, LockMode, Part};
use crate::set::Members;

impl<D: Disk> Object<D> {
    pub(crate) fn rows(&self) -> u64 {
        self.array.geometry.rows(self.ledger.read().root.extent)
    }

    /// Gives every one of `members` a shard that takes writes. If any lacks something, it returns
    /// the first row that may.
    pub(crate) fn rejoin(
        &self,
        members: &Members<D>,
        workspace: &mut Workspace<D>,
    ) -> Result<Option<u64>> {
        let mut alone = self.alone(workspace);
        // The files that are open may have lost their names, so look at what has those names now.
        let found = Survey::take(members, self.id, alone.workspace)?;
        let shards = self.shards.read();
        let present = || (0..members.drives.len()).filter(|&drive| members.drives[drive].is_some());
        let absent: Vec<_> = present()
            .filter(|&drive| !shards.is_live(drive) || !found.shards.is_live(drive))
            .collect();
        drop(shards);
        let is_lacking = present().any(|drive| found.lacking.contains(&drive));
        if absent.is_empty() && !is_lacking && !found.frayed && self.is_settled() {
            return Ok(None);
        }

        alone.ledger.behind.extend(found.behind);
        alone.prepare()?;
        alone.commit_changes()?;
        absent.iter().for_each(|&drive| self.shards.write().all[drive] = None);
        // A drive must be stale in the root before it has a header, or it could pass for whole.
        alone.commit(|_| {})?;
        alone.ledger.locks.follow(members);
        let mut newcomers = alone.ledger.locks.narrow(members);
        (0..members.drives.len())
            .filter(|drive| !absent.contains(drive))
            .for_each(|drive| newcomers.drives[drive] = None);
        let bytes = self.array.geometry.bytes(self.array.geometry.rows(alone.ledger.root.extent));
        let made = Shards::gather(&newcomers, |drive| Shard::<D>::make(drive, self.id))?;
        let mut shards = self.shards.write();
        for (place, shard) in shards.all.iter_mut().zip(made.all).filter(|one| one.1.is_some()) {
            *place = shard;
        }
        drop(shards);
        let shards = self.shards.read();
        shards.change(|shard| shard.file(Part::Data).resize(bytes))?;
        shards.sync_with_names()?;
        let live: BTreeSet<_> = shards.live().map(|(drive, _)| drive as u8).collect();
        drop(shards);
        alone.commit(|root| {
            let mendable = &root.stale & &live;
            if !mendable.is_subset(&root.mending) {
                (root.mending, root.mended_rows) = (mendable, 0);
            }
        })?;
        let root = &alone.ledger.root;
        Ok((!root.mending.is_empty()).then_some(root.mended_rows))
    }

    /// The first few of `rows` that are not holes.
    pub(crate) fn next_stored(
        &self,
        workspace: &mut Workspace<D>,
        rows: Range<u64>,
    ) -> Result<Option<Range<u64>>> {
        self.access(workspace).seek(rows, |pointer| !pointer.is_hole())
    }

    /// Checks and repairs, on every live drive, `rows` of one leaf and the pages that lead to them.
    pub(crate) fn verify(&self, workspace: &mut Workspace<D>, rows: Range<u64>) -> Result<()> {
        let mut access = self.access(workspace);
        access.verify_pages(rows.start)?;
        let mut sheet = Sheet::new(self.array.geometry, self.id, rows.collect());
        access.look_up(&mut sheet)?;
        let is_wanted = |cell: usize| {
            !sheet.entries[cell].is_hole() && access.shards.is_live(sheet.drive(cell))
        };
        let wanted: Vec<_> = (0..sheet.cells()).map(is_wanted).collect();
        access.fill(&sheet, &wanted)?;
        access.unrepaired.map_or(Ok(()), Err)
    }

    /// Makes repairs durable, and records that `rows` were verified after the last `rejoin`.
    pub(crate) fn mended(&self, workspace: &mut Workspace<D>, rows: Range<u64>) -> Result<()> {
        let mut alone = self.alone(workspace);
        let (root, is_writer) =
            (&alone.ledger.root, alone.ledger.locks.hold() == LockMode::Exclusive);
        if !is_writer || root.mending.is_empty() || rows.start > root.mended_rows {
            // What was verified is the map as it is now, so a crash must not bring back the last.
            is_writer.then(|| alone.commit_changes()).transpose()?;
            return self.shards.read().sync();
        }
        alone.commit(|root| {
            root.mended_rows = root.mended_rows.max(rows.end);
            if root.mended_rows >= self.array.geometry.rows(root.extent) {
                root.stale = &root.stale - &std::mem::take(&mut root.mending);
            }
        })
    }

    /// Whether one of `members` could not be given all that it should have.
    pub(crate) fn left_out(&self, members: &Members<D>) -> Option<usize> {
        self.shards.read().dead().find(|&drive| members.drives[drive].is_some())
    }
}
