//! Where each sector of data, parity, map and log lives. This is arithmetic only, with no I/O.
//!
//! A *row* is one sector on each drive, coded together. Its *columns* are N of data and then K of
//! parity. A *stripe* is the rows of one `stripe_unit`, and the columns rotate by one drive with
//! each stripe. A *band* is the whole stripes that one coding task moves, about 1 MiB.

use std::ops::Range;

use tutti_sdk::{Code, Result, file_footprint};

use crate::storage::FileKind;

pub(crate) const SECTOR_BYTES: usize = 4096;
/// A meta file starts with two headers, so that a torn write of one leaves the other.
pub(crate) const HEADER_SLOTS: u64 = 2;
/// The top of the map has three tiers, whose trees are 1, 2 and 3 pages deep. So a small object
/// pays for no depth.
const TIERS: u32 = 3;
/// Map pages are stored in groups of this many, so that a commit writes a few long runs.
const GROUP_PAGES: u64 = 16;
/// The smallest log of any object. The catalog never frees its log, so it uses only this much.
const LOG_ROWS_MIN: u64 = 64;

/// The sizes of a set. Only the simulation, which shrinks them, departs from [`Geometry::new`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct Geometry {
    pub(crate) data: usize,
    pub(crate) parity: usize,
    pub(crate) sector: usize,
    pub(crate) unit_rows: u64,
    /// Entries in a map page.
    pub(crate) fanout: u64,
    /// Entries in each tier of the map's top.
    pub(crate) tier_slots: u64,
    pub(crate) log_rows: u64,
    /// This and the next field are tuning, and not part of the format.
    pub(crate) band_bytes_min: u64,
    pub(crate) cached_pages_max: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SectorAddress {
    pub(crate) drive: usize,
    pub(crate) kind: FileKind,
    pub(crate) sector: u64,
}

/// The part of a range of an object that is in one sector.
pub(crate) struct SectorSpan {
    pub(crate) row: u64,
    pub(crate) column: usize,
    pub(crate) in_sector: Range<usize>,
    /// Its offset from the start of the range.
    pub(crate) in_range: usize,
}

/// A map page's position in the tree. Entry `slot` of its parent points to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PagePosition {
    /// Its number, in preorder.
    pub(crate) number: u64,
    /// The page that points to it, or `None` for the top.
    pub(crate) parent: Option<u64>,
    pub(crate) slot: usize,
    /// 0 for a leaf.
    pub(crate) height: u32,
    /// The first leaf after this page's subtree.
    pub(crate) next_leaf: u64,
}

impl Geometry {
    pub(crate) fn new(data: usize, parity: usize, stripe_unit: u64) -> Self {
        Self {
            data,
            parity,
            sector: SECTOR_BYTES,
            unit_rows: stripe_unit / SECTOR_BYTES as u64,
            fanout: (SECTOR_BYTES / size_of::<u64>()) as u64,
            tier_slots: 80,
            log_rows: 4096,
            band_bytes_min: 1 << 20,
            cached_pages_max: 16_384,
        }
    }

    pub(crate) fn width(&self) -> usize {
        self.data + self.parity
    }

    pub(crate) fn bytes(&self, sectors: u64) -> u64 {
        sectors * self.sector as u64
    }

    pub(crate) fn stripe_bytes(&self) -> u64 {
        self.bytes(self.unit_rows) * self.data as u64
    }

    pub(crate) fn band_bytes(&self) -> u64 {
        self.band_bytes_min.next_multiple_of(self.stripe_bytes())
    }

    pub(crate) fn band_rows(&self) -> u64 {
        self.rows(self.band_bytes())
    }

    /// Cuts `bytes` at the edges of bands.
    pub(crate) fn bands(&self, bytes: Range<u64>) -> impl Iterator<Item = Range<u64>> + use<> {
        let (band, mut start) = (self.band_bytes(), bytes.start);
        std::iter::from_fn(move || {
            let end = ((start / band + 1) * band).min(bytes.end);
            (start < end).then(|| std::mem::replace(&mut start, end)..end)
        })
    }

