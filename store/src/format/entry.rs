//! A journal entry, which records one change: a value that was stored, or else a [`Mark`].

use borsh::{BorshDeserialize, BorshSerialize};
use tutti::{Code, Result};

use super::{KeyHash, Prefix, take};
use crate::expiry::Expiry;

const KEY_BYTES_MAX: usize = 1024;
pub(crate) const PARTS_MAX: usize = 4096;
/// The size of a mark, without a namespace's name.
pub(crate) const MARK_BYTES: usize = 24;
const HAS_EXPIRY: u16 = 1 << 15;
/// A longer name of a namespace is recorded cut short.
const NAME_BYTES_MAX: usize = 256;
const PART_BYTES: usize = 8;
/// More than the widths of an entry's fields allow.
pub(crate) const ENTRY_BYTES_MAX: usize = 1 << 20;

/// `key bytes: u16, parts: u16, sequence: u32, hash: u64, offset: u64`, then `expiry: u64` if the
/// first field has the bit [`HAS_EXPIRY`], the key, and then for each part `bytes: u32, crc: u32`. A
/// mark has no parts, and its offset says what kind it is.
#[derive(Clone, Copy)]
pub(crate) struct Entry<'a> {
    /// Its sequence number among its segment's changes. Entries reach the journal as their writes end,
    /// so recovery sorts by this to apply them in the order of their submission.
    pub(crate) sequence: u32,
    pub(crate) hash: KeyHash,
    /// Where the first part is in the segment. The others follow with no gaps.
    pub(crate) offset: u64,
    pub(crate) expiry: Expiry,
    /// The key, after its namespace's prefix.
    pub(crate) key: &'a [u8],
    parts: &'a [[u8; PART_BYTES]],
}

/// An entry that has no value.
#[derive(Clone, Copy)]
pub(crate) enum Mark<'a> {
    /// The key's value was deleted or replaced.
    Tombstone(KeyHash),
    /// The key's value was hit.
    Hit(KeyHash),
    /// Other processes may be writing to the segment below this offset.
    Reserved(u64),
    /// The [`namespace_record`] of a namespace that has values in the segment.
    Namespace(&'a [u8]),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub(crate) struct Part {
    pub(crate) bytes: u32,
    pub(crate) crc: u32,
}

pub(crate) fn check_keys(keys: &[impl AsRef<[u8]>]) -> Result<()> {
    let mut lengths = keys.iter().map(|key| key.as_ref().len()).enumerate();
    match lengths.find(|(_, bytes)| !(1..=KEY_BYTES_MAX).contains(bytes)) {
        None => Ok(()),
        Some((index, bytes)) => Err(Code::InvalidArgument.error(format!(
            "key {index} has {bytes} bytes; use 1 to {KEY_BYTES_MAX}, such as a hash"
        ))),
    }
}

pub(crate) fn encoded_bytes(key_bytes: usize, parts: usize, expiry: Expiry) -> usize {
    let expiry_bytes = if expiry == Expiry::NEVER { 0 } else { size_of::<u64>() };
    MARK_BYTES + expiry_bytes + key_bytes + parts * PART_BYTES
}

pub(crate) fn encode(
    sequence: u32,
    hash: KeyHash,
    offset: u64,
    expiry: Expiry,
    key: &[u8],
    parts: &[Part],
) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(encoded_bytes(key.len(), parts.len(), expiry));
    let expires = expiry != Expiry::NEVER;
    bytes.extend((key.len() as u16 | if expires { HAS_EXPIRY } else { 0 }).to_le_bytes());
    bytes.extend((parts.len() as u16).to_le_bytes());
    bytes.extend(sequence.to_le_bytes());
    bytes.extend(hash.0.to_le_bytes());
    bytes.extend(offset.to_le_bytes());
    if expires {
        bytes.extend(expiry.0.to_le_bytes());
    }
    bytes.extend(key);
    for part in parts {
        bytes.extend(part.bytes.to_le_bytes());
        bytes.extend(part.crc.to_le_bytes());
    }
    bytes
}

/// The namespace's prefix at the front of a stored key.
pub(crate) fn prefix_of(key: &[u8]) -> Prefix {
    key.first_chunk().copied().unwrap_or_default()
}

impl Mark<'_> {
    pub(crate) fn encode(self, sequence: u32) -> Vec<u8> {
        let (kind, hash, key) = match self {
            Self::Tombstone(hash) => (0, hash, &[][..]),
            Self::Hit(hash) => (1, hash, &[][..]),
            Self::Reserved(end) => (2, KeyHash(end), &[][..]),
            Self::Namespace(name) => (3, KeyHash(0), name),
        };
        encode(sequence, hash, kind, Expiry::NEVER, key, &[])
    }
}

/// The key of a [`Mark::Namespace`]: the namespace's prefix, and then the start of its name.
pub(crate) fn namespace_record(prefix: &Prefix, name: &str) -> Vec<u8> {
    [prefix, &name.as_bytes()[..name.floor_char_boundary(NAME_BYTES_MAX)]].concat()
}

impl<'a> Entry<'a> {
    /// The entry at the start of `bytes`. Returns `None` if it is cut short or is padding, whose
    /// sequence number is 0.
    pub(crate) fn decode(mut bytes: &'a [u8]) -> Option<Self> {
        let first_field = u16::from_le_bytes(take(&mut bytes)?);
        let key_bytes = usize::from(first_field & !HAS_EXPIRY);
        let parts = usize::from(u16::from_le_bytes(take(&mut bytes)?));
        let entry = Self {
            sequence: u32::from_le_bytes(take(&mut bytes)?),
            hash: KeyHash(u64::from_le_bytes(take(&mut bytes)?)),
            offset: u64::from_le_bytes(take(&mut bytes)?),
            expiry: match first_field & HAS_EXPIRY {
                0 => Expiry::NEVER,
                // An expiry that is stored is never `NEVER`, so that the entry's size follows from it.
                _ => Expiry(u64::from_le_bytes(take(&mut bytes)?).min(u64::MAX - 1)),
            },
            key: bytes.split_off(..key_bytes)?,
            parts: bytes.split_off(..parts * PART_BYTES)?.as_chunks().0,
        };
        (entry.sequence != 0).then_some(entry)
    }

    pub(crate) fn encoded_bytes(&self) -> usize {
        encoded_bytes(self.key.len(), self.parts.len(), self.expiry)
    }

    pub(crate) fn has_value(&self) -> bool {
        !self.parts.is_empty()
    }

    /// What it says, if it has no value. An unknown kind is a tombstone, which is the safe reading.
    pub(crate) fn mark(&self) -> Option<Mark<'a>> {
        (!self.has_value()).then_some(match self.offset {
            1 => Mark::Hit(self.hash),
            2 => Mark::Reserved(self.hash.0),
            3 => Mark::Namespace(self.key),
            _ => Mark::Tombstone(self.hash),
        })
    }

    pub(crate) fn parts(&self) -> impl ExactSizeIterator<Item = Part> + Clone {
        self.parts.iter().map(|&part| {
            let both = u64::from_le_bytes(part);
            Part { bytes: both as u32, crc: (both >> 32) as u32 }
        })
    }

    /// Where its value ends. Returns `None` if it has no value, or one that runs past `segment_bytes`.
    pub(crate) fn value_end(&self, segment_bytes: u64) -> Option<u64> {
        let end = self.offset.checked_add(self.value_bytes())?;
        (self.has_value() && end <= segment_bytes).then_some(end)
    }

    pub(crate) fn value_bytes(&self) -> u64 {
        self.parts().map(|part| u64::from(part.bytes)).sum()
    }
}
