//! Discard and resize. Both free a sector only after committing a root that does not use it.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use tutti_sdk::Result;

use super::Committer;
use super::row_buffer::RowBuffer;
use crate::format::MapEntry;
use crate::storage::{File, FileKind, Storage};

impl<S: Storage> Committer<'_, S> {
    /// Makes `bytes` read as zeros, durably, and leaves no copy of them in the files. They become holes,
    /// so the next write skips the log.
    pub(crate) fn discard(&mut self, bytes: Range<u64>) -> Result<()> {
        self.object.check_bounds(std::slice::from_ref(&bytes))?;
        let rows = self.erase(bytes.clone())?;
        // A sector that was partly zeroed has its old bytes at home, and perhaps in the log.
        match self.object.log_rows.load(Relaxed) {
            0 => self.flush()?,
            _ => self.checkpoint(false)?,
        }
        let (object, geometry) = (self.object, self.object.array.geometry);
        let shards = object.shards.read();
        if !rows.is_empty() {
            shards.free(FileKind::Data, rows);
        }
        shards.free(FileKind::Meta, geometry.log());
        drop(shards);
        // A sector that was wholly zeroed has become a hole, and its home was not written.
        let mut buffer = RowBuffer::covering(geometry, object.id, &self.edges(bytes));
        let io = &mut object.row_io(self.workspace);
        buffer.entries = io.entries(&buffer.rows)?;
        for cell in (0..buffer.cells()).filter(|&cell| buffer.entries[cell].is_hole()) {
            io.shards.free_home(buffer.drive(cell), buffer.rows[cell / geometry.width()]);
        }
        Ok(())
    }

    /// The parts of `bytes` that lie before and after its whole stripes.
    fn edges(&self, bytes: Range<u64>) -> [Range<u64>; 2] {
        let stripe_bytes = self.object.array.geometry.stripe_bytes();
        let start = bytes.start.next_multiple_of(stripe_bytes).min(bytes.end);
        let end = (bytes.end - bytes.end % stripe_bytes).max(start);
        [bytes.start..start, end..bytes.end]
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
        let edges = self.edges(bytes);
        self.prepare_write()?;
        // A partial stripe at either end needs new parity, so it is written with zeros.
        for edge in edges.chunks(1).filter(|edge| !edge[0].is_empty()) {
            self.state.needs_commit = true;
            while object.row_io(self.workspace).write_rows(edge, None)?.is_err() {
                self.checkpoint(false)?;
                self.state.needs_commit = true;
            }
        }
        let rows = geometry.rows(edges[0].end)..geometry.rows(edges[1].start);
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
