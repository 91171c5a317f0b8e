//! Writing: compute each row's parity, and put what changed where the last root does not look.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use tutti_ec::Change;
use tutti_sdk::{Code, Result};

use super::sheet::Sheet;
use super::{Access, CATALOG, Object};
use crate::array::{Counter, Workspace};
use crate::disk::{Disk, LockMode};
use crate::format::Entry;

/// Fills a slice from the source, given the number of a range and the position in it.
pub(super) type Fetch<'a> = &'a mut dyn FnMut(usize, usize, &mut [u8]);

/// How much of a cell a write replaces.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Cover {
    None,
    Part,
    Whole,
}

/// The log has too few slots left, and nothing was written.
pub(super) struct LogFull;

impl<D: Disk> Object<D> {
    /// Writes `ranges`, none of them empty and all together about a band. `fetch` gets the number
    /// of a range and a position in it, and gives the bytes from there.
    pub(crate) fn write(
        &self,
        workspace: &mut Workspace<D>,
        ranges: &[Range<u64>],
        mut fetch: impl FnMut(usize, usize, &mut [u8]),
    ) -> Result<()> {
        loop {
            let ledger = self.ledger.read();
            self.expect_inside(ranges)?;
            let is_ready = ledger.locks.hold() == LockMode::Exclusive && !ledger.owes_commit;
            if !is_ready || self.has_many_dirty_pages() {
                drop(ledger);
                self.alone(workspace).prepare()?;
            } else if self.access(workspace).store(ranges, Some(&mut fetch))?.is_ok() {
                return Ok(());
            } else {
                let seen = ledger.root.version();
                drop(ledger);
                let mut alone = self.alone(workspace);
                // Every thread finds the log full at once, and one checkpoint does for all.
                if alone.ledger.root.version() == seen {
                    alone.checkpoint(false)?;
                }
            }
        }
    }

    pub(crate) fn write_all(
        &self,
        workspace: &mut Workspace<D>,
        offset: u64,
        bytes: &[u8],
    ) -> Result<()> {
        self.array.geometry.bands(offset..offset + bytes.len() as u64).try_for_each(|band| {
            let from = &bytes[(band.start - offset) as usize..];
            self.write(workspace, &[band], |_, at, to| to.copy_from_slice(&from[at..][..to.len()]))
        })
    }

    pub(super) fn has_many_dirty_pages(&self) -> bool {
        self.map.lock().dirty_pages() > self.array.geometry.cached_pages_max / 4
    }

    fn take_log_slots(&self, count: u64) -> Result<u64, LogFull> {
        let geometry = &self.array.geometry;
        let limit = geometry.log_share(if self.id == CATALOG { 0 } else { self.size() }).max(count);
        assert!(count <= geometry.log_rows, "a write has the rows of two bands at most");
        let take = |taken| (count == 0 || taken + count <= limit).then_some(taken + count);
        self.log_rows.fetch_update(Relaxed, Relaxed, take).map_err(|_| LogFull)
    }
}

