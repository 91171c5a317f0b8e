//! `bench ec`: the erasure codec's tasks on each engine, in cache and streaming.

mod case;
mod device;
mod host;

use std::time::Duration;

use serde::Serialize;
use serde_json::{Value, json};
use tutti::ByteSize;
use tutti_ec::Engine;

use super::io::{as_seconds, block_size, seconds};
use super::measure::Measurement;
use super::page::{Chart, Outputs, Page};
use super::pool::Place;
use super::report::{measurement_json, rounded};
use super::rig::Destination;
use super::system::{self, System};
use crate::ec::Shape;
use crate::failure::{Failure, Outcome};
use crate::output;
use case::{Case, Stripes, Task, Workload};

const ROUNDS: usize = 2;

#[derive(clap::Args, Serialize)]
#[command(mut_arg("data_blocks", |arg| arg.required(false).default_value("8")))]
#[command(mut_arg("parity_blocks", |arg| arg.required(false).default_value("3")))]
pub(crate) struct Ec {
    #[command(flatten)]
    #[serde(flatten)]
    shape: Shape,
    /// Bytes in a block: a multiple of 512 [default: 64KiB, or 64MiB on a GPU]
    #[arg(long, value_parser = block_size)]
    block_size: Option<ByteSize>,
    /// Bytes of data that streaming goes through, which should be far more than the caches hold
    #[arg(long, default_value = "1GiB")]
    size: ByteSize,
    /// How long each round measures each task, after warming up for a third as long
    #[arg(long, default_value = "0.1", value_parser = seconds)]
    #[serde(serialize_with = "as_seconds")]
    seconds: Duration,
    /// Only this engine for host memory [default: all that the processor has]
    #[arg(long, value_parser = engine)]
    #[serde(skip)]
    engine: Option<Engine>,
    #[command(flatten)]
    #[serde(flatten)]
    destination: Destination,
    #[command(flatten)]
    #[serde(skip)]
    outputs: Outputs,
}

fn engine(text: &str) -> Result<Engine, String> {
    let found = Engine::ALL.iter().find(|engine| engine.name().eq_ignore_ascii_case(text));
    let names = || Vec::from_iter(Engine::ALL.iter().map(|engine| engine.name())).join(", ");
    found.copied().ok_or_else(|| format!("write one of {}; for CUDA, --memory device", names()))
}

impl Ec {
    pub(super) fn run(mut self) -> Outcome {
        let on_gpu = self.destination.memory == Place::Device;
        match (on_gpu, self.engine, self.destination.gpu) {
            (true, Some(_), _) => Err("--engine is for host memory; leave it out"),
            (false, _, Some(_)) => Err("--gpu is for GPU memory; add --memory device"),
            _ => Ok(()),
        }
        .map_err(|message| Failure::Usage(message.into()))?;
        let block =
            *self.block_size.get_or_insert(ByteSize(if on_gpu { 64 << 20 } else { 64 << 10 }));
        let codec = self.shape.codec()?;
        let (n, k) = (codec.data_blocks() as u64, codec.parity_blocks() as u64);
        let stripes = (self.size.0 / (n * block.0)).max(1);
        let stripes_bytes = stripes.saturating_mul((n + 2 * k) * block.0);
        // The workload's stripe, what each task should make of it, and a copy read back.
        let reference_bytes = (2 * n + 3 * k) * block.0;
        let mut system = System::machine();
        let cases = if on_gpu {
            let needed_bytes = stripes_bytes.saturating_add((n + k) * block.0);
            let gpu = device::open(self.destination.gpu.unwrap_or(0), needed_bytes, &mut system)?;
            system::check_memory(reference_bytes)?;
            let workload = Workload::new(codec, block.0 as usize, self.seconds)?;
            let mut blocks = device::Device::new(gpu, &workload, stripes as usize)?;
            let tasks = [Task::Create, Task::Update, Task::Recover, Task::Copy];
            let cases = tasks.map(|task| Case::new("cuda", task, stripes as usize, true));
            measure(&workload, &mut blocks, cases.into())?
        } else {
            let mut engines =
                Vec::from_iter(Engine::ALL.iter().copied().filter(|e| e.is_available()));
            if let Some(engine) = self.engine {
                if !engines.contains(&engine) {
                    let message = format!("this processor lacks {engine}; use {}", engines[0]);
                    return Err(Failure::Skipped(message));
                }
                engines = vec![engine];
            }
            system::check_memory(stripes_bytes.saturating_add(reference_bytes))?;
            let workload = Workload::new(codec, block.0 as usize, self.seconds)?;
            let mut blocks = host::Host::new(&self.shape, &engines, &workload, stripes as usize)?;
            let mut cases = Vec::new();
            for engine in engines.iter().map(|engine| engine.name()) {
                for task in [Task::Create, Task::CreateWithCrc, Task::Update, Task::Recover] {
                    cases.push(Case::new(engine, task, stripes as usize, true));
                    cases.push(Case::new(engine, task, 1, false));
                }
            }
            measure(&workload, &mut blocks, cases)?
        };
        system.engine = cases[0].engine.into();
        let json = json!({
            "system": system,
            "config": {"workload": "ec", "parameters": self},
            "rounds": Vec::from_iter((0..ROUNDS).map(|at| self.json(&cases, at..at + 1))),
            "summary": self.json(&cases, 0..ROUNDS),
        });
        let data = ByteSize(stripes * n * block.0);
        let workload = format!("{n}+{k}, blocks of {block}, streaming through {data}");
        let page = Page {
            workload: "ec",
            setting: [vec![vec!["Workload".into(), workload]], system.machine_rows()].concat(),
            figures: self.figures(&cases),
            number_columns: vec![3, 4, 5],
            verdict: "Verified: every block and checksum written, against the portable engine."
                .into(),
            charts: cases.chunk_by(|a, b| a.engine == b.engine).map(chart).collect(),
            json,
        };
        Ok(page.publish(&self.outputs)?)
    }

