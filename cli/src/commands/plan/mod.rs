//! `tutti plan`: chooses cores for the runtime's threads, and prints them as a config's
//! `placement`. `tutti_cli_common::batch_plan` handles `--batch`, and `report.rs` formats the result.

mod report;

use std::cmp::Reverse;
use std::path::PathBuf;

use clap::value_parser;
use report::{Placement, Report};
use tutti::{Code, Result, Spec};
use tutti_cli_common::batch_plan::{BATCH_SECTORS_MAX, BatchPlan, IO_CORES, SealerThreads, Team};

use crate::args;
use crate::failure::CommandResult;
use crate::machine::pci::{self, PciDevice};
use crate::machine::requirements::Requirements;
use crate::machine::sysroot::SysRoot;
use crate::machine::topology::{Core, L3Group, Topology};
use crate::output::{Format, log};

/// The standard backends spread a batch over this many threads, unless told otherwise.
const IO_THREADS_DEFAULT_MAX: usize = 16;

#[derive(clap::Args)]
pub(crate) struct Plan {
    /// Place threads near this config's drives and GPU [default: near every NVMe drive]
    #[arg(short, long, conflicts_with = "cores", value_parser = args::file())]
    config: Option<PathBuf>,
    /// Put the I/O threads on this NUMA node
    #[arg(long)]
    node: Option<u32>,
    /// How many cores the I/O threads get [default: half of those near the drives, up to 16]
    #[arg(long, value_name = "N", conflicts_with = "batch")]
    #[arg(value_parser = value_parser!(u16).range(1..))]
    io_threads: Option<u16>,
    /// Also plan the threads of tutti-seal, for batches of this many sectors
    #[arg(long, value_name = "B", value_parser = value_parser!(u32).range(1..=65536))]
    batch: Option<u32>,
    /// Give each worker thread one sector instead of two
    #[arg(long, requires = "batch")]
    single: bool,
    /// How many batches are on the drives at once
    #[arg(long, value_name = "N", requires = "batch", default_value_t = 2)]
    #[arg(value_parser = value_parser!(u32).range(1..=256))]
    pipelines: u32,
    /// Plan for another machine, with this many cores
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1024))]
    cores: Option<u32>,
    /// With --cores: hardware threads per core
    #[arg(long, value_name = "N", requires = "cores", default_value_t = 1)]
    #[arg(value_parser = value_parser!(u32).range(1..=8))]
    threads_per_core: u32,
    /// With --cores: cores per L3 cache [default: all]
    #[arg(long, value_name = "N", requires = "cores")]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    cores_per_l3: Option<u32>,
    #[command(flatten)]
    root: SysRoot,
    #[command(flatten)]
    format: Format,
}

/// The NUMA nodes on which the I/O threads and the GPU thread should run.
struct TargetNodes {
    /// Ascending, and never empty.
    io: Vec<u32>,
    /// `None` if no GPU is in use.
    gpu: Option<u32>,
}

impl Plan {
    pub(crate) fn run(self) -> CommandResult {
        let machine = match self.cores {
            Some(n) => Topology::uniform(n, self.threads_per_core, self.cores_per_l3.unwrap_or(n)),
            None => Topology::read(&self.root)?,
        };
        let targets = self.target_nodes(&machine)?;
        let report = match self.batch {
            Some(items) => self.with_batch(machine, &targets, items)?,
            None => self.without_batch(machine, &targets),
        };
        self.format.print(&report, || report.yaml())?;
        report.shortfall().inspect(|cause| log("warning", cause));
        Ok(())
    }

