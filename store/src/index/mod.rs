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

/// Tells a key's value from all its earlier and later ones.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct ValueId {
    segment: u64,
    entry_position: u32,
}

/// Where a record is. It holds only until the index next loses a key.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Place {
    /// A key into [`Index::segments`].
    pub(crate) segment: u32,
    record: u32,
}

#[derive(Clone, Copy)]
pub(crate) struct Record {
    pub(crate) hash: KeyHash,
    pub(crate) offset: u64,
    entry_position: u32,
    pub(crate) entry_bytes: u16,
    parts: u16,
    /// The size of each part or, if they are `uneven`, an index into [`Segment::shapes`].
    shape: u32,
    uneven: bool,
    /// It was read since it was written, so eviction keeps it.
    pub(crate) was_hit: bool,
    /// Its key still leads to it.
    is_live: bool,
}

pub(crate) struct Segment {
    pub(crate) object: Arc<Object>,
    records: Vec<Record>,
    /// How many records are of values that were replaced or deleted.
    dead_records: usize,
    pub(crate) has_hits: bool,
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
            dead_records: 0,
            has_hits: false,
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

    pub(crate) fn reserve_records(&mut self, count: usize) {
        self.records.reserve_exact(count);
    }

    /// How many keys lead here.
    pub(crate) fn keys(&self) -> usize {
        self.records.len() - self.dead_records
    }

    /// The records that keys still lead to.
    pub(crate) fn live(&self) -> impl Iterator<Item = &Record> {
        self.records.iter().filter(|record| record.is_live)
    }

    pub(crate) fn id(&self, record: &Record) -> ValueId {
        ValueId { segment: self.object.number, entry_position: record.entry_position }
    }

    /// What neither values nor the journal have taken.
    pub(crate) fn free_bytes(&self) -> u64 {
        let pages = self.journal.pages_with(0) + self.promised_pages;
        self.object.bytes.saturating_sub(self.data_end + u64::from(pages) * PAIR_BYTES)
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
        namespace_of(&self.namespaces, record)
    }

    /// Appends a record of a value whose parts have these sizes, and gives its number.
    fn push(
        &mut self,
        mut record: Record,
        prefix: Prefix,
        sizes: impl Iterator<Item = u32> + Clone,
    ) -> u32 {
        if self.namespaces.last().is_none_or(|(_, last)| *last != prefix) {
            self.namespaces.push((self.records.len() as u32, prefix));
        }
        if record.uneven {
            // An engine has a few shapes at most, so the last few are all that is worth searching.
            let mut recent = self.shapes.iter().enumerate().rev().take(8);
            let known = recent.find(|(_, shape)| shape.iter().copied().eq(sizes.clone()));
            record.shape = known.map_or(self.shapes.len(), |(index, _)| index) as u32;
            if known.is_none() {
                self.shapes.push(sizes.collect());
            }
        }
        self.records.push(record);
        self.records.len() as u32 - 1
    }

    fn record(&mut self, entry: &Entry<'_>, position: usize) -> u32 {
        let sizes = entry.parts().map(|part| part.bytes);
        let shape = sizes.clone().next().unwrap_or(0);
        let record = Record {
            hash: entry.hash,
            offset: entry.offset,
            entry_position: position as u32,
            entry_bytes: entry.encoded_bytes() as u16,
            parts: sizes.len() as u16,
            shape,
            uneven: sizes.clone().any(|size| size != shape),
            was_hit: false,
            is_live: true,
        };
        self.push(record, entry::prefix_of(entry.key), sizes)
    }

    /// Frees the dead records, and gives the others new numbers.
    fn compact(&mut self) {
        let live = Vec::with_capacity(self.keys());
        let records = std::mem::replace(&mut self.records, live);
        let shapes = std::mem::take(&mut self.shapes);
        let namespaces = std::mem::take(&mut self.namespaces);
        for (number, record) in (0..).zip(records).filter(|(_, record)| record.is_live) {
            let sizes = if record.uneven { &shapes[record.shape as usize][..] } else { &[] };
            self.push(record, *namespace_of(&namespaces, number), sizes.iter().copied());
        }
        self.dead_records = 0;
    }
}

