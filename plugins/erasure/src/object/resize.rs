//! Discard and resize. Both free a sector only after committing a root that does not use it.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use tutti_sdk::Result;

use super::Committer;
use crate::format::MapEntry;
use crate::storage::{File, FileKind, Storage};

impl<S: Storage> Committer<'_, S> {
    /// Makes `bytes` read as zeros, durably. They become holes, so the next write skips the log.
    pub(crate) fn discard(&mut self, bytes: Range<u64>) -> Result<()> {
        self.object.check_bounds(std::slice::from_ref(&bytes))?;
        let rows = self.erase(bytes)?;
        self.flush()?;
        if !rows.is_empty() {
            self.object.shards.read().free(FileKind::Data, rows);
        }
        Ok(())
    }

    /// Changes the size, atomically and durably.
    pub(crate) fn resize(&mut self, size: u64) -> Result<()> {
        self.object.array.geometry.check_size(size)?;
        self.prepare_write()?;
        let old = self.object.size();
        if size > old {
            // Bytes that an earlier shrink cut off must not reappear.
            self.finish_shrink()?;
            let shards = self.object.shards.read();
            shards.resize_data(size).inspect_err(|_| drop(shards.resize_data(old)))?;
        }
        self.commit(&|root| (root.size, root.mapped_size) = (size, root.mapped_size.max(size)))?;
        self.object.size.store(size, Relaxed);
        self.object.wait_for_reads();
        // The resize has succeeded even if this fails. The next resize tries it again.
        let _ = self.finish_shrink();
        Ok(())
    }

    /// Reserves the space for the catalog's commits, so that a full set can still remove names.
    pub(crate) fn reserve_for_catalog(&mut self) -> Result<()> {
        let geometry = &self.object.array.geometry;
        let bytes = geometry.bytes(geometry.log().start + geometry.log_limit(0));
        self.object.shards.read().modify(FileKind::Meta, |file| file.reserve(bytes))
    }

    /// Zeroes `bytes`, and returns the rows of the whole stripes among them. It may commit.
    ///
    /// A write to a new hole would go to its home, which the committed root may still use. So each
    /// step sets `needs_commit` first, in case a later step fails.
    fn erase(&mut self, bytes: Range<u64>) -> Result<Range<u64>> {
        let (object, geometry) = (self.object, self.object.array.geometry);
        let start = bytes.start.next_multiple_of(geometry.stripe_bytes()).min(bytes.end);
        let end = (bytes.end - bytes.end % geometry.stripe_bytes()).max(start);
        self.prepare_write()?;
        // A partial stripe at either end needs new parity, so it is written with zeros.
        let edges = [bytes.start..start, end..bytes.end];
        for edge in edges.chunks(1).filter(|edge| !edge[0].is_empty()) {
            self.state.needs_commit = true;
            while object.row_io(self.workspace).write_rows(edge, None)?.is_err() {
                self.checkpoint(false)?;
                self.state.needs_commit = true;
            }
        }
        let rows = geometry.rows(start)..geometry.rows(end);
        let mut rest = rows.clone();
        while let Some(leaf) = { object.row_io(self.workspace).next_stored(rest.clone())? } {
            rest.start = leaf.end;
            let leaf: Vec<_> = leaf.collect();
            let holes = vec![MapEntry::HOLE; leaf.len() * geometry.width()];
            self.state.needs_commit = true;
            object.row_io(self.workspace).set_entries(&leaf, &holes)?;
            if object.has_many_dirty_pages() {
                self.commit(&|_| {})?;
            }
        }
        Ok(rows)
    }

    /// Erases what a shrink has cut off. That can take many commits, so to be atomic a shrink
    /// commits its new size first.
    fn finish_shrink(&mut self) -> Result<()> {
        let (size, mapped) = (self.state.root.size, self.state.root.mapped_size);
        if mapped == size {
            return Ok(());
        }
        self.erase(size..mapped.next_multiple_of(self.object.array.geometry.stripe_bytes()))?;
        self.commit(&|root| root.mapped_size = size)?;
        self.object.shards.read().resize_data(size)
    }
}
