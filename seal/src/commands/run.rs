//! `tutti-seal run`: checks everything that can be checked, and then seals what is not sealed yet.

use std::path::PathBuf;

use tutti::{Code, Result};
use tutti_cli_common::batch_plan::BATCH_SECTORS_MAX;
use tutti_cli_common::output::Format;
use tutti_cli_common::paths::{directory, file};
use tutti_porep::Proof;

use super::args::{LayerArgs, Pc1Args, Pc2Args, parse, start_runtime, up_to};
use super::preflight::Preflight;
use super::report::{SealedSector, as_table};
use crate::batch::{Batch, replicas};
use crate::job::{Job, SECTORS_MAX};
use crate::output::Output;
use crate::pc1::Pc1;
use crate::pc2::Pc2;
use crate::pipeline::{Pipeline, Task};
use crate::progress::Progress;

const TRIAL_PROOF: &str = "StackedDrg8MiBV1_1";

#[derive(clap::Args)]
pub(crate) struct Run {
    /// The job: a JSON file with a proof and a list of sectors
    #[arg(value_parser = file(), required_unless_present = "sectors")]
    job: Option<PathBuf>,
    /// The directory that gets `sealed` and `cache`
    #[arg(long, value_name = "DIR", value_parser = directory())]
    out: PathBuf,
    /// Instead of a job, seal this many empty sectors with a made-up ticket, as a trial
    #[arg(long, value_name = "N", conflicts_with = "job", value_parser = up_to(SECTORS_MAX))]
    sectors: Option<usize>,
    /// The trial's registered proof
    #[arg(long, value_name = "NAME", conflicts_with = "job", default_value = TRIAL_PROOF)]
    #[arg(value_parser = parse::<Proof>)]
    proof: Proof,
    /// The most sectors to label together
    #[arg(long, value_name = "N", default_value_t = BATCH_SECTORS_MAX)]
    #[arg(value_parser = up_to(BATCH_SECTORS_MAX))]
    batch: usize,
    /// How many batches may be on the drives at once
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = up_to(2))]
    pipelines: usize,
    /// Start even if the work will take longer than a ticket lasts
    #[arg(long)]
    allow_slow: bool,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    layers: LayerArgs,
    #[command(flatten)]
    pc1: Pc1Args,
    #[command(flatten)]
    pc2: Pc2Args,
}

impl Run {
    pub(super) fn run(self) -> Result<()> {
        let job = match &self.job {
            Some(path) => Job::read(path)?,
            None => Job::trial(self.proof, self.sectors.unwrap_or(1)),
        };
        let (proof, progress) = (&job.proof, &Progress::new());
        if proof.name().is_none() {
            progress.say("warning", "the job's parameters are those of no registered proof, so no chain will accept these sectors");
        }
        let poseidon = &self.pc2.poseidon(proof)?;
        let replicas = replicas(&job, progress)?;
        let batches = Batch::cut(proof, &replicas, self.batch);
        let output = &Output::open(&self.out, proof, &job.sectors)?;
        let (options, mut graph) = (self.pc1.options(), self.pc1.graph(proof)?);

        let (mut tasks, mut finished) = (Vec::new(), Vec::new());
        for batch in &batches {
            let mut wanted = Vec::new();
            for (index, replica) in batch.replicas.iter().enumerate() {
                wanted.extend(output.find(replica, &graph.graph)?.is_none().then_some(index));
            }
            match wanted.is_empty() {
                true => finished.push(batch),
                false => tasks.push((batch, wanted, Pc1::plan(batch, &options)?)),
            }
        }
        let runtime =
            start_runtime(self.layers.spec(|| output.scratch())?, &options.threads, &batches)?;
        let storage = &self.layers.storage(&runtime, &batches)?;
        finished.into_iter().try_for_each(|batch| storage.release_finished(batch))?;

        let task = |(batch, wanted, pc1)| Task { batch, wanted, pc1, area: None };
        let mut tasks: Vec<_> = tasks.into_iter().map(task).collect();
        if !tasks.is_empty() {
            let pc2 = Pc2 { proof, poseidon, output };
            let preflight = Preflight { storage, graph: &graph, pc2: &pc2, progress };
            let pipelines = preflight.check(&mut tasks, self.pipelines, self.allow_slow)?;
            graph.fill(progress)?;
            let (graph, batches) = (&graph, batches.len());
            Pipeline { storage, graph, pc2, progress, pipelines, batches }.run(tasks)?;
        }

        // What is reported is what is in the files.
        let report = |replica| match output.find(replica, &graph.graph)? {
            Some(commitments) => Ok(SealedSector::new(replica, &commitments, output)),
            None => Err(Code::NotFound.error(format!(
                "{} was moved while the run went on; leave sectors in place until it ends",
                replica.sector.name()
            ))),
        };
        let sealed = replicas.iter().map(report).collect::<Result<Vec<_>>>()?;
        self.format.print(&sealed, || as_table(&sealed))
    }
}