fn namespace_of(runs: &[(u32, Prefix)], record: u32) -> &Prefix {
    &runs[runs.partition_point(|&(first, _)| first <= record) - 1].1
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

    /// Whether a key still has this value.
    pub(crate) fn holds(&self, hash: KeyHash, value: ValueId) -> bool {
        let found = self.find(hash).map(|place| self.at(place));
        found.is_some_and(|(segment, record)| segment.id(record) == value)
    }

    /// Whether a key is present or being written.
    pub(crate) fn is_taken(&self, hash: KeyHash) -> bool {
        self.places.contains_key(&hash) || self.claims.contains_key(&hash)
    }

    /// The keys of a namespace that are present or being written.
    pub(crate) fn in_namespace(&self, prefix: &Prefix) -> Vec<KeyHash> {
        let is_in = |place: &Place| self.at(*place).0.namespace(place.record) == prefix;
        let present = self.places.iter().filter(|(_, place)| is_in(place)).map(|(&hash, _)| hash);
        let claimed = self.claims.iter().filter(|(_, (_, claimed))| claimed == prefix);
        present.chain(claimed.map(|(&hash, _)| hash)).collect()
    }

    /// If a key is present, has its entry count as one that cancels an older value, and says so.
    pub(crate) fn mark_as_replacement(&mut self, hash: KeyHash) -> bool {
        let Some(place) = self.find(hash) else { return false };
        let record = self.at(place).1;
        let entry_end = record.entry_position as usize + usize::from(record.entry_bytes);
        self.segments[place.segment as usize].note_cancel(entry_end);
        true
    }

    pub(crate) fn note_hit(&mut self, place: Place) {
        let segment = &mut self.segments[place.segment as usize];
        (segment.records[place.record as usize].was_hit, segment.has_hits) = (true, true);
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

    /// Takes out a segment, and makes its keys absent.
    pub(crate) fn remove_segment(&mut self, key: usize) -> Segment {
        let was_head = self.order.back() == Some(&key);
        self.order.retain(|&other| other != key);
        if let Some(head) = self.head().filter(|_| was_head) {
            // A segment that has had a successor never takes values again.
            head.data_end = head.object.bytes;
        }
        let segment = self.segments.remove(key);
        segment.live().for_each(|record| _ = self.places.remove(&record.hash));
        segment
    }

    /// Makes a value visible, and says whether it took the place of another.
    pub(crate) fn publish(&mut self, segment: usize, entry: &Entry<'_>, position: usize) -> bool {
        let record = self.segments[segment].record(entry, position);
        let replaced = self.places.insert(entry.hash, Place { segment: segment as u32, record });
        replaced.inspect(|&place| self.retire(place)).is_some()
    }

    /// Marks a record as dead. Once a third of its segment's are, they are freed, so that memory
    /// follows the keys and not the puts.
    fn retire(&mut self, place: Place) {
        let segment = &mut self.segments[place.segment as usize];
        segment.records[place.record as usize].is_live = false;
        segment.dead_records += 1;
        if segment.dead_records > segment.keys() / 2 {
            segment.compact();
            for (record, live) in (0..).zip(&segment.records) {
                self.places.insert(live.hash, Place { record, ..place });
            }
        }
    }

    /// Makes a key absent, and keeps any write in flight from publishing it. Says whether it had a
    /// value, visible or on its way, that the journal must now cancel.
    pub(crate) fn forget(&mut self, hash: KeyHash) -> bool {
        let removed = self.places.remove(&hash).inspect(|&place| self.retire(place));
        removed.is_some() | self.claims.remove(&hash).is_some()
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

#[cfg(test)]
mod tests;
