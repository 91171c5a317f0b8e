//! The read path: verify every sector against the map, decode those that fail, and rewrite them.

use std::ops::Range;

use tutti_sdk::Result;

use super::row_buffer::RowBuffer;
use super::shards::SectorIo;
use super::{Object, RowIo};
use crate::array::{Counter, Workspace};
use crate::storage::{Pages, Storage};

#[derive(Clone, Copy, PartialEq, Eq)]
enum CellState {
    Unread,
    /// In memory, and it matches its entry.
    Good,
    /// Its drive returned an error, or bytes that do not match.
    Bad,
}

impl<S: Storage> Object<S> {
    /// Reads `ranges`. None may be empty, and together they are about a band. It calls
    /// `deliver(index of the range, offset in it, bytes)` with verified bytes only.
    pub(crate) fn read(
        &self,
        workspace: &mut Workspace<S>,
        ranges: &[Range<u64>],
        mut deliver: impl FnMut(usize, usize, &[u8]),
    ) -> Result<()> {
        let (mut io, geometry) = (self.row_io(workspace), self.array.geometry);
        self.check_bounds(ranges)?;
        let mut buffer = RowBuffer::covering(geometry, self.id, ranges);
        io.look_up(&mut buffer)?;
        let mut wanted = vec![false; buffer.cells()];
        // The sectors of a stripe unit are adjacent in memory, and one large copy is the quickest.
        let mut pieces: Vec<(usize, usize, Range<usize>)> = Vec::new();
        for (number, range) in ranges.iter().enumerate() {
            for span in geometry.spans(range) {
                wanted[buffer.cell_of(&span)] = true;
                match (buffer.bytes_of(&span), pieces.last_mut()) {
                    (next, Some((of, _, last))) if *of == number && last.end == next.start => {
                        last.end = next.end;
                    }
                    (next, _) => pieces.push((number, span.in_range, next)),
                }
            }
        }
        io.read_cells(&buffer, &wanted)?;
        drop(io);
        for (number, in_range, bytes) in pieces {
            deliver(number, in_range, &workspace.rows[bytes]);
        }
        Ok(())
    }

    pub(crate) fn read_to_vec(
        &self,
        workspace: &mut Workspace<S>,
        bytes: Range<u64>,
    ) -> Result<Vec<u8>> {
        let mut all = Vec::new();
        for band in self.array.geometry.bands(bytes) {
            self.read(workspace, &[band], |_, _, bytes| all.extend_from_slice(bytes))?;
        }
        Ok(all)
    }
}

