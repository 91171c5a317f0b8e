//! The pinned memory that the host and one batch's kernel talk through.
//!
//! It is an array of 32-bit words, each written by one side only. `kernel.cu` has the same layout.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::plan::{Chunk, Plan};
use super::pool::{Block, Boards};
use crate::{Code, Direction, Error, Result};

// The header. The kernel's counters have a 128-byte line to themselves, so that its atomics never
// write back a word of the host's.
pub(super) const STARTED: usize = 0;
pub(super) const FINISHED: usize = 1;
pub(super) const VERDICT: usize = 32;
pub(super) const HEARTBEAT: usize = 33;
const HEADER_WORDS: usize = 96;
const LINE_WORDS: usize = 32;

/// An order is its first segment, then these fields in one word, which is written last.
pub(super) const ORDER_WORDS: usize = 2;
pub(super) const ORDER_SLOT_SHIFT: u32 = 16;
pub(super) const ORDER_GATHERS: u32 = 1 << 31;

/// A segment is a device address (low word first), an offset in the slot, and a length.
pub(super) const SEGMENT_WORDS: usize = 4;

/// The kernel's parameter. All but the last field are device addresses.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Launch {
    pub(super) header: usize,
    pub(super) orders: usize,
    pub(super) done: usize,
    pub(super) segments: usize,
    pub(super) slots: usize,
    pub(crate) orders_total: u64,
}

pub(crate) struct Board {
    block: Block,
    orders_total: usize,
    requests: usize,
    // Where each part starts, in words. The orders follow the header.
    done: usize,
    segments: usize,
    statuses: usize,
}

impl Board {
    pub(crate) fn new(pool: &Arc<Boards>, plan: &Plan, requests: usize) -> Result<Self> {
        let (orders_total, staged) = (plan.staged_chunks(), plan.staged_pieces());
        let done = (HEADER_WORDS + orders_total * ORDER_WORDS).next_multiple_of(LINE_WORDS);
        let segments = (done + orders_total).next_multiple_of(LINE_WORDS);
        let statuses = segments + staged.len() * SEGMENT_WORDS;
        let block = pool.take((statuses + 1 + requests) * 4)?;
        let board = Self { block, orders_total, requests, done, segments, statuses };
        let words = board.block.words();
        words[..segments].iter().for_each(|word| word.store(0, Relaxed));
        for (piece, segment) in staged.iter().zip(words[segments..].chunks_exact(SEGMENT_WORDS)) {
            let (device, raw) = (piece.device_address, &piece.op.raw);
            let fields = [device, device >> 32, raw.address, raw.length];
            segment.iter().zip(fields).for_each(|(word, field)| word.store(field as u32, Relaxed));
        }
        // This is what later kernels see if the host never answers.
        board.statuses().iter().for_each(|status| status.store(Code::Timeout as u32, Relaxed));
        Ok(board)
    }

    pub(crate) fn launch(&self, slots: usize) -> Launch {
        Launch {
            header: self.device_address(0),
            orders: self.device_address(HEADER_WORDS),
            done: self.device_address(self.done),
            segments: self.device_address(self.segments),
            slots,
            orders_total: self.orders_total as u64,
        }
    }

    pub(crate) fn device_status(&self) -> usize {
        self.device_address(self.statuses)
    }

    pub(super) fn has_started(&self) -> bool {
        self.word(STARTED).load(Acquire) != 0
    }

    /// Whether the kernel has made its last access to the board, the slots and the batch's memory.
    pub(super) fn has_finished(&self) -> bool {
        self.word(FINISHED).load(Acquire) != 0
    }

    /// Tells the kernel that the host is alive.
    pub(super) fn beat(&self) {
        let heartbeat = self.word(HEARTBEAT);
        heartbeat.store(heartbeat.load(Relaxed).wrapping_add(1), Relaxed);
    }

    /// Keeps the kernel from copying a piece. Its chunk's order must not be out yet.
    pub(super) fn cancel(&self, piece: usize) {
        self.word(self.segments + piece * SEGMENT_WORDS + 3).store(0, Relaxed);
    }

    /// Publishes order number `order`: to copy between `slot` and the memory of `chunk`.
    pub(super) fn publish(&self, order: usize, chunk: &Chunk, slot: usize) {
        let at = HEADER_WORDS + order * ORDER_WORDS;
        let gathers = if chunk.direction == Direction::Write { ORDER_GATHERS } else { 0 };
        self.word(at).store(chunk.pieces.start as u32, Relaxed);
        let fields = chunk.pieces.len() as u32 | (slot as u32) << ORDER_SLOT_SHIFT | gathers;
        self.word(at + 1).store(fields, Release);
    }

    pub(super) fn is_done(&self, order: usize) -> bool {
        self.word(self.done + order).load(Acquire) != 0
    }

    /// Writes the statuses and lets the kernel end. `failures` has each request once, in order.
    pub(super) fn conclude(&self, failures: &[(usize, Error)]) {
        let code = |failure: Option<&(usize, Error)>| failure.map_or(0, |(_, e)| e.code() as u32);
        let (batch, requests) = self.statuses().split_first().expect("the batch has a status");
        let mut left = failures.iter().peekable();
        for (request, status) in requests.iter().enumerate() {
            status.store(code(left.next_if(|failure| failure.0 == request)), Relaxed);
        }
        batch.store(code(failures.first()), Release);
        self.word(VERDICT).store(1, Release);
    }

    fn statuses(&self) -> &[AtomicU32] {
        &self.block.words()[self.statuses..][..1 + self.requests]
    }

    fn word(&self, at: usize) -> &AtomicU32 {
        &self.block.words()[at]
    }

    fn device_address(&self, word: usize) -> usize {
        self.block.device_address() + word * 4
    }
}
