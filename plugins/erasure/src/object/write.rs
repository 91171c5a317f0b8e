//! The write path: compute each row's parity, and store the changed sectors where the committed
//! root does not point. Nothing here is durable until the next commit.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use tutti_ec::Change;
use tutti_sdk::{Code, Result};

use super::row_buffer::RowBuffer;
use super::{Object, RowIo};
use crate::array::{Counter, Workspace};
use crate::format::{CATALOG, MapEntry};
use crate::storage::Storage;

/// Fills a slice with the bytes to write, given the index of a range and an offset in it.
pub(super) type Source<'a> = &'a mut dyn FnMut(usize, usize, &mut [u8]);

/// How much of a cell a write replaces.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Coverage {
    None,
    Partial,
    Whole,
}

/// The log has too few slots left, and nothing was written.
pub(super) struct LogFull;

impl<S: Storage> Object<S> {
    /// Writes `ranges` from a [`Source`]. None may be empty, and together they are about a band.
    pub(crate) fn write(
        &self,
        workspace: &mut Workspace<S>,
        ranges: &[Range<u64>],
        mut source: impl FnMut(usize, usize, &mut [u8]),
    ) -> Result<()> {
        loop {
            let state = self.state.read();
            self.check_bounds(ranges)?;
            let is_ready = state.is_writer() && !state.needs_commit;
            if !is_ready || self.has_many_dirty_pages() {
                drop(state);
                self.committer(workspace).prepare_write()?;
            } else if self.row_io(workspace).write_rows(ranges, Some(&mut source))?.is_ok() {
                return Ok(());
            } else {
                let seen = state.root.version();
                drop(state);
                let mut committer = self.committer(workspace);
                // Many threads find the log full together. Only the first needs to checkpoint.
                if committer.state.root.version() == seen {
                    committer.checkpoint(false)?;
                }
            }
        }
    }

    pub(crate) fn write_all(
        &self,
        workspace: &mut Workspace<S>,
        offset: u64,
        bytes: &[u8],
    ) -> Result<()> {
        self.array.geometry.bands(offset..offset + bytes.len() as u64).try_for_each(|band| {
            let from = &bytes[(band.start - offset) as usize..];
            self.write(workspace, &[band], |_, at, to| to.copy_from_slice(&from[at..][..to.len()]))
        })
    }

    /// Reserves `count` adjacent slots of the log, and returns the index of the first.
    fn take_log_slots(&self, count: u64) -> Result<u64, LogFull> {
        let geometry = &self.array.geometry;
        let limit = geometry.log_limit(if self.id == CATALOG { 0 } else { self.size() }).max(count);
        assert!(count <= geometry.log_rows, "a write has the rows of two bands at most");
        let take = |taken| (count == 0 || taken + count <= limit).then_some(taken + count);
        self.log_rows.fetch_update(Relaxed, Relaxed, take).map_err(|_| LogFull)
    }

    /// Computes a row's parity, by delta if given the `old` bytes of the changed sectors.
    fn compute_parity<'a>(
        &self,
        sectors: &mut [&mut [u8]],
        coverage: &[Coverage],
        old: Option<&mut impl Iterator<Item = &'a [u8]>>,
    ) -> Result<()> {
        let (data, parity) = sectors.split_at_mut(self.array.geometry.data);
        let coded = match old {
            None => self.array.codec.create(data, parity),
            Some(old) => {
                self.array.add(Counter::UpdatedRows, 1);
                let changed = (0..data.len()).filter(|&index| coverage[index] != Coverage::None);
                let changes =
                    changed.zip(old).map(|(index, old)| Change { index, old, new: data[index] });
                self.array.codec.update(&changes.collect::<Vec<_>>(), parity)
            }
        };
        coded.map_err(|error| Code::Internal.error(error.to_string()))
    }
}