    /// For a GPU, the case's memory traffic as a share of a plain copy's.
    fn share_of_copy(&self, case: &Case, cases: &[Case], rounds: Rounds) -> Option<f64> {
        let traffic = |case: &Case| {
            let total = Measurement::total(&case.rounds[rounds.clone()]);
            let (data, moved) = case.task.blocks(self.shape.data_blocks, self.shape.parity_blocks);
            total.per_second(total.bytes) * moved as f64 / data as f64
        };
        Some(traffic(case) / traffic(cases.iter().find(|case| case.task == Task::Copy)?))
    }

    /// The figures of the first case, and a list of those of every case.
    fn json(&self, cases: &[Case], rounds: Rounds) -> Value {
        let figures = |case: &Case| {
            let mut json =
                measurement_json(&Measurement::total(&case.rounds[rounds.clone()]), true);
            json["engine"] = case.engine.into();
            json["task"] = case.task.name().into();
            json["streaming"] = case.streaming.into();
            if let Some(share) = self.share_of_copy(case, cases, rounds.clone()) {
                json["copy_bound_ratio"] = share.into();
            }
            json
        };
        let mut json = figures(&cases[0]);
        json["cases"] = cases.iter().map(figures).collect();
        json
    }

    fn figures(&self, cases: &[Case]) -> Vec<Vec<String>> {
        let heads = ["Engine", "GB/s of data", "", "Round 1", "Round 2", "Overall"];
        let mut rows = vec![Vec::from(heads.map(String::from))];
        for case in cases {
            let mut row = Vec::from([case.engine, case.task.name(), place(case)].map(String::from));
            let total = Measurement::total(&case.rounds);
            row.extend(
                case.rounds.iter().chain([&total]).map(|m| rounded(m.per_second(m.bytes) / 1e9)),
            );
            let share =
                self.share_of_copy(case, cases, 0..ROUNDS).filter(|_| case.task != Task::Copy);
            row.extend(share.map(|share| format!("{:.0}% of the copy's bound", share * 100.0)));
            rows.push(row);
        }
        rows
    }
}

fn place(case: &Case) -> &'static str {
    if case.streaming { "streaming" } else { "in cache" }
}

/// For the cases of one engine.
fn chart(cases: &[Case]) -> Chart {
    let bars = cases.iter().map(|case| {
        let total = Measurement::total(&case.rounds);
        (format!("{}, {}", case.task.name(), place(case)), total.per_second(total.bytes) / 1e9)
    });
    Chart { title: format!("{}, GB/s of data", cases[0].engine), bars: bars.collect() }
}

type Rounds = std::ops::Range<usize>;

fn measure(
    workload: &Workload,
    blocks: &mut impl Stripes,
    mut cases: Vec<Case>,
) -> Outcome<Vec<Case>> {
    let status = output::status_line();
    for round in 1..=ROUNDS {
        for case in &mut cases {
            status.set_message(format!("Round {round}: {}, {}", case.engine, case.task.name()));
            case.round(workload, blocks)?;
        }
    }
    Ok(cases)
}
