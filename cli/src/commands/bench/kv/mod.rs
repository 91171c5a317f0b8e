//! `tutti bench kv`: the storage side of one prefill, layer by layer.
//!
//! The context is cut into chunks. Each is an object with the K tensors of all layers and then the
//! V tensors. Hits are read and misses are written. The timed loop is in `pipeline.rs`.

mod cache;
mod pipeline;

use std::time::Duration;

use clap::builder::RangedU64ValueParser as Range;
use serde::Serialize;
use serde_json::json;
use tutti::{ByteSize, Result};

use super::args::{MemoryArgs, StorageArgs, up_to};
use super::block_pool::MemoryType;
use super::harness::{Harness, HarnessOptions};
use super::measure::{Measurement, Metric};
use super::storage_report::StorageReport;
use crate::failure::{CommandResult, Failure};
use cache::{Cache, Layout};
use pipeline::{Pipeline, Timings};

const TENSORS_MAX: usize = 1 << 24;

#[derive(clap::Args, Serialize)]
pub(crate) struct Kv {
    #[command(flatten)]
    #[serde(skip)]
    storage: StorageArgs,
    #[command(flatten)]
    #[serde(flatten)]
    memory_args: MemoryArgs,
    /// Default to 80 layers and 131072 tokens: 40 GiB of storage and as much memory
    #[arg(long)]
    #[serde(skip)]
    full: bool,
    /// Layers of the model
    #[arg(long, default_value_t = 16, default_value_if("full", "true", "80"))]
    #[arg(value_parser = up_to(1024))]
    layers: usize,
    /// Tokens in the context
    #[arg(long, default_value_t = 5120, default_value_if("full", "true", "131072"))]
    #[arg(value_parser = up_to(1 << 30))]
    ctx_tokens: usize,
    /// Tokens in a chunk, which is one object
    #[arg(long, default_value_t = 256, value_parser = up_to(1 << 30))]
    chunk_tokens: usize,
    /// The percentage of chunks that are read; the others are written
    #[arg(long, default_value_t = 90, value_parser = Range::<usize>::new().range(0..=100))]
    hit_pct: usize,
    /// KiB in the K or V tensor of one chunk and layer, and in a stripe unit
    #[arg(long, default_value_t = 512, value_parser = up_to(1 << 20))]
    tensor_kb: usize,
    /// Timed passes over all layers in each round
    #[arg(long, default_value_t = 2, value_parser = up_to(1 << 20))]
    requests: usize,
    /// Microseconds of compute per layer; 0 matches the time of one layer's I/O
    #[arg(long, default_value_t = 0, value_parser = Range::<u64>::new().range(0..=1_000_000))]
    compute_us: u64,
    /// The width of the square matrices that the GPU multiplies to simulate compute
    #[arg(long, default_value_t = 1024, value_parser = up_to(16384))]
    gemm_n: usize,
    /// How many of the GPU's multiprocessors the compute uses
    #[arg(long, default_value_t = 64, value_parser = clap::value_parser!(u32).range(1..=1024))]
    compute_sms: u32,
    /// Fail unless striping, which needs --directory at least twice
    #[arg(long, conflicts_with_all = ["single", "config"])]
    #[serde(skip)]
    striped: bool,
    /// Fail if --directory names more than one drive
    #[arg(long, conflicts_with = "config")]
    #[serde(skip)]
    single: bool,
    /// Skip verification. It is never timed, so this only shortens the run
    #[arg(long)]
    no_verify: bool,
}

impl Kv {
    pub(super) fn run(mut self) -> CommandResult {
        let layout = self.layout()?;
        let (bytes, memory) = (layout.bytes() as u64, self.memory_args.memory);
        let options = HarnessOptions {
            stored_bytes: bytes,
            host_bytes: if memory == MemoryType::Host { bytes } else { 0 },
            memory_args: Some(&self.memory_args),
            stripe_unit: Some(layout.tensor_bytes),
            ..HarnessOptions::default()
        };
        let harness = Harness::new(&self.storage, &options)?;
        let pipeline =
            Pipeline::new(&harness.runtime, memory, layout.layers, self.gemm_n, self.compute_sms)?;
        let rounds = harness.rounds(&mut || self.round(&harness, layout, &pipeline))?;
        let report = StorageReport {
            workload: "kv",
            description: self.describe(layout),
            parameters: json!(self),
            operations: "Tensors",
            latency_of: if layout.hits > 0 { "Layer read" } else { "Layer write" },
            verified: (!self.no_verify).then_some("every byte read and written, in every pass"),
            rounds: &rounds,
        };
        Ok(report.print(&harness, &self.storage.outputs)?)
    }

