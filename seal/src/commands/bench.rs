//! `tutti-seal bench`: the speed of one phase, with no output files.

use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use serde_json::{Value, json};
use tutti::Result;
use tutti_cli_common::batch_plan::BATCH_SECTORS_MAX;
use tutti_cli_common::memory::check_available;
use tutti_cli_common::output::{Format, table};
use tutti_porep::Proof;

use super::args::{LayerArgs, Pc1Args, Pc2Args, parse, start_runtime, up_to};
use crate::batch::{Batch, replicas};
use crate::job::Job;
use crate::pc1::Pc1;
use crate::pc2::measure_rate;
use crate::progress::Progress;
use crate::threads::Stop;

#[derive(clap::Subcommand)]
pub(crate) enum Bench {
    /// PC1 of one batch, with its I/O. Without -c or --scratch, the layers go in this directory
    Labels(Labels),
    /// PC2's Poseidon hashing, from labels in memory
    Trees(Trees),
}

#[derive(clap::Args)]
pub(crate) struct Labels {
    /// The registered proof
    #[arg(long, value_name = "NAME", default_value = "StackedDrg8MiBV1_1")]
    #[arg(value_parser = parse::<Proof>)]
    proof: Proof,
    /// The sectors in the batch
    #[arg(long, value_name = "N", default_value_t = 32, value_parser = up_to(BATCH_SECTORS_MAX))]
    sectors: usize,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    layers: LayerArgs,
    #[command(flatten)]
    pc1: Pc1Args,
}

#[derive(clap::Args)]
pub(crate) struct Trees {
    /// The registered proof
    #[arg(long, value_name = "NAME", default_value = "StackedDrg32GiBV1_1")]
    #[arg(value_parser = parse::<Proof>)]
    proof: Proof,
    /// How long to run
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = up_to(3600))]
    seconds: usize,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    pc2: Pc2Args,
}

impl Bench {
    pub(super) fn run(self) -> Result<()> {
        let (format, figures) = match self {
            Self::Labels(labels) => (labels.format, labels.measure()?),
            Self::Trees(trees) => (trees.format, trees.measure()?),
        };
        let row = |(key, value): (&String, &Value)| {
            let value = match value {
                Value::String(text) => text.clone(),
                Value::Number(number) if number.is_f64() => {
                    format!("{:.2}", number.as_f64().unwrap_or(0.0))
                }
                other => other.to_string(),
            };
            vec![key.replace('_', " "), value]
        };
        let rows: Vec<_> = figures.as_object().into_iter().flatten().map(row).collect();
        format.print(&figures, || table(&rows, &[]))
    }
}

/// The user and system time of all the process's threads.
fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}

impl Labels {
    fn measure(&self) -> Result<Value> {
        let (mut job, progress) = (Job::trial(self.proof, self.sectors), Progress::new());
        // A batch of its own, so that it takes over no layers that a trial has left.
        job.sectors[0].ticket = tutti_porep::sha256(&[b"tutti-seal bench"]);
        let replicas = replicas(&job, None, &progress)?;
        let batches = Batch::cut(&self.proof, &replicas, self.sectors);
        let (batch, options, mut graph) =
            (&batches[0], self.pc1.options(), self.pc1.graph(&self.proof)?);
        let pc1 = Pc1::plan(batch, &options)?;
        check_available(pc1.schedule.memory_bytes(), "PC1", "lower --cache")?;
        let runtime =
            start_runtime(self.layers.spec(|| Ok(".".into()))?, &options.threads, &batches)?;
        let storage = self.layers.storage(&runtime, &batches)?;
        storage.release_finished(batch)?;
        storage.claim(&batches, self.layers.overwrite)?;
        let area = storage.area(batch)?;
        graph.fill(&progress)?;

        let (start, cpu_start) = (Instant::now(), cpu_time());
        let result = pc1.run(batch, &area, &graph, (&progress, "bench"), &AtomicBool::new(false));
        let (seconds, cpu) = (start.elapsed().as_secs_f64(), cpu_time() - cpu_start);
        area.release()?;
        result.map_err(Stop::into_error)?;

        let nodes = batch.layout.after_layers(batch.layout.layers) as f64;
        let labels = nodes * self.sectors as f64;
        let hashing = pc1.labeller.step_time().as_nanos() as f64;
        let requests: u64 = runtime.statistics()?.iter().map(|backend| backend.requests).sum();
        Ok(json!({
            "engine": pc1.labeller.engine().to_string(),
            "lanes": pc1.labeller.lanes(),
            "workers": pc1.threads.threads,
            "seconds": seconds,
            "ns_per_node": seconds * 1e9 / nodes,
            "cpu_ns_per_label": cpu.as_nanos() as f64 / labels,
            "hashing_ns_per_label": hashing / pc1.threads.sectors_per_thread as f64,
            "requests_per_node": requests as f64 / nodes,
            "requests_per_second": requests as f64 / seconds,
        }))
    }
}

impl Trees {
    fn measure(&self) -> Result<Value> {
        let poseidon = self.pc2.poseidon(&self.proof)?;
        let rate = measure_rate(&self.proof, &poseidon, Duration::from_secs(self.seconds as u64))?;
        Ok(json!({
            "device": poseidon.gpu_name().unwrap_or("CPU"),
            "nodes_per_second": rate,
            "seconds_per_sector": self.proof.nodes() as f64 / rate,
        }))
    }
}
