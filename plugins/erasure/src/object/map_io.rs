//! Looks up and changes entries in an object's map, and reads and writes its pages.
//!
//! Pages are read without the map's lock, yet no commit can overwrite one in mid-read: a commit
//! first waits for every existing [`RowIo`], and a later one reads only clean pages.

use std::iter::repeat_n;
use std::ops::Range;

use rustix_futex_sync::MutexGuard;
use tutti_sdk::Result;

use super::RowIo;
use crate::array::Counter;
use crate::format::MapEntry;
use crate::geometry::PagePosition;
use crate::map::{self, Map};
use crate::storage::Storage;

/// Where a walk down the map ended.
enum WalkEnd<'a> {
    /// At the leaf, with this page number. It stays cached while the guard is held.
    Leaf(MutexGuard<'a, Map>, u64),
    /// At a subtree that is not wanted. The next leaf that may be wanted has this number.
    Gap(u64),
}

impl<'a, S: Storage> RowIo<'a, S> {
    /// The entries of `rows`, which must be ascending, by row and then column.
    pub(super) fn entries(&mut self, rows: &[u64]) -> Result<Vec<MapEntry>> {
        let geometry = self.object.array.geometry;
        let (width, leaf_rows) = (geometry.width(), geometry.leaf_rows());
        let mut entries = Vec::with_capacity(rows.len() * width);
        for rows in rows.chunk_by(|a, b| a / leaf_rows == b / leaf_rows) {
            match self.walk_to(rows[0] / leaf_rows, |pointer| !pointer.is_hole())? {
                WalkEnd::Gap(_) => entries.extend(repeat_n(MapEntry::HOLE, rows.len() * width)),
                WalkEnd::Leaf(mut map, leaf) => {
                    let leaf = map.entries(Some(leaf));
                    let of = |row: &u64| &leaf[(row % leaf_rows) as usize * width..][..width];
                    entries.extend(rows.iter().flat_map(of));
                }
            }
        }
        Ok(entries)
    }

    /// Replaces the entries of `rows`. After an error, each row has changed whole or not at all.
    pub(super) fn set_entries(&mut self, rows: &[u64], entries: &[MapEntry]) -> Result<()> {
        let geometry = self.object.array.geometry;
        let (width, leaf_rows) = (geometry.width(), geometry.leaf_rows());
        let mut entries = entries.chunks(width);
        for rows in rows.chunk_by(|a, b| a / leaf_rows == b / leaf_rows) {
            let WalkEnd::Leaf(mut map, leaf) = self.walk_to(rows[0] / leaf_rows, |_| true)? else {
                unreachable!("this walk skips nothing");
            };
            geometry.path(rows[0] / leaf_rows).for_each(|page| map.mark_dirty(page.number));
            let leaf = map.entries(Some(leaf));
            for (row, entries) in rows.iter().zip(&mut entries) {
                leaf[(row % leaf_rows) as usize * width..][..width].copy_from_slice(entries);
            }
        }
        Ok(())
    }

    /// Finds the first leaf in `rows` that is dirty or reached through `wanted` pointers, and
    /// returns its part of `rows`.
    pub(super) fn seek(
        &mut self,
        rows: Range<u64>,
        wanted: fn(MapEntry) -> bool,
    ) -> Result<Option<Range<u64>>> {
        let (leaf_rows, mut row) = (self.object.array.geometry.leaf_rows(), rows.start);
        while row < rows.end {
            let leaf = row / leaf_rows;
            match self.walk_to(leaf, wanted)? {
                WalkEnd::Leaf(..) => return Ok(Some(row..rows.end.min((leaf + 1) * leaf_rows))),
                WalkEnd::Gap(next_leaf) => row = next_leaf * leaf_rows,
            }
        }
        Ok(None)
    }

    /// The part of `rows` in the first leaf that is not a hole.
    pub(crate) fn next_stored(&mut self, rows: Range<u64>) -> Result<Option<Range<u64>>> {
        self.seek(rows, |pointer| !pointer.is_hole())
    }

    /// Verifies and repairs each copy of the clean pages above `row`. A commit rewrites dirty ones.
    pub(super) fn verify_pages(&mut self, row: u64) -> Result<()> {
        let geometry = self.object.array.geometry;
        let leaf = row / geometry.leaf_rows();
        let WalkEnd::Leaf(mut map, _) = self.walk_to(leaf, |_| true)? else { return Ok(()) };
        let mut stored = Vec::new();
        for page in geometry.path(leaf) {
            let pointer = map.entries(page.parent)[page.slot];
            if map.touch(page.number) == Some(false) && !pointer.is_hole() {
                stored.push((page, pointer));
            }
        }
        drop(map);
        stored.iter().try_for_each(|&(page, pointer)| self.read_all_copies(page, pointer).map(drop))
    }

