//! What a caller asks for: one transfer, or a series of equal blocks.

use std::ops::{Bound, RangeBounds};

use super::target::Target;
use crate::Direction;
use crate::memory::Memory;

/// One transfer between a range of a [`Target`] and a range of a [`Memory`].
///
/// Any offset, length and address works; multiples of 4096 are fastest. If requests in flight
/// overlap where at least one of them writes, in memory or in the object, the bytes that they
/// cover are unspecified. The borrows end when it has been submitted.
#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    pub(super) direction: Direction,
    pub(super) target: &'a Target,
    pub(super) offset: u64,
    pub(super) memory: &'a Memory,
    pub(super) start: usize,
    pub(super) end: usize,
    pub(super) checksum: bool,
    pub(super) background: bool,
    pub(super) blocks: Blocks<'a>,
}

/// How a request repeats.
#[derive(Clone, Copy, Debug)]
pub(super) struct Blocks<'a> {
    pub(super) count: usize,
    object_stride: u64,
    memory_stride: usize,
    /// Each block's position in memory, in strides. If this is empty, block `n` is at `n`.
    pages: &'a [u32],
}

impl Blocks<'_> {
    const ONE: Self = Self { count: 1, object_stride: 0, memory_stride: 0, pages: &[] };

    /// How far block `number` is from the request's own ranges, in the object and in memory.
    pub(super) fn shift(&self, number: usize) -> (u64, usize) {
        let page = self.pages.get(number).map_or(number, |&page| page as usize);
        (self.object_stride.saturating_mul(number as u64), self.memory_stride.saturating_mul(page))
    }

    /// The largest offsets that `shift` returns. `count` must be at least 1.
    pub(super) fn shift_max(&self) -> (u64, usize) {
        let farthest = self.pages.iter().enumerate().max_by_key(|&(_, page)| page);
        let last = self.shift(self.count - 1);
        (last.0, farthest.map_or(last.1, |(number, _)| self.shift(number).1))
    }
}

impl<'a> Request<'a> {
    /// Fills `range` of `memory` from `offset` of `target`. `..` is all of the memory.
    pub fn read(
        target: &'a Target,
        offset: u64,
        memory: &'a Memory,
        range: impl RangeBounds<usize>,
    ) -> Self {
        Self::new(Direction::Read, target, offset, memory, range)
    }

    /// Stores `range` of `memory` at `offset` of `target`. `..` is all of the memory.
    pub fn write(
        target: &'a Target,
        offset: u64,
        memory: &'a Memory,
        range: impl RangeBounds<usize>,
    ) -> Self {
        Self::new(Direction::Write, target, offset, memory, range)
    }

    /// A read or a write, by `direction`.
    pub fn new(
        direction: Direction,
        target: &'a Target,
        offset: u64,
        memory: &'a Memory,
        range: impl RangeBounds<usize>,
    ) -> Self {
        // A bound that saturates is still past the end of any memory, so it is refused later.
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => memory.len(),
        };
        let (checksum, background, blocks) = (false, false, Blocks::ONE);
        Self { direction, target, offset, memory, start, end, checksum, background, blocks }
    }

    /// Makes it `count` blocks of the same length, each these strides on from the one before.
    ///
    /// It stays one request with one result. It can have 2^24 blocks, but no checksum, and a
    /// [`Queue`](crate::Queue) does not take it.
    #[must_use]
    pub fn strided(self, count: usize, object_stride: u64, memory_stride: usize) -> Self {
        Self { blocks: Blocks { count, object_stride, memory_stride, pages: &[] }, ..self }
    }

    /// Like [`strided`](Self::strided), for a paged cache and its block table: block `n` is
    /// `pages[n] * memory_stride` bytes on from the request's range of memory.
    #[must_use]
    pub fn paged(self, pages: &'a [u32], object_stride: u64, memory_stride: usize) -> Self {
        Self { blocks: Blocks { count: pages.len(), object_stride, memory_stride, pages }, ..self }
    }

    /// Lets the backend's other reads go first. While it has any, background requests trickle to
    /// the drives; otherwise they run at full speed.
    #[must_use]
    pub fn in_background(self) -> Self {
        Self { background: true, ..self }
    }

    /// Whether it is one block, and differs from `other` in its ranges at most.
    pub(super) fn is_like(&self, other: &Self) -> bool {
        let flags = |one: &Self| (one.direction, one.checksum, one.background);
        std::ptr::eq(self.target, other.target)
            && std::ptr::eq(self.memory, other.memory)
            && flags(self) == flags(other)
            && (self.blocks.count, self.blocks.pages.len()) == (1, 0)
    }

    /// Whether its ranges are valid, in an object of `size` bytes.
    pub(super) fn fits(&self, size: u64) -> bool {
        let end = || self.offset.checked_add((self.end - self.start) as u64);
        self.start < self.end
            && self.end <= self.memory.len()
            && end().is_some_and(|end| end <= size)
    }

    /// Also computes the CRC32C of the bytes moved, for [`Outcome::checksum`](crate::Outcome).
    #[must_use]
    pub fn with_checksum(self) -> Self {
        Self { checksum: true, ..self }
    }
}
