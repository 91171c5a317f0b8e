//! Cuts a run into chunks that each fit a slot. It cuts on demand, so it keeps no state per op.

use std::sync::Arc;

use super::control_block::THREAD_BLOCKS_MAX;
use super::slots::{SEGMENTS_MAX, SLOT_BYTES};
use crate::Direction;
use crate::op::TransferPath::{Host, InPlace, Staged};
use crate::op::{Op, VECTOR_BYTES};

/// Host memory needs no slot. It is cut only so that a long transfer shows progress.
const HOST_CHUNK_BYTES: usize = 16 << 20;
/// Drives never fill the link, so staged batches leave more of the GPU to the application.
const STAGED_THREAD_BLOCKS_MAX: u32 = THREAD_BLOCKS_MAX / 2;
/// Drives transfer directly if memory address and object offset are equal modulo this.
pub(super) const BLOCK_BYTES: usize = 4096;
/// No drive transfers less than this directly.
const SECTOR_BYTES: usize = 512;

const _: () = assert!(SEGMENTS_MAX - 1 <= u8::MAX as usize);

/// The range of an op that is in one chunk.
#[derive(Clone, Copy)]
pub(super) struct OpPart {
    /// The op's index, and how far into it the part starts.
    pub(super) op: usize,
    pub(super) within: usize,
    pub(super) length: usize,
    /// Its offset in its slot, if it is staged.
    pub(super) at: usize,
}

pub(super) struct Chunker {
    pub(super) ops: Arc<Vec<Op>>,
    /// The first op that has not been cut whole, and how much of it has.
    next: usize,
    within: usize,
}

/// How many thread blocks `ops` can keep busy.
pub(crate) fn thread_blocks_for(ops: &[Op]) -> u32 {
    let (mut bytes, mut most) = (0, STAGED_THREAD_BLOCKS_MAX);
    for op in ops.iter().filter(|op| matches!(op.path, Staged | InPlace)) {
        bytes += op.raw.length.max(SLOT_BYTES / SEGMENTS_MAX);
        most = if op.path == InPlace { THREAD_BLOCKS_MAX } else { most };
        if bytes >= most as usize * SLOT_BYTES {
            return most;
        }
    }
    bytes.div_ceil(SLOT_BYTES).max(1) as u32
}

impl Chunker {
    pub(super) fn new(ops: Arc<Vec<Op>>) -> Self {
        Self { ops, next: 0, within: 0 }
    }

    /// The ops that have yet to be cut, wholly or in part.
    pub(super) fn rest(&self) -> &[Op] {
        &self.ops[self.next..]
    }

    /// Cuts the next chunk. [`rest`](Self::rest) must not be empty.
    pub(super) fn cut(&mut self) -> Vec<OpPart> {
        let first = &self.ops[self.next];
        let capacity = match first.path {
            Host => HOST_CHUNK_BYTES,
            InPlace => 2 * SLOT_BYTES,
            _ => SLOT_BYTES,
        };
        let mut parts = Vec::with_capacity(self.rest().len().min(SEGMENTS_MAX));
        let mut filled = 0;
        while let Some(op) =
            self.ops.get(self.next).filter(|op| op.chunk_key() == first.chunk_key())
            && parts.len() < SEGMENTS_MAX
        {
            let (offset, left) =
                (op.raw.offset as usize + self.within, op.raw.length - self.within);
            let at = match op.path {
                Staged => align_in_slot(filled, op, self.within),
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
            parts.push(OpPart { op: self.next, within: self.within, length, at });
            filled = at + length;
            (self.next, self.within) =
                if length == left { (self.next + 1, 0) } else { (self.next, self.within + length) };
        }
        parts
    }

    /// A part as an op for a backend. If it is staged, its address is an offset in the slot.
    pub(super) fn op(&self, part: &OpPart, tag: usize) -> Op {
        let mut op = self.ops[part.op];
        let address = if op.path == Staged { part.at } else { op.raw.address + part.within };
        (op.raw.tag, op.raw.address, op.raw.length) = (tag as u64, address, part.length);
        op.raw.offset += part.within as u64;
        op
    }

    /// Whether one op for a backend can move both parts. That spares its thread the work for each of
    /// many small blocks.
    pub(super) fn can_join(&self, part: &OpPart, next: &OpPart) -> bool {
        let (op, other) = (&self.ops[part.op], &self.ops[next.op]);
        let end = op.raw.offset + (part.within + part.length) as u64;
        (op.path, op.checksum, other.checksum) == (Staged, false, false)
            && (op.raw.target, end) == (other.raw.target, other.raw.offset + next.within as u64)
            && part.at + part.length == next.at
    }

    /// The ops for a backend. Each one's tag is the index of its first part.
    pub(super) fn joined_ops(&self, parts: &[OpPart]) -> Vec<Op> {
        let mut first = 0;
        let join = |group: &[OpPart]| {
            let mut op = self.op(&group[0], first);
            op.raw.length = group.iter().map(|part| part.length).sum();
            op.joined = (group.len() - 1) as u8;
            first += group.len();
            op
        };
        parts.chunk_by(|part, next| self.can_join(part, next)).map(join).collect()
    }

    /// A part as the kernel's source, destination and length. `staging` is its slot's address.
    pub(super) fn segment(&self, part: &OpPart, staging: usize) -> [usize; 3] {
        let op = &self.ops[part.op];
        let device = op.raw.address + part.within;
        let host = match op.path {
            InPlace => op.raw.offset as usize + part.within,
            _ => staging + part.at,
        };
        match op.direction() {
            Direction::Read => [host, device, part.length],
            Direction::Write => [device, host, part.length],
        }
    }
}

/// The first offset in a slot, from `free` on, for the bytes of `op` from `within` on. It is aligned
/// for the kernel's copy and, if possible, for a direct transfer by the drive.
fn align_in_slot(free: usize, op: &Op, within: usize) -> usize {
    let (offset, address) = (op.raw.offset as usize + within, op.raw.address + within);
    // The kernel can store half vectors in GPU memory. Safetensors aligns a tensor to only that much.
    let unit = if op.direction() == Direction::Read { VECTOR_BYTES / 2 } else { VECTOR_BYTES };
    let direct = op.raw.length - within >= SECTOR_BYTES && offset % unit == address % unit;
    let (like, modulus) = if direct { (offset, BLOCK_BYTES) } else { (address, VECTOR_BYTES) };
    free + like.wrapping_sub(free) % modulus
}
