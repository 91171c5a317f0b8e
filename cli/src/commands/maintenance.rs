//! `tutti status`, `tutti scrub` and `tutti rebuild`, for backends that keep redundancy.

use std::path::PathBuf;
use std::time::Instant;

use serde::Serialize;
use tutti::{
    BackendInfo, ByteSize, Capability, Code, Findings, Health, Maintenance, Progress, Result,
    StorageRuntime,
};
use tutti_store::maintain_in_owner;

use crate::args::{self, ConfigArgs, DirectoryList};
use crate::failure::{CommandResult, Failure, cannot_read};
use crate::interrupt;
use crate::output::{Format, byte_progress, escape, table};
use crate::runtime::backend_of;

#[derive(clap::Args)]
pub(crate) struct MaintenanceArgs {
    #[command(flatten)]
    config: ConfigArgs,
    /// Use only the backend with this scheme [default: all that support the command]
    #[arg(long)]
    scheme: Option<String>,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Args)]
pub(crate) struct Rebuild {
    #[command(flatten)]
    args: MaintenanceArgs,
    #[command(flatten)]
    replace: ReplaceArgs,
}

#[derive(clap::Args)]
pub(super) struct ReplaceArgs {
    /// Rebuild onto this empty directory, which replaces the drive at its path; may be repeated
    #[arg(long, value_name = "DIR", value_parser = args::directories())]
    replace: Vec<DirectoryList>,
}

#[derive(Serialize)]
struct HealthReport<'a> {
    backend: &'a str,
    healthy: bool,
    #[serde(flatten)]
    health: Health,
}

#[derive(Serialize)]
struct TaskReport<'a> {
    backend: &'a str,
    bytes_done: u64,
    bytes_repaired: u64,
    seconds: f64,
    failed_objects: Findings,
}

impl MaintenanceArgs {
    fn select<'a>(
        &self,
        runtime: &'a StorageRuntime,
        capability: Capability,
    ) -> Result<Vec<&'a BackendInfo>> {
        let mut selected = match &self.scheme {
            Some(scheme) => vec![backend_of(runtime, &format!("{scheme}://"))?],
            None => runtime.backends().collect(),
        };
        let ids: Vec<_> = selected.iter().map(|backend| format!("`{}`", backend.id)).collect();
        selected.retain(|backend| backend.supports(capability));
        if selected.is_empty() {
            return Err(Code::Unsupported.error(format!(
                "no redundancy is kept by {}; this command is for contracts such as `erasure-nvme`",
                ids.join(" or ")
            )));
        }
        Ok(selected)
    }

    pub(crate) fn status(self) -> CommandResult {
        let runtime = self.config.start()?;
        let mut reports = Vec::new();
        for backend in self.select(&runtime, Capability::HEALTH)? {
            let health = runtime.health(&backend.scheme)?;
            let healthy = health.is_healthy();
            reports.push(HealthReport { backend: &backend.id, healthy, health });
        }
        self.format.print(&reports, || reports.iter().map(HealthReport::text).collect())?;
        if reports.iter().all(|status| status.healthy) { Ok(()) } else { Err(Failure::Reported) }
    }

    pub(crate) fn scrub(self) -> CommandResult {
        self.maintain(Capability::SCRUB, &Maintenance::Scrub)
    }

    /// Runs `task` on each selected backend that has `capability`.
    fn maintain(&self, capability: Capability, task: &Maintenance) -> CommandResult {
        let runtime = self.config.start()?;
        let backends = self.select(&runtime, capability)?;
        if matches!(task, Maintenance::Replace(_)) && backends.len() > 1 {
            let cause = "several backends can be rebuilt; say with --scheme which has the drive";
            return Err(Failure::Usage(cause.into()));
        }
        interrupt::defer()?;
        let mut reports = Vec::new();
        for backend in &backends {
            let start = Instant::now();
            let progress = run_task(&runtime, backend, task)?;
            reports.push(TaskReport {
                backend: &backend.id,
                bytes_done: progress.bytes_done,
                bytes_repaired: progress.bytes_repaired,
                seconds: start.elapsed().as_secs_f64(),
                failed_objects: progress.failed_objects,
            });
            if !progress.finished {
                break;
            }
        }
        self.format.print(&reports, || reports.iter().map(TaskReport::text).collect())?;
        interrupt::check()?;
        if reports.iter().any(|run| run.failed_objects.count > 0) {
            return Err(Failure::Reported);
        }
        // A missing drive was neither checked nor repaired, so the command must not report success.
        for backend in backends.iter().filter(|backend| backend.supports(Capability::HEALTH)) {
            for drive in runtime.health(&backend.scheme)?.drives {
                if let Some(problem) = drive.problem {
                    let cause =
                        format!("`{}` is still degraded: {} {problem}", backend.id, drive.name);
                    return Err(Code::NotReady.error(cause).into());
                }
            }
        }
        Ok(())
    }
}

