//! For `tests/fuzz/targets/store.rs`: a store's objects, with any contents under valid checksums.

pub mod remote;

use crate::expiry::Expiry;
use crate::format::entry::{self, Part};
use crate::format::label::{Label, Listing};
use crate::format::page::{self, Address, PAIR_BYTES, PAYLOAD_BYTES, Page};
use crate::format::{BLOCK_BYTES, StoreId};

/// Keys are one byte, below this.
pub const KEYS: u8 = 6;
/// No segment is longer.
pub const SEGMENT_BYTES_MAX: u64 = 256 << 10;
const ID: StoreId = StoreId([1; 16]);
const PART_BYTES: usize = 1000;

struct Change {
    sequence: u32,
    key: Vec<u8>,
    expiry: Expiry,
    offset: u64,
    parts: Vec<Part>,
}

struct Segment {
    number: u64,
    bytes: u64,
    changes: Vec<Change>,
    /// Bytes of the encoded journal to overwrite, by position.
    patches: Vec<(usize, u8)>,
    /// A bit for each page whose `starts` is wrong.
    flipped_starts: u64,
}

/// The names and bytes of a valid store's objects, after `edits`. An edit is a kind, a choice of
/// segment, a choice of entry or position, and a value.
pub fn forge(edits: impl Iterator<Item = (u8, u8, u8, u64)>) -> Vec<(String, Vec<u8>)> {
    let (mut label, mut segments) = valid();
    for (kind, which, at, value) in edits {
        let (segment, at) = (&mut segments[usize::from(which) % 3], usize::from(at));
        let count = segment.changes.len();
        let change = &mut segment.changes[at % count];
        match kind % 14 {
            0 => label.generation = value,
            1 => label.listings.push(Listing {
                segment: value,
                pages_at_open: which.checked_sub(1).map(u32::from),
                required_pages: at as u32,
            }),
            2 => (label.next_segment, label.listings) = (value, Vec::new()),
            3 => segment.number = value,
            4 => segment.bytes = value % SEGMENT_BYTES_MAX,
            5 => segment.patches.push((at, value as u8)),
            6 => segment.flipped_starts = value,
            7 => change.sequence = value as u32,
            8 => change.offset = value,
            9 => change.key.resize(usize::from(value as u16), 0),
            10 => change.parts.resize(value as usize % 10_000, Part { bytes: 0, crc: 0 }),
            11 => change.parts.iter_mut().take(1).for_each(|part| part.bytes = value as u32),
            12 => change.expiry = Expiry(value),
            _ => segment.changes.push(Change::valid(value as u32 % 16, at as u8)),
        }
    }
    objects(&label, &segments)
}

/// The segments hold the keys 3 to 5, then 5, 0 and 1, and then 1 to 3.
fn valid() -> (Label, [Segment; 3]) {
    let listing =
        |segment| Listing { segment, pages_at_open: None, required_pages: segment as u32 - 1 };
    let listings = [1, 2].map(listing).into();
    let label = Label { generation: 1, next_segment: 3, listings, ..Label::new(ID) };
    (label, [1, 2, 3].map(Segment::valid))
}

fn objects(label: &Label, segments: &[Segment]) -> Vec<(String, Vec<u8>)> {
    let name = |segment: &Segment| format!("kv.{:010}.segment", segment.number);
    let segments = segments.iter().map(|segment| (name(segment), segment.encode()));
    segments.chain([("kv.label".into(), label.encode().repeat(2))]).collect()
}

impl Change {
    /// Values are all zeros, so one passes its checksum at any offset before the journal.
    fn valid(sequence: u32, key: u8) -> Self {
        let part =
            Part { bytes: PART_BYTES as u32, crc: crate::format::crc32c(&[&[0; PART_BYTES]]) };
        let key = [&ID.prefix("")[..], &[key % KEYS]].concat();
        Self {
            sequence,
            key,
            expiry: Expiry::NEVER,
            offset: u64::from(sequence) * BLOCK_BYTES,
            parts: vec![part; 2],
        }
    }

    fn encode(&self) -> Vec<u8> {
        let hash = ID.hash(&ID.prefix(""), self.key.get(16..17).unwrap_or_default());
        entry::encode(self.sequence, hash, self.offset, self.expiry, &self.key, &self.parts)
    }
}

impl Segment {
    fn valid(number: u64) -> Self {
        let changes =
            (1..=3).map(|sequence| Change::valid(sequence, 2 * number as u8 + sequence as u8));
        let changes = changes.collect();
        Self { number, bytes: 128 << 10, changes, patches: Vec::new(), flipped_starts: 0 }
    }

    fn encode(&self) -> Vec<u8> {
        let mut journal: Vec<_> = self.changes.iter().flat_map(Change::encode).collect();
        journal.resize(journal.len().next_multiple_of(PAYLOAD_BYTES), 0);
        self.patches.iter().for_each(|&(at, byte)| journal[at] = byte);
        let (mut bytes, mut previous) = (vec![0; self.bytes as usize], 0);
        let pages = 0..(self.bytes / PAIR_BYTES) as u32;
        for (page, payload) in pages.zip(journal.chunks(PAYLOAD_BYTES)) {
            let starts = u32::from((page == 0) != (self.flipped_starts >> page & 1 == 1));
            let pair = &mut bytes[page::offset(self.bytes, page) as usize..][..PAIR_BYTES as usize];
            let at = Address { store: ID, segment: self.number, page };
            previous = Page { previous, starts, payload }.encode(at, pair);
        }
        bytes
    }
}

#[cfg(test)]
mod tests;
