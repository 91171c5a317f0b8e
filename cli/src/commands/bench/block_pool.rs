//! Host or device memory that is divided into equal slots, like a paged KV cache.

use std::ops::Range;

use tutti::{Memory, MemoryKind, Result, StorageRuntime};

use crate::interrupt;

/// Device memory is filled and checked through host memory, about this much at a time.
const WINDOW_BYTES: usize = 4 << 20;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum MemoryType {
    Host,
    Device,
}

impl MemoryType {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Host => "host",
            Self::Device => "device",
        }
    }
}

pub(super) struct BlockPool {
    pub(super) memory: Memory,
    slot_bytes: usize,
}

impl BlockPool {
    pub(super) fn new(
        runtime: &StorageRuntime,
        memory: MemoryType,
        slots: usize,
        slot_bytes: usize,
    ) -> Result<Self> {
        let kind = if memory == MemoryType::Host { MemoryKind::Host } else { MemoryKind::Device };
        Ok(Self { memory: runtime.allocate(slots * slot_bytes, kind)?, slot_bytes })
    }

    pub(super) fn range(&self, slot: usize) -> Range<usize> {
        slot * self.slot_bytes..(slot + 1) * self.slot_bytes
    }

    /// Calls `fill` with the index and the bytes of each slot.
    pub(super) fn fill(&mut self, fill: &dyn Fn(usize, &mut [u8])) -> Result<()> {
        let mut window = self.window();
        for at in (0..self.memory.len()).step_by(window.len()) {
            interrupt::check()?;
            window.truncate(self.memory.len() - at);
            for (slot, bytes) in (at / self.slot_bytes..).zip(window.chunks_mut(self.slot_bytes)) {
                fill(slot, bytes);
            }
            self.memory.copy_from(at, &window)?;
        }
        Ok(())
    }

    /// Calls `check` with the index and the bytes of each slot.
    pub(super) fn check(&self, check: &dyn Fn(usize, &[u8]) -> Result<()>) -> Result<()> {
        let mut window = self.window();
        for at in (0..self.memory.len()).step_by(window.len()) {
            interrupt::check()?;
            window.truncate(self.memory.len() - at);
            self.memory.copy_to(at, &mut window)?;
            let mut slots = (at / self.slot_bytes..).zip(window.chunks(self.slot_bytes));
            slots.try_for_each(|(slot, bytes)| check(slot, bytes))?;
        }
        Ok(())
    }

    fn window(&self) -> Vec<u8> {
        vec![0; WINDOW_BYTES.next_multiple_of(self.slot_bytes).min(self.memory.len())]
    }
}