    fn target_nodes(&self, machine: &Topology) -> Result<TargetNodes> {
        let (drives, gpu) = match &self.config {
            _ if self.cores.is_some() => (Vec::new(), None),
            Some(config) => {
                let required = Requirements::of(&Spec::from_file(config)?.validate()?);
                let gpu = required.gpu.map(|_| required.gpu_device(&self.root)?.node());
                (required.drive_devices(&self.root), gpu)
            }
            None => {
                let gpu = pci::gpus(&self.root).first().map(PciDevice::node);
                (Requirements::default().drive_devices(&self.root), gpu)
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
        Ok(TargetNodes { gpu: gpu.map(|node| node.unwrap_or(io[0])), io })
    }

    fn without_batch(&self, machine: Topology, targets: &TargetNodes) -> Report {
        let free = FreeCores::new(&machine, |_| false);
        let default = || (free.count_on(&targets.io) / 2).clamp(1, IO_THREADS_DEFAULT_MAX);
        let threads = self.io_threads.map_or_else(default, usize::from);
        let placement = place_threads(free, targets, threads);
        let used =
            |cores: &[_]| placement.iter().flat_map(|p| &p.io_threads).any(|c| cores.contains(c));
        Report {
            threads,
            l3_groups: machine.l3_groups.iter().filter(|group| used(&group.cores)).count(),
            cores: threads,
            fits: placement.is_some(),
            placement,
            batch: None,
            sealer: None,
            teams: Vec::new(),
            machine,
        }
    }

    fn with_batch(&self, machine: Topology, targets: &TargetNodes, items: u32) -> Result<Report> {
        let per_thread = if self.single { 1 } else { 2 };
        let mut batch = BatchPlan::plan(&machine, items, per_thread, self.pipelines)?;
        let teams = std::mem::take(&mut batch.teams);
        let busy = || teams.iter().flat_map(Team::cores);
        let free = || FreeCores::new(&machine, |core| busy().any(|busy| busy == core));
        let sealer = (items as usize <= BATCH_SECTORS_MAX)
            .then(|| SealerThreads::plan(&machine, items as usize, per_thread as usize));
        Ok(Report {
            sealer,
            threads: teams.iter().map(|team| team.threads).sum(),
            l3_groups: teams.len(),
            cores: busy().count(),
            fits: batch.fits,
            placement: batch.fits.then(|| place_threads(free(), targets, IO_CORES)).flatten(),
            teams: if batch.fits { teams } else { Vec::new() },
            batch: Some(batch),
            machine,
        })
    }
}

/// Gives each I/O thread a core, or returns `None`. The GPU thread gets a core only if one is left.
fn place_threads(mut free: FreeCores, targets: &TargetNodes, threads: usize) -> Option<Placement> {
    let nodes = targets.io.iter().cycle().take(threads);
    let io_threads = nodes.map(|&node| free.take(node)).collect::<Option<_>>()?;
    Some(Placement { io_threads, gpu_thread: targets.gpu.and_then(|node| free.take(node)) })
}

/// The cores of each L3 group that have not been assigned yet.
struct FreeCores(Vec<FreeGroup>);

struct FreeGroup {
    node: u32,
    cores: Vec<Core>,
    taken: usize,
}

impl FreeCores {
    fn new(machine: &Topology, is_busy: impl Fn(&Core) -> bool) -> Self {
        let group = |group: &L3Group| {
            let cores = group.cores.iter().filter(|core| !is_busy(core)).cloned().collect();
            FreeGroup { node: group.node, cores, taken: 0 }
        };
        Self(machine.l3_groups.iter().map(group).collect())
    }

    fn count_on(&self, nodes: &[u32]) -> usize {
        let near = self.0.iter().filter(|group| nodes.contains(&group.node));
        near.map(|group| group.cores.len()).sum()
    }

    /// Takes a core, on `node` if possible. It rotates among L3 groups, since each has its own path
    /// to memory. It takes a group's last core, to spare CPU 0, which handles interrupts.
    fn take(&mut self, node: u32) -> Option<Core> {
        let non_empty = self.0.iter_mut().filter(|group| !group.cores.is_empty());
        let group = non_empty.max_by_key(|group| (group.node == node, Reverse(group.taken)))?;
        group.taken += 1;
        group.cores.pop()
    }
}
