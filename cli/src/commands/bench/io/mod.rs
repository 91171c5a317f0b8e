//! `tutti bench io`: I/O in blocks of one size. The timed loops are in `queues.rs` and
//! `batches.rs`.

mod batches;
mod competing_writes;
mod job;
mod queues;

use std::time::Duration;

use serde::Serialize;
use serde_json::json;
use tutti::{ByteSize, Code, Direction};

use super::args::{BLOCK_BYTES_MAX, MemoryArgs, OverwriteArgs, StorageArgs};
use super::args::{as_seconds, multiple_of, seconds, up_to};
use super::block_pool::MemoryType;
use super::harness::{Harness, HarnessOptions};
use super::measure::Measurement;
use super::storage_report::StorageReport;
use crate::failure::{CommandResult, Failure};
use competing_writes::WritePriority;
use job::{Access, Job};

/// The number of queues that a directory resource grants by default.
const DEFAULT_QUEUES: usize = 16;

#[derive(clap::Args, Serialize)]
pub(crate) struct Io {
    #[command(flatten)]
    #[serde(skip)]
    storage: StorageArgs,
    #[command(flatten)]
    #[serde(flatten)]
    memory_args: MemoryArgs,
    #[command(flatten)]
    #[serde(flatten)]
    overwrite: OverwriteArgs,
    /// The access pattern [default: randread, or read with --batch]
    #[arg(long, value_enum)]
    rw: Option<Access>,
    /// Bytes in a request: a multiple of 512
    #[arg(long, default_value = "4KiB", value_parser = multiple_of("512", BLOCK_BYTES_MAX))]
    block_size: ByteSize,
    /// Requests in flight on each thread [default: 64]
    #[arg(long, value_parser = up_to(4096))]
    depth: Option<usize>,
    /// Threads, each with its own queue and object [default: 1, or one for each --overwrite]
    #[arg(long, value_parser = up_to(256))]
    threads: Option<usize>,
    /// Total bytes stored, divided among the threads
    #[arg(long, default_value = "1GiB")]
    size: ByteSize,
    /// How long each round measures, after warming up for a third as long
    #[arg(long, default_value = "3", value_parser = seconds)]
    #[serde(serialize_with = "as_seconds")]
    seconds: Duration,
    /// Move the whole object per batch, with blocks shuffled in memory; implied by --memory device
    #[arg(long)]
    batch: bool,
    /// With --memory device: prepare the batch once, and replay it as a CUDA graph
    #[arg(long)]
    prepared: bool,
    /// Saturate the drives with writes of this priority during the benchmark
    #[arg(long, value_enum, value_name = "PRIORITY", conflicts_with_all = ["batch", "prepared"])]
    beside_writes: Option<WritePriority>,
    /// Exit with status 1 if fewer requests than this complete per second
    #[arg(long, value_name = "IOPS")]
    min_iops: Option<u64>,
}

impl Io {
    pub(super) fn run(mut self) -> CommandResult {
        let job = self.resolve_defaults()?;
        let (memory, threads) = (self.memory_args.memory, self.threads.unwrap_or(1));
        let stored_bytes = (job.bytes() * threads) as u64;
        let host_bytes = match self.depth {
            Some(depth) => queues::host_bytes(job, depth).saturating_mul(threads as u64),
            None => batches::host_bytes(job),
        };
        let competing_bytes = self.beside_writes.map_or(0, |_| competing_writes::BYTES as u64);
        let options = HarnessOptions {
            stored_bytes: stored_bytes.saturating_add(competing_bytes),
            host_bytes: host_bytes.saturating_add(competing_bytes),
            memory_args: Some(&self.memory_args),
            overwrite: &self.overwrite.overwrite,
            // The runtime keeps one queue for itself.
            queues: (threads >= DEFAULT_QUEUES).then_some(threads + 1),
            stripe_unit: None,
        };
        let harness = Harness::new(&self.storage, &options)?;
        let rounds = harness.rounds(&mut || match (self.depth, self.beside_writes) {
            (Some(depth), None) => queues::round(&harness, job, threads, depth, None),
            (Some(depth), Some(priority)) => {
                competing_writes::run_during(&harness, priority, |written| {
                    queues::round(&harness, job, threads, depth, Some(written))
                })
            }
            (None, _) => batches::round(&harness, job, self.prepared),
        })?;
        let (access, block, stored) = (job.access.name(), self.block_size, ByteSize(stored_bytes));
        let batches = if self.prepared { "replays" } else { "batches" };
        let mode = match self.depth {
            Some(depth) => format!("{threads} x depth {depth} on caller-driven queues"),
            None => format!("{batches} of {} blocks, shuffled in memory", job.blocks),
        };
        let report = StorageReport {
            workload: "io",
            description: vec![
                format!("{access} of {block} over {stored}, {} memory", memory.name()),
                format!("{mode}, {:?} a round", self.seconds),
            ],
            parameters: json!(self),
            operations: "Requests",
            latency_of: if self.batch { "Batch" } else { "Latency" },
            verified: Some(match (job.access.direction(), self.batch) {
                (Direction::Write, _) => "every byte stored",
                (Direction::Read, true) => "every byte in memory after the timed batches",
                (Direction::Read, false) => "the last read into each buffer, and every byte stored",
            }),
            rounds: &rounds,
        };
        report.print(&harness, &self.storage.outputs)?;
        let total = Measurement::total(&rounds);
        let (iops, min_iops) = (total.per_second(total.operations), self.min_iops.unwrap_or(0));
        if iops < min_iops as f64 {
            return Err(Failure::Error(Code::DeviceError.error(format!(
                "{iops:.0} IOPS is below --min-iops {min_iops}; look for fallbacks in the report, \
                 and for other load on the drive"
            ))));
        }
        Ok(())
    }

    /// Fills in the defaults that depend on the mode, and rejects flags that conflict.
    fn resolve_defaults(&mut self) -> CommandResult<Job> {
        let (memory, measure) = (self.memory_args.memory, self.seconds);
        let on_gpu = memory == MemoryType::Device;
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
        Ok(Job { access, memory, blocks, block_bytes, warm_up: measure / 3, measure })
    }
}
