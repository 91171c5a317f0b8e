//! Fits the threads of `tutti-seal` to a machine. `tutti plan --batch` prints the result.
//!
//! A *worker* hashes a few sectors of the batch. Each L3 group in use gives one core to a
//! *coordinator*, which has the parents of the next nodes read, and the others to workers. All
//! pipelines share the same workers, so more pipelines need more drive space but no more cores.

use std::cmp::Reverse;

use serde::Serialize;
use tutti::{Code, Result};

use crate::topology::{Core, L3Group, Topology};

/// How many extra cores do I/O for the workers.
pub const IO_CORES: usize = 4;
/// The most sectors in a batch. Their labels of one node fill a page of 4 KiB.
pub const BATCH_SECTORS_MAX: usize = 128;
/// With more sectors than its widest kernel takes, a worker only takes longer for each node.
const WORKER_SECTORS_MAX: usize = 16;
/// A sector has 11 layers of 32 GiB on the drives.
const ITEM_BYTES: u64 = 11 * (32 << 30);

/// How many labels a batch stores for each node, with its padding. A page of 16 labels holds whole
/// nodes, or a node fills whole such pages.
pub fn stored_sectors(sectors: usize) -> usize {
    sectors.next_power_of_two().min(sectors.next_multiple_of(16))
}

/// What a batch needs in order to run at full speed.
#[derive(Serialize)]
pub struct BatchPlan {
    /// The sectors in a batch.
    pub items: u32,
    /// The sectors that each worker hashes.
    pub items_per_thread: u32,
    /// How many batches are on the drives at once.
    pub pipelines: u32,
    /// The space for their layers.
    pub drive_bytes: u64,
    /// If the machine has too few L3 groups, the extra teams are copies of the largest.
    #[serde(skip)]
    pub teams: Vec<Team>,
    /// Whether the machine has the cores.
    #[serde(skip)]
    pub fits: bool,
}

/// The coordinator and the workers that share one L3 group.
#[derive(Serialize)]
pub struct Team {
    /// The coordinator's core.
    pub coordinator: Core,
    /// The workers' cores.
    pub workers: Vec<Core>,
    /// How many workers run on those cores.
    pub threads: usize,
}

/// The threads that the sealer runs on a machine, even one that the batch does not fit.
#[derive(Serialize)]
pub struct SealerThreads {
    /// How many workers there are.
    pub threads: usize,
    /// The sectors that each hashes. The last may have fewer.
    pub sectors_per_thread: usize,
    /// Their cores. With no team, threads are not bound, and there is one coordinator.
    pub teams: Vec<Team>,
}

impl SealerThreads {
    /// Doubles `sectors_per_thread` until the batch fits. If it never does, every CPU gets a worker,
    /// and shares its time with the I/O.
    pub fn plan(machine: &Topology, sectors: usize, sectors_per_thread: usize) -> Self {
        let doubled = std::iter::successors(Some(sectors_per_thread), |share| Some(2 * share));
        for share in doubled.take_while(|&share| share <= WORKER_SECTORS_MAX) {
            let plan = BatchPlan::plan(machine, sectors as u32, share as u32, 1);
            if let Ok(BatchPlan { teams, fits: true, .. }) = plan {
                return Self { teams, ..Self::unbound(sectors, share) };
            }
        }
        let cpus = machine.cores().flat_map(Core::iter).count();
        Self::unbound(sectors, stored_sectors(sectors.div_ceil(cpus)).max(sectors_per_thread))
    }

    /// Workers that run on any CPU.
    pub fn unbound(sectors: usize, sectors_per_thread: usize) -> Self {
        let sectors_per_thread = sectors_per_thread.min(sectors);
        Self {
            threads: sectors.div_ceil(sectors_per_thread),
            sectors_per_thread,
            teams: Vec::new(),
        }
    }
}

impl Team {
    /// Takes just enough of the group's last cores to run `threads` workers, or else all of them.
    fn new(group: &L3Group, threads: usize) -> Self {
        let (mut free, mut capacity) = (group.cores.len(), 0);
        while capacity < threads && free > 1 {
            free -= 1;
            capacity += group.cores[free].iter().count();
        }
        let (coordinator, workers) = (group.cores[free - 1].clone(), group.cores[free..].into());
        Self { coordinator, workers, threads: threads.min(capacity) }
    }

    /// The coordinator's core and the workers'.
    pub fn cores(&self) -> impl Iterator<Item = &Core> {
        std::iter::once(&self.coordinator).chain(&self.workers)
    }
}

impl BatchPlan {
    /// Fails only if no L3 group has two cores.
    pub fn plan(
        machine: &Topology,
        items: u32,
        items_per_thread: u32,
        pipelines: u32,
    ) -> Result<Self> {
        // The largest groups need the fewest coordinators. Among equals the last go first, which
        // keeps the workers away from CPU 0 and its interrupts.
        let mut groups: Vec<_> = machine.l3_groups.iter().rev().collect();
        groups.retain(|group| group.cores.len() > 1);
        groups.sort_by_cached_key(|group| Reverse(Team::new(group, usize::MAX).threads));
        let largest = *groups.first().ok_or_else(|| {
            Code::Unsupported.error(
                "no L3 group has cores for both a coordinator and a worker; describe a larger \
                 machine with --cores and --cores-per-l3",
            )
        })?;
        let (mut remaining, mut teams) = (items.div_ceil(items_per_thread) as usize, Vec::new());
        while remaining > 0 {
            let team = Team::new(groups.get(teams.len()).unwrap_or(&largest), remaining);
            remaining -= team.threads;
            teams.push(team);
        }
        let cores = teams.iter().flat_map(Team::cores).count() + IO_CORES;
        Ok(Self {
            items,
            items_per_thread,
            pipelines,
            drive_bytes: ITEM_BYTES * stored_sectors(items as usize) as u64 * u64::from(pipelines),
            fits: teams.len() <= groups.len() && cores <= machine.cores().count(),
            teams,
        })
    }
}
