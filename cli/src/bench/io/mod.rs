//! `bench io`: blocks of one size, through caller-driven queues or in whole-object batches.

mod batches;
mod queues;
mod rival;

use std::time::Duration;

use serde::{Serialize, Serializer};
use tutti::{ByteSize, Code, Direction};

use super::measure::Measurement;
use super::pool::Place;
use super::report::Report;
use super::rig::{Destination, Needs, Overwrite, Rig, Storage};
use super::up_to;
use crate::failure::{Failure, Outcome};
use rival::Rival;

const BLOCK_BYTES_MAX: u64 = 1 << 30;
const SECONDS_MAX: f64 = 86_400.0;
/// As many as a directory has by default.
const QUEUES_MIN: usize = 16;

#[derive(Clone, Copy, clap::ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
enum Access {
    Read,
    Write,
    Randread,
    Randwrite,
}

impl Access {
    fn direction(self) -> Direction {
        match self {
            Self::Read | Self::Randread => Direction::Read,
            Self::Write | Self::Randwrite => Direction::Write,
        }
    }

    /// Every block once, in the order of access.
    fn order(self, blocks: usize) -> Vec<usize> {
        match self {
            Self::Read | Self::Write => (0..blocks).collect(),
            Self::Randread | Self::Randwrite => super::data::shuffled(blocks),
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Read => "sequential reads",
            Self::Write => "sequential writes",
            Self::Randread => "random reads",
            Self::Randwrite => "random writes",
        }
    }
}

#[derive(clap::Args, Serialize)]
pub(crate) struct Io {
    #[command(flatten)]
    #[serde(skip)]
    storage: Storage,
    #[command(flatten)]
    #[serde(flatten)]
    destination: Destination,
    #[command(flatten)]
    #[serde(flatten)]
    overwrite: Overwrite,
    /// The direction and order [default: randread, or read in batches]
    #[arg(long, value_enum)]
    rw: Option<Access>,
    /// Bytes in a request: a multiple of 512
    #[arg(long, default_value = "4KiB", value_parser = block_size)]
    block_size: ByteSize,
    /// Requests in flight on each thread [default: 64]
    #[arg(long, value_parser = up_to::<usize>(4096))]
    depth: Option<usize>,
    /// Threads, each with its own queue and object [default: 1, or one for each --overwrite]
    #[arg(long, value_parser = up_to::<usize>(256))]
    threads: Option<usize>,
    /// Bytes stored, over all threads
    #[arg(long, default_value = "1GiB")]
    size: ByteSize,
    /// How long each round measures, after warming up for a third as long
    #[arg(long, default_value = "3", value_parser = seconds)]
    #[serde(serialize_with = "as_seconds")]
    seconds: Duration,
    /// Move the whole object in each batch, to or from shuffled places in memory. --memory device
    /// implies it
    #[arg(long)]
    batch: bool,
    /// With --memory device: prepare the batch once, and replay it as a CUDA graph
    #[arg(long)]
    prepared: bool,
    /// Saturate the drives with writes meanwhile, marked as this
    #[arg(long, value_enum, value_name = "PRIORITY", conflicts_with_all = ["batch", "prepared"])]
    beside_writes: Option<Rival>,
    /// Exit 1 if fewer requests than this end per second
    #[arg(long, value_name = "IOPS")]
    min_iops: Option<u64>,
}

pub(super) fn block_size(text: &str) -> Result<ByteSize, String> {
    match text.parse::<ByteSize>().map_err(|error| error.message().to_owned())? {
        size @ ByteSize(1..=BLOCK_BYTES_MAX) if size.0.is_multiple_of(512) => Ok(size),
        _ => Err(format!("write a multiple of 512, up to {}", ByteSize(BLOCK_BYTES_MAX))),
    }
}

pub(super) fn seconds(text: &str) -> Result<Duration, String> {
    match text.parse() {
        Ok(seconds @ 0.001..=SECONDS_MAX) => Ok(Duration::from_secs_f64(seconds)),
        _ => Err(format!("write a number from 0.001 to {SECONDS_MAX}")),
    }
}

pub(super) fn as_seconds<S: Serializer>(time: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_f64(time.as_secs_f64())
}

/// What is done to one object.
#[derive(Clone, Copy)]
struct Job {
    access: Access,
    blocks: usize,
    block_bytes: usize,
    warm_up: Duration,
    measure: Duration,
}

impl Job {
    fn bytes(self) -> usize {
        self.blocks * self.block_bytes
    }

