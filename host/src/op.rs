//! An *op* is one block of a checked request, in the form that plugins take. Its results are here
//! too. The I/O threads and the GPU ring both work on ops.
#![allow(unsafe_code)]

use std::collections::BTreeSet;

use rustix_futex_sync::Mutex;
use tutti_sdk::abi::RawRequest;

use crate::{Direction, Error, Result};

/// The GPU kernel copies 16 bytes at a time, which needs both addresses equal modulo this.
pub(crate) const VECTOR_BYTES: usize = 16;
/// The fixed cost of a request, as the number of bytes that take as long to move.
const REQUEST_WEIGHT_BYTES: usize = 16 << 10;

/// An op refers to its target and memory by address. Whoever makes one must keep both alive and
/// borrowed until the op completes, and for ever if its plugin abandons it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Op {
    /// Its `tag` is the op's number in its batch.
    pub(crate) raw: RawRequest,
    pub(crate) backend: u32,
    pub(crate) checksum: bool,
    pub(crate) background: bool,
    pub(crate) path: TransferPath,
    /// How many more ops of a chunk the GPU ring has joined to this one.
    pub(crate) joined: u8,
}

/// How an op's bytes get between its object and its memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum TransferPath {
    /// Host memory, which a plugin's queue takes as it is.
    Host,
    /// The object is pinned, so the GPU kernel copies directly. `offset` holds a device address.
    InPlace,
    /// Device memory, by way of a staging slot in host memory.
    Staged,
    /// Device memory, which the plugin transfers itself on a CUDA stream.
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
        path: TransferPath::Host,
        joined: 0,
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

    pub(crate) fn set_flag(&mut self, flag: u64, is_set: bool) {
        self.raw.flags = self.raw.flags & !flag | if is_set { flag } else { 0 };
    }

    /// Ops with equal keys can share a chunk of the GPU ring, so a batch is sorted by this.
    pub(crate) fn chunk_key(&self) -> impl Ord + use<> {
        (self.background, self.path, self.backend, self.direction())
    }

    /// A measure of the work, for spreading it evenly.
    pub(crate) fn weight(&self) -> usize {
        self.raw.length.saturating_add(REQUEST_WEIGHT_BYTES)
    }

    /// The CRC32C of the op's host memory, which must still be borrowed.
    pub(crate) fn crc32c(&self) -> u32 {
        assert_eq!(self.path, TransferPath::Host);
        // SAFETY: whoever made the op keeps its memory mapped until it has completed.
        unsafe { crate::checksum::crc32c(self.raw.address, self.raw.length) }
    }
}

/// How an op ended.
pub(crate) struct OpResult {
    /// On success, the checksum if the op asked for one.
    pub(crate) result: Result<Option<u32>>,
    /// The plugin may still use the op's memory and target, so they must be leaked.
    pub(crate) abandoned: bool,
}

/// The results of some ops, by op number and in no order. A plain success takes no space.
#[derive(Default)]
pub(crate) struct Report {
    pub(crate) failures: Vec<(usize, Error)>,
    pub(crate) checksums: Vec<(usize, u32)>,
    /// The indices of the backends that abandoned an op.
    pub(crate) abandoned: BTreeSet<usize>,
}

pub(crate) type OnDone = Box<dyn FnOnce(Report) + Send>;

impl Report {
    pub(crate) fn record(&mut self, op: &Op, OpResult { result, abandoned }: OpResult) {
        self.abandoned.extend(abandoned.then_some(op.backend as usize));
        match result {
            Ok(checksum) => self.checksums.extend(checksum.map(|sum| (op.index(), sum))),
            Err(error) => self.failures.push((op.index(), error)),
        }
    }

    pub(crate) fn fail<'a>(&mut self, ops: impl Iterator<Item = &'a Op>, error: &Error) {
        self.failures.extend(ops.map(|op| (op.index(), error.clone())));
    }

    pub(crate) fn merge(&mut self, other: Self) {
        self.failures.extend(other.failures);
        self.checksums.extend(other.checksums);
        self.abandoned.extend(other.abandoned);
    }

    /// Sorts the failures by request, and keeps only the first of each request.
    pub(crate) fn sort_failures(&mut self) {
        self.failures.sort_by_key(|failure| failure.0);
        self.failures.dedup_by_key(|failure| failure.0);
    }
}

/// Completed ops, counted locally so that a backend's shared totals are updated once for all.
#[derive(Default)]
pub(crate) struct Counts {
    pub(crate) requests: u64,
    pub(crate) failed: u64,
    /// Indexed by direction.
    pub(crate) bytes: [u64; 2],
}

impl Counts {
    pub(crate) fn add(&mut self, direction: Direction, length: usize, succeeded: bool) {
        self.requests += 1;
        self.failed += u64::from(!succeeded);
        self.bytes[direction as usize] += if succeeded { length as u64 } else { 0 };
    }

    /// Ops that failed together are counted when each has been tried alone, unless they were abandoned.
    pub(crate) fn add_op(&mut self, op: &Op, ended: &OpResult) {
        let succeeded = ended.result.is_ok();
        if succeeded || ended.abandoned || op.joined == 0 {
            self.add(op.direction(), op.raw.length, succeeded);
            self.requests += u64::from(op.joined);
            self.failed += if succeeded { 0 } else { u64::from(op.joined) };
        }
    }
}

/// The op lists of recent large GPU batches, kept for reuse. Faulting in a new list takes longer
/// than filling it, and longer than the GPU takes to copy its blocks.
#[derive(Default)]
pub(crate) struct SpareLists(Mutex<Vec<Vec<Op>>>);

impl SpareLists {
    const LISTS_MAX: usize = 2;
    /// The capacities worth keeping, which take up to 44 MiB.
    const OPS: std::ops::RangeInclusive<usize> = 4096..=1 << 19;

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
