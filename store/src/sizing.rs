//! Choosing the sizes of segments, so that a capacity is well used with any mix of values.

use tutti::{ByteSize, Code, Error};

use crate::backend::space::{Filesystems, Space};
use crate::format::BLOCK_BYTES;
use crate::format::label::LABEL_BYTES;
use crate::format::page::{self, PAIR_BYTES};

pub(crate) const CAPACITY_BYTES_MAX: u64 = 1 << 60;
const SEGMENT_BYTES_MIN: u64 = 128 << 10;
/// Journal pages that values leave free in their segment, so that deletes work on a full disk.
pub(crate) const SPARE_PAGES: u32 = 1;

pub(crate) struct Sizing {
    pub(crate) capacity_bytes: u64,
    space: Space,
    /// The usual size of a segment, which suits small values.
    pub(crate) default_segment_bytes: u64,
    /// Segments of this size are few enough for the label to list them all.
    listable_bytes: u64,
    /// The footprint of the smallest object, which is about what the backend adds to every object.
    overhead_bytes: u64,
    /// The size of one segment that takes the whole capacity.
    pub(crate) segment_bytes_max: u64,
}

/// The size of the smallest segment that holds a value, with its entry and the spare pages.
pub(crate) fn room(value_bytes: u64, entry_bytes: usize) -> u64 {
    let pages = u64::from(page::count(entry_bytes) + SPARE_PAGES);
    value_bytes.next_multiple_of(BLOCK_BYTES) + pages * PAIR_BYTES
}

impl Sizing {
    /// The smallest capacity that a backend allows.
    pub(crate) fn capacity_bytes_min(space: &Space) -> u64 {
        let segments = space.footprint(space.round_up(SEGMENT_BYTES_MIN)).saturating_mul(4);
        segments.saturating_add(space.footprint(LABEL_BYTES))
    }

    /// `capacity_bytes` must be at least [`Self::capacity_bytes_min`].
    pub(crate) fn new(capacity_bytes: u64, space: Space, drives: Option<Filesystems>) -> Self {
        let segment_bytes_max =
            space.largest_within(capacity_bytes.saturating_sub(space.footprint(LABEL_BYTES)));
        // Small segments waste little capacity and are quick to evict. Large ones keep down the
        // number of objects, and what the backend adds to each.
        let reach =
            drives.map_or(segment_bytes_max, |drives| segment_bytes_max.min(drives.total_bytes));
        let usual = (reach / 64).clamp(SEGMENT_BYTES_MIN, 64 << 20);
        let usual = usual.max((reach / 128).min(1 << 30)).max(reach / 1024);
        // One segment's space is kept free, and the newest is half empty on average.
        let total_bytes = drives.map_or(capacity_bytes, |it| capacity_bytes.min(it.total_bytes));
        let values_held =
            |bytes: u64| (total_bytes as f64 / space.footprint(bytes) as f64 - 1.5) * bytes as f64;
        let mut default_segment_bytes = space.round_up(usual);
        while space.footprint(2 * default_segment_bytes) <= capacity_bytes / 8
            && values_held(2 * default_segment_bytes) > 1.01 * values_held(default_segment_bytes)
        {
            default_segment_bytes *= 2;
        }
        let (listable_bytes, overhead_bytes) = (reach / 2048, space.footprint(space.round_up(1)));
        Self {
            capacity_bytes,
            space,
            default_segment_bytes,
            listable_bytes,
            overhead_bytes,
            segment_bytes_max,
        }
    }

    /// A log with less than this would evict each value soon after its put.
    pub(crate) fn working_bytes(&self) -> u64 {
        (4 * self.default_segment_bytes).min(self.segment_bytes_max)
    }

    /// Whether a segment can be large enough for a value.
    pub(crate) fn can_store(&self, value_bytes: u64, entry_bytes: usize) -> bool {
        room(value_bytes, entry_bytes) <= self.segment_bytes_max
    }

    pub(crate) fn too_large(&self, value_bytes: u64) -> Error {
        Code::OutOfRange.error(format!(
            "a value of {value_bytes} bytes cannot fit a capacity of {} on one drive; raise the capacity",
            ByteSize(self.capacity_bytes)
        ))
    }

    /// The size of a new segment. `first_room` is the [`room`] of its first value, and `previous_room`
    /// that of the previous segment's first value. Where the backend allows, it exceeds `first_room`
    /// by at most `slack_bytes`.
    ///
    /// Values usually have one size, so the segment is cut to hold a whole number of them.
    pub(crate) fn segment_bytes(
        &self,
        first_room: u64,
        slack_bytes: u64,
        previous_room: u64,
    ) -> u64 {
        let mut most = first_room
            .saturating_add(slack_bytes)
            .min(self.default_segment_bytes)
            .max(SEGMENT_BYTES_MIN);
        // A segment fitted to one value wastes about half the backend's overhead, and a roomy one
        // about half a value. With striping and parity the first can be the larger, and then the
        // segment is made roomy.
        let largest = first_room.max(previous_room);
        let roomy = largest.saturating_mul(8).min(self.segment_bytes_max / 16);
        if self.overhead_bytes > SEGMENT_BYTES_MIN / 8
            && u128::from(largest).pow(2) < u128::from(self.overhead_bytes) * u128::from(roomy)
        {
            most = most.max(roomy);
        }
        let bytes =
            if first_room <= most / 32 { most } else { (most / first_room).max(1) * first_room };
        self.fitted_bytes(bytes.max(self.listable_bytes.next_multiple_of(first_room)))
    }

    /// The size of a segment that is to hold `bytes` and no more.
    pub(crate) fn fitted_bytes(&self, bytes: u64) -> u64 {
        self.space.round_up(bytes.max(self.listable_bytes)).min(self.segment_bytes_max)
    }

    /// The most credit for copying hit values forward that the writer can save up.
    pub(crate) fn rescue_credit_max(&self) -> u64 {
        self.segment_bytes_max / 2
    }
}
