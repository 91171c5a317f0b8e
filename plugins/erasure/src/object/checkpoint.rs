//! Checkpoints, which empty the log by copying each logged sector to its home between two commits.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use rustix_futex_sync::Mutex;
use tutti_sdk::Result;

use super::row_buffer::RowBuffer;
use super::{Committer, Object, RowIo};
use crate::array::{Counter, IDLE_WORKSPACES_MAX, Workspace};
use crate::format::MapEntry;
use crate::map::has_logged_sectors;
use crate::storage::Storage;

impl<S: Storage> Committer<'_, S> {
    pub(super) fn checkpoint(&mut self, closing: bool) -> Result<()> {
        // Until the logged sectors are committed, the root on disk needs the old ones at home.
        self.flush()?;
        let (object, geometry) = (self.object, self.object.array.geometry);
        let rest = Mutex::new(0..geometry.rows(self.state.root.mapped_size));
        // Several threads copy a long log, so that its reads, checksums and writes overlap.
        let bands = object.log_rows.load(Relaxed) / geometry.band_rows();
        let threads = (bands as usize / 2).min(IDLE_WORKSPACES_MAX);
        loop {
            let copy = |workspace: &mut Workspace<S>| object.copy_log_home(workspace, &rest);
            if threads > 1 {
                let results = S::map_parallel(threads, &|_| object.array.with_workspace(copy));
                results.into_iter().collect::<Result<()>>()?;
            } else {
                copy(self.workspace)?;
            }
            if rest.lock().is_empty() {
                break;
            }
            self.commit(&|_| {})?;
        }
        // The log's slots may be reused only once a root that does not need them is durable.
        self.commit(&|root| (root.log_rows, root.closed) = (0, closing))?;
        object.log_rows.store(0, Relaxed);
        object.array.add(Counter::Checkpoints, 1);
        Ok(())
    }
}

impl<S: Storage> Object<S> {
    /// Takes rows from `rest` and copies them, until none is left or the map needs a commit.
    fn copy_log_home(&self, workspace: &mut Workspace<S>, rest: &Mutex<Range<u64>>) -> Result<()> {
        loop {
            let mut rest = rest.lock();
            if rest.is_empty() || self.has_many_dirty_pages() {
                return Ok(());
            }
            let mut io = self.row_io(workspace);
            let rows = io.take_logged_rows(&mut rest)?;
            drop(rest);
            io.copy_home(rows)?;
        }
    }
}

impl<S: Storage> RowIo<'_, S> {
    /// Advances `rest` past about a band of rows that have logged sectors, and returns those.
    fn take_logged_rows(&mut self, rest: &mut Range<u64>) -> Result<Vec<u64>> {
        let (geometry, mut rows) = (self.object.array.geometry, Vec::new());
        while (rows.len() as u64) < geometry.band_rows() && rest.start < rest.end {
            let leaf = self.seek(rest.clone(), has_logged_sectors)?.unwrap_or(rest.end..rest.end);
            rest.start = leaf.end;
            let entries = self.entries(&Vec::from_iter(leaf.clone()))?;
            let is_logged = |row: &[MapEntry]| row.iter().any(|entry| entry.is_logged());
            let logged = entries.chunks(geometry.width()).map(is_logged);
            rows.extend(leaf.zip(logged).filter_map(|(row, logged)| logged.then_some(row)));
        }
        Ok(rows)
    }

    /// Copies the logged sectors of `rows` to their homes, and points the map there.
    fn copy_home(&mut self, rows: Vec<u64>) -> Result<()> {
        let mut buffer = RowBuffer::new(self.object.array.geometry, self.object.id, rows);
        self.look_up(&mut buffer)?;
        let logged: Vec<_> = buffer.entries.iter().map(|entry| entry.is_logged()).collect();
        let is_wanted = |cell: usize| logged[cell] && self.shards.is_live(buffer.drive(cell));
        let wanted: Vec<_> = (0..buffer.cells()).map(is_wanted).collect();
        self.read_cells(&buffer, &wanted)?;
        buffer.entries.iter_mut().for_each(|entry| *entry = entry.moved_to(0));
        let ios = (0..wanted.len()).filter(|&cell| wanted[cell]).map(|cell| buffer.sector_io(cell));
        self.shards.write(&mut self.workspace.queue, &mut self.workspace.rows, ios.collect())?;
        self.publish(&buffer, &logged, &wanted)
    }
}
