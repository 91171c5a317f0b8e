//! The pages of a segment's journal.
//!
//! Page `n` is stored twice, in the `n`th pair of blocks from the segment's end, so one damaged
//! block loses nothing. A lost tombstone would bring back a value that was replaced.

use super::{BLOCK_BYTES, StoreId, crc32c, take};

pub(crate) const PAIR_BYTES: u64 = 2 * BLOCK_BYTES;
/// `crc: u32, previous page's crc: u32, starts: u32`.
const HEADER_BYTES: usize = 12;
pub(crate) const PAYLOAD_BYTES: usize = BLOCK_BYTES as usize - HEADER_BYTES;

/// Identifies a page. The page's checksum covers all three fields, so a misplaced page is invalid.
#[derive(Clone, Copy)]
pub(crate) struct Address {
    pub(crate) store: StoreId,
    pub(crate) segment: u64,
    pub(crate) page: u32,
}

pub(crate) struct Page<'a> {
    /// The checksum of the page before, or 0. A crash can leave valid pages beyond a torn one, and
    /// this keeps them from joining the journal when it grows up to them again.
    pub(crate) previous: u32,
    /// 0 if the payload starts in the middle of an entry. Otherwise 1, or the salt of the open that
    /// wrote it.
    pub(crate) starts: u32,
    pub(crate) payload: &'a [u8],
}

/// The offset in its segment of a page's first copy.
pub(crate) fn offset(segment_bytes: u64, page: u32) -> u64 {
    segment_bytes - (u64::from(page) + 1) * PAIR_BYTES
}

/// How many pages hold `bytes` of entries.
pub(crate) fn count(bytes: usize) -> u32 {
    bytes.div_ceil(PAYLOAD_BYTES) as u32
}

fn checksum(at: Address, rest: &[u8]) -> u32 {
    crc32c(&[&at.store.0, &at.segment.to_le_bytes(), &at.page.to_le_bytes(), rest])
}

impl<'a> Page<'a> {
    /// Writes both copies into `pair`, and returns the checksum.
    pub(crate) fn encode(&self, at: Address, pair: &mut [u8]) -> u32 {
        let (block, twin) = pair.split_at_mut(BLOCK_BYTES as usize);
        block[4..8].copy_from_slice(&self.previous.to_le_bytes());
        block[8..HEADER_BYTES].copy_from_slice(&self.starts.to_le_bytes());
        block[HEADER_BYTES..].copy_from_slice(self.payload);
        let crc = checksum(at, &block[4..]);
        block[..4].copy_from_slice(&crc.to_le_bytes());
        twin.copy_from_slice(block);
        crc
    }

    /// Decodes one copy, and returns it with its checksum if it is intact.
    pub(crate) fn decode(at: Address, mut block: &'a [u8]) -> Option<(Self, u32)> {
        let crc = u32::from_le_bytes(take(&mut block)?);
        if crc != checksum(at, block) {
            return None;
        }
        let previous = u32::from_le_bytes(take(&mut block)?);
        let starts = u32::from_le_bytes(take(&mut block)?);
        Some((Self { previous, starts, payload: block }, crc))
    }
}