    /// How many rows hold the first `size` bytes.
    pub(crate) fn rows(&self, size: u64) -> u64 {
        let (stripes, rest) = (size / self.stripe_bytes(), size % self.stripe_bytes());
        stripes * self.unit_rows + rest.div_ceil(self.sector as u64).min(self.unit_rows)
    }

    /// The length of each data file of an object of `size` bytes.
    pub(crate) fn shard_bytes(&self, size: u64) -> u64 {
        self.bytes(self.rows(size))
    }

    pub(crate) fn size_max(&self) -> u64 {
        let leaves: u64 = (0..TIERS).map(|height| self.tier_slots * self.fanout.pow(height)).sum();
        leaves * self.leaf_rows() / self.unit_rows * self.stripe_bytes()
    }

    pub(crate) fn check_size(&self, size: u64) -> Result<()> {
        let size_max = self.size_max();
        if size <= size_max {
            return Ok(());
        }
        Err(Code::ResourceExhausted.error(format!(
            "{size} bytes is more than the {size_max} that an object can have here; use several"
        )))
    }

    pub(crate) fn spans(&self, bytes: &Range<u64>) -> impl Iterator<Item = SectorSpan> + use<> {
        let (this, bytes, sector) = (*self, bytes.clone(), self.sector as u64);
        (bytes.start / sector..bytes.end.div_ceil(sector)).map(move |number| {
            let (unit, first) = (number / this.unit_rows, number * sector);
            let (start, end) = (bytes.start.max(first), bytes.end.min(first + sector));
            SectorSpan {
                row: unit / this.data as u64 * this.unit_rows + number % this.unit_rows,
                column: (unit % this.data as u64) as usize,
                in_sector: (start - first) as usize..(end - first) as usize,
                in_range: (start - bytes.start) as usize,
            }
        })
    }

    /// The drive that has column 0 of a row. The other columns follow it, wrapping round.
    pub(crate) fn first_drive(&self, object: u64, row: u64) -> usize {
        ((object + row / self.unit_rows) % self.width() as u64) as usize
    }

    /// Location 0 is a row's *home* in the data file, and location `n` is slot `n - 1` of the log.
    pub(crate) fn address(&self, drive: usize, row: u64, location: u16) -> SectorAddress {
        match u64::from(location).checked_sub(1) {
            None => SectorAddress { drive, kind: FileKind::Data, sector: row },
            Some(slot) => {
                SectorAddress { drive, kind: FileKind::Meta, sector: self.log().start + slot }
            }
        }
    }

    /// The sectors of the log. It follows the first tier's pages, so most meta files are short.
    pub(crate) fn log(&self) -> Range<u64> {
        let start = HEADER_SLOTS + 2 * self.tier_slots.next_multiple_of(GROUP_PAGES);
        start..start + self.log_rows
    }

    /// How many log slots an object of `size` bytes may fill before a checkpoint. A larger log would
    /// spare syncs, but a store must set its space aside for each segment.
    pub(crate) fn log_limit(&self, size: u64) -> u64 {
        // Any one write must fit, and that has the rows of two bands at most.
        let (rows, write_rows_max) = (self.rows(size), 2 * self.band_rows());
        (rows / 32).max(rows.min(write_rows_max)).max(LOG_ROWS_MIN).min(self.log_rows)
    }

    /// The most space that an object of `size` bytes takes, summed over all drives.
    pub(crate) fn footprint(&self, size: u64) -> u64 {
        if size > self.size_max() {
            return u64::MAX;
        }
        let (rows, width) = (self.rows(size), self.width() as u64);
        let leaves = rows.div_ceil(self.leaf_rows());
        let pages = leaves + leaves.saturating_sub(self.tier_slots).div_ceil(self.fanout / 2) + 1;
        let map = (pages * 2 * (self.parity as u64 + 1)).div_ceil(width);
        let files = [rows, HEADER_SLOTS + self.log_limit(size) + map];
        width * files.map(|sectors| file_footprint(self.bytes(sectors))).iter().sum::<u64>()
    }

