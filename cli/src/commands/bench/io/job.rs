//! The access pattern, size and data of a `bench io` run.

use std::time::Duration;

use serde::Serialize;
use tutti::{Direction, Result};

use crate::commands::bench::block_pool::{BlockPool, MemoryType};
use crate::commands::bench::harness::{BenchObject, Harness};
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
    pub(super) memory: MemoryType,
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
}

/// The object and the memory that a job moves blocks between.
pub(super) struct JobData<'a> {
    pub(super) object: BenchObject<'a>,
    pub(super) pool: BlockPool,
    /// The object's contents before the timed I/O.
    pub(super) initial: Pattern,
    /// The pool's contents if the job writes. For reads, the pool is poisoned instead.
    pub(super) source: Pattern,
}

impl<'a> JobData<'a> {
    pub(super) fn new(harness: &'a Harness, job: Job, slots: usize) -> Result<Self> {
        let (initial, source) = (Pattern::random(), Pattern::random());
        let mut pool = BlockPool::new(&harness.runtime, job.memory, slots, job.block_bytes)?;
        pool.fill(&|slot, bytes| match job.access.direction() {
            Direction::Read => bytes.fill(POISON),
            Direction::Write => source.at(job.offset(slot)).fill(bytes),
        })?;
        let object = harness.create("io", job.bytes())?;
        harness.fill(&object, initial)?;
        Ok(Self { object, pool, initial, source })
    }

    /// Verifies that each slot of the pool holds the block that `block_in` returns for it.
    pub(super) fn verify_reads(&self, job: Job, block_in: &dyn Fn(usize) -> usize) -> Result<()> {
        self.pool.check(&|slot, bytes| {
            let (block, uri) = (block_in(slot), self.object.target.uri());
            let origin = || format!("a read of block {block} of {uri}");
            self.initial.at(job.offset(block)).check(bytes, origin)
        })
    }
}
