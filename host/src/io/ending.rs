//! What a batch's handle shares with the threads that serve the batch.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::Outcome;
use crate::latch::Latch;

#[derive(Default)]
pub(crate) struct BatchState {
    pub(crate) outcome: Latch<Outcome>,
    is_cancelled: AtomicBool,
}

impl BatchState {
    pub(super) fn cancel(&self) {
        self.is_cancelled.store(true, Relaxed);
    }

    pub(super) fn is_cancelled(&self) -> bool {
        self.is_cancelled.load(Relaxed)
    }
}
