//! What the index knows of one segment: its records, its journal, and the space that it has left.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use borsh::{BorshDeserialize, BorshSerialize};

use crate::backend::SegmentFile;
use crate::expiry::Expiry;
use crate::format::entry::{self, Entry, Mark};
use crate::format::page::{self, PAIR_BYTES};
use crate::format::{KeyHash, Prefix};
use crate::journal::{EntrySource, Journal};
use crate::sizing::CAPACITY_BYTES_MAX;

/// Keeps positions in a journal within 32 bits.
const JOURNAL_PAGES_MAX: u32 = 1 << 19;

/// Distinguishes one value of a key from all its earlier and later ones.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct ValueId {
    segment: u64,
    entry_position: u32,
}

/// One value in a segment.
#[derive(Clone, Copy)]
pub(crate) struct Record {
    pub(crate) hash: KeyHash,
    pub(crate) offset: u64,
    entry_position: u32,
    pub(crate) entry_bytes: u16,
    parts: u16,
    /// The size that all parts have or, if they are `uneven`, an index into [`Segment::shapes`].
    shape: u32,
    uneven: bool,
    /// Whether it was read since it was written. Eviction then copies it forward.
    pub(crate) was_hit: bool,
    /// False once its key has been replaced or deleted.
    is_live: bool,
}

const _: () = assert!(size_of::<Record>() == 32);

impl Record {
    /// Where its entry is in its segment's journal.
    pub(super) fn entry_range(&self) -> Range<usize> {
        let start = self.entry_position as usize;
        start..start + usize::from(self.entry_bytes)
    }
}

/// The sizes of a value's parts.
#[derive(Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub(crate) enum Shape {
    Even { parts: u16, bytes: u32 },
    Uneven(Vec<u32>),
}

impl Shape {
    pub(crate) fn sizes(&self) -> Vec<u32> {
        match self {
            &Self::Even { parts, bytes } => vec![bytes; parts.into()],
            Self::Uneven(sizes) => sizes.clone(),
        }
    }

    pub(crate) fn bytes(&self) -> u64 {
        match self {
            &Self::Even { parts, bytes } => u64::from(parts) * u64::from(bytes),
            Self::Uneven(sizes) => sizes.iter().copied().map(u64::from).sum(),
        }
    }
}

/// All that a reader needs in order to fetch a value from its segment.
#[derive(Clone, BorshSerialize, BorshDeserialize)]
pub(crate) struct Extent {
    pub(crate) offset: u64,
    pub(crate) shape: Shape,
    pub(crate) entry: EntrySource,
}

impl Extent {
    /// Whether an index could have it. Reading any other could overflow, or take any amount of memory.
    pub(crate) fn is_possible(&self) -> bool {
        let is_entry_possible = match &self.entry {
            EntrySource::Unwritten(_) => true,
            EntrySource::Journal(position) => {
                (1..=entry::ENTRY_BYTES_MAX).contains(&position.len())
                    && u32::try_from(position.end).is_ok()
            }
        };
        is_entry_possible && self.offset <= CAPACITY_BYTES_MAX
    }
}

/// What neighbouring records usually have in common, and so is kept once for each run of them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Attributes {
    pub(crate) namespace: Prefix,
    pub(crate) expiry: Expiry,
}

pub(crate) struct Segment {
    pub(crate) file: Arc<SegmentFile>,
    pub(super) records: Vec<Record>,
    /// How many records are of values that were replaced or deleted.
    dead_records: usize,
    pub(crate) has_hits: bool,
    pub(super) shapes: Vec<Box<[u32]>>,
    /// For each run of records with the same attributes, the number of its first record, and those.
    pub(super) runs: Vec<(u32, Attributes)>,
    /// No live value expires before this.
    pub(super) earliest_expiry: Expiry,
    pub(crate) journal: Journal,
    /// Where the next value goes.
    pub(crate) data_end: u64,
    /// The sequence number of the latest change in this segment.
    pub(crate) last_sequence: u32,
    /// Journal pages reserved for the writes in flight.
    pub(crate) reserved_pages: u32,
    /// How many reservations in it have not ended. Eviction waits until this is 0.
    pub(crate) reservations: u32,
    /// The end in its latest [`Mark::Reserved`].
    pub(crate) marked_end: u64,
    /// The [`entry::namespace_record`]s that its journal has.
    pub(crate) namespaces: HashMap<Prefix, Arc<[u8]>>,
    /// The length in pages of the journal up to its last entry that supersedes (replaces or deletes) a
    /// value. If those pages were lost, the old values would come back.
    pub(crate) superseding_pages: u32,
    pub(crate) needs_flush: bool,
}

impl Segment {
    pub(crate) fn new(file: SegmentFile, journal: Journal) -> Self {
        Self {
            file: Arc::new(file),
            records: Vec::new(),
            dead_records: 0,
            has_hits: false,
            shapes: Vec::new(),
            runs: Vec::new(),
            earliest_expiry: Expiry::NEVER,
            journal,
            reservations: 0,
            marked_end: 0,
            namespaces: HashMap::new(),
            data_end: 0,
            last_sequence: 0,
            reserved_pages: 0,
            superseding_pages: 0,
            needs_flush: true,
        }
    }

    pub(crate) fn reserve_records(&mut self, count: usize) {
        self.records.reserve_exact(count);
    }

    /// How many of its values are live.
    pub(crate) fn keys(&self) -> usize {
        self.records.len() - self.dead_records
    }

    pub(crate) fn live(&self) -> impl Iterator<Item = &Record> {
        self.records.iter().filter(|record| record.is_live)
    }

