//! The access pattern and size of a `bench io` run.

use std::time::Duration;

use serde::Serialize;
use tutti::Direction;

use crate::commands::bench::pattern::{POISON, Pattern, shuffled};
#[derive(Clone, Copy, clap::ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Access {
    Read,
    Write,
    Randread,
    Randwrite,
}

impl Access {
    pub(super) fn direction(self) -> Direction {
        match self {
            Self::Read | Self::Randread => Direction::Read,
            Self::Write | Self::Randwrite => Direction::Write,
        }
    }

    /// Every block index once, in the order of access.
    pub(super) fn order(self, blocks: usize) -> Vec<usize> {
        match self {
            Self::Read | Self::Write => (0..blocks).collect(),
            Self::Randread | Self::Randwrite => shuffled(blocks),
        }
    }

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Read => "sequential reads",
            Self::Write => "sequential writes",
            Self::Randread => "random reads",
            Self::Randwrite => "random writes",
        }
    }
}

/// The I/O to do on one object.
#[derive(Clone, Copy)]
pub(super) struct Job {
    pub(super) access: Access,
    pub(super) blocks: usize,
    pub(super) block_bytes: usize,
    pub(super) warm_up: Duration,
    pub(super) measure: Duration,
}

impl Job {
    pub(super) fn bytes(self) -> usize {
        self.blocks * self.block_bytes
    }

    pub(super) fn offset(self, block: usize) -> u64 {
        (block * self.block_bytes) as u64
    }

    /// Prepares a memory slot: poison for a read to overwrite, or its part of `source` for a write.
    pub(super) fn init_slot(self, source: Pattern, slot: usize, bytes: &mut [u8]) {
        match self.access.direction() {
            Direction::Read => bytes.fill(POISON),
            Direction::Write => source.at(self.offset(slot)).fill(bytes),
        }
    }
}
