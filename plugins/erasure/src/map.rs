//! The cached pages of an object's *map*, the tree that holds each sector's checksum and location.
//!
//! Each page has two *sides* on disk. A commit writes the side that the committed root does not
//! use, so a crash leaves that root's tree intact. `object/map_io.rs` does the reading and writing.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use rustix_futex_sync::Mutex;

use crate::format::MapEntry;
use crate::geometry::{Geometry, PagePosition};

/// The location of an entry that points to a page is a set of flags. This flag is the page's side.
const SIDE: u16 = 1;
/// The flag for a page with a logged sector below it. A checkpoint skips all other pages.
const LOGGED: u16 = 2;

pub(crate) fn side(pointer: MapEntry) -> u16 {
    pointer.location() & SIDE
}

pub(crate) fn has_logged_sectors(pointer: MapEntry) -> bool {
    pointer.location() & LOGGED != 0
}

struct Page {
    position: PagePosition,
    entries: Box<[MapEntry]>,
    /// The pointer to this page in the committed tree.
    committed: MapEntry,
    /// It has changed since the last commit, so it stays in memory. Its ancestors are dirty too.
    dirty: bool,
    last_used: u64,
}

pub(crate) struct Map {
    geometry: Geometry,
    top: Vec<MapEntry>,
    pages: HashMap<u64, Page>,
    dirty_pages: usize,
    /// The clock of the set's [`PageCache`].
    clock: Arc<AtomicU64>,
}

impl Map {
    pub(crate) fn dirty_pages(&self) -> usize {
        self.dirty_pages
    }

    /// The entries of a cached page, or of the top for `None`.
    pub(crate) fn entries(&mut self, page: Option<u64>) -> &mut [MapEntry] {
        page.map_or(&mut self.top[..], |page| {
            &mut self.pages.get_mut(&page).expect("cached").entries
        })
    }

    /// If the page is cached, marks it as used and returns whether it is dirty.
    pub(crate) fn touch(&mut self, page: u64) -> Option<bool> {
        let page = self.pages.get_mut(&page)?;
        page.last_used = self.clock.load(Relaxed);
        Some(page.dirty)
    }

    /// Caches a page, unless another thread already has. `bytes` is empty for a hole.
    pub(crate) fn insert(&mut self, position: PagePosition, pointer: MapEntry, bytes: &[u8]) {
        let stored = bytes.as_chunks().0.iter().map(|bytes| MapEntry(u64::from_le_bytes(*bytes)));
        let entries = stored.chain(std::iter::repeat(MapEntry::HOLE));
        let entries = entries.take(self.geometry.fanout as usize).collect();
        let last_used = self.clock.fetch_add(1, Relaxed) + 1;
        let page = Page { position, entries, committed: pointer, dirty: false, last_used };
        self.pages.entry(position.number).or_insert(page);
    }

    pub(crate) fn mark_dirty(&mut self, page: u64) {
        let page = self.pages.get_mut(&page).expect("cached");
        self.dirty_pages += usize::from(!std::mem::replace(&mut page.dirty, true));
    }

    /// When each clean page was last used.
    pub(crate) fn last_uses(&self) -> impl Iterator<Item = u64> {
        self.pages.values().filter(|page| !page.dirty).map(|page| page.last_used)
    }

    /// Drops the clean pages that have not been used after `time`.
    pub(crate) fn drop_unused_since(&mut self, time: u64) {
        self.pages.retain(|_, page| page.dirty || page.last_used > time);
        self.pages.shrink_to(2 * self.pages.len());
    }

    /// Serializes the dirty pages into `memory`, a sector each, and points their parents at their
    /// unused sides. Returns each page's number and new pointer, in the order of `memory`. A page
    /// of holes becomes a hole. It is idempotent, so a failed commit can be retried.
    pub(crate) fn serialize_dirty(&mut self, memory: &mut [u8]) -> Vec<(u64, MapEntry)> {
        let dirty = self.pages.iter().filter(|(_, page)| page.dirty);
        let mut written: Vec<_> = dirty.map(|(&number, _)| (number, MapEntry::HOLE)).collect();
        written.sort_unstable_by_key(|page| page.0);
        let sectors = memory.chunks_mut(self.geometry.sector);
        // Pages are numbered in preorder, so in reverse each child comes before its parent.
        for ((number, pointer), bytes) in written.iter_mut().zip(sectors).rev() {
            let Page { position, entries, committed, .. } = &self.pages[number];
            if !entries.iter().all(|entry| entry.is_hole()) {
                let (words, padding) = bytes.split_at_mut(size_of_val(&**entries));
                let words = words.as_chunks_mut().0.iter_mut();
                words.zip(entries).for_each(|(word, entry)| *word = entry.0.to_le_bytes());
                padding.fill(0);
                let is_logged =
                    if position.height == 0 { MapEntry::is_logged } else { has_logged_sectors };
                let logged = if entries.iter().copied().any(is_logged) { LOGGED } else { 0 };
                let next_side = if committed.is_hole() { 0 } else { side(*committed) ^ SIDE };
                *pointer = MapEntry::of(bytes, next_side | logged);
            }
            let position = *position;
            self.entries(position.parent)[position.slot] = *pointer;
        }
        written
    }

