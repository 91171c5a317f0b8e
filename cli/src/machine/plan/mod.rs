//! `plan`: chooses cores for the runtime's threads, and prints them as the config's `placement`.

mod batch;
mod cores;
mod report;

use std::path::PathBuf;

use batch::{Batch, IO_CORES, Team};
use clap::value_parser;
use cores::FreeCores;
use report::{Placement, Report};
use tutti::{Code, Result, Spec};

use super::devices::{self, Pci};
use super::needs::Needs;
use super::topology::Topology;
use super::tree::Tree;
use crate::failure::Outcome;
use crate::output::{Format, remark};
use crate::paths;

/// The standard backends spread a batch over this many threads, unless told otherwise.
const IO_THREADS_DEFAULT_MAX: usize = 16;

#[derive(clap::Args)]
pub(crate) struct Plan {
    /// Stay near this config's drives and GPU [default: near every NVMe drive]
    #[arg(short, long, conflicts_with = "cores", value_parser = paths::file())]
    config: Option<PathBuf>,
    /// Put the I/O threads on this NUMA node
    #[arg(long)]
    node: Option<u32>,
    /// How many cores the I/O threads get [default: half of those near the drives, up to 16]
    #[arg(long, value_name = "N", conflicts_with = "batch")]
    #[arg(value_parser = value_parser!(u16).range(1..))]
    io_threads: Option<u16>,
    /// Also place the workers of batch pipelines, each of this many items
    #[arg(long, value_name = "B", value_parser = value_parser!(u32).range(1..=65536))]
    batch: Option<u32>,
    /// Give a worker thread one item, and not two
    #[arg(long, requires = "batch")]
    single: bool,
    /// How many batches are on the drives at once
    #[arg(long, value_name = "N", requires = "batch", default_value_t = 2)]
    #[arg(value_parser = value_parser!(u32).range(1..=256))]
    pipelines: u32,
    /// Plan for another machine, with this many cores
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1024))]
    cores: Option<u32>,
    /// That machine's hardware threads per core
    #[arg(long, value_name = "N", requires = "cores", default_value_t = 1)]
    #[arg(value_parser = value_parser!(u32).range(1..=8))]
    threads_per_core: u32,
    /// That machine's cores per L3 cache [default: all]
    #[arg(long, value_name = "N", requires = "cores")]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    cores_per_l3: Option<u32>,
    #[command(flatten)]
    tree: Tree,
    #[command(flatten)]
    format: Format,
}

/// The NUMA nodes that threads belong on.
struct Homes {
    /// Ascending, and never empty.
    io: Vec<u32>,
    /// `None` if no GPU is in use.
    gpu: Option<u32>,
}

impl Plan {
    pub(crate) fn run(self) -> Outcome {
        let machine = match self.cores {
            Some(n) => Topology::uniform(n, self.threads_per_core, self.cores_per_l3.unwrap_or(n)),
            None => Topology::read(&self.tree)?,
        };
        let homes = self.homes(&machine)?;
        let report = match self.batch {
            Some(items) => self.with_batch(machine, &homes, items)?,
            None => self.alone(machine, &homes),
        };
        self.format.print(&report, || report.yaml())?;
        report.shortfall().inspect(|cause| remark("warning", cause));
        Ok(())
    }

    fn homes(&self, machine: &Topology) -> Result<Homes> {
        let (drives, gpu) = match &self.config {
            _ if self.cores.is_some() => (Vec::new(), None),
            Some(config) => {
                let needs = Needs::of(&Spec::from_file(config)?.validate()?);
                let gpu = needs.gpu.map(|_| needs.gpu_device(&self.tree).and_then(|at| at.node()));
                (needs.drive_devices(&self.tree), gpu)
            }
            None => {
                let gpu = devices::gpus(&self.tree).first().map(Pci::node);
                (Needs::default().drive_devices(&self.tree), gpu)
            }
        };
        let all = machine.nodes();
        let mut io = all.clone();
        match self.node {
            Some(node) if all.contains(&node) => io = vec![node],
            Some(node) => {
                let cause = format!("NUMA node {node} has no usable core; choose one of {all:?}");
                return Err(Code::NotFound.error(cause));
            }
            None => io.retain(|&node| drives.iter().any(|drive| drive.node() == Some(node))),
        }
        let io = if io.is_empty() { all } else { io };
        Ok(Homes { gpu: gpu.map(|node| node.unwrap_or(io[0])), io })
    }

    fn alone(&self, machine: Topology, homes: &Homes) -> Report {
        let free = FreeCores::new(&machine, |_| false);
        let default = || (free.on(&homes.io) / 2).clamp(1, IO_THREADS_DEFAULT_MAX);
        let threads = self.io_threads.map_or_else(default, usize::from);
        let placement = place(free, homes, threads);
        let used =
            |cores: &[_]| placement.iter().flat_map(|p| &p.io_threads).any(|c| cores.contains(c));
        Report {
            threads,
            l3_groups: machine.l3_groups.iter().filter(|group| used(&group.cores)).count(),
            cores: threads,
            fits: placement.is_some(),
            placement,
            batch: None,
            teams: Vec::new(),
            machine,
        }
    }

    fn with_batch(&self, machine: Topology, homes: &Homes, items: u32) -> Result<Report> {
        let per_thread = if self.single { 1 } else { 2 };
        let mut batch = Batch::plan(&machine, items, per_thread, self.pipelines)?;
        let teams = std::mem::take(&mut batch.teams);
        let busy = || teams.iter().flat_map(Team::cores);
        let free = || FreeCores::new(&machine, |core| busy().any(|busy| busy == core));
        Ok(Report {
            threads: teams.iter().map(|team| team.threads).sum(),
            l3_groups: teams.len(),
            cores: busy().count(),
            fits: batch.fits,
            placement: batch.fits.then(|| place(free(), homes, IO_CORES)).flatten(),
            teams: if batch.fits { teams } else { Vec::new() },
            batch: Some(batch),
            machine,
        })
    }
}

/// A core for each I/O thread, if there are enough. The GPU's thread gets one that is left over.
fn place(mut free: FreeCores, homes: &Homes, threads: usize) -> Option<Placement> {
    let nodes = homes.io.iter().cycle().take(threads);
    let io_threads = nodes.map(|&node| free.take(node)).collect::<Option<_>>()?;
    Some(Placement { io_threads, gpu_thread: homes.gpu.and_then(|node| free.take(node)) })
}