    /// Writes the dirty pages to their unused sides, and returns their numbers and new pointers.
    pub(super) fn write_pages(&mut self) -> Result<Vec<(u64, MapEntry)>> {
        let (object, workspace) = (self.object, &mut *self.workspace);
        let geometry = &object.array.geometry;
        let mut map = object.map.lock();
        workspace.meta.fit(map.dirty_pages() * geometry.sector)?;
        let written = map.serialize_dirty(&mut workspace.meta);
        drop(map);
        let stored = written.iter().enumerate().filter(|(_, (_, pointer))| !pointer.is_hole());
        let ios = stored.flat_map(|(index, &(page, pointer))| {
            let copies = geometry.page_copies(object.id, page, map::side(pointer));
            copies.map(move |address| (address, index))
        });
        self.shards.write(&mut workspace.queue, &mut workspace.meta, ios.collect())?;
        Ok(written)
    }

    /// Caches the pages down to `leaf`, but stops at a clean one whose pointer is not `wanted`.
    fn walk_to(&mut self, leaf: u64, wanted: fn(MapEntry) -> bool) -> Result<WalkEnd<'a>> {
        let (object, geometry) = (self.object, &self.object.array.geometry);
        object.array.page_cache.trim(geometry.cached_pages_max);
        let mut map = object.map.lock();
        'walk: loop {
            for page in geometry.path(leaf) {
                let (pointer, dirty) =
                    (map.entries(page.parent)[page.slot], map.touch(page.number));
                if dirty != Some(true) && !wanted(pointer) {
                    return Ok(WalkEnd::Gap(page.next_leaf));
                }
                if dirty.is_none() && pointer.is_hole() {
                    map.insert(page, pointer, &[]);
                } else if dirty.is_none() {
                    drop(map);
                    let bytes = self.read_page(page, pointer)?;
                    map = object.map.lock();
                    map.insert(page, pointer, &self.workspace.meta[bytes]);
                    // The pages above may have been dropped while the map was unlocked.
                    continue 'walk;
                }
                if page.height == 0 {
                    return Ok(WalkEnd::Leaf(map, page.number));
                }
            }
        }
    }

    /// Reads one copy of a page if that verifies, and returns its range in `workspace.meta`.
    fn read_page(&mut self, page: PagePosition, pointer: MapEntry) -> Result<Range<usize>> {
        let (geometry, workspace) = (&self.object.array.geometry, &mut *self.workspace);
        let mut copies = geometry.page_copies(self.object.id, page.number, map::side(pointer));
        if let Some(address) = copies.find(|address| self.shards.is_live(address.drive)) {
            workspace.meta.fit(geometry.sector)?;
            let failed =
                self.shards.read(&mut workspace.queue, &mut workspace.meta, vec![(address, 0)])?;
            if failed.is_empty() && pointer.matches(&workspace.meta[..geometry.sector]) {
                return Ok(0..geometry.sector);
            }
        }
        self.read_all_copies(page, pointer)
    }

    /// Does the work of `read_page` by reading every copy, and repairs those that are wrong.
    fn read_all_copies(&mut self, page: PagePosition, pointer: MapEntry) -> Result<Range<usize>> {
        let (array, workspace) = (&self.object.array, &mut *self.workspace);
        let sector = array.geometry.sector;
        let copies = || array.geometry.page_copies(self.object.id, page.number, map::side(pointer));
        let present = copies().filter(|address| self.shards.all[address.drive].is_some());
        let ios: Vec<_> = present.zip(0..).collect();
        workspace.meta.fit(ios.len() * sector)?;
        let failed = self.shards.read(&mut workspace.queue, &mut workspace.meta, ios.clone())?;
        let (good, bad): (Vec<_>, Vec<_>) = ios.into_iter().partition(|io| {
            !failed.contains(io) && pointer.matches(&workspace.meta[io.1 * sector..][..sector])
        });
        let Some(&(_, index)) = good.first() else {
            let drives = copies().map(|address| address.drive);
            return Err(array.loss_error("a page of the object's map", drives));
        };
        array.add(Counter::DamagedSectors, bad.len() as u64);
        let repairs = bad.into_iter().map(|(address, _)| (address, index)).collect();
        self.write_repairs(repairs, |workspace| (&mut workspace.queue, &mut workspace.meta));
        Ok(index * sector..(index + 1) * sector)
    }
}