    pub(crate) fn top(&self) -> Vec<MapEntry> {
        let length = self.top.iter().rposition(|entry| !entry.is_hole()).map_or(0, |last| last + 1);
        self.top[..length].to_vec()
    }

    /// Marks the pages from `serialize_dirty` as clean. Their root must be durable.
    pub(crate) fn mark_committed(&mut self, written: &[(u64, MapEntry)]) {
        for (number, pointer) in written {
            let page = self.pages.get_mut(number).expect("cached");
            (page.committed, page.dirty) = (*pointer, false);
        }
        self.dirty_pages = 0;
        self.clock.fetch_add(written.len() as u64, Relaxed);
    }
}

/// Keeps the clean pages of all maps of a set within one limit, dropping the least recently used.
#[derive(Default)]
pub(crate) struct PageCache {
    maps: Mutex<Vec<Weak<Mutex<Map>>>>,
    /// A logical clock, which counts the pages that have been read or committed.
    clock: Arc<AtomicU64>,
    /// When the last trim began.
    trimmed_at: AtomicU64,
}

impl PageCache {
    /// Makes a map from the `top` entries of a root. Its pages count towards the limit.
    pub(crate) fn new_map(&self, geometry: Geometry, top: &[MapEntry]) -> Arc<Mutex<Map>> {
        let mut top = top.to_vec();
        top.resize(geometry.top_slots(), MapEntry::HOLE);
        let clock = self.clock.clone();
        let map = Map { geometry, top, pages: HashMap::new(), dirty_pages: 0, clock };
        let (map, mut maps) = (Arc::new(Mutex::new(map)), self.maps.lock());
        // Forget closed maps only when the list is full, so that an open costs O(1) on average.
        if maps.len() == maps.capacity() {
            maps.retain(|map| map.strong_count() > 0);
            let open = maps.len();
            maps.reserve(open);
        }
        maps.push(Arc::downgrade(&map));
        map
    }

    /// Whenever `pages_max / 2` pages have been added, drops all but that many of the most recently
    /// used. The caller must not hold the lock of any map.
    pub(crate) fn trim(&self, pages_max: usize) {
        let (half, now) = (pages_max / 2, self.clock.load(Relaxed));
        let is_due = |last: u64| (now > last + half as u64).then_some(now);
        if self.trimmed_at.fetch_update(Relaxed, Relaxed, is_due).is_err() {
            return;
        }
        let maps: Vec<_> = self.maps.lock().iter().filter_map(Weak::upgrade).collect();
        let mut times = Vec::new();
        maps.iter().for_each(|map| times.extend(map.lock().last_uses()));
        if let Some(last_to_go) = times.len().checked_sub(half + 1) {
            let time = *times.select_nth_unstable(last_to_go).1;
            maps.iter().for_each(|map| map.lock().drop_unused_since(time));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_maps_share_one_limit_and_keep_what_is_used() {
        let (cache, geometry) = (PageCache::default(), Geometry::new(4, 2, 64 << 10));
        let leaf = |number| geometry.path(number).last().unwrap();
        let maps = [(); 50].map(|()| cache.new_map(geometry, &[]));
        for (map, number) in maps.iter().flat_map(|map| (0..10).map(move |number| (map, number))) {
            cache.trim(64);
            map.lock().insert(leaf(number), MapEntry::HOLE, &[]);
            assert_eq!(maps[0].lock().touch(leaf(0).number), Some(false));
            assert!(maps.iter().map(|map| map.lock().last_uses().count()).sum::<usize>() <= 65);
        }
        (0..1000).for_each(|_| drop(cache.new_map(geometry, &[])));
        assert!(cache.maps.lock().len() <= 200);
    }
}
