//! `tutti-seal run`: checks everything that can be checked, and then seals what is not sealed yet.

use std::path::PathBuf;

use tutti::Result;
use tutti_cli_common::batch_plan::BATCH_SECTORS_MAX;
use tutti_cli_common::output::Format;
use tutti_cli_common::paths::{directory, file};
use tutti_porep::Proof;

use super::args::{LayerArgs, Pc1Args, Pc2Args, parse, start_runtime, up_to};
use super::preflight::{Preflight, check_space};
use crate::batch::{Batch, replicas};
use crate::job::{Job, SECTORS_MAX};
use crate::output::Output;
use crate::pc1::Pc1;
use crate::pc2::Pc2;
use crate::pipeline::{Pipeline, Task};
use crate::progress::Progress;
use crate::report::{SealedSector, as_table};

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
        // Reading the data can take hours, so refuse a job that plainly does not fit before that.
        let new_bytes = Output::new_bytes(&self.out, proof, &job.sectors);
        let has_data = job.sectors.iter().any(|sector| sector.data.is_some());
        if let Some(bytes) = new_bytes.filter(|_| has_data) {
            check_space((&self.out, bytes), None)?;
        }
        let replicas = replicas(&job, Some(&self.out), progress)?;
        let batches = Batch::cut(proof, &replicas, self.batch);
        let output = &Output::open(&self.out, proof, &job.sectors)?;
        let (options, mut graph) = (self.pc1.options(), self.pc1.graph(proof)?);

        replicas.iter().try_for_each(|replica| output.find(replica, &graph.graph))?;
        output.warn_of_leftovers();

        let spec = self.layers.spec(|| output.scratch())?;
        let runtime = start_runtime(spec, &options.threads, &batches)?;
        let storage = &self.layers.storage(&runtime, &batches)?;
        let mut tasks = Vec::new();
        for batch in &batches {
            match batch.wanted() {
                wanted if wanted.is_empty() => storage.release_finished(batch)?,
                wanted => {
                    tasks.push(Task { batch, wanted, pc1: Pc1::plan(batch, &options)?, area: None })
                }
            }
        }
        if !tasks.is_empty() {
            storage.claim(&batches, self.layers.overwrite)?;
            // On raw drives, a batch that went first could take the place of one that has layers.
            tasks.sort_by_cached_key(|task| !storage.has_raw_layers(task.batch));
            let pc2 = Pc2 { proof, poseidon, output };
            let preflight = Preflight { storage, graph: &graph, pc2: &pc2, progress };
            let pipelines = preflight.check(&mut tasks, self.pipelines, self.allow_slow)?;
            graph.fill(progress)?;
            let (graph, batches) = (&graph, batches.len());
            Pipeline { storage, graph, pc2, progress, pipelines, batches }.run(tasks)?;
        }

        let report = |replica| SealedSector::new(replica, output).expect("every sector is sealed");
        let sealed: Vec<_> = replicas.iter().map(report).collect();
        self.format.print(&sealed, || as_table(&sealed))?;
        output.remove_receipts(&job.sectors);
        Ok(())
    }
}