    fn layout(&self) -> CommandResult<Layout> {
        let chunks = self.ctx_tokens / self.chunk_tokens;
        let (hits, tensor_bytes) = (chunks * self.hit_pct / 100, self.tensor_kb * 1024);
        let layout = Layout { layers: self.layers, chunks, hits, tensor_bytes };
        let is_striped = self.storage.directories().len() > 1;
        Err(Failure::Usage(if chunks == 0 {
            "--ctx-tokens is less than one chunk; raise it, or lower --chunk-tokens".into()
        } else if layout.tensors() > TENSORS_MAX {
            let tensors = layout.tensors();
            format!("{tensors} tensors are more than {TENSORS_MAX}; use fewer layers or chunks")
        } else if self.striped && !is_striped {
            "--striped needs at least two drives; pass --directory for each".into()
        } else if self.single && is_striped {
            "--single uses one drive; pass --directory once".into()
        } else if is_striped && !self.tensor_kb.is_multiple_of(4) {
            "--tensor-kb is also the stripe unit; make it a multiple of 4".into()
        } else {
            return Ok(layout);
        }))
    }

    fn round(
        &mut self,
        harness: &Harness,
        layout: Layout,
        pipeline: &Pipeline,
    ) -> Result<Measurement> {
        harness.phase("writing the chunks that will hit");
        let mut cache = Cache::new(harness, layout, self.memory_args.memory)?;
        let mut pass = |phase, measured: &mut Measurement, compute| -> Result<Timings> {
            harness.phase(phase);
            cache.prepare()?;
            let layers = cache.layers();
            let timings = harness.time(measured, || pipeline.run(&layers, compute))?;
            if !self.no_verify {
                harness.phase("verifying");
                cache.verify()?;
            }
            Ok(timings)
        };
        let (mut io_only, mut measured) = (Measurement::default(), Measurement::default());
        pass("warming up", &mut Measurement::default(), Duration::ZERO)?;
        pass("timing the I/O alone", &mut io_only, Duration::ZERO)?;
        if self.compute_us == 0 {
            // Set once, so that both rounds do the same work.
            self.compute_us = (io_only.elapsed.as_micros() as u64 / layout.layers as u64).max(1);
        }
        let mut busy = [Duration::ZERO; 3];
        for _ in 0..self.requests {
            let Timings { reads, computes, writes } =
                pass("measuring", &mut measured, Duration::from_micros(self.compute_us))?;
            let batches = if layout.hits > 0 { &reads } else { &writes };
            batches.iter().for_each(|&latency| measured.latencies.record(latency));
            for (total, stage) in busy.iter_mut().zip([reads, computes, writes]) {
                *total += stage.iter().sum();
            }
            measured.bytes += layout.bytes() as u64;
            measured.operations += layout.tensors() as u64;
        }
        let per_request = |time: Duration| time.as_secs_f64() / self.requests as f64;
        let (request, io_alone) = (per_request(measured.elapsed), io_only.elapsed.as_secs_f64());
        measured.metrics = metrics(layout, request, io_alone, busy.map(per_request));
        Ok(measured)
    }

    fn describe(&self, layout: Layout) -> Vec<String> {
        let Layout { layers, chunks, hits, tensor_bytes } = layout;
        let (tensor, total) = (ByteSize(tensor_bytes as u64), ByteSize(layout.bytes() as u64));
        let compute = match self.memory_args.memory {
            MemoryType::Host => "a sleep".into(),
            MemoryType::Device => {
                format!("GEMM {0}x{0} on {1} SMs", self.gemm_n, self.compute_sms)
            }
        };
        vec![
            format!("layerwise KV cache, {total} in {} memory", self.memory_args.memory.name()),
            format!(
                "{layers} layers x {chunks} chunks ({hits} read, {} written) x K and V of {tensor}",
                chunks - hits
            ),
            format!(
                "{} requests a round, {} us of compute a layer ({compute})",
                self.requests, self.compute_us
            ),
        ]
    }
}

/// The arguments are seconds per request: in total, without compute, and in each of the stages.
fn metrics(layout: Layout, request: f64, io_alone: f64, stages: [f64; 3]) -> Vec<Metric> {
    let [reading, computing, writing] = stages;
    let rate = |chunks: usize, seconds: f64| match chunks {
        0 => 0.0,
        _ => (chunks * layout.chunk_bytes()) as f64 / seconds,
    };
    let misses = layout.chunks - layout.hits;
    let metrics = [
        ("read_bytes_per_second", "While reading, GB/s", rate(layout.hits, reading), 1e9),
        ("write_bytes_per_second", "While writing, GB/s", rate(misses, writing), 1e9),
        ("request_seconds", "One request, ms", request, 1e-3),
        ("io_alone_seconds", "  its I/O alone, ms", io_alone, 1e-3),
        ("compute_seconds", "  its compute, ms", computing, 1e-3),
        ("overlap_ratio", "  over the longer of the two", request / io_alone.max(computing), 1.0),
    ];
    metrics.map(|(key, label, value, unit)| Metric { key, label, value, unit }).to_vec()
}
