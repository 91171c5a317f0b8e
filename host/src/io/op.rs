//! A checked request, in the form that plugins take.
#![allow(unsafe_code)]

use rustix_futex_sync::Mutex;
use tutti_sdk::abi::RawRequest;

use crate::Direction;
use crate::memory::Region;

/// What a request costs besides its bytes, in bytes that take as long.
const REQUEST_WEIGHT_BYTES: usize = 16 << 10;

/// An op names its target and memory by address. Whoever makes one keeps both alive, and lent for
/// its direction, until it has been answered, and for ever if it was abandoned.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Op {
    /// Its `tag` is the op's number in its batch.
    pub(crate) raw: RawRequest,
    pub(crate) backend: u32,
    pub(crate) checksum: bool,
    pub(crate) background: bool,
    pub(crate) way: Way,
}

/// How an op's bytes get between its object and its memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Way {
    /// The memory is the host's, so a plugin's queue takes the op as it is.
    Host,
    /// The object is pinned, so the kernel copies. The op's `offset` is its bytes' device address.
    InPlace,
    /// Through a staging slot.
    Staged,
    /// The plugin puts it on the stream.
    Enqueued,
}

impl Op {
    /// A read that has yet to be given its target and its memory.
    pub(crate) const BLANK: Self = Self {
        raw: RawRequest {
            tag: 0,
            target: 0,
            offset: 0,
            address: 0,
            length: 0,
            region_id: 0,
            region_address: 0,
            region_length: 0,
            flags: 0,
        },
        backend: 0,
        checksum: false,
        background: false,
        way: Way::Host,
    };

    pub(crate) fn index(&self) -> usize {
        self.raw.tag as usize
    }

    pub(crate) fn direction(&self) -> Direction {
        self.raw.direction()
    }

    pub(crate) fn set_direction(&mut self, direction: Direction) {
        self.set_flag(RawRequest::WRITE, direction == Direction::Write);
    }

    fn set_flag(&mut self, flag: u64, is_set: bool) {
        self.raw.flags = self.raw.flags & !flag | if is_set { flag } else { 0 };
    }

    /// Ops can share one of the ring's chunks if these are equal.
    pub(crate) fn kind(&self) -> impl Ord + use<> {
        (self.background, self.way, self.backend, self.direction())
    }

    /// A measure of the work, for spreading it evenly.
    pub(crate) fn weight(&self) -> usize {
        self.raw.length.saturating_add(REQUEST_WEIGHT_BYTES)
    }

    pub(crate) fn set_memory(&mut self, region: &Region, address: usize) {
        self.raw.address = address;
        self.raw.region_id = region.id;
        self.raw.region_address = region.address;
        self.raw.region_length = region.length;
        self.set_flag(RawRequest::MAY_PIN, region.may_pin);
        self.way = if region.kind.needs_stream() { Way::Staged } else { Way::Host };
    }

    /// The CRC32C of the op's host memory, which must still be held.
    pub(crate) fn crc32c(&self) -> u32 {
        assert_eq!(self.way, Way::Host);
        // SAFETY: the op's memory is held.
        unsafe { super::checksum::crc32c(self.raw.address, self.raw.length) }
    }
}

/// The lists of the last large batches on streams. Faulting in a new one takes longer than filling
/// it, and longer than the GPU takes to copy its blocks.
#[derive(Default)]
pub(crate) struct SpareLists(Mutex<Vec<Vec<Op>>>);

impl SpareLists {
    const LISTS_MAX: usize = 2;
    /// Up to 44 MiB each.
    const OPS: std::ops::RangeInclusive<usize> = 4096..=1 << 19;

    /// Makes room for `more` ops.
    pub(crate) fn reserve(&self, ops: &mut Vec<Op>, more: usize) {
        if Self::OPS.contains(&more) && ops.is_empty() && ops.capacity() < more {
            *ops = self.0.lock().pop().unwrap_or_default();
        }
        ops.reserve(more);
    }

    pub(crate) fn keep(&self, mut ops: Vec<Op>) {
        let mut lists = self.0.lock();
        if Self::OPS.contains(&ops.capacity()) && lists.len() < Self::LISTS_MAX {
            ops.clear();
            lists.push(ops);
        }
    }
}