impl<D: Disk> Access<'_, D> {
    /// Stores `ranges` from `fetch`. With none it stores zeros, and makes holes of the sectors that
    /// have nothing else left.
    pub(super) fn store(
        &mut self,
        ranges: &[Range<u64>],
        mut fetch: Option<Fetch<'_>>,
    ) -> Result<Result<(), LogFull>> {
        let (object, geometry) = (self.object, self.object.array.geometry);
        self.shards.expect_quorum()?;
        let mut sheet = Sheet::over(geometry, object.id, ranges);
        let _rows = object.rows.lock(sheet.rows.clone());
        self.look_up(&mut sheet)?;
        let covers = covers(&sheet, ranges);
        let changes = |line: &Range<usize>, cell: usize| {
            covers[cell] != Cover::None || cell >= line.start + geometry.data
        };
        let overwrites = |line: &Range<usize>| {
            line.clone().any(|cell| changes(line, cell) && !sheet.entries[cell].is_hole())
        };
        let logged: Vec<_> = sheet.lines().map(|line| overwrites(&line)).collect();
        let slots = logged.iter().filter(|&&logged| logged).count() as u64;
        let Ok(mut slot) = object.take_log_slots(slots) else { return Ok(Err(LogFull)) };
        object.array.add(Counter::LoggedRows, slots);

        let mut wanted = vec![false; sheet.cells()];
        let updates: Vec<_> =
            sheet.lines().map(|line| self.plan(&sheet, &line, &covers, &mut wanted)).collect();
        self.fill(&sheet, &wanted)?;
        let memory = &mut self.workspace.rows;
        let mut old = Vec::new();
        for line in sheet.lines().zip(&updates).filter_map(|(line, update)| update.then_some(line))
        {
            let changed = line.filter(|&cell| covers[cell] != Cover::None);
            changed.for_each(|cell| old.extend_from_slice(&memory[sheet.bytes(cell)]));
        }
        for (number, range) in ranges.iter().enumerate() {
            for span in geometry.spans(range) {
                let bytes = &mut memory[sheet.bytes_of(&span)];
                match &mut fetch {
                    Some(fetch) => fetch(number, span.in_range, bytes),
                    None => bytes.fill(0),
                }
            }
        }

        let (mut old, mut moves) = (old.chunks(geometry.sector), Vec::with_capacity(sheet.cells()));
        for ((line, update), logged) in sheet.lines().zip(updates).zip(logged) {
            let mut sectors = sheet.columns(memory, &line);
            object.encode(&mut sectors, &covers[line.clone()], update.then_some(&mut old))?;
            slot += u64::from(logged);
            for (cell, sector) in line.clone().zip(sectors).filter(|one| changes(&line, one.0)) {
                if fetch.is_none() && sector.iter().all(|&byte| byte == 0) {
                    sheet.entries[cell] = Entry::HOLE;
                    continue;
                }
                let place = if sheet.entries[cell].is_hole() { 0 } else { slot as u16 };
                sheet.entries[cell] = Entry::of(sector, place);
                moves.push(sheet.way(cell));
            }
        }
        let changed =
            sheet.lines().flat_map(|line| line.clone().map(move |cell| (line.clone(), cell)));
        let changed: Vec<_> = changed.map(|(line, cell)| changes(&line, cell)).collect();
        self.shards.write(&mut self.workspace.port, memory, moves)?;
        self.adopt(&sheet, &changed, &wanted).map(Ok)
    }

    /// Puts a sheet's entries in the map, once its `changed` cells are written to the live drives.
    ///
    /// A change that a drive has missed makes what that drive holds of the row useless, so first
    /// the row must be whole without it. Otherwise the data would not be back when the drive is.
    pub(super) fn adopt(
        &mut self,
        sheet: &Sheet,
        changed: &[bool],
        verified: &[bool],
    ) -> Result<()> {
        if self.shards.dead().next().is_some() {
            let is_live = |cell: usize| self.shards.is_live(sheet.drive(cell));
            let mut doubtful = vec![false; sheet.cells()];
            for line in sheet.lines().filter(|line| line.clone().any(|c| changed[c] && !is_live(c)))
            {
                line.for_each(|c| doubtful[c] = is_live(c) && !changed[c] && !verified[c]);
            }
            self.fill(sheet, &doubtful)?;
            self.unrepaired.take().map_or(Ok(()), Err)?;
        }
        self.set_entries(&sheet.rows, &sheet.entries)
    }

    /// Marks the old sectors that a line needs, and says whether they are for updating its parity
    /// and not for making it anew. Whichever reads less wins.
    fn plan(
        &self,
        sheet: &Sheet,
        line: &Range<usize>,
        covers: &[Cover],
        wanted: &mut [bool],
    ) -> bool {
        let data = sheet.geometry.data;
        let needs = |update: bool, cell: usize| match cell < line.start + data {
            true => covers[cell] != if update { Cover::None } else { Cover::Whole },
            false => update,
        };
        let reads = |cell: usize| match sheet.entries[cell].is_hole() {
            true => 0,
            false if self.shards.is_live(sheet.drive(cell)) => 1,
            false => data,
        };
        let cost =
            |update| line.clone().filter(|&cell| needs(update, cell)).map(reads).sum::<usize>();
        let update = cost(true) < cost(false);
        line.clone().for_each(|cell| wanted[cell] = needs(update, cell));
        update
    }
}

impl<D: Disk> Object<D> {
    /// Computes a row's parity, by update if given the `old` contents of the sectors that changed.
    fn encode<'a>(
        &self,
        sectors: &mut [&mut [u8]],
        covers: &[Cover],
        old: Option<&mut impl Iterator<Item = &'a [u8]>>,
    ) -> Result<()> {
        let (data, parity) = sectors.split_at_mut(self.array.geometry.data);
        let coded = match old {
            None => self.array.codec.create(data, parity),
            Some(old) => {
                self.array.add(Counter::UpdatedRows, 1);
                let changed = (0..data.len()).filter(|&index| covers[index] != Cover::None);
                let changes =
                    changed.zip(old).map(|(index, old)| Change { index, old, new: data[index] });
                self.array.codec.update(&changes.collect::<Vec<_>>(), parity)
            }
        };
        coded.map_err(|error| Code::Internal.error(error.to_string()))
    }
}

fn covers(sheet: &Sheet, ranges: &[Range<u64>]) -> Vec<Cover> {
    let mut joined = ranges.to_vec();
    joined.sort_unstable_by_key(|range| range.start);
    joined.dedup_by(|next, last| {
        let touches = next.start <= last.end;
        last.end = if touches { last.end.max(next.end) } else { last.end };
        touches
    });
    let mut covers = vec![Cover::None; sheet.cells()];
    for span in joined.iter().flat_map(|range| sheet.geometry.spans(range)) {
        let is_whole = span.in_sector.len() == sheet.geometry.sector;
        covers[sheet.cell_of(&span)] = if is_whole { Cover::Whole } else { Cover::Part };
    }
    covers
}
