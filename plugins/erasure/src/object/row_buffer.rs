//! The layout of some rows of an object in a workspace's `rows` memory.

use std::ops::Range;

use super::shards::SectorIo;
use crate::format::MapEntry;
use crate::geometry::{Geometry, SectorSpan};

/// Each sector in the buffer is a *cell*, numbered `index of its row * width + column`.
///
/// Memory is ordered by drive and then by row, so that rows which are adjacent on a drive move in
/// one command.
pub(super) struct RowBuffer {
    pub(super) geometry: Geometry,
    /// The rows' numbers in the object, ascending.
    pub(super) rows: Vec<u64>,
    first_drives: Vec<usize>,
    /// Each cell's map entry. It is empty until the rows have been looked up.
    pub(super) entries: Vec<MapEntry>,
}

impl RowBuffer {
    pub(super) fn new(geometry: Geometry, object: u64, mut rows: Vec<u64>) -> Self {
        rows.sort_unstable();
        rows.dedup();
        let first_drives = rows.iter().map(|&row| geometry.first_drive(object, row)).collect();
        Self { geometry, rows, first_drives, entries: Vec::new() }
    }

    /// The rows that hold `ranges`.
    pub(super) fn covering(geometry: Geometry, object: u64, ranges: &[Range<u64>]) -> Self {
        let spans = ranges.iter().flat_map(|range| geometry.spans(range));
        Self::new(geometry, object, spans.map(|span| span.row).collect())
    }

    pub(super) fn cells(&self) -> usize {
        self.rows.len() * self.geometry.width()
    }

    /// The range of cells of each row.
    pub(super) fn row_cells(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let width = self.geometry.width();
        (0..self.rows.len()).map(move |index| index * width..(index + 1) * width)
    }

    pub(super) fn cell_of(&self, span: &SectorSpan) -> usize {
        self.rows.partition_point(|&row| row < span.row) * self.geometry.width() + span.column
    }

    pub(super) fn drive(&self, cell: usize) -> usize {
        let width = self.geometry.width();
        (self.first_drives[cell / width] + cell) % width
    }

    /// The transfer between a cell and the location that its entry names.
    pub(super) fn sector_io(&self, cell: usize) -> SectorIo {
        let (drive, index) = (self.drive(cell), cell / self.geometry.width());
        let address = self.geometry.address(drive, self.rows[index], self.entries[cell].location());
        (address, drive * self.rows.len() + index)
    }

    /// A cell's bytes in memory.
    pub(super) fn bytes(&self, cell: usize) -> Range<usize> {
        let number = self.drive(cell) * self.rows.len() + cell / self.geometry.width();
        number * self.geometry.sector..(number + 1) * self.geometry.sector
    }

    /// A span's bytes in memory.
    pub(super) fn bytes_of(&self, span: &SectorSpan) -> Range<usize> {
        let start = self.bytes(self.cell_of(span)).start;
        start + span.in_sector.start..start + span.in_sector.end
    }

    /// The sectors of the row that has these `cells`, in column order.
    pub(super) fn columns<'m>(
        &self,
        memory: &'m mut [u8],
        cells: &Range<usize>,
    ) -> Vec<&'m mut [u8]> {
        let (sector, number) = (self.geometry.sector, cells.start / self.geometry.width());
        let drives = memory.chunks_mut(self.rows.len() * sector).take(cells.len());
        let mut sectors: Vec<_> =
            drives.map(|drive| &mut drive[number * sector..][..sector]).collect();
        sectors.rotate_left(self.first_drives[number]);
        sectors
    }
}
