//! `tutti bench ec`: times the erasure codec on each engine. The timed loop is in `case.rs`.

mod case;
mod device;
mod host;

use std::ops::Range;
use std::time::Duration;

use serde::Serialize;
use serde_json::{Value, json};
use tutti::ByteSize;
use tutti_ec::Engine;

use super::args::{BLOCK_BYTES_MAX, MemoryArgs, as_seconds, multiple_of, seconds};
use super::block_pool::MemoryType;
use super::harness::ROUNDS;
use super::measure::Measurement;
use super::system::{self, SystemInfo};
use crate::commands::ec::codec::CodecArgs;
use crate::failure::{CommandResult, Failure};
use crate::output;
use crate::report::{Chart, OutputArgs, Report, rounded};
use case::{Case, Reference, Stripes, Task};

#[derive(clap::Args, Serialize)]
#[command(mut_arg("data_blocks", |arg| arg.required(false).default_value("8")))]
#[command(mut_arg("parity_blocks", |arg| arg.required(false).default_value("3")))]
pub(crate) struct Ec {
    #[command(flatten)]
    #[serde(flatten)]
    codec_args: CodecArgs,
    /// Bytes in a block: a multiple of 512 [default: 64KiB, or 64MiB on a GPU]
    #[arg(long, value_parser = multiple_of("512", BLOCK_BYTES_MAX))]
    block_size: Option<ByteSize>,
    /// Total data for the streaming cases, which should be far larger than the CPU caches
    #[arg(long, default_value = "1GiB")]
    size: ByteSize,
    /// How long each round measures each task, after warming up for a third as long
    #[arg(long, default_value = "0.1", value_parser = seconds)]
    #[serde(serialize_with = "as_seconds")]
    seconds: Duration,
    /// With host memory, use only this engine [default: all that the processor supports]
    #[arg(long, value_parser = parse_engine)]
    #[serde(skip)]
    engine: Option<Engine>,
    #[command(flatten)]
    #[serde(flatten)]
    memory_args: MemoryArgs,
    #[command(flatten)]
    #[serde(skip)]
    outputs: OutputArgs,
}

fn parse_engine(text: &str) -> Result<Engine, String> {
    let found = Engine::ALL.iter().find(|engine| engine.name().eq_ignore_ascii_case(text));
    let names = || Vec::from_iter(Engine::ALL.iter().map(|engine| engine.name())).join(", ");
    found.copied().ok_or_else(|| format!("write one of {}; for CUDA, --memory device", names()))
}

impl Ec {
    pub(super) fn run(mut self) -> CommandResult {
        let on_gpu = self.memory_args.memory == MemoryType::Device;
        if on_gpu && self.engine.is_some() {
            return Err(Failure::Usage("--engine is for host memory; leave it out".into()));
        } else if !on_gpu && self.memory_args.gpu.is_some() {
            return Err(Failure::Usage("--gpu is for GPU memory; add --memory device".into()));
        }
        let block =
            *self.block_size.get_or_insert(ByteSize(if on_gpu { 64 << 20 } else { 64 << 10 }));
        let codec = self.codec_args.codec()?;
        let (n, k) = (codec.data_blocks() as u64, codec.parity_blocks() as u64);
        let stripes = (self.size.0 / (n * block.0)).max(1);
        let stripes_bytes = stripes.saturating_mul((n + 2 * k) * block.0);
        // Memory for the reference stripe, the expected outputs, and a copy that is read back.
        let reference_bytes = (2 * n + 3 * k) * block.0;
        let (mut system, mut cases) = (SystemInfo::machine(), Vec::new());
        if on_gpu {
            let needed_bytes = stripes_bytes.saturating_add((n + k) * block.0);
            let gpu = device::open(self.memory_args.gpu.unwrap_or(0), needed_bytes, &mut system)?;
            system::check_memory(reference_bytes)?;
            let reference = Reference::new(codec, block.0 as usize, self.seconds)?;
            let mut blocks = device::DeviceStripes::new(gpu, &reference, stripes as usize)?;
            let tasks = [Task::Create, Task::Update, Task::Recover, Task::Copy];
            cases.extend(tasks.map(|task| Case::new("cuda", task, stripes as usize, true)));
            measure(&reference, &mut blocks, &mut cases)?;
        } else {
            let available = Engine::ALL.iter().copied().filter(|engine| engine.is_available());
            let engines = match (self.engine, Vec::from_iter(available)) {
                (None, available) => available,
                (Some(engine), available) if available.contains(&engine) => vec![engine],
                (Some(engine), available) => {
                    let message = format!("this processor lacks {engine}; use {}", available[0]);
                    return Err(Failure::Skipped(message));
                }
            };
            system::check_memory(stripes_bytes.saturating_add(reference_bytes))?;
            let reference = Reference::new(codec, block.0 as usize, self.seconds)?;
            let mut blocks =
                host::HostStripes::new(&self.codec_args, &engines, &reference, stripes as usize)?;
            for engine in engines.iter().map(|engine| engine.name()) {
                for task in [Task::Create, Task::CreateWithCrc, Task::Update, Task::Recover] {
                    cases.push(Case::new(engine, task, stripes as usize, true));
                    cases.push(Case::new(engine, task, 1, false));
                }
            }
            measure(&reference, &mut blocks, &mut cases)?;
        }
        system.engine = cases[0].engine.into();
        let json = json!({
            "system": system,
            "config": {"workload": "ec", "parameters": self},
            "rounds": Vec::from_iter((0..ROUNDS).map(|at| self.json(&cases, at..at + 1))),
            "summary": self.json(&cases, 0..ROUNDS),
        });
        let data = ByteSize(stripes * n * block.0);
        let workload = format!("{n}+{k}, blocks of {block}, streaming through {data}");
        let report = Report {
            command: "bench ec".into(),
            setup: [vec![vec!["Workload".into(), workload]], system.machine_rows()].concat(),
            results: self.results(&cases),
            number_columns: vec![3, 4, 5],
            footnote: "Verified: every block and checksum written, against the portable engine."
                .into(),
            charts: cases.chunk_by(|a, b| a.engine == b.engine).map(chart).collect(),
            json,
        };
        Ok(report.print(&self.outputs)?)
    }