impl<S: Storage> RowIo<'_, S> {
    /// Fetches the map entries of `buffer`, and sizes the workspace for its cells.
    pub(super) fn look_up(&mut self, buffer: &mut RowBuffer) -> Result<()> {
        buffer.entries = self.entries(&buffer.rows)?;
        self.workspace.rows.fit(buffer.cells() * buffer.geometry.sector)
    }

    /// Reads and verifies the `wanted` cells, decoding and repairing where needed. If one row is
    /// beyond recovery, the call fails but still repairs the others.
    pub(super) fn read_cells(&mut self, buffer: &RowBuffer, wanted: &[bool]) -> Result<()> {
        let (data, mut states) = (buffer.geometry.data, vec![CellState::Unread; wanted.len()]);
        let is_live = |&cell: &usize| self.shards.is_live(buffer.drive(cell));
        let is_hole = |&cell: &usize| buffer.entries[cell].is_hole();
        let mut cells = Vec::with_capacity(wanted.len());
        for row in buffer.row_cells() {
            let start = cells.len();
            let available = row.clone().filter(|cell| is_hole(cell) || is_live(cell));
            cells.extend(available.clone().filter(|&cell| wanted[cell]));
            // A wanted cell on a dead drive must be decoded, so read N cells in this same batch.
            // Holes go first, as they cost no I/O.
            if cells.len() - start < row.filter(|&cell| wanted[cell]).count() {
                let mut others: Vec<_> = available.filter(|&cell| !wanted[cell]).collect();
                others.sort_by_key(|cell| !is_hole(cell));
                let needed = data.saturating_sub(cells.len() - start);
                cells.extend(others.into_iter().take(needed));
            }
        }
        self.read_and_verify(buffer, &cells, &mut states)?;

        let is_unfinished = |row: &Range<usize>| {
            row.clone().any(|cell| wanted[cell] && states[cell] != CellState::Good)
        };
        let unfinished: Vec<_> = buffer.row_cells().filter(is_unfinished).collect();
        if unfinished.is_empty() {
            return Ok(());
        }
        // Where a row has fewer than N good cells, read all the rest, even from evicted shards.
        let is_good = |&cell: &usize| states[cell] == CellState::Good;
        let is_short = |row: &Range<usize>| row.clone().filter(is_good).count() < data;
        let rest =
            unfinished.iter().filter(|row| is_short(row)).cloned().flatten().filter(|cell| {
                let is_present = is_hole(cell) || self.shards.all[buffer.drive(*cell)].is_some();
                is_present && states[*cell] == CellState::Unread
            });
        self.read_and_verify(buffer, &rest.collect::<Vec<_>>(), &mut states)?;

        let (mut result, mut repairs) = (Ok(()), Vec::new());
        self.object.array.add(Counter::DecodedRows, unfinished.len() as u64);
        for row in unfinished {
            let decoded = self.decode(buffer, &row, wanted, &states);
            let bad = row.filter(|&cell| decoded.is_ok() && states[cell] == CellState::Bad);
            repairs.extend(bad.map(|cell| buffer.sector_io(cell)));
            result = result.and(decoded);
        }
        self.write_repairs(repairs, |workspace| (&mut workspace.queue, &mut workspace.rows));
        result
    }

    fn read_and_verify(
        &mut self,
        buffer: &RowBuffer,
        cells: &[usize],
        states: &mut [CellState],
    ) -> Result<()> {
        let Workspace { queue, rows: memory, .. } = &mut *self.workspace;
        let stored = cells.iter().filter(|&&cell| !buffer.entries[cell].is_hole());
        let ios = stored.map(|&cell| buffer.sector_io(cell)).collect();
        let failed = self.shards.read(queue, memory, ios)?;
        for &cell in cells {
            let (entry, bytes) = (buffer.entries[cell], &mut memory[buffer.bytes(cell)]);
            states[cell] = CellState::Good;
            if entry.is_hole() {
                bytes.fill(0);
            } else if failed.binary_search(&buffer.sector_io(cell)).is_ok() || !entry.matches(bytes)
            {
                states[cell] = CellState::Bad;
                self.object.array.add(Counter::DamagedSectors, 1);
            }
        }
        Ok(())
    }

    /// Decodes the wanted and the bad cells of one row, and verifies them against the map too.
    fn decode(
        &mut self,
        buffer: &RowBuffer,
        row: &Range<usize>,
        wanted: &[bool],
        states: &[CellState],
    ) -> Result<()> {
        let array = &self.object.array;
        let (mut present, mut absent) = (Vec::new(), Vec::new());
        let sectors = buffer.columns(&mut self.workspace.rows, row);
        for (column, sector) in sectors.into_iter().enumerate() {
            match states[row.start + column] {
                CellState::Good => present.push((column, sector)),
                CellState::Unread if !wanted[row.start + column] => {}
                _ => absent.push((column, sector)),
            }
        }
        let is_right = |(column, sector): &(usize, &mut [u8])| {
            buffer.entries[row.start + column].matches(sector)
        };
        if array.codec.recover(&present, &mut absent).is_ok() && absent.iter().all(is_right) {
            return Ok(());
        }
        let number = buffer.rows[row.start / row.len()];
        let start = number / array.geometry.unit_rows * array.geometry.stripe_bytes();
        let lost = row.clone().filter(|&cell| states[cell] != CellState::Good);
        let what = format!("part of the stripe at byte {start}");
        Err(array.loss_error(&what, lost.map(|cell| buffer.drive(cell))))
    }

    /// Rewrites damaged sectors in place. That needs no log: even a shared lock keeps other
    /// versions out of those locations, and a torn repair leaves a sector that was bad already. An
    /// unstable root gets no repairs, as a newer root may use the same locations.
    pub(super) fn write_repairs(
        &mut self,
        mut ios: Vec<SectorIo>,
        from: fn(&mut Workspace<S>) -> (&mut S::IoQueue, &mut Pages),
    ) {
        ios.retain(|(address, _)| self.shards.is_live(address.drive));
        if ios.is_empty() || !self.object.is_stable() {
            return;
        }
        let (array, (queue, memory)) = (&self.object.array, from(self.workspace));
        let bytes = array.geometry.bytes(ios.len() as u64);
        match self.shards.write(queue, memory, ios) {
            Ok(()) => array.add(Counter::RepairedBytes, bytes),
            Err(error) => self.repair_error = Some(error),
        }
    }
}
