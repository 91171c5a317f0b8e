//! What is stored where. A key costs a 32-byte [`Record`] and a 17-byte bucket.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use slab::Slab;

use crate::entries::EntrySource;
use crate::format::entry::{self, Entry};
use crate::format::page::{self, PAIR_BYTES};
use crate::format::{KeyHash, Prefix};
use crate::journal::Journal;
use crate::site::Object;

/// Keeps positions in a journal within 32 bits.
const JOURNAL_PAGES_MAX: u32 = 1 << 19;

#[derive(Default)]
pub(crate) struct Index {
    places: HashMap<KeyHash, Place>,
    /// For each key that is being written, the one write that may still publish it.
    claims: HashMap<KeyHash, (Ticket, Prefix)>,
    tickets: u64,
    pub(crate) segments: Slab<Segment>,
    /// Keys into `segments`, oldest first. The last is the head, which takes new values.
    pub(crate) order: VecDeque<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Ticket(u64);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Place {
    /// A key into [`Index::segments`].
    pub(crate) segment: u32,
    record: u32,
}

pub(crate) struct Record {
    pub(crate) hash: KeyHash,
    pub(crate) offset: u64,
    entry_position: u32,
    entry_bytes: u16,
    parts: u16,
    /// The size of each part or, if they are `uneven`, an index into [`Segment::shapes`].
    shape: u32,
    uneven: bool,
    /// It was read since it was written, so eviction keeps it.
    pub(crate) was_hit: bool,
}

pub(crate) struct Segment {
    pub(crate) object: Arc<Object>,
    /// Values that were replaced or deleted stay here, with no place pointing at them.
    pub(crate) records: Vec<Record>,
    shapes: Vec<Box<[u32]>>,
    /// Each run of records in one namespace, with the number of its first.
    namespaces: Vec<(u32, Prefix)>,
    pub(crate) journal: Journal,
    /// Where the next value goes.
    pub(crate) data_end: u64,
    /// The last turn given out.
    pub(crate) turns: u32,
    /// Journal pages set aside for the writes in flight, so it is 0 when there are none.
    pub(crate) promised_pages: u32,
    /// How many lookups need its keys to stay present.
    pub(crate) pins: u32,
    /// How many pages hold every entry that replaces or deletes a value.
    pub(crate) cancelling_pages: u32,
    pub(crate) needs_flush: bool,
}

impl Segment {
    pub(crate) fn new(object: Object, journal: Journal) -> Self {
        Self {
            object: Arc::new(object),
            records: Vec::new(),
            shapes: Vec::new(),
            namespaces: Vec::new(),
            journal,
            pins: 0,
            data_end: 0,
            turns: 0,
            promised_pages: 0,
            cancelling_pages: 0,
            needs_flush: true,
        }
    }

    pub(crate) fn next_turn(&mut self) -> u32 {
        self.turns += 1;
        self.turns
    }

    /// Whether values may reach up to `data_end` if the journal gets `pages` more.
    pub(crate) fn fits(&self, data_end: u64, pages: u32) -> bool {
        let pages = self.journal.pages_with(0) + self.promised_pages + pages;
        let has_turns = self.turns < u32::MAX;
        has_turns
            && pages <= JOURNAL_PAGES_MAX
            && data_end + u64::from(pages) * PAIR_BYTES <= self.object.bytes
    }

    /// Journals an entry, which `cancels` if its key may have an older value on the drives.
    pub(crate) fn log(&mut self, entry: &[u8], cancels: bool) -> usize {
        let position = self.journal.append(entry);
        if cancels {
            self.note_cancel(position + entry.len());
        }
        position
    }

    pub(crate) fn note_cancel(&mut self, entry_end: usize) {
        self.cancelling_pages = self.cancelling_pages.max(page::count(entry_end));
    }

    pub(crate) fn part_sizes(&self, record: &Record) -> Vec<u32> {
        match record.uneven {
            true => self.shapes[record.shape as usize].to_vec(),
            false => vec![record.shape; record.parts.into()],
        }
    }

    pub(crate) fn entry_source(&self, record: &Record) -> EntrySource {
        let start = record.entry_position as usize;
        let position = start..start + usize::from(record.entry_bytes);
        match self.journal.unwritten(&position) {
            Some(entry) => EntrySource::Unwritten(entry.to_vec()),
            None => EntrySource::Journal(position),
        }
    }

    fn namespace(&self, record: u32) -> &Prefix {
        &self.namespaces[self.namespaces.partition_point(|&(first, _)| first <= record) - 1].1
    }