    fn offset(self, block: usize) -> u64 {
        (block * self.block_bytes) as u64
    }
}

impl Io {
    pub(super) fn run(mut self) -> Outcome {
        let job = self.settle()?;
        let (memory, threads) = (self.destination.memory, self.threads.unwrap_or(1));
        let stored_bytes = (job.bytes() * threads) as u64;
        let host_bytes = match self.depth {
            Some(depth) => queues::host_bytes(job, depth).saturating_mul(threads as u64),
            None => batches::host_bytes(job, memory),
        };
        let rival_bytes = self.beside_writes.map_or(0, |_| rival::BYTES as u64);
        let needs = Needs {
            stored_bytes: stored_bytes.saturating_add(rival_bytes),
            host_bytes: host_bytes.saturating_add(rival_bytes),
            destination: Some(&self.destination),
            overwrite: &self.overwrite.overwrite,
            // The runtime keeps one queue for itself.
            queues: (threads >= QUEUES_MIN).then_some(threads + 1),
            stripe_unit: None,
        };
        let rig = Rig::new(&self.storage, &needs)?;
        let rounds = rig.rounds(|| match (self.depth, self.beside_writes) {
            (Some(depth), None) => queues::round(&rig, job, threads, depth, None),
            (Some(depth), Some(rival)) => rival
                .beside(&rig, |written| queues::round(&rig, job, threads, depth, Some(written))),
            (None, _) => batches::round(&rig, job, memory, self.prepared),
        })?;
        let (access, block, stored) = (job.access.name(), self.block_size, ByteSize(stored_bytes));
        let how = match self.depth {
            Some(depth) => format!("{threads} x depth {depth} on caller-driven queues"),
            None if self.prepared => {
                format!("replays of {} blocks, shuffled in memory", job.blocks)
            }
            None => format!("batches of {} blocks, shuffled in memory", job.blocks),
        };
        let report = Report {
            workload: "io",
            description: vec![
                format!("{access} of {block} over {stored}, {} memory", memory.name()),
                format!("{how}, {:?} a round", self.seconds),
            ],
            parameters: &self,
            operations: "Requests",
            latency_of: if self.batch { "Batch" } else { "Latency" },
            verified: Some(match (job.access.direction(), self.batch) {
                (Direction::Write, _) => "every byte stored",
                (Direction::Read, true) => "every byte in memory after the timed batches",
                (Direction::Read, false) => "the last read into each buffer, and every byte stored",
            }),
            rounds: &rounds,
        };
        report.print(&rig, &self.storage.outputs)?;
        self.check_floor(&Measurement::total(&rounds))
    }

    /// Fills in the defaults that depend on the mode.
    fn settle(&mut self) -> Outcome<Job> {
        let on_gpu = self.destination.memory == Place::Device;
        if self.prepared && !on_gpu || self.beside_writes.is_some() && on_gpu {
            let cause = "--prepared needs --memory device, and --beside-writes needs host memory";
            return Err(Failure::Usage(cause.into()));
        }
        self.batch |= on_gpu;
        let targets = self.overwrite.overwrite.len();
        if !self.batch {
            self.depth.get_or_insert(64);
            self.threads.get_or_insert(targets.max(1));
        } else if self.depth.or(self.threads).is_some() {
            let cause = "a batch is spread by the runtime; leave out --depth and --threads";
            return Err(Failure::Usage(cause.into()));
        }
        if self.threads.unwrap_or(1) < targets {
            let cause = "a thread or a batch uses one target, so some --overwrite would go \
                         untested; leave out --threads and --batch";
            return Err(Failure::Usage(cause.into()));
        }
        let access =
            *self.rw.get_or_insert(if self.batch { Access::Read } else { Access::Randread });
        let block_bytes = self.block_size.0 as usize;
        let blocks = self.size.0 as usize / self.threads.unwrap_or(1) / block_bytes;
        if blocks == 0 {
            let cause =
                "--size leaves a thread less than one block; raise it, or lower --block-size";
            return Err(Failure::Usage(cause.into()));
        }
        Ok(Job { access, blocks, block_bytes, warm_up: self.seconds / 3, measure: self.seconds })
    }

    fn check_floor(&self, total: &Measurement) -> Outcome {
        let iops = total.per_second(total.operations);
        match self.min_iops {
            Some(floor) if iops < floor as f64 => Err(Failure::Error(Code::DeviceError.error(format!(
                "{iops:.0} IOPS is below --min-iops {floor}; look for fallbacks in the report, and \
                 for other load on the drive"
            )))),
            _ => Ok(()),
        }
    }
}