/// If a store on the backend is open, its owner runs the task, as no other process can write its objects.
fn run_task(
    runtime: &StorageRuntime,
    backend: &BackendInfo,
    task: &Maintenance,
) -> Result<Progress> {
    let statistics = runtime.statistics()?.into_iter().filter(|one| one.backend == backend.id);
    let directories: Vec<_> =
        statistics.flat_map(|one| one.drives).map(|drive| drive.path).collect();
    let bar = byte_progress(Some(0));
    let on_step = |so_far: &Progress| interrupt::step(&bar, so_far.bytes_done, so_far.bytes_total);
    maintain_in_owner(&directories, task, on_step)
        .unwrap_or_else(|| runtime.maintain(&backend.scheme, task, on_step))
}

impl Rebuild {
    pub(crate) fn run(self) -> CommandResult {
        self.args.maintain(Capability::REBUILD, &self.replace.task()?)
    }
}

impl ReplaceArgs {
    /// The paths are made absolute, as a process with another working directory may run the task.
    pub(super) fn task(&self) -> Result<Maintenance> {
        let absolute =
            |path: PathBuf| std::path::absolute(&path).map_err(|error| cannot_read(&path, error));
        let paths = args::flatten(&self.replace).into_iter().map(absolute);
        let paths = paths.collect::<Result<Vec<_>>>()?;
        Ok(if paths.is_empty() { Maintenance::Rebuild } else { Maintenance::Replace(paths) })
    }
}

impl HealthReport<'_> {
    fn text(&self) -> String {
        let Health { drives, objects, degraded_objects, failed_objects, .. } = &self.health;
        let rows = drives.iter().map(|drive| {
            vec![format!("  {}", drive.name), drive.problem.as_deref().unwrap_or("ok").into()]
        });
        format!(
            "{}: {}; objects: {objects}, degraded: {degraded_objects}, failed: {}\n{}{}",
            escape(self.backend),
            if self.healthy { "healthy" } else { "degraded" },
            failed_objects.count,
            table(&rows.collect::<Vec<_>>(), &[]),
            list_findings(failed_objects)
        )
    }
}

impl TaskReport<'_> {
    fn text(&self) -> String {
        format!(
            "{}: went through {} in {:.1} s, and repaired {}; failed objects: {}\n{}",
            escape(self.backend),
            ByteSize(self.bytes_done),
            self.seconds,
            ByteSize(self.bytes_repaired),
            self.failed_objects.count,
            list_findings(&self.failed_objects)
        )
    }
}

pub(super) fn list_findings(findings: &Findings) -> String {
    let omitted = findings.count.saturating_sub(findings.messages.len() as u64);
    let rest = (omitted > 0).then(|| format!("and {omitted} more"));
    findings.messages.iter().chain(&rest).map(|line| format!("  {}\n", escape(line))).collect()
}
