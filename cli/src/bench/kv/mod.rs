//! `bench kv`: the storage side of one prefill, layer by layer.
//!
//! The context is cut into chunks, each an object with the K tensors of all layers and then the V
//! tensors. Chunks that hit are read, and those that miss are written.

mod cache;
mod pipeline;

use std::time::Duration;

use clap::builder::RangedU64ValueParser as Range;
use serde::Serialize;
use tutti::{ByteSize, Result};

use super::measure::{Extra, Measurement};
use super::pool::Place;
use super::report::Report;
use super::rig::{Destination, Needs, Rig, Storage};
use super::up_to;
use crate::failure::{Failure, Outcome};
use cache::{Cache, Shape};
use pipeline::{Pipeline, Timings};

const TENSORS_MAX: usize = 1 << 24;

#[derive(clap::Args, Serialize)]
pub(crate) struct Kv {
    #[command(flatten)]
    #[serde(skip)]
    storage: Storage,
    #[command(flatten)]
    #[serde(flatten)]
    destination: Destination,
    /// Default to 80 layers and 131072 tokens: 40 GiB of storage and as much memory
    #[arg(long)]
    #[serde(skip)]
    full: bool,
    /// Layers of the model
    #[arg(long, default_value_t = 16, default_value_if("full", "true", "80"))]
    #[arg(value_parser = up_to::<usize>(1024))]
    layers: usize,
    /// Tokens in the context
    #[arg(long, default_value_t = 5120, default_value_if("full", "true", "131072"))]
    #[arg(value_parser = up_to::<usize>(1 << 30))]
    ctx_tokens: usize,
    /// Tokens in a chunk, which is one object
    #[arg(long, default_value_t = 256, value_parser = up_to::<usize>(1 << 30))]
    chunk_tokens: usize,
    /// The percentage of chunks that are read; the others are written
    #[arg(long, default_value_t = 90, value_parser = Range::<usize>::new().range(0..=100))]
    hit_pct: usize,
    /// KiB in the K or V tensor of one chunk and layer, and in a stripe unit
    #[arg(long, default_value_t = 512, value_parser = up_to::<usize>(1 << 20))]
    tensor_kb: usize,
    /// Timed passes over all layers in each round
    #[arg(long, default_value_t = 2, value_parser = up_to::<u32>(1 << 20))]
    requests: u32,
    /// Microseconds of compute per layer; 0 is as long as one layer's I/O takes
    #[arg(long, default_value_t = 0, value_parser = Range::<u64>::new().range(0..=1_000_000))]
    compute_us: u64,
    /// The order of the matrices that the GPU multiplies as its compute
    #[arg(long, default_value_t = 1024, value_parser = up_to::<usize>(16384))]
    gemm_n: usize,
    /// How many of the GPU's multiprocessors the compute uses
    #[arg(long, default_value_t = 64, value_parser = up_to::<u32>(1024))]
    compute_sms: u32,
    /// Insist on striping, which needs --directory at least twice
    #[arg(long, conflicts_with_all = ["single", "config"])]
    #[serde(skip)]
    striped: bool,
    /// Insist on one drive
    #[arg(long, conflicts_with = "config")]
    #[serde(skip)]
    single: bool,
    /// Do not compare the bytes. Comparing is never timed, so this only ends sooner
    #[arg(long)]
    no_verify: bool,
}

impl Kv {
    pub(super) fn run(mut self) -> Outcome {
        let shape = self.shape()?;
        let (bytes, memory) = (shape.bytes() as u64, self.destination.memory);
        let needs = Needs {
            stored_bytes: bytes,
            host_bytes: if memory == Place::Host { bytes } else { 0 },
            destination: Some(&self.destination),
            stripe_unit: Some(shape.tensor_bytes),
            ..Needs::default()
        };
        let rig = Rig::new(&self.storage, &needs)?;
        let pipeline =
            Pipeline::new(&rig.runtime, memory, shape.layers, self.gemm_n, self.compute_sms)?;
        let rounds = rig.rounds(|| self.round(&rig, shape, &pipeline))?;
        let report = Report {
            workload: "kv",
            description: self.describe(shape),
            parameters: &self,
            operations: "Tensors",
            latency_of: if shape.hits > 0 { "Layer read" } else { "Layer write" },
            verified: (!self.no_verify).then_some("every byte read and written, in every pass"),
            rounds: &rounds,
        };
        Ok(report.print(&rig, &self.storage.outputs)?)
    }

