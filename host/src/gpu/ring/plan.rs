//! Cuts a batch into chunks that each fit a staging slot.

use std::ops::Range;

use super::SLOT_BYTES;
use crate::io::Op;
use crate::{Code, Direction, Result};

/// The most pieces in a chunk. The kernel keeps them in shared memory.
pub(super) const CHUNK_PIECES_MAX: usize = 256;
/// Host memory needs no slot. It is cut only so that a long transfer shows progress.
const DIRECT_CHUNK_BYTES: usize = 16 << 20;
/// The kernel copies 16 bytes at a time, which needs both addresses equal modulo this.
pub(super) const VECTOR_BYTES: usize = 16;
/// Drives transfer directly if memory address and object offset are equal modulo this.
pub(super) const BLOCK_BYTES: usize = 4096;
/// No drive transfers less than this directly.
const SECTOR_BYTES: usize = 512;

/// A request, or a part of one.
pub(super) struct Piece {
    pub(super) request: usize,
    /// Its tag is the piece's number. If it is staged, its address is an offset in the slot.
    pub(super) op: Op,
    pub(super) device_address: usize,
}

/// Pieces for one backend, in one direction.
pub(super) struct Chunk {
    pub(super) pieces: Range<usize>,
    pub(super) direction: Direction,
    pub(super) staged: bool,
}

/// Staged chunks and pieces come first. The pieces of a request are adjacent, and in order.
#[derive(Default)]
pub(crate) struct Plan {
    pub(super) pieces: Vec<Piece>,
    pub(super) chunks: Vec<Chunk>,
    /// How much of the last chunk is used.
    filled_bytes: usize,
}

fn group(op: &Op) -> impl Ord + use<> {
    (!op.on_device, op.backend, op.direction())
}

impl Plan {
    pub(crate) fn new(mut ops: Vec<Op>) -> Result<Self> {
        let mut plan = Self { pieces: Vec::with_capacity(ops.len()), ..Self::default() };
        ops.sort_by_key(group);
        for run in ops.chunk_by(|a, b| group(a) == group(b)) {
            plan.open_chunk(&run[0]);
            run.iter().for_each(|op| plan.add(*op));
        }
        if u32::try_from(plan.pieces.len()).is_err() {
            return Err(Code::OutOfRange.error("the batch has over 2^32 pieces; split it"));
        }
        Ok(plan)
    }

    pub(super) fn staged_chunks(&self) -> usize {
        self.chunks.partition_point(|chunk| chunk.staged)
    }

    pub(super) fn staged_pieces(&self) -> &[Piece] {
        &self.pieces[..self.pieces.partition_point(|piece| piece.op.on_device)]
    }

    fn open_chunk(&mut self, like: &Op) {
        let at = self.pieces.len();
        self.chunks.push(Chunk {
            pieces: at..at,
            direction: like.direction(),
            staged: like.on_device,
        });
        self.filled_bytes = 0;
    }

    fn add(&mut self, mut rest: Op) {
        let capacity = if rest.on_device { SLOT_BYTES } else { DIRECT_CHUNK_BYTES };
        while rest.raw.length > 0 {
            let at =
                if rest.on_device { place(self.filled_bytes, &rest) } else { self.filled_bytes };
            let length = cut(&rest, capacity.saturating_sub(at));
            let chunk = self.chunks.last_mut().expect("a chunk is open");
            if length == 0 || chunk.pieces.len() == CHUNK_PIECES_MAX {
                self.open_chunk(&rest);
                continue;
            }
            let mut op = rest;
            (op.raw.tag, op.raw.length) = (self.pieces.len() as u64, length);
            if op.on_device {
                op.raw.address = at;
            }
            self.pieces.push(Piece { request: rest.index(), op, device_address: rest.raw.address });
            chunk.pieces.end += 1;
            self.filled_bytes = at + length;
            rest.raw.offset += length as u64;
            rest.raw.address += length;
            rest.raw.length -= length;
        }
    }
}

/// The first offset in a slot, from `free`, that suits the kernel and if possible the drive too.
fn place(free: usize, op: &Op) -> usize {
    let (offset, address) = (op.raw.offset as usize, op.raw.address);
    let direct = op.raw.length >= SECTOR_BYTES && offset % VECTOR_BYTES == address % VECTOR_BYTES;
    let (like, modulus) = if direct { (offset, BLOCK_BYTES) } else { (address, VECTOR_BYTES) };
    free + like.wrapping_sub(free) % modulus
}

/// How much of `op` to put in `room` bytes. A cut falls between blocks of the object, so that it
/// never makes a drive rewrite a partial one.
fn cut(op: &Op, room: usize) -> usize {
    if op.raw.length <= room {
        return op.raw.length;
    }
    room.saturating_sub((op.raw.offset as usize + room) % BLOCK_BYTES)
}
