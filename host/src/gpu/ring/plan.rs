//! Cuts a run into chunks that each fit a slot, one at a time, so that it needs no memory per request.

use std::sync::Arc;

use super::board::BLOCKS_MAX;
use super::slots::{SEGMENTS_MAX, SLOT_BYTES};
use crate::Direction;
use crate::io::{Op, Way};

/// Host memory needs no slot. It is cut only so that a long transfer shows progress.
const HOST_CHUNK_BYTES: usize = 16 << 20;
/// Drives never fill the link, so staged batches leave more of the GPU to the application.
const STAGED_BLOCKS_MAX: u32 = BLOCKS_MAX / 2;
/// The kernel copies 16 bytes at a time, which needs both addresses equal modulo this.
pub(crate) const VECTOR_BYTES: usize = 16;
/// Drives transfer directly if memory address and object offset are equal modulo this.
pub(super) const BLOCK_BYTES: usize = 4096;
/// No drive transfers less than this directly.
const SECTOR_BYTES: usize = 512;

/// An op, or a part of one.
#[derive(Clone, Copy)]
pub(super) struct Piece {
    /// The op's index, and how far into it the piece starts.
    pub(super) op: usize,
    pub(super) within: usize,
    pub(super) length: usize,
    /// Where it is in its slot, if it is staged.
    pub(super) at: usize,
}

pub(super) struct Plan {
    pub(super) ops: Arc<Vec<Op>>,
    /// The first op that has not been cut whole, and how much of it has.
    next: usize,
    within: usize,
}

/// How many blocks of the kernel `ops` can keep busy.
pub(crate) fn blocks_for(ops: &[Op]) -> u32 {
    let (mut bytes, mut most) = (0, STAGED_BLOCKS_MAX);
    for op in ops.iter().filter(|op| matches!(op.way, Way::Staged | Way::InPlace)) {
        bytes += op.raw.length.max(SLOT_BYTES / SEGMENTS_MAX);
        most = if op.way == Way::InPlace { BLOCKS_MAX } else { most };
        if bytes >= most as usize * SLOT_BYTES {
            return most;
        }
    }
    bytes.div_ceil(SLOT_BYTES).max(1) as u32
}

impl Plan {
    pub(super) fn new(ops: Arc<Vec<Op>>) -> Self {
        Self { ops, next: 0, within: 0 }
    }

    /// The ops that no chunk has had all of.
    pub(super) fn rest(&self) -> &[Op] {
        &self.ops[self.next..]
    }

    /// The next chunk. There must be a rest.
    pub(super) fn cut(&mut self) -> Vec<Piece> {
        let first = &self.ops[self.next];
        let capacity = match first.way {
            Way::Host => HOST_CHUNK_BYTES,
            Way::InPlace => 2 * SLOT_BYTES,
            _ => SLOT_BYTES,
        };
        let mut pieces = Vec::with_capacity(self.rest().len().min(SEGMENTS_MAX));
        let mut filled = 0;
        while let Some(op) = self.ops.get(self.next).filter(|op| op.kind() == first.kind())
            && pieces.len() < SEGMENTS_MAX
        {
            let (offset, left) =
                (op.raw.offset as usize + self.within, op.raw.length - self.within);
            let at = match op.way {
                Way::Staged => place(filled, offset, op.raw.address + self.within, left),
                _ => filled,
            };
            let room = capacity.saturating_sub(at);
            // A cut falls between blocks of the object, so that no drive rewrites a partial one.
            let length = if left <= room {
                left
            } else {
                room.saturating_sub((offset + room) % BLOCK_BYTES)
            };
            if length == 0 {
                break;
            }
            pieces.push(Piece { op: self.next, within: self.within, length, at });
            filled = at + length;
            (self.next, self.within) =
                if length == left { (self.next + 1, 0) } else { (self.next, self.within + length) };
        }
        pieces
    }

    /// The op for a backend. If it is staged, its address is an offset in the slot.
    pub(super) fn op(&self, piece: &Piece, tag: usize) -> Op {
        let mut op = self.ops[piece.op];
        let address = if op.way == Way::Staged { piece.at } else { op.raw.address + piece.within };
        (op.raw.tag, op.raw.address, op.raw.length) = (tag as u64, address, piece.length);
        op.raw.offset += piece.within as u64;
        op
    }

    /// The kernel's source, destination and length, given where the slot's memory is.
    pub(super) fn segment(&self, piece: &Piece, staging: usize) -> [usize; 3] {
        let op = &self.ops[piece.op];
        let device = op.raw.address + piece.within;
        let host = match op.way {
            Way::InPlace => op.raw.offset as usize + piece.within,
            _ => staging + piece.at,
        };
        match op.direction() {
            Direction::Read => [host, device, piece.length],
            Direction::Write => [device, host, piece.length],
        }
    }
}

/// The first offset in a slot, from `free`, that suits the kernel and if possible the drive too.
fn place(free: usize, offset: usize, address: usize, length: usize) -> usize {
    let direct = length >= SECTOR_BYTES && offset % VECTOR_BYTES == address % VECTOR_BYTES;
    let (like, modulus) = if direct { (offset, BLOCK_BYTES) } else { (address, VECTOR_BYTES) };
    free + like.wrapping_sub(free) % modulus
}
