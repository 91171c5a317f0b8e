//! Reading: verify every sector, decode what fails, and repair it.

use std::ops::Range;

use tutti_sdk::Result;

use super::shards::Move;
use super::sheet::Sheet;
use super::{Access, Object};
use crate::array::{Counter, Workspace};
use crate::disk::{Disk, Pages};

/// What is known of a cell of a sheet.
#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Unread,
    /// In memory, and it matches its entry.
    Good,
    /// Its drive gave an error or other bytes.
    Bad,
}

impl<D: Disk> Object<D> {
    /// Reads `ranges`, none of them empty and all together about a band. Only verified bytes reach
    /// `deliver`, which also gets the number of their range and their position in it.
    pub(crate) fn read(
        &self,
        workspace: &mut Workspace<D>,
        ranges: &[Range<u64>],
        mut deliver: impl FnMut(usize, usize, &[u8]),
    ) -> Result<()> {
        let (mut access, geometry) = (self.access(workspace), self.array.geometry);
        self.expect_inside(ranges)?;
        let mut sheet = Sheet::over(geometry, self.id, ranges);
        access.look_up(&mut sheet)?;
        let mut wanted = vec![false; sheet.cells()];
        for span in ranges.iter().flat_map(|range| geometry.spans(range)) {
            wanted[sheet.cell_of(&span)] = true;
        }
        access.fill(&sheet, &wanted)?;
        drop(access);
        for (number, range) in ranges.iter().enumerate() {
            for span in geometry.spans(range) {
                deliver(number, span.in_range, &workspace.rows[sheet.bytes_of(&span)]);
            }
        }
        Ok(())
    }

    pub(crate) fn read_to_vec(
        &self,
        workspace: &mut Workspace<D>,
        bytes: Range<u64>,
    ) -> Result<Vec<u8>> {
        let mut all = Vec::new();
        for band in self.array.geometry.bands(bytes) {
            self.read(workspace, &[band], |_, _, bytes| all.extend_from_slice(bytes))?;
        }
        Ok(all)
    }
}

