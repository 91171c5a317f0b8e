//! A plan as JSON, and as YAML to append to a config.

use serde::Serialize;
use tutti::{ByteSize, CpuList};
use tutti_cli_common::batch_plan::{BatchPlan, IO_CORES, SealerThreads, Team};

use crate::machine::topology::{Core, Topology};
use crate::output::plural;

/// The counts describe a batch's workers and coordinators or, without `--batch`, the I/O threads.
#[derive(Serialize)]
pub(super) struct Report {
    pub(super) threads: usize,
    pub(super) l3_groups: usize,
    pub(super) cores: usize,
    pub(super) fits: bool,
    pub(super) placement: Option<Placement>,
    pub(super) batch: Option<BatchPlan>,
    pub(super) teams: Vec<Team>,
    pub(super) sealer: Option<SealerThreads>,
    pub(super) machine: Topology,
}

#[derive(Serialize)]
pub(super) struct Placement {
    pub(super) io_threads: Vec<Core>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) gpu_thread: Option<Core>,
}

fn cpus<'a>(cores: impl IntoIterator<Item = &'a Core>) -> CpuList {
    cores.into_iter().flat_map(Core::iter).collect()
}

impl Report {
    /// Renders the placement as YAML and the rest as comments. It starts with a newline, in case
    /// the config that it is appended to does not end with one.
    pub(super) fn yaml(&self) -> String {
        let mut lines = vec![String::new(), format!("# {}", self.machine.summary())];
        for node in self.machine.nodes() {
            let groups = self.machine.l3_groups.iter().filter(|group| group.node == node);
            let cpus = cpus(groups.flat_map(|group| &group.cores));
            lines.push(format!("#   node {node}: CPUs {cpus}"));
        }
        if let Some(batch) = &self.batch {
            lines.extend(self.describe(batch));
        }
        let line = |key: &str, core: &Core| {
            let mut groups = self.machine.l3_groups.iter().enumerate();
            let found = groups.find(|(_, group)| group.cores.contains(core));
            let note = found.map(|(index, group)| format!("node {}, L3 group {index}", group.node));
            format!("{:27} # {}", format!("  {key} \"{core}\""), note.unwrap_or_default())
        };
        match &self.placement {
            None => lines.push("# It does not fit, so there is no placement.".into()),
            Some(Placement { io_threads, gpu_thread }) => {
                lines.extend(["placement:".into(), "  io_threads:".into()]);
                lines.extend(io_threads.iter().map(|core| line("  -", core)));
                lines.extend(gpu_thread.iter().map(|core| line("gpu_thread:", core)));
            }
        }
        lines.join("\n") + "\n"
    }

    fn describe(&self, batch: &BatchPlan) -> impl Iterator<Item = String> {
        let summary = [
            format!(
                "# A batch of {}: {} in {}, on {} with coordinators, and {IO_CORES} more for I/O",
                batch.items,
                plural(self.threads, "worker thread"),
                plural(self.l3_groups, "L3 group"),
                plural(self.cores, "core"),
            ),
            format!(
                "#   drive space: {} for {}",
                ByteSize(batch.drive_bytes),
                plural(batch.pipelines as usize, "pipeline")
            ),
        ];
        let slower = self.sealer.as_ref().filter(|_| !self.fits);
        let fallback = slower.map(|SealerThreads { threads, sectors_per_thread, teams }| {
            format!(
                "# On this machine tutti-seal runs {} of {}{}",
                plural(*threads, "worker"),
                plural(*sectors_per_thread, "sector"),
                if teams.is_empty() { ", on any CPU" } else { "" }
            )
        });
        let teams = slower.map_or(&self.teams, |sealer| &sealer.teams);
        summary.into_iter().chain(fallback).chain(teams.iter().map(|team| {
            let Team { coordinator, workers, threads } = team;
            let threads = plural(*threads, "worker");
            format!("#   coordinator on CPUs {coordinator}; {threads} on CPUs {}", cpus(workers))
        }))
    }

    /// If the plan does not fit the machine, the reason and the remedy.
    pub(super) fn shortfall(&self) -> Option<String> {
        let (needed, flag) = match self.batch {
            _ if self.fits => return None,
            None => (plural(self.cores, "core"), "--io-threads"),
            Some(_) => {
                let groups = plural(self.l3_groups, "L3 group");
                (format!("{} cores in {groups} and {IO_CORES} more", self.cores), "--batch")
            }
        };
        Some(format!("it needs {needed}, and there are {}; lower {flag}", self.machine.summary()))
    }
}
