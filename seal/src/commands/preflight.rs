//! Checks memory, descriptors, space and speed, so that a run fails in seconds and not in hours.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tutti::{ByteSize, Code, Error, Result};
use tutti_cli_common::memory::check_available;
use tutti_cli_common::output::plural;

use crate::estimate::{DriveRates, Estimate};
use crate::graph_cache::GraphCache;
use crate::layers::{Area, Storage};
use crate::pc2::{self, Pc2};
use crate::pipeline::Task;
use crate::progress::{Progress, roughly};

/// A pre-commit must reach the chain within a day and 900 epochs of its ticket.
const TICKET_LIFETIME: Duration = Duration::from_mins(24 * 60 + 900 / 2);
/// For the runtime's queues and drives, and for the GPU's driver.
const OTHER_DESCRIPTORS: usize = 256;

pub(super) struct Preflight<'a, 'b> {
    pub(super) storage: &'b Storage<'a>,
    pub(super) graph: &'b GraphCache,
    pub(super) pc2: &'b Pc2<'b>,
    pub(super) progress: &'b Progress,
}

impl<'a> Preflight<'a, '_> {
    /// Opens the first areas, and returns how many pipelines there is room for.
    pub(super) fn check(
        &self,
        tasks: &mut [Task<'a>],
        pipelines: usize,
        allow_slow: bool,
    ) -> Result<usize> {
        self.check_memory(tasks)?;
        self.raise_descriptor_limit(tasks)?;
        tasks[0].area = Some(self.storage.area(tasks[0].batch)?);
        self.check_space(tasks)?;
        let pipelines = if pipelines > 1 && self.reserve_second_area(tasks)? { 2 } else { 1 };
        self.progress.say("plan", &self.describe(tasks, pipelines));
        self.check_speed(tasks, pipelines, allow_slow).map(|()| pipelines)
    }

    fn check_memory(&self, tasks: &[Task<'_>]) -> Result<()> {
        let needs = |task: &Task<'_>| {
            task.pc1.schedule.memory_bytes() + pc2::memory_bytes(self.pc2.proof, &task.batch.layout)
        };
        check_available(tasks.iter().map(needs).max().unwrap_or(0), "sealing", "lower --cache")
    }

    fn raise_descriptor_limit(&self, tasks: &[Task<'_>]) -> Result<()> {
        let sectors = tasks.iter().map(|task| task.wanted.len()).max().unwrap_or(0);
        let needed = (sectors * self.pc2.output.files.descriptors() + OTHER_DESCRIPTORS) as u64;
        let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
        let is_enough = |limit: Option<u64>| limit.is_none_or(|limit| limit >= needed);
        let raise = || setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).is_ok();
        if is_enough(maximum) && (raise() || is_enough(current)) {
            return Ok(());
        }
        Err(Code::ResourceExhausted.error(format!(
            "PC2 keeps up to {needed} files open, which is over the limit; raise `ulimit -Hn`, or \
             lower --batch"
        )))
    }

    /// The layers' space has been reserved by now, so it is not among what is free.
    fn check_space(&self, tasks: &[Task<'_>]) -> Result<()> {
        let sectors: usize = tasks.iter().map(|task| task.wanted.len()).sum();
        let bytes = sectors as u64 * self.pc2.output.files.bytes();
        check_space((&self.pc2.output.root, bytes), self.graph.missing_bytes())
    }

    /// Says whether two batches fit, with room left for their output.
    fn reserve_second_area(&self, tasks: &mut [Task<'a>]) -> Result<bool> {
        let [first, second, ..] = tasks else { return Ok(false) };
        let mut fits = self.storage.may_hold_two();
        if self.storage.keeps_apart(first.batch, second.batch) {
            let opened = self.storage.area(second.batch).map(|area| second.area = Some(area));
            fits = match opened.and_then(|()| self.check_space(tasks)) {
                Err(error) if error.code() == Code::ResourceExhausted => false,
                checked => checked.map(|()| true)?,
            };
        }
        if !fits {
            tasks[1].area = None;
            self.progress.say(
                "warning",
                "there is room for one batch's layers only, so PC1 will wait for PC2",
            );
        }
        Ok(fits)
    }

    fn describe(&self, tasks: &[Task<'_>], pipelines: usize) -> String {
        let (first, sectors) = (&tasks[0], tasks.iter().map(|task| task.wanted.len()).sum());
        let (threads, labeller) = (&first.pc1.threads, &first.pc1.labeller);
        format!(
            "{} of {}, in batches of {} on {}\n  PC1: {} of {} each, on {} with {}\n  PC2: on {}",
            plural(sectors, "sector"),
            self.pc2.proof,
            first.batch.layout.sectors,
            plural(pipelines, "pipeline"),
            plural(threads.threads, "worker"),
            plural(threads.sectors_per_thread, "sector"),
            labeller.engine(),
            plural(labeller.lanes(), "lane"),
            self.pc2.poseidon.gpu_name().unwrap_or("the CPU"),
        )
    }

    fn check_speed(&self, tasks: &[Task<'_>], pipelines: usize, allow_slow: bool) -> Result<()> {
        let mut areas = tasks.iter().filter_map(|task| task.area.as_ref());
        let unfinished = areas.find(|area| area.whole_layers() < area.layout.layers);
        let rates = unfinished.map(DriveRates::measure).transpose()?;
        let mut estimate = Estimate::default();
        for task in tasks {
            let done = (task.area.as_ref().map_or(0, Area::whole_layers), task.wanted.len());
            estimate.add(&task.pc1, &self.graph.graph, rates.as_ref(), done);
        }
        estimate.measure_pc2(self.pc2)?;
        self.progress.say("time", &estimate.describe(rates.as_ref(), pipelines));
        if estimate.total(pipelines) > TICKET_LIFETIME && !allow_slow {
            return Err(Code::ResourceExhausted.error(format!(
                "this would take at least {}, and a ticket lasts for {}; use faster drives or a \
                 GPU, seal fewer sectors, or pass --allow-slow",
                roughly(estimate.total(pipelines)),
                roughly(TICKET_LIFETIME)
            )));
        }
        Ok(())
    }
}

/// Fails unless the sectors and the graph fit. Each is a directory and the bytes that it needs.
pub(super) fn check_space(sectors: (&Path, u64), graph: Option<(&Path, u64)>) -> Result<()> {
    let needs = [
        Some((sectors, "the sectors", "seal fewer, or choose another --out or --scratch")),
        graph.map(|graph| (graph, "the graph", "choose another --graph-cache")),
    ];
    let mut promised = BTreeMap::new();
    for ((path, bytes), user, remedy) in needs.into_iter().flatten() {
        let (device, free) = free_space(path)?;
        let promised: &mut u64 = promised.entry(device).or_default();
        let left = free.saturating_sub(*promised);
        if bytes > left {
            let (path, bytes, left) = (path.display(), ByteSize(bytes), ByteSize(left));
            return Err(Code::ResourceExhausted.error(format!(
                "{path} needs {bytes} for {user}, and has {left} to spare; free some, or {remedy}"
            )));
        }
        *promised += bytes;
    }
    Ok(())
}

/// The filesystem of `path`, which need not exist yet, and the bytes that this user can still take there.
fn free_space(path: &Path) -> Result<(u64, u64)> {
    let read = || {
        let absolute = std::path::absolute(path)?;
        let path = absolute.ancestors().find(|it| it.exists()).unwrap_or(path);
        let space = rustix::fs::statvfs(path)?;
        // A filesystem with no fixed size, such as ramfs, reports none at all.
        let free = if space.f_blocks == 0 { u64::MAX } else { space.f_bavail * space.f_frsize };
        Ok((path.metadata()?.dev(), free))
    };
    read().map_err(|error| Error::io(format_args!("cannot measure {}", path.display()), &error))
}
