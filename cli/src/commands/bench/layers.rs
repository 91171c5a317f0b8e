//! `tutti bench layers`: the storage pattern of batch sealing.
//!
//! Each step writes the next pages of a layer and reads their parents, which are pages chosen at
//! random from the written part of that layer and from the previous layer.

use std::collections::VecDeque;
use std::thread;
use std::time::Instant;

use serde::Serialize;
use serde_json::json;
use tutti::{Batch, ByteSize, Direction, Memory, MemoryKind, Result, StorageRuntime};

use super::args::{OverwriteArgs, StorageArgs, multiple_of, up_to};
use super::harness::{BenchObject, Harness, HarnessOptions, join, spawn};
use super::measure::{Latencies, Measurement};
use super::pattern::{POISON, Pattern};
use super::storage_report::StorageReport;
use crate::failure::CommandResult;
use crate::interrupt;

const PAGE_BYTES: usize = 4096;
const STEP_PAGES: usize = 256;
const STEP_BYTES: usize = STEP_PAGES * PAGE_BYTES;
/// Parents read for each page written: from the same layer, and from the previous one.
const PARENTS: [usize; 2] = [6, 8];
const STEPS_IN_FLIGHT: usize = 2;
/// A step's buffer holds the pages that it writes, followed by those that it reads.
const BUFFER_BYTES: usize = STEP_BYTES * (1 + PARENTS[0] + PARENTS[1]);
/// How much of each page read is verified. Verifying all of it would make the CPU the bottleneck.
const CHECKED_BYTES: usize = 64;

#[derive(clap::Args, Serialize)]
pub(crate) struct Layers {
    #[command(flatten)]
    #[serde(skip)]
    storage: StorageArgs,
    #[command(flatten)]
    #[serde(flatten)]
    overwrite: OverwriteArgs,
    /// Layers that each pipeline writes
    #[arg(long, default_value = "11", value_parser = up_to(1024))]
    layers: usize,
    /// Bytes in a layer: a multiple of 1MiB
    #[arg(long, default_value = "16MiB", value_parser = multiple_of("1MiB", 1 << 50))]
    layer_size: ByteSize,
    /// Pipelines that run at once, each with its own layers
    #[arg(long, default_value = "1", value_parser = up_to(2))]
    pipelines: usize,
}

impl Layers {
    pub(super) fn run(self) -> CommandResult {
        let options = HarnessOptions {
            stored_bytes: self.layer_size.0 * (self.layers * self.pipelines) as u64,
            host_bytes: (BUFFER_BYTES * STEPS_IN_FLIGHT * self.pipelines) as u64,
            overwrite: &self.overwrite.overwrite,
            ..HarnessOptions::default()
        };
        let harness = Harness::new(&self.storage, &options)?;
        let rounds = harness.rounds(&mut || self.round(&harness))?;
        let (Self { layers, layer_size, pipelines, .. }, [own, before]) = (&self, PARENTS);
        let report = StorageReport {
            workload: "layers",
            description: vec![
                format!("{pipelines} x {layers} layers of {layer_size}, written in order"),
                format!("for each 4 KiB, {own} random reads of its layer and {before} of the last"),
            ],
            parameters: json!(self),
            operations: "Requests",
            latency_of: "Step",
            verified: Some("the start of every page read, and every byte stored"),
            rounds: &rounds,
        };
        Ok(report.print(&harness, &self.storage.outputs)?)
    }

    fn round(&self, harness: &Harness) -> Result<Measurement> {
        let layer_steps = self.layer_size.0 as usize / STEP_BYTES;
        let steps = layer_steps * self.layers;
        harness.phase("writing the objects");
        let make = |_| {
            let object = harness.create("layers", steps * STEP_BYTES)?;
            harness.fill(&object, Pattern::random())?;
            Ok(Pipeline { runtime: &harness.runtime, object, layer_steps })
        };
        let pipelines = (0..self.pipelines).map(make).collect::<Result<Vec<_>>>()?;
        let run = |steps| -> Result<Vec<Pass>> {
            thread::scope(|scope| {
                let running = pipelines.iter().map(|one| spawn(scope, move || one.run(steps)));
                running.collect::<Result<Vec<_>>>()?.into_iter().map(join).collect()
            })
        };
        harness.phase("warming up");
        run(steps.div_ceil(3))?;
        harness.phase("measuring");
        let mut measured = Measurement::default();
        let passes = harness.time(&mut measured, || run(steps))?;
        harness.phase("verifying");
        for (pipeline, Pass { pattern, reads, latencies }) in pipelines.iter().zip(passes) {
            let expected = |step| pattern.at((step * STEP_BYTES) as u64);
            harness.verify(&pipeline.object, STEP_BYTES, &expected)?;
            measured.operations += (steps + reads) as u64;
            measured.bytes += (steps * STEP_BYTES + reads * PAGE_BYTES) as u64;
            measured.latencies.add(&latencies);
        }
        Ok(measured)
    }
}

