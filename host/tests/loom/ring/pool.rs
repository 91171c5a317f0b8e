//! Pinned memory, as loom's atomics.

use std::ops::Range;
use std::sync::Arc;

use super::slots::TABLE_WORDS;
use crate::Result;
use crate::sync::{AtomicU32, AtomicU64};

pub(crate) struct PinnedPool;

pub(crate) struct PinnedBuffer(Box<Words>);

/// A control block, or the first slot's table.
pub(super) struct Words {
    pub(super) whole: Vec<AtomicU64>,
    pub(super) statuses: [AtomicU32; 4],
}

impl PinnedPool {
    pub(crate) fn take(self: &Arc<Self>, bytes: usize) -> Result<PinnedBuffer> {
        let whole = (0..TABLE_WORDS.min(bytes / 8)).map(|_| AtomicU64::new(0)).collect();
        Ok(PinnedBuffer(Box::new(Words { whole, statuses: Default::default() })))
    }
}

impl PinnedBuffer {
    pub(crate) fn words(&self, range: Range<usize>) -> &[AtomicU64] {
        &self.0.whole[range]
    }

    pub(super) fn half_words(&self, range: Range<usize>) -> &[AtomicU32] {
        &self.0.statuses[..range.len()]
    }

    pub(crate) fn device_address(&self) -> usize {
        &raw const *self.0 as usize
    }
}