impl<S: Storage> RowIo<'_, S> {
    /// Writes `ranges` from `source`. With no source it writes zeros, and sectors that end up all
    /// zero become holes.
    pub(super) fn write_rows(
        &mut self,
        ranges: &[Range<u64>],
        mut source: Option<Source<'_>>,
    ) -> Result<Result<(), LogFull>> {
        let (object, geometry) = (self.object, self.object.array.geometry);
        self.shards.check_quorum()?;
        let mut buffer = RowBuffer::covering(geometry, object.id, ranges);
        let _rows = object.rows.lock(buffer.rows.clone());
        self.look_up(&mut buffer)?;
        let coverage = coverage(&buffer, ranges);
        let mut changed: Vec<_> = coverage.iter().map(|&cell| cell != Coverage::None).collect();
        changed.chunks_mut(geometry.width()).for_each(|row| row[geometry.data..].fill(true));
        // A row that overwrites a stored sector takes one log slot, the same on every drive.
        let overwrites = |cell: usize| changed[cell] && !buffer.entries[cell].is_hole();
        let logged: Vec<_> = buffer.row_cells().map(|mut row| row.any(overwrites)).collect();
        let slots = logged.iter().filter(|&&logged| logged).count() as u64;
        let Ok(mut slot) = object.take_log_slots(slots) else { return Ok(Err(LogFull)) };
        object.array.add(Counter::LoggedRows, slots);

        // Read the old sectors that the new parity needs, and lay the new bytes over them.
        let mut wanted = vec![false; buffer.cells()];
        let plan = |row| self.plan_reads(&buffer, &row, &coverage, &mut wanted);
        let updates: Vec<_> = buffer.row_cells().map(plan).collect();
        self.read_cells(&buffer, &wanted)?;
        let memory = &mut self.workspace.rows;
        let mut old = Vec::new();
        for (row, _) in buffer.row_cells().zip(&updates).filter(|&(_, &update)| update) {
            let covered = row.filter(|&cell| coverage[cell] != Coverage::None);
            covered.for_each(|cell| old.extend_from_slice(&memory[buffer.bytes(cell)]));
        }
        for (number, range) in ranges.iter().enumerate() {
            for span in geometry.spans(range) {
                let bytes = &mut memory[buffer.bytes_of(&span)];
                match &mut source {
                    Some(source) => source(number, span.in_range, bytes),
                    None => bytes.fill(0),
                }
            }
        }

        // Compute parity, and give each changed sector a checksum and a location.
        let (mut old, mut ios) = (old.chunks(geometry.sector), Vec::with_capacity(buffer.cells()));
        for ((row, update), logged) in buffer.row_cells().zip(updates).zip(logged) {
            let mut sectors = buffer.columns(memory, &row);
            let old = update.then_some(&mut old);
            object.compute_parity(&mut sectors, &coverage[row.clone()], old)?;
            slot += u64::from(logged);
            for (cell, sector) in row.clone().zip(sectors).filter(|&(cell, _)| changed[cell]) {
                if source.is_none() && sector.iter().all(|&byte| byte == 0) {
                    buffer.entries[cell] = MapEntry::HOLE;
                    continue;
                }
                let location = if buffer.entries[cell].is_hole() { 0 } else { slot as u16 };
                buffer.entries[cell] = MapEntry::of(sector, location);
                ios.push(buffer.sector_io(cell));
            }
        }
        self.shards.write(&mut self.workspace.queue, memory, ios)?;
        self.publish(&buffer, &changed, &wanted).map(Ok)
    }

    /// Puts the entries of `buffer` in the map, once its `changed` cells are on the live drives.
    ///
    /// A dead drive that misses a change can no longer help to decode that row. So first verify and
    /// repair the row's other cells, unless they are `verified` already. If that fails, the map
    /// keeps the old row, which can be read again when the drive returns.
    pub(super) fn publish(
        &mut self,
        buffer: &RowBuffer,
        changed: &[bool],
        verified: &[bool],
    ) -> Result<()> {
        if self.shards.dead().next().is_some() {
            let is_live = |cell: usize| self.shards.is_live(buffer.drive(cell));
            let mut to_verify = vec![false; buffer.cells()];
            let is_missed = |cell: usize| changed[cell] && !is_live(cell);
            for row in buffer.row_cells().filter(|row| row.clone().any(is_missed)) {
                row.for_each(|c| to_verify[c] = is_live(c) && !changed[c] && !verified[c]);
            }
            self.read_cells(buffer, &to_verify)?;
            self.repair_error.take().map_or(Ok(()), Err)?;
        }
        self.set_entries(&buffer.rows, &buffer.entries)
    }

    /// Marks in `wanted` the old sectors that a row's new parity needs. Returns true to update the
    /// parity by delta, and false to compute it anew, whichever reads fewer sectors.
    fn plan_reads(
        &self,
        buffer: &RowBuffer,
        row: &Range<usize>,
        coverage: &[Coverage],
        wanted: &mut [bool],
    ) -> bool {
        let data = buffer.geometry.data;
        // A delta needs the old parity and the data being replaced. Otherwise it is the data kept.
        let needs = |update: bool, cell: usize| match cell < row.start + data {
            true => coverage[cell] != if update { Coverage::None } else { Coverage::Whole },
            false => update,
        };
        let reads = |cell: usize| match buffer.entries[cell].is_hole() {
            true => 0,
            false if self.shards.is_live(buffer.drive(cell)) => 1,
            false => data,
        };
        let cost =
            |update| row.clone().filter(|&cell| needs(update, cell)).map(reads).sum::<usize>();
        let update = cost(true) < cost(false);
        row.clone().for_each(|cell| wanted[cell] = needs(update, cell));
        update
    }
}

/// How much of each cell `ranges` replace. Touching ranges are joined, as they may fill a cell.
fn coverage(buffer: &RowBuffer, ranges: &[Range<u64>]) -> Vec<Coverage> {
    let mut joined = ranges.to_vec();
    joined.sort_unstable_by_key(|range| range.start);
    joined.dedup_by(|next, last| {
        let touches = next.start <= last.end;
        last.end = if touches { last.end.max(next.end) } else { last.end };
        touches
    });
    let mut coverage = vec![Coverage::None; buffer.cells()];
    for span in joined.iter().flat_map(|range| buffer.geometry.spans(range)) {
        let is_whole = span.in_sector.len() == buffer.geometry.sector;
        coverage[buffer.cell_of(&span)] =
            if is_whole { Coverage::Whole } else { Coverage::Partial };
    }
    coverage
}
