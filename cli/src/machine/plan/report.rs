//! A plan as JSON, and as YAML to append to a config.

use serde::Serialize;
use tutti::{ByteSize, CpuList};

use super::batch::{Batch, IO_CORES, Team};
use crate::machine::topology::{Core, Topology, count};

/// The counts are those of a batch's workers and coordinators or, with no batch, of I/O threads.
#[derive(Serialize)]
pub(super) struct Report {
    pub(super) threads: usize,
    pub(super) l3_groups: usize,
    pub(super) cores: usize,
    pub(super) fits: bool,
    pub(super) placement: Option<Placement>,
    pub(super) batch: Option<Batch>,
    pub(super) teams: Vec<Team>,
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
    /// Everything but the placement is a comment. The first line is empty, in case the config's
    /// last line has no end.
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
            let place = groups.find(|(_, group)| group.cores.contains(core));
            let place =
                place.map(|(index, group)| format!("node {}, L3 group {index}", group.node));
            format!("{:27} # {}", format!("  {key} \"{core}\""), place.unwrap_or_default())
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

    fn describe(&self, batch: &Batch) -> impl Iterator<Item = String> {
        let summary = [
            format!(
                "# A batch of {}: {} in {}, on {} with coordinators, and {IO_CORES} more for I/O",
                batch.items,
                count(self.threads, "worker thread"),
                count(self.l3_groups, "L3 group"),
                count(self.cores, "core"),
            ),
            format!(
                "#   drive space: {} for {}",
                ByteSize(batch.drive_bytes),
                count(batch.pipelines as usize, "pipeline")
            ),
        ];
        summary.into_iter().chain(self.teams.iter().map(|team| {
            let Team { coordinator, workers, threads } = team;
            let threads = count(*threads, "worker");
            format!("#   coordinator on CPUs {coordinator}; {threads} on CPUs {}", cpus(workers))
        }))
    }

    /// Why it does not fit, and the remedy.
    pub(super) fn shortfall(&self) -> Option<String> {
        let (needed, flag) = match self.batch {
            _ if self.fits => return None,
            None => (count(self.cores, "core"), "--io-threads"),
            Some(_) => {
                let groups = count(self.l3_groups, "L3 group");
                (format!("{} cores in {groups} and {IO_CORES} more", self.cores), "--batch")
            }
        };
        Some(format!("it needs {needed}, and there are {}; lower {flag}", self.machine.summary()))
    }
}
