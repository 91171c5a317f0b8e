//! Fits batch pipelines to a machine, by the rules of Curio's batch sealer.
//!
//! Worker threads share their inputs through the L3 cache, so each L3 group in use gives one core
//! to a coordinator and the others to workers. All pipelines share the same workers, so more
//! pipelines need more drive space but no more cores.

use std::cmp::Reverse;

use serde::Serialize;
use tutti::{Code, Result};

use crate::machine::topology::{Core, L3Group, Topology};

/// How many extra cores do I/O for the workers.
pub(super) const IO_CORES: usize = 4;
/// An item has 11 layers of 32 GiB on the drives.
const ITEM_BYTES: u64 = 11 * (32 << 30);

#[derive(Serialize)]
pub(super) struct BatchPlan {
    pub(super) items: u32,
    pub(super) items_per_thread: u32,
    pub(super) pipelines: u32,
    pub(super) drive_bytes: u64,
    /// If the machine has too few L3 groups, the extra teams are copies of the largest.
    #[serde(skip)]
    pub(super) teams: Vec<Team>,
    #[serde(skip)]
    pub(super) fits: bool,
}

/// The coordinator and the workers that share one L3 group.
#[derive(Serialize)]
pub(super) struct Team {
    pub(super) coordinator: Core,
    pub(super) workers: Vec<Core>,
    pub(super) threads: usize,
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

    pub(super) fn cores(&self) -> impl Iterator<Item = &Core> {
        std::iter::once(&self.coordinator).chain(&self.workers)
    }
}

impl BatchPlan {
    pub(super) fn plan(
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
            drive_bytes: ITEM_BYTES * u64::from(items) * u64::from(pipelines),
            fits: teams.len() <= groups.len() && cores <= machine.cores().count(),
            teams,
        })
    }
}