    /// For a GPU, the case's memory traffic as a share of a plain copy's.
    fn share_of_copy(&self, case: &Case, cases: &[Case], rounds: Range<usize>) -> Option<f64> {
        let code = &self.codec_args;
        let traffic = |case: &Case| {
            let total = Measurement::total(&case.rounds[rounds.clone()]);
            let (data, moved) = case.task.blocks(code.data_blocks, code.parity_blocks);
            total.per_second(total.bytes) * moved as f64 / data as f64
        };
        Some(traffic(case) / traffic(cases.iter().find(|case| case.task == Task::Copy)?))
    }

    /// The first case's results at the top level, and those of every case under `cases`.
    fn json(&self, cases: &[Case], rounds: Range<usize>) -> Value {
        let case_json = |case: &Case| {
            let mut json = Measurement::total(&case.rounds[rounds.clone()]).json(true);
            json["engine"] = case.engine.into();
            json["task"] = case.task.name().into();
            json["streaming"] = case.streaming.into();
            if let Some(share) = self.share_of_copy(case, cases, rounds.clone()) {
                json["copy_bound_ratio"] = share.into();
            }
            json
        };
        let mut json = case_json(&cases[0]);
        json["cases"] = cases.iter().map(case_json).collect();
        json
    }

    fn results(&self, cases: &[Case]) -> Vec<Vec<String>> {
        let headings = ["Engine", "GB/s of data", "", "Round 1", "Round 2", "Overall"];
        let mut rows = vec![Vec::from(headings.map(String::from))];
        for case in cases {
            let mut row =
                Vec::from([case.engine, case.task.name(), working_set(case)].map(String::from));
            let total = Measurement::total(&case.rounds);
            row.extend(case.rounds.iter().chain([&total]).map(|m| rounded(m.gb_per_second())));
            let share =
                self.share_of_copy(case, cases, 0..ROUNDS).filter(|_| case.task != Task::Copy);
            row.extend(share.map(|share| format!("{:.0}% of the copy's bound", share * 100.0)));
            rows.push(row);
        }
        rows
    }
}

fn working_set(case: &Case) -> &'static str {
    if case.streaming { "streaming" } else { "in cache" }
}

/// Charts the cases of one engine.
fn chart(cases: &[Case]) -> Chart {
    let bars = cases.iter().map(|case| {
        let total = Measurement::total(&case.rounds);
        (format!("{}, {}", case.task.name(), working_set(case)), total.gb_per_second())
    });
    Chart { title: format!("{}, GB/s of data", cases[0].engine), bars: bars.collect() }
}

fn measure(reference: &Reference, blocks: &mut impl Stripes, cases: &mut [Case]) -> CommandResult {
    let status = output::status_line();
    for round in 1..=ROUNDS {
        for case in &mut *cases {
            status.set_message(format!("Round {round}: {}, {}", case.engine, case.task.name()));
            case.round(reference, blocks)?;
        }
    }
    Ok(())
}