    fn record(&mut self, entry: &Entry<'_>, position: usize) -> u32 {
        let prefix = entry::prefix_of(entry.key);
        if self.namespaces.last().is_none_or(|(_, last)| *last != prefix) {
            self.namespaces.push((self.records.len() as u32, prefix));
        }
        let sizes = entry.parts().map(|part| part.bytes);
        let mut shape = sizes.clone().next().unwrap_or(0);
        let uneven = sizes.clone().any(|size| size != shape);
        if uneven {
            // An engine has a few shapes at most, so the last few are all that is worth searching.
            let mut recent = self.shapes.iter().enumerate().rev().take(8);
            let known = recent.find(|(_, shape)| shape.iter().copied().eq(sizes.clone()));
            shape = known.map_or(self.shapes.len(), |(index, _)| index) as u32;
            if known.is_none() {
                self.shapes.push(sizes.clone().collect());
            }
        }
        self.records.push(Record {
            hash: entry.hash,
            offset: entry.offset,
            entry_position: position as u32,
            entry_bytes: entry.encoded_bytes() as u16,
            parts: sizes.len() as u16,
            shape,
            uneven,
            was_hit: false,
        });
        self.records.len() as u32 - 1
    }
}

impl Index {
    pub(crate) fn len(&self) -> usize {
        self.places.len()
    }

    pub(crate) fn find(&self, hash: KeyHash) -> Option<Place> {
        self.places.get(&hash).copied()
    }

    pub(crate) fn at(&self, place: Place) -> (&Segment, &Record) {
        let segment = &self.segments[place.segment as usize];
        (segment, &segment.records[place.record as usize])
    }

    /// Whether `hash` still leads to `place`, in the segment with this number.
    pub(crate) fn holds(&self, hash: KeyHash, place: Place, number: u64) -> bool {
        self.find(hash) == Some(place) && self.at(place).0.object.number == number
    }

    /// Whether a key is present or being written.
    pub(crate) fn is_taken(&self, hash: KeyHash) -> bool {
        self.places.contains_key(&hash) || self.claims.contains_key(&hash)
    }

    /// The keys of a namespace that are present or being written.
    pub(crate) fn in_namespace(&self, prefix: &Prefix) -> Vec<KeyHash> {
        let live = self.order.iter().flat_map(|&key| self.live(key));
        let present = live.filter(|(place, _)| self.at(*place).0.namespace(place.record) == prefix);
        let claimed = self.claims.iter().filter(|(_, (_, claimed))| claimed == prefix);
        present.map(|(_, record)| record.hash).chain(claimed.map(|(&hash, _)| hash)).collect()
    }

    /// Whether an absent key may have a value on the drives, behind a page that the open misread.
    pub(crate) fn may_hide_keys(&self) -> bool {
        self.order.front().is_some_and(|&oldest| self.segments[oldest].journal.is_resumed())
    }

    pub(crate) fn note_hit(&mut self, place: Place) {
        self.segments[place.segment as usize].records[place.record as usize].was_hit = true;
    }

    pub(crate) fn head(&mut self) -> Option<&mut Segment> {
        self.order.back().map(|&key| &mut self.segments[key])
    }

    pub(crate) fn push_segment(&mut self, segment: Segment) -> usize {
        if let Some(head) = self.head() {
            head.records.shrink_to_fit();
        }
        let key = self.segments.insert(segment);
        self.order.push_back(key);
        key
    }

    /// The records of a segment that keys still lead to.
    pub(crate) fn live(&self, key: usize) -> impl Iterator<Item = (Place, &Record)> {
        let places = (0..).map(move |record| Place { segment: key as u32, record });
        let records = places.zip(&self.segments[key].records);
        records.filter(|(place, record)| self.find(record.hash) == Some(*place))
    }

    /// Takes out the oldest segment, and gives it with the number of keys that went with it.
    pub(crate) fn pop_segment(&mut self) -> Option<(Segment, usize)> {
        let key = self.order.pop_front()?;
        let hashes: Vec<_> = self.live(key).map(|(_, record)| record.hash).collect();
        hashes.iter().for_each(|hash| _ = self.places.remove(hash));
        Some((self.segments.remove(key), hashes.len()))
    }

    /// Makes a value visible, and says whether it took the place of another.
    pub(crate) fn publish(&mut self, segment: usize, entry: &Entry<'_>, position: usize) -> bool {
        let record = self.segments[segment].record(entry, position);
        self.places.insert(entry.hash, Place { segment: segment as u32, record }).is_some()
    }

    /// Makes a key absent, and keeps any write in flight from publishing it. Says whether it had a
    /// value, visible or on its way, that the journal must now cancel.
    pub(crate) fn forget(&mut self, hash: KeyHash) -> bool {
        self.places.remove(&hash).is_some() | self.claims.remove(&hash).is_some()
    }

    pub(crate) fn claim(&mut self, hash: KeyHash, key: &[u8]) -> Ticket {
        self.tickets += 1;
        self.claims.insert(hash, (Ticket(self.tickets), entry::prefix_of(key)));
        Ticket(self.tickets)
    }

    /// Ends a claim, and says whether it still stood.
    pub(crate) fn release(&mut self, hash: KeyHash, ticket: Ticket) -> bool {
        let stands = self.claims.get(&hash).is_some_and(|claim| claim.0 == ticket);
        stands && self.claims.remove(&hash).is_some()
    }
}

const _: () = assert!(size_of::<Record>() == 32);