struct Pipeline<'a> {
    runtime: &'a StorageRuntime,
    object: BenchObject<'a>,
    layer_steps: usize,
}

/// The data that one pass over a pipeline's layers wrote, and its measurements.
struct Pass {
    pattern: Pattern,
    reads: usize,
    latencies: Latencies,
}

struct Step {
    batch: Batch,
    buffer: Memory,
    /// The offsets of the pages that it reads.
    parents: Vec<u64>,
    started: Instant,
}

impl Pipeline<'_> {
    fn run(&self, steps: usize) -> Result<Pass> {
        let mut pass =
            Pass { pattern: Pattern::random(), reads: 0, latencies: Latencies::default() };
        let mut in_flight = VecDeque::new();
        for step in 0..steps {
            interrupt::check()?;
            let buffer = match in_flight.len() {
                STEPS_IN_FLIGHT => self.finish(in_flight.pop_front().expect("two"), &mut pass)?,
                _ => {
                    let mut buffer = self.runtime.allocate(BUFFER_BYTES, MemoryKind::Host)?;
                    buffer.bytes_mut()?.fill(POISON);
                    buffer
                }
            };
            in_flight.push_back(self.start(step, step - in_flight.len(), buffer, pass.pattern)?);
        }
        in_flight.into_iter().try_for_each(|step| self.finish(step, &mut pass).map(drop))?;
        Ok(pass)
    }

    /// Submits `step`. It reads only from the steps before `completed`, which are already stored.
    fn start(
        &self,
        step: usize,
        completed: usize,
        mut buffer: Memory,
        pattern: Pattern,
    ) -> Result<Step> {
        let first = step / self.layer_steps * self.layer_steps;
        let sources =
            [first..completed, first.saturating_sub(self.layer_steps)..first.min(completed)];
        let mut parents = Vec::new();
        for (steps, count) in sources.into_iter().zip(PARENTS).filter(|pair| !pair.0.is_empty()) {
            let page = || fastrand::usize(steps.start * STEP_PAGES..steps.end * STEP_PAGES);
            parents.extend((0..count * STEP_PAGES).map(|_| (page() * PAGE_BYTES) as u64));
        }
        let offset = (step * STEP_BYTES) as u64;
        pattern.at(offset).fill(&mut buffer.bytes_mut()?[..STEP_BYTES]);
        let mut requests =
            vec![self.object.request(Direction::Write, offset, &buffer, 0..STEP_BYTES)];
        requests.extend(parents.iter().zip((STEP_BYTES..).step_by(PAGE_BYTES)).map(
            |(&from, at)| self.object.request(Direction::Read, from, &buffer, at..at + PAGE_BYTES),
        ));
        let (started, batch) = (Instant::now(), self.runtime.submit(&requests)?);
        drop(requests);
        Ok(Step { batch, buffer, parents, started })
    }

    fn finish(&self, step: Step, pass: &mut Pass) -> Result<Memory> {
        let Step { batch, buffer, parents, started } = step;
        batch.wait().status()?;
        pass.latencies.record(started.elapsed());
        pass.reads += parents.len();
        for (page, offset) in buffer.bytes()?[STEP_BYTES..].chunks(PAGE_BYTES).zip(parents) {
            let origin = || format!("a read at byte {offset} of {}", self.object.target.uri());
            pass.pattern.at(offset).check(&page[..CHECKED_BYTES], origin)?;
        }
        Ok(buffer)
    }
}