    fn shape(&self) -> Outcome<Shape> {
        let chunks = self.ctx_tokens / self.chunk_tokens;
        let (hits, tensor_bytes) = (chunks * self.hit_pct / 100, self.tensor_kb * 1024);
        let shape = Shape { layers: self.layers, chunks, hits, tensor_bytes };
        let several = self.storage.directories().len() > 1;
        Err(Failure::Usage(if chunks == 0 {
            "--ctx-tokens is less than one chunk; raise it, or lower --chunk-tokens".into()
        } else if shape.tensors() > TENSORS_MAX {
            let tensors = shape.tensors();
            format!("{tensors} tensors are more than {TENSORS_MAX}; use fewer layers or chunks")
        } else if self.striped && !several {
            "--striped needs at least two drives; pass --directory for each".into()
        } else if self.single && several {
            "--single uses one drive; pass --directory once".into()
        } else if several && !self.tensor_kb.is_multiple_of(4) {
            "--tensor-kb is also the stripe unit; make it a multiple of 4".into()
        } else {
            return Ok(shape);
        }))
    }

    fn round(&mut self, rig: &Rig, shape: Shape, pipeline: &Pipeline) -> Result<Measurement> {
        rig.phase("writing the chunks that will hit");
        let mut cache = Cache::new(rig, shape, self.destination.memory)?;
        let verify = !self.no_verify;
        let mut pass = |phase, measured: &mut Measurement, compute| -> Result<Timings> {
            rig.phase(phase);
            cache.prepare()?;
            let layers = cache.layers();
            let run = || pipeline.run(&rig.runtime, &layers, compute);
            let timings = measured.time(Some(rig), run)?;
            if verify {
                rig.phase("verifying");
                cache.verify()?;
            }
            Ok(timings)
        };
        let (mut alone, mut measured) = (Measurement::default(), Measurement::default());
        pass("warming up", &mut Measurement::default(), Duration::ZERO)?;
        pass("timing the I/O alone", &mut alone, Duration::ZERO)?;
        if self.compute_us == 0 {
            // Set once, so that both rounds do the same work.
            self.compute_us = (alone.elapsed.as_micros() as u64 / shape.layers as u64).max(1);
        }
        let mut busy = [Duration::ZERO; 3];
        for _ in 0..self.requests {
            let Timings { reads, computes, writes } =
                pass("measuring", &mut measured, Duration::from_micros(self.compute_us))?;
            let batches = if shape.hits > 0 { &reads } else { &writes };
            batches.iter().for_each(|&latency| measured.latencies.record(latency));
            for (total, stage) in busy.iter_mut().zip([reads, computes, writes]) {
                *total += stage.iter().sum();
            }
            measured.bytes += shape.bytes() as u64;
            measured.operations += shape.tensors() as u64;
        }
        let per_request = |time: Duration| time.as_secs_f64() / f64::from(self.requests);
        let (request, io_alone) = (per_request(measured.elapsed), alone.elapsed.as_secs_f64());
        measured.extras = extras(shape, request, io_alone, busy.map(per_request));
        Ok(measured)
    }

    fn describe(&self, shape: Shape) -> Vec<String> {
        let Shape { layers, chunks, hits, tensor_bytes } = shape;
        let (tensor, total) = (ByteSize(tensor_bytes as u64), ByteSize(shape.bytes() as u64));
        let compute = match self.destination.memory {
            Place::Host => "a sleep".into(),
            Place::Device => format!("GEMM {0}x{0} on {1} SMs", self.gemm_n, self.compute_sms),
        };
        vec![
            format!("layerwise KV cache, {total} in {} memory", self.destination.memory.name()),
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

/// From the seconds that one request took: in all, with no compute, and in each stage.
fn extras(shape: Shape, request: f64, io_alone: f64, stages: [f64; 3]) -> Vec<Extra> {
    let [reading, computing, writing] = stages;
    let rate = |chunks: usize, seconds: f64| match chunks {
        0 => 0.0,
        _ => (chunks * shape.chunk_bytes()) as f64 / seconds,
    };
    let misses = shape.chunks - shape.hits;
    let figures = [
        ("read_bytes_per_second", "While reading, GB/s", rate(shape.hits, reading), 1e9),
        ("write_bytes_per_second", "While writing, GB/s", rate(misses, writing), 1e9),
        ("request_seconds", "One request, ms", request, 1e-3),
        ("io_alone_seconds", "  its I/O alone, ms", io_alone, 1e-3),
        ("compute_seconds", "  its compute, ms", computing, 1e-3),
        ("overlap_ratio", "  over the longer of the two", request / io_alone.max(computing), 1.0),
    ];
    figures.map(|(key, label, value, unit)| Extra { key, label, value, unit }).to_vec()
}