    pub(crate) fn id(&self, record: &Record) -> ValueId {
        ValueId { segment: self.file.number, entry_position: record.entry_position }
    }

    /// The space between the values and the journal, which grow towards each other.
    pub(crate) fn free_bytes(&self) -> u64 {
        let pages = self.journal.pages_with(0) + self.reserved_pages;
        self.file.bytes.saturating_sub(self.data_end + u64::from(pages) * PAIR_BYTES)
    }

    pub(crate) fn next_sequence(&mut self) -> u32 {
        self.last_sequence += 1;
        self.last_sequence
    }

    /// Whether values that end at `data_end` would still fit if the journal grew by `pages`.
    pub(crate) fn fits(&self, data_end: u64, pages: u32) -> bool {
        let pages = self.journal.pages_with(0) + self.reserved_pages + pages;
        let has_sequence = self.last_sequence < u32::MAX;
        has_sequence
            && pages <= JOURNAL_PAGES_MAX
            && data_end + u64::from(pages) * PAIR_BYTES <= self.file.bytes
    }

    /// How many more pages the journal would need for an entry of this size.
    pub(crate) fn pages_for(&self, entry_bytes: usize) -> u32 {
        self.journal.pages_with(entry_bytes) - self.journal.pages_with(0)
    }

    /// Appends a mark to the journal if it fits, with `spare_pages` left over.
    pub(crate) fn try_mark(&mut self, mark: Mark<'_>, spare_pages: u32) -> bool {
        let entry = mark.encode(self.last_sequence.wrapping_add(1));
        let pages = self.pages_for(entry.len());
        if !self.fits(self.data_end, if pages == 0 { 0 } else { pages + spare_pages }) {
            return false;
        }
        self.last_sequence += 1;
        let end = self.journal.append(&entry) + entry.len();
        match mark {
            Mark::Tombstone(_) => self.note_superseding(end),
            Mark::Reserved(end) => self.marked_end = end,
            Mark::Namespace(record) => self.add_namespace(record),
            Mark::Hit(_) => {}
        }
        true
    }

    pub(crate) fn add_namespace(&mut self, record: &[u8]) {
        self.namespaces.insert(entry::prefix_of(record), record.into());
    }

    pub(crate) fn note_superseding(&mut self, entry_end: usize) {
        self.superseding_pages = self.superseding_pages.max(page::count(entry_end));
    }

    pub(crate) fn shape(&self, record: &Record) -> Shape {
        match record.uneven {
            true => Shape::Uneven(self.shapes[record.shape as usize].to_vec()),
            false => Shape::Even { parts: record.parts, bytes: record.shape },
        }
    }

    pub(crate) fn extent(&self, record: &Record) -> Extent {
        let entry = self.journal.source(record.entry_range());
        Extent { offset: record.offset, shape: self.shape(record), entry }
    }

    /// `record` must be one of this segment's.
    pub(crate) fn attributes(&self, record: &Record) -> &Attributes {
        let number = self.records.element_offset(record).expect("the record is this segment's");
        attributes_of(&self.runs, number as u32)
    }

    pub(super) fn has_expired(&self, record: &Record) -> bool {
        self.earliest_expiry.has_passed() && self.attributes(record).expiry.has_passed()
    }

    /// Appends the record of a value whose parts have these sizes, and returns its number.
    fn push(
        &mut self,
        mut record: Record,
        attributes: Attributes,
        sizes: impl Iterator<Item = u32> + Clone,
    ) -> u32 {
        if self.runs.last().is_none_or(|(_, last)| *last != attributes) {
            self.runs.push((self.records.len() as u32, attributes));
        }
        self.earliest_expiry = self.earliest_expiry.min(attributes.expiry);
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

    pub(super) fn record(&mut self, entry: &Entry<'_>, position: usize) -> u32 {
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
        let attributes =
            Attributes { namespace: entry::prefix_of(entry.key), expiry: entry.expiry };
        self.push(record, attributes, sizes)
    }

    /// Marks a record as dead. Once a third of the records are dead they are freed, so that memory
    /// grows with the number of keys and not with the number of puts. Returns whether that has
    /// renumbered the others.
    pub(super) fn mark_dead(&mut self, record: u32) -> bool {
        self.records[record as usize].is_live = false;
        self.dead_records += 1;
        (self.dead_records > self.keys() / 2).then(|| self.compact()).is_some()
    }

    fn compact(&mut self) {
        let live = Vec::with_capacity(self.keys());
        let records = std::mem::replace(&mut self.records, live);
        let shapes = std::mem::take(&mut self.shapes);
        let runs = std::mem::take(&mut self.runs);
        for (number, record) in (0..).zip(records).filter(|(_, record)| record.is_live) {
            let sizes = if record.uneven { &shapes[record.shape as usize][..] } else { &[] };
            self.push(record, *attributes_of(&runs, number), sizes.iter().copied());
        }
        self.dead_records = 0;
    }
}

fn attributes_of(runs: &[(u32, Attributes)], record: u32) -> &Attributes {
    &runs[runs.partition_point(|&(first, _)| first <= record) - 1].1
}

#[test]
fn an_extent_that_no_segment_could_have_is_told_apart() {
    let is_possible = |offset, position| {
        let (shape, entry) = (Shape::Even { parts: 1, bytes: 1 }, EntrySource::Journal(position));
        Extent { offset, shape, entry }.is_possible()
    };
    assert!(is_possible(1 << 40, 4000..44_000));
    for (offset, position) in
        [(u64::MAX, 0..24), (0, 0..1 << 24), (0, 7..7), (0, 1 << 44..(1 << 44) + 24)]
    {
        assert!(!is_possible(offset, position));
    }
}
