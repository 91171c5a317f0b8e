//! Times one task on one engine, and verifies its output.

use std::time::{Duration, Instant};

use tutti::{Code, Result};
use tutti_ec::{Change, Codec, Engine, SECTOR_BYTES, crc32c};

use crate::commands::bench::measure::Measurement;
use crate::commands::ec::codec::codec_error;

pub(super) const POISON: u8 = 0xee;

/// Every task but `Copy` reads from a stripe's N+K blocks, and writes to K separate output blocks.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Task {
    Create,
    CreateWithCrc,
    /// Updates the parity as if the first block had been replaced by the second.
    Update,
    /// Recovers the first K blocks from the others.
    Recover,
    /// Copies the whole stripe with no arithmetic, which shows the limit of memory bandwidth.
    Copy,
}

impl Task {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Create => "create",
            Self::CreateWithCrc => "create_with_crc",
            Self::Update => "update",
            Self::Recover => "recover",
            Self::Copy => "copy",
        }
    }

    /// How many blocks count towards a call's throughput, and how many it reads and writes in all.
    pub(super) fn blocks(self, n: usize, k: usize) -> (usize, usize) {
        match self {
            Self::Create | Self::CreateWithCrc | Self::Recover => (n, n + k),
            Self::Update => (1, 2 + 2 * k),
            Self::Copy => (n + k, 2 * (n + k)),
        }
    }
}

/// A random stripe, and each task's expected output as the portable engine computes it.
pub(super) struct Reference {
    pub(super) codec: Codec,
    pub(super) block_bytes: usize,
    pub(super) stripe: Vec<u8>,
    pub(super) crcs: Vec<u32>,
    /// The result of one update to output blocks that hold [`POISON`].
    updated_parity: Vec<u8>,
    time: Duration,
}

impl Reference {
    pub(super) fn new(codec: Codec, block_bytes: usize, time: Duration) -> Result<Self> {
        let codec = codec.with_engine(Engine::Portable).map_err(codec_error)?;
        let (n, k) = (codec.data_blocks(), codec.parity_blocks());
        let mut stripe = vec![0; (n + k) * block_bytes];
        fastrand::fill(&mut stripe[..n * block_bytes]);
        let mut blocks: Vec<_> = stripe.chunks_mut(block_bytes).collect();
        let (data, parity) = blocks.split_at_mut(n);
        codec.create(data, parity).map_err(codec_error)?;
        let crcs = blocks.iter().flat_map(|block| block.chunks(SECTOR_BYTES)).map(crc32c).collect();
        let mut updated_parity = vec![POISON; k * block_bytes];
        let change = Change { index: 0, old: &blocks[0], new: &blocks[1] };
        let mut parity: Vec<_> = updated_parity.chunks_mut(block_bytes).collect();
        codec.update(&[change], &mut parity).map_err(codec_error)?;
        Ok(Self { codec, block_bytes, stripe, crcs, updated_parity, time })
    }

    /// The size of the K blocks that a task writes.
    pub(super) fn output_bytes(&self) -> usize {
        self.updated_parity.len()
    }

    fn expected(&self, task: Task) -> &[u8] {
        let parity_start = self.stripe.len() - self.output_bytes();
        match task {
            Task::Create | Task::CreateWithCrc => &self.stripe[parity_start..],
            Task::Update => &self.updated_parity,
            Task::Recover => &self.stripe[..self.output_bytes()],
            Task::Copy => &self.stripe,
        }
    }
}

/// Copies of the reference stripe, in host or GPU memory.
pub(super) trait Stripes {
    /// How many calls are made before each [`wait`](Self::wait).
    const CALLS_PER_WAIT: usize;

    /// Fills the outputs of the first `count` stripes with [`POISON`].
    fn poison(&mut self, count: usize) -> Result<()>;
    fn call(&mut self, case: &Case, stripe: usize) -> Result<()>;
    fn wait(&mut self) -> Result<()> {
        Ok(())
    }
    fn output_matches(&self, task: Task, stripe: usize, expected: &[u8]) -> Result<bool>;
}

pub(super) struct Case {
    pub(super) engine: &'static str,
    pub(super) task: Task,
    stripes: usize,
    pub(super) streaming: bool,
    pub(super) rounds: Vec<Measurement>,
}

impl Case {
    pub(super) fn new(engine: &'static str, task: Task, stripes: usize, streaming: bool) -> Self {
        Self { engine, task, stripes, streaming, rounds: Vec::new() }
    }

    pub(super) fn round(&mut self, reference: &Reference, blocks: &mut impl Stripes) -> Result<()> {
        let Reference { codec, block_bytes, time, .. } = reference;
        blocks.poison(self.stripes)?;
        let (mut measured, mut calls) = (Measurement::default(), 0);
        self.repeat(blocks, *time / 3, &mut calls, |_| ())?;
        let (mut latencies, warm_up_calls) = (measured.latencies.clone(), calls);
        measured.time(|| self.repeat(blocks, *time, &mut calls, |t| latencies.record(t)))?;
        let (data, _) = self.task.blocks(codec.data_blocks(), codec.parity_blocks());
        measured.operations = (calls - warm_up_calls) as u64;
        measured.bytes = measured.operations * (data * block_bytes) as u64;
        measured.latencies = latencies;

        for stripe in 0..self.stripes.min(calls) {
            // Two updates cancel out, so after an even number of them apply one more.
            let calls_on_stripe = (calls - stripe).div_ceil(self.stripes);
            if self.task == Task::Update && calls_on_stripe.is_multiple_of(2) {
                blocks.call(self, stripe)?;
            }
            if !blocks.output_matches(self.task, stripe, reference.expected(self.task))? {
                return Err(Code::DataLoss.error(format!(
                    "{} on the {} engine wrote wrong bytes; check this machine's memory, and report it",
                    self.task.name(),
                    self.engine
                )));
            }
        }
        self.rounds.push(measured);
        Ok(())
    }

    /// Cycles through the stripes for `time`, and passes the mean time of a call to `record`.
    fn repeat<S: Stripes>(
        &self,
        blocks: &mut S,
        time: Duration,
        calls: &mut usize,
        mut record: impl FnMut(Duration),
    ) -> Result<()> {
        let (start, mut elapsed) = (Instant::now(), Duration::ZERO);
        while elapsed < time {
            for _ in 0..S::CALLS_PER_WAIT {
                blocks.call(self, *calls % self.stripes)?;
                *calls += 1;
            }
            blocks.wait()?;
            let before = std::mem::replace(&mut elapsed, start.elapsed());
            record((elapsed - before) / S::CALLS_PER_WAIT as u32);
        }
        Ok(())
    }
}
