//! A chunk holds a slot while it is under way. Every slot has a table of segments for the kernel to
//! copy, and half of the slots have staging memory too.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::pool::{PinnedBuffer, PinnedPool};
use crate::Result;
use crate::op::{Op, TransferPath};

pub(super) const SLOT_BYTES: usize = 512 << 10;
pub(super) const STAGING_SLOTS: usize = 64;
pub(crate) const STAGING_BYTES: usize = STAGING_SLOTS * SLOT_BYTES;
/// Background chunks wait long for their drives, and must leave slots for the others.
const BACKGROUND_SLOTS_MAX: usize = STAGING_SLOTS / 2;
/// The size of a table, which must fit the kernel's shared memory.
pub(crate) const SEGMENTS_MAX: usize = 256;
/// A segment is a source, a destination and a length.
pub(crate) const SEGMENT_WORDS: usize = 3;
pub(super) const TABLE_WORDS: usize = SEGMENTS_MAX * SEGMENT_WORDS;

/// Chunks of one class wait for the same slots. The poller serves the classes in this order, so
/// that background chunks get their half of the staging slots.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum SlotClass {
    Background,
    Staged,
    Unstaged,
}

impl SlotClass {
    pub(super) const ALL: [Self; 3] = [Self::Background, Self::Staged, Self::Unstaged];

    pub(super) fn of(op: &Op) -> Self {
        match op.path {
            TransferPath::Staged if op.background => Self::Background,
            TransferPath::Staged => Self::Staged,
            _ => Self::Unstaged,
        }
    }
}

pub(super) struct Slot {
    pub(super) number: usize,
    is_background: bool,
}

pub(crate) struct Slots {
    tables: Arc<PinnedBuffer>,
    /// The device address of the staging memory.
    staging: usize,
    /// Free slots with staging memory, and without. The newest goes first, as it may be in a cache.
    free: [Vec<usize>; 2],
    background: usize,
}

impl Slots {
    pub(crate) fn new(pool: &Arc<PinnedPool>, staging: usize) -> Result<Self> {
        let tables = Arc::new(pool.take(2 * STAGING_SLOTS * TABLE_WORDS * 8)?);
        let free = [0, STAGING_SLOTS].map(|first| (first..first + STAGING_SLOTS).rev().collect());
        Ok(Self { tables, staging, free, background: 0 })
    }

    pub(crate) fn tables(&self) -> Arc<PinnedBuffer> {
        self.tables.clone()
    }

    pub(super) fn take(&mut self, class: SlotClass) -> Option<Slot> {
        let is_background = class == SlotClass::Background;
        if is_background && self.background == BACKGROUND_SLOTS_MAX {
            return None;
        }
        let number = self.free[usize::from(class == SlotClass::Unstaged)].pop()?;
        self.background += usize::from(is_background);
        Some(Slot { number, is_background })
    }

    pub(super) fn free(&mut self, slot: Slot) {
        self.background -= usize::from(slot.is_background);
        self.free[slot.number / STAGING_SLOTS].push(slot.number);
    }

    /// Takes a slot out of use for good.
    pub(super) fn retire(&mut self, slot: Slot) {
        self.background -= usize::from(slot.is_background);
    }

    /// The device address of a slot's staging memory.
    pub(super) fn address(&self, slot: &Slot) -> usize {
        self.staging + slot.number * SLOT_BYTES
    }

    /// Writes a slot's table, and returns how many segments it has.
    pub(super) fn fill(&self, slot: &Slot, segments: impl Iterator<Item = [usize; 3]>) -> usize {
        let table = self.tables.words(slot.number * TABLE_WORDS..(slot.number + 1) * TABLE_WORDS);
        let rows = table.as_chunks::<SEGMENT_WORDS>().0.iter().zip(segments);
        rows.fold(0, |count, (row, segment)| {
            row.iter().zip(segment).for_each(|(word, field)| word.store(field as u64, Relaxed));
            count + 1
        })
    }
}
