//! Some rows of an object, laid out in a workspace.

use std::ops::Range;

use super::shards::Move;
use crate::format::Entry;
use crate::geometry::{Geometry, Span};

/// A *line* is a row's position in the sheet, and a *cell* is `line * width + column`.
///
/// Memory is in the order of drive and then line, so that rows which are neighbours on a drive
/// move in one command.
pub(super) struct Sheet {
    pub(super) geometry: Geometry,
    /// In order.
    pub(super) rows: Vec<u64>,
    first_drives: Vec<usize>,
    /// By cell, once they have been looked up.
    pub(super) entries: Vec<Entry>,
}

impl Sheet {
    pub(super) fn new(geometry: Geometry, object: u64, mut rows: Vec<u64>) -> Self {
        rows.sort_unstable();
        rows.dedup();
        let first_drives = rows.iter().map(|&row| geometry.first_drive(object, row)).collect();
        Self { geometry, rows, first_drives, entries: Vec::new() }
    }

    /// The rows that hold `ranges`.
    pub(super) fn over(geometry: Geometry, object: u64, ranges: &[Range<u64>]) -> Self {
        let spans = ranges.iter().flat_map(|range| geometry.spans(range));
        Self::new(geometry, object, spans.map(|span| span.row).collect())
    }

    pub(super) fn cells(&self) -> usize {
        self.rows.len() * self.geometry.width()
    }

    pub(super) fn lines(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let width = self.geometry.width();
        (0..self.rows.len()).map(move |line| line * width..(line + 1) * width)
    }

    pub(super) fn cell_of(&self, span: &Span) -> usize {
        self.rows.partition_point(|&row| row < span.row) * self.geometry.width() + span.column
    }

    pub(super) fn drive(&self, cell: usize) -> usize {
        let width = self.geometry.width();
        (self.first_drives[cell / width] + cell) % width
    }

    /// The way between a cell's memory and the place that its entry names.
    pub(super) fn way(&self, cell: usize) -> Move {
        let (drive, line) = (self.drive(cell), cell / self.geometry.width());
        let spot = self.geometry.cell(drive, self.rows[line], self.entries[cell].place());
        (spot, drive * self.rows.len() + line)
    }

    /// A cell's bytes in memory.
    pub(super) fn bytes(&self, cell: usize) -> Range<usize> {
        let number = self.drive(cell) * self.rows.len() + cell / self.geometry.width();
        number * self.geometry.sector..(number + 1) * self.geometry.sector
    }

    /// A span's bytes in memory.
    pub(super) fn bytes_of(&self, span: &Span) -> Range<usize> {
        let start = self.bytes(self.cell_of(span)).start;
        start + span.in_sector.start..start + span.in_sector.end
    }

    /// The sectors of the line with these cells, by column.
    pub(super) fn columns<'m>(
        &self,
        memory: &'m mut [u8],
        line: &Range<usize>,
    ) -> Vec<&'m mut [u8]> {
        let (sector, number) = (self.geometry.sector, line.start / self.geometry.width());
        let drives = memory.chunks_mut(self.rows.len() * sector).take(line.len());
        let mut sectors: Vec<_> =
            drives.map(|drive| &mut drive[number * sector..][..sector]).collect();
        sectors.rotate_left(self.first_drives[number]);
        sectors
    }
}
