//! The changes that wait for the writer thread, and the space that it gives them.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::Sender;

use tutti::Result;

use crate::backend::SegmentFile;
use crate::expiry::Expiry;
use crate::format::{BLOCK_BYTES, KeyHash, entry};
use crate::index::{Index, WriteId};
use crate::pending::Promise;
use crate::statistics::Statistics;
use crate::value::Value;

/// Odd sizes below this are packed, as a block of their own would waste over 3% on average.
const PACKED_BYTES_MAX: u64 = 64 << 10;
/// What packed values are aligned to, so that the GPU can copy them in vectors.
const PACKED_ALIGNMENT: u64 = 16;
/// The least that a value counts for in limits on bytes, so that tiny values are bounded too.
const ITEM_WEIGHT_MIN: u64 = 256;

pub(crate) enum WriterJob {
    Put(Put),
    /// Reserves space for as many of the put's first items as fit one segment. The caller writes them.
    Reserve(Put, Sender<Result<Allocation>>),
    Delete(Vec<KeyHash>),
    Flush(Promise<()>),
}

/// The fields drop in order, so the caller's memory is released before the promise ends.
pub(crate) struct Put {
    pub(crate) items: VecDeque<PutItem>,
    /// For a put on a GPU stream, the channel to its caller, who must submit each allocation on that
    /// stream.
    pub(crate) stream_caller: Option<Sender<Allocation>>,
    pub(crate) promise: Arc<Promise<()>>,
}

/// Who moves a value's bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    /// The store writes them from the caller's memory.
    Put,
    /// Eviction is copying them forward.
    Rescue,
    /// The client that reserved the space writes them, perhaps from another process.
    Reservation,
}

/// One key of a put.
pub(crate) struct PutItem {
    /// Its index among the keys of its put.
    pub(crate) position: usize,
    /// The key, after its namespace's prefix.
    pub(crate) key: Vec<u8>,
    pub(crate) hash: KeyHash,
    pub(crate) write_id: WriteId,
    /// The key may have an older value on the drives.
    pub(crate) replaces: bool,
    pub(crate) origin: Origin,
    pub(crate) expiry: Expiry,
    /// Empty for a reservation.
    pub(crate) value: Value,
    pub(crate) bytes: u64,
    pub(crate) parts: usize,
}

impl PutItem {
    /// Begins the write of a key. Unless it is a rescue, the key is absent until that write ends.
    pub(crate) fn begin(
        index: &mut Index,
        position: usize,
        (hash, key): (KeyHash, Vec<u8>),
        origin: Origin,
        expiry: Expiry,
        value: Value,
    ) -> Self {
        let replaces = origin != Origin::Rescue && index.remove_key(hash);
        let (write_id, bytes, parts) =
            (index.begin_write(hash, &key), value.bytes(), value.parts().len());
        Self { position, key, hash, write_id, replaces, origin, expiry, value, bytes, parts }
    }

    pub(crate) fn weight(value_bytes: u64) -> u64 {
        value_bytes.max(ITEM_WEIGHT_MIN)
    }

    pub(crate) fn entry_bytes(&self) -> usize {
        entry::encoded_bytes(self.key.len(), self.parts, self.expiry)
    }

    pub(crate) fn alignment(bytes: u64, origin: Origin) -> u64 {
        // Reserved values are written one by one, so no two may share a block.
        let is_packed = bytes < PACKED_BYTES_MAX
            && !bytes.is_multiple_of(BLOCK_BYTES)
            && origin != Origin::Reservation;
        if is_packed || bytes == 0 { PACKED_ALIGNMENT } else { BLOCK_BYTES }
    }

    pub(crate) fn count(&self, counts: &mut Statistics, is_stored: bool) {
        if self.origin == Origin::Rescue {
            counts.rescues += u64::from(is_stored);
            return;
        }
        counts.queued_bytes -= Self::weight(self.bytes);
        if is_stored {
            counts.puts += 1;
            counts.written_bytes += self.bytes;
        } else {
            counts.failed_puts += 1;
        }
    }
}

/// Space in one segment for some items of a put. Whoever receives one must make a
/// [`WriteGroup`](crate::write::WriteGroup) of it, which writes and journals them.
pub(crate) struct Allocation {
    /// A slot of the index's segments.
    pub(crate) segment: usize,
    /// `None` once the writes have ended.
    pub(crate) file: Option<Arc<SegmentFile>>,
    /// Whole blocks, all of which are written.
    pub(crate) extent: Range<u64>,
    pub(crate) reserved_pages: u32,
    /// What it adds to the store's count of bytes being written.
    pub(crate) window_bytes: u64,
    pub(crate) allocated: Vec<AllocatedItem>,
    pub(crate) promise: Arc<Promise<()>>,
}

pub(crate) struct AllocatedItem {
    pub(crate) item: PutItem,
    pub(crate) offset: u64,
    pub(crate) sequence: u32,
}

impl Allocation {
    pub(crate) fn value_bytes(&self) -> u64 {
        self.allocated.iter().map(|allocated| allocated.item.bytes).sum()
    }
}
