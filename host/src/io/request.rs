//! What a caller asks for.

use std::ops::{Bound, RangeBounds};

use crate::{Direction, Memory, Target};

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
        // Saturating keeps a bound that is past every memory past it.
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
        Self { direction, target, offset, memory, start, end, checksum: false }
    }

    /// Also computes the CRC32C of the bytes moved, for [`Outcome::checksum`](crate::Outcome).
    #[must_use]
    pub fn with_checksum(self) -> Self {
        Self { checksum: true, ..self }
    }
}