impl<D: Disk> Access<'_, D> {
    /// Gives a sheet its entries and its memory.
    pub(super) fn look_up(&mut self, sheet: &mut Sheet) -> Result<()> {
        sheet.entries = self.entries(&sheet.rows)?;
        self.workspace.rows.fit(sheet.cells() * sheet.geometry.sector)
    }

    /// Brings the `wanted` cells into memory. If a row is lost, the others are still repaired.
    pub(super) fn fill(&mut self, sheet: &Sheet, wanted: &[bool]) -> Result<()> {
        let mut states = vec![State::Unread; wanted.len()];
        let is_live = |&cell: &usize| self.shards.is_live(sheet.drive(cell));
        let is_hole = |&cell: &usize| sheet.entries[cell].is_hole();
        let mut cells = Vec::with_capacity(wanted.len());
        for line in sheet.lines() {
            let start = cells.len();
            let (at_hand, away): (Vec<_>, Vec<_>) =
                line.partition(|cell| is_hole(cell) || is_live(cell));
            cells.extend(at_hand.iter().filter(|&&cell| wanted[cell]));
            // What has to be decoded is known already, so its sources come in the same batch.
            if away.iter().any(|&cell| wanted[cell]) {
                let mut others: Vec<_> =
                    at_hand.into_iter().filter(|&cell| !wanted[cell]).collect();
                others.sort_by_key(|cell| !is_hole(cell));
                let needed = sheet.geometry.data.saturating_sub(cells.len() - start);
                cells.extend(others.into_iter().take(needed));
            }
        }
        self.fetch(sheet, &cells, &mut states)?;

        let is_unfinished = |line: &Range<usize>| {
            line.clone().any(|cell| wanted[cell] && states[cell] != State::Good)
        };
        let unfinished: Vec<_> = sheet.lines().filter(is_unfinished).collect();
        if unfinished.is_empty() {
            return Ok(());
        }
        let is_short = |line: &&Range<usize>| good(&states[(*line).clone()]) < sheet.geometry.data;
        let rest = unfinished.iter().filter(is_short).cloned().flatten().filter(|cell| {
            let is_there = is_hole(cell) || self.shards.all[sheet.drive(*cell)].is_some();
            is_there && states[*cell] == State::Unread
        });
        self.fetch(sheet, &rest.collect::<Vec<_>>(), &mut states)?;

        let (mut result, mut repairs) = (Ok(()), Vec::new());
        self.object.array.add(Counter::DecodedRows, unfinished.len() as u64);
        for line in unfinished {
            let decoded = self.decode(sheet, &line, wanted, &states);
            let bad = line.filter(|&cell| decoded.is_ok() && states[cell] == State::Bad);
            repairs.extend(bad.map(|cell| sheet.way(cell)));
            result = result.and(decoded);
        }
        self.repair(repairs, |workspace| (&mut workspace.port, &mut workspace.rows));
        result
    }

    fn fetch(&mut self, sheet: &Sheet, cells: &[usize], states: &mut [State]) -> Result<()> {
        let Workspace { port, rows: memory, .. } = &mut *self.workspace;
        let stored = cells.iter().filter(|&&cell| !sheet.entries[cell].is_hole());
        let failed =
            self.shards.read(port, memory, stored.map(|&cell| sheet.way(cell)).collect())?;
        for &cell in cells {
            let (entry, bytes) = (sheet.entries[cell], &mut memory[sheet.bytes(cell)]);
            states[cell] = State::Good;
            if entry.is_hole() {
                bytes.fill(0);
            } else if failed.binary_search(&sheet.way(cell)).is_ok() || !entry.matches(bytes) {
                states[cell] = State::Bad;
                self.object.array.add(Counter::DamagedSectors, 1);
            }
        }
        Ok(())
    }

    /// Computes a line's cells that are wanted or bad, and checks them like any that was read.
    fn decode(
        &mut self,
        sheet: &Sheet,
        line: &Range<usize>,
        wanted: &[bool],
        states: &[State],
    ) -> Result<()> {
        let array = &self.object.array;
        let (mut present, mut absent) = (Vec::new(), Vec::new());
        for (column, sector) in
            sheet.columns(&mut self.workspace.rows, line).into_iter().enumerate()
        {
            match states[line.start + column] {
                State::Good => present.push((column, sector)),
                State::Unread if !wanted[line.start + column] => {}
                _ => absent.push((column, sector)),
            }
        }
        let is_right = |(column, sector): &(usize, &mut [u8])| {
            sheet.entries[line.start + column].matches(sector)
        };
        if array.codec.recover(&present, &mut absent).is_ok() && absent.iter().all(is_right) {
            return Ok(());
        }
        let row = sheet.rows[line.start / line.len()];
        let start = row / array.geometry.unit_rows * array.geometry.stripe_bytes();
        let lacking = line.clone().filter(|&cell| states[cell] != State::Good);
        let what = format!("part of the stripe at byte {start}");
        Err(array.loss(&what, lacking.map(|cell| sheet.drive(cell))))
    }

    /// Writes sectors where the root says that they are. No other version can be there while we
    /// hold even a shared lock, so this needs no log, and is harmless if torn.
    pub(super) fn repair(
        &mut self,
        mut moves: Vec<Move>,
        from: fn(&mut Workspace<D>) -> (&mut D::Port, &mut Pages),
    ) {
        moves.retain(|(spot, _)| self.shards.is_live(spot.drive));
        if moves.is_empty() || !self.object.is_settled() {
            return;
        }
        let (array, (port, memory)) = (&self.object.array, from(self.workspace));
        let bytes = array.geometry.bytes(moves.len() as u64);
        match self.shards.write(port, memory, moves) {
            Ok(()) => array.add(Counter::RepairedBytes, bytes),
            Err(error) => self.unrepaired = Some(error),
        }
    }
}

fn good(states: &[State]) -> usize {
    states.iter().filter(|&&state| state == State::Good).count()
}