    /// The addresses of side 0 or 1 of a map page. Pages are not coded, but kept in K+1 copies.
    pub(crate) fn page_copies(
        &self,
        object: u64,
        page: u64,
        side: u16,
    ) -> impl Iterator<Item = SectorAddress> {
        let group = page / GROUP_PAGES;
        let early = HEADER_SLOTS + (2 * group + u64::from(side)) * GROUP_PAGES + page % GROUP_PAGES;
        let sector = if early < self.log().start { early } else { early + self.log_rows };
        (0..=self.parity as u64).map(move |copy| SectorAddress {
            drive: ((object + group + copy) % self.width() as u64) as usize,
            kind: FileKind::Meta,
            sector,
        })
    }

    pub(crate) fn leaf_rows(&self) -> u64 {
        self.fanout / self.width() as u64
    }

    pub(crate) fn top_slots(&self) -> usize {
        self.tier_slots as usize * TIERS as usize
    }

    /// The pages from the top down to `leaf`.
    pub(crate) fn path(&self, leaf: u64) -> impl Iterator<Item = PagePosition> + use<> {
        let fanout = self.fanout;
        let pages = move |height| (0..=height).map(|level| fanout.pow(level)).sum::<u64>();
        let (mut tier, mut first_leaf, mut first_page) = (0, 0, 0);
        while leaf >= first_leaf + self.tier_slots * fanout.pow(tier) {
            first_leaf += self.tier_slots * fanout.pow(tier);
            first_page += self.tier_slots * pages(tier);
            tier += 1;
        }
        let (mut parent, mut first_slot) = (None, u64::from(tier) * self.tier_slots);
        (0..=tier).rev().map(move |height| {
            let leaves = fanout.pow(height);
            let child = (leaf - first_leaf) / leaves;
            let page = first_page + child * pages(height);
            let slot = (std::mem::take(&mut first_slot) + child) as usize;
            (first_leaf, first_page) = (first_leaf + child * leaves, page + 1);
            let (parent, next_leaf) = (parent.replace(page), first_leaf + leaves);
            PagePosition { number: page, parent, slot, height, next_leaf }
        })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn units_fill_a_stripe_and_then_the_next() {
        let geometry = Geometry::new(3, 2, 8192);
        let spans = geometry.spans(&(5 * 4096 + 7..6 * 4096 + 1));
        let spans: Vec<_> = spans.map(|s| (s.row, s.column, s.in_sector, s.in_range)).collect();
        assert_eq!(spans, [(1, 2, 7..4096, 0), (2, 0, 0..1, 4089)]);
        let rows = [0, 1, 4097, 8193, 24576, 24577].map(|size| geometry.rows(size));
        assert_eq!(rows, [0, 1, 2, 2, 2, 3]);
        assert_eq!([0, 1, 2, 8].map(|row| geometry.first_drive(6, row)), [1, 1, 2, 0]);
    }

    #[test]
    fn no_two_things_share_a_meta_sector() {
        let geometry = Geometry { fanout: 4, tier_slots: 2, ..Geometry::new(2, 1, 4096) };
        let positions = (0..2 + 8 + 32).flat_map(|leaf| geometry.path(leaf));
        let pages: BTreeSet<_> =
            positions.map(|position| (position.number, position.parent, position.slot)).collect();
        assert!(pages.iter().map(|page| page.0).eq(0..2 + 10 + 42));

        let mut taken: BTreeSet<_> = (0..HEADER_SLOTS).chain(geometry.log()).collect();
        for (page, side) in (0..54).flat_map(|page| [(page, 0), (page, 1)]) {
            assert!(taken.insert(geometry.page_copies(0, page, side).next().unwrap().sector));
        }
    }

    #[test]
    fn every_geometry_holds_10_tib() {
        for (data, parity) in [(2, 1), (4, 2), (87, 84), (129, 127), (255, 1)] {
            assert!(Geometry::new(data, parity, 1 << 20).size_max() > 10 << 40);
        }
    }
}
