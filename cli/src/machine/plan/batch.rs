//! Fits batch pipelines to a machine, by the rules of Curio's batch sealer.
//!
//! Worker threads share their inputs through the L3 cache, so each L3 group in use gives one core
//! to a coordinator and the others to workers. Pipelines take turns on the same workers, and so
//! multiply only the drive space.

use std::cmp::Reverse;

use serde::Serialize;
use tutti::{Code, Result};

use crate::machine::topology::{Core, Group, Topology};

/// The cores that read and write for the workers.
pub(super) const IO_CORES: usize = 4;
/// An item has 11 layers of 32 GiB on the drives.
const ITEM_BYTES: u64 = 11 * (32 << 30);

#[derive(Serialize)]
pub(super) struct Batch {
    pub(super) items: u32,
    pub(super) items_per_thread: u32,
    pub(super) pipelines: u32,
    pub(super) drive_bytes: u64,
    /// If the machine is too small, those that it lacks are copies of its largest.
    #[serde(skip)]
    pub(super) teams: Vec<Team>,
    #[serde(skip)]
    pub(super) fits: bool,
}

/// The work of one L3 group.
#[derive(Serialize)]
pub(super) struct Team {
    pub(super) coordinator: Core,
    pub(super) workers: Vec<Core>,
    pub(super) threads: usize,
}

impl Team {
    /// Takes as few of a group's last cores as run `threads`, or all of them.
    fn form(group: &Group, threads: usize) -> Self {
        let (mut free, mut room) = (group.cores.len(), 0);
        while room < threads && free > 1 {
            free -= 1;
            room += group.cores[free].iter().count();
        }
        let (coordinator, workers) = (group.cores[free - 1].clone(), group.cores[free..].into());
        Self { coordinator, workers, threads: threads.min(room) }
    }

    pub(super) fn cores(&self) -> impl Iterator<Item = &Core> {
        std::iter::once(&self.coordinator).chain(&self.workers)
    }
}

impl Batch {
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
        groups.sort_by_cached_key(|group| Reverse(Team::form(group, usize::MAX).threads));
        let largest = *groups.first().ok_or_else(|| {
            Code::Unsupported.error(
                "no L3 group has cores for both a coordinator and a worker; describe a larger \
                 machine with --cores and --cores-per-l3",
            )
        })?;
        let (mut left, mut teams) = (items.div_ceil(items_per_thread) as usize, Vec::new());
        while left > 0 {
            let team = Team::form(groups.get(teams.len()).unwrap_or(&largest), left);
            left -= team.threads;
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
