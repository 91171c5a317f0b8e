//! `status`, `scrub` and `rebuild`, for any backend that declares them.

use std::ops::ControlFlow;
use std::time::Instant;

use serde::Serialize;
use tutti::{
    BackendInfo, ByteSize, Capability, Code, Findings, Health, Maintenance, Result, StorageRuntime,
};

use crate::failure::{Failure, Outcome};
use crate::interrupt;
use crate::objects::{Config, backend_of};
use crate::output::{Format, byte_progress, escape, table};
use crate::paths::{self, Drives};

#[derive(clap::Args)]
pub(crate) struct Backends {
    #[command(flatten)]
    config: Config,
    /// Only the backend with this scheme [default: all that can do it]
    #[arg(long)]
    scheme: Option<String>,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Args)]
pub(crate) struct Rebuild {
    #[command(flatten)]
    backends: Backends,
    /// Take this empty directory in place of the drive that was there; may be repeated
    #[arg(long, value_name = "DIR", value_parser = paths::drives())]
    replace: Vec<Drives>,
}

#[derive(Serialize)]
struct Status<'a> {
    backend: &'a str,
    healthy: bool,
    #[serde(flatten)]
    health: Health,
}

#[derive(Serialize)]
struct Run<'a> {
    backend: &'a str,
    bytes_done: u64,
    bytes_repaired: u64,
    seconds: f64,
    failed_objects: Findings,
}

impl Backends {
    fn choose<'a>(
        &self,
        runtime: &'a StorageRuntime,
        needs: Capability,
    ) -> Result<Vec<&'a BackendInfo>> {
        let mut chosen = match &self.scheme {
            Some(scheme) => vec![backend_of(runtime, &format!("{scheme}://"))?],
            None => runtime.backends().collect(),
        };
        let ids: Vec<_> = chosen.iter().map(|backend| format!("`{}`", backend.id)).collect();
        chosen.retain(|backend| backend.supports(needs));
        if chosen.is_empty() {
            return Err(Code::Unsupported.error(format!(
                "no redundancy is kept by {}; this command is for contracts such as `erasure-nvme`",
                ids.join(" or ")
            )));
        }
        Ok(chosen)
    }

    pub(crate) fn status(self) -> Outcome {
        let runtime = self.config.start()?;
        let mut all = Vec::new();
        for backend in self.choose(&runtime, Capability::HEALTH)? {
            let health = runtime.health(&backend.scheme)?;
            all.push(Status { backend: &backend.id, healthy: health.is_healthy(), health });
        }
        self.format.print(&all, || all.iter().map(Status::text).collect())?;
        if all.iter().all(|status| status.healthy) { Ok(()) } else { Err(Failure::Reported) }
    }

    pub(crate) fn scrub(self) -> Outcome {
        let runtime = self.config.start()?;
        self.maintain(&runtime, &self.choose(&runtime, Capability::SCRUB)?, &Maintenance::Scrub)
    }

    fn maintain(
        &self,
        runtime: &StorageRuntime,
        backends: &[&BackendInfo],
        task: &Maintenance,
    ) -> Outcome {
        interrupt::defer()?;
        let mut runs = Vec::new();
        for backend in backends {
            let (bar, start) = (byte_progress(Some(0)), Instant::now());
            let progress = runtime.maintain(&backend.scheme, task, |progress| {
                bar.set_length(progress.bytes_total);
                bar.set_position(progress.bytes_done);
                interrupt::check().map_or(ControlFlow::Break(()), ControlFlow::Continue)
            })?;
            runs.push(Run {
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
        self.format.print(&runs, || runs.iter().map(Run::text).collect())?;
        interrupt::check()?;
        if runs.iter().any(|run| run.failed_objects.count > 0) {
            return Err(Failure::Reported);
        }
        // A drive that is away could be neither checked nor given anything.
        for backend in backends.iter().filter(|backend| backend.supports(Capability::HEALTH)) {
            for drive in runtime.health(&backend.scheme)?.drives {
                if let Some(problem) = drive.problem {
                    let fault =
                        format!("`{}` is still degraded: {} {problem}", backend.id, drive.name);
                    return Err(Code::NotReady.error(fault).into());
                }
            }
        }
        Ok(())
    }
}

impl Rebuild {
    pub(crate) fn run(self) -> Outcome {
        let runtime = self.backends.config.start()?;
        let backends = self.backends.choose(&runtime, Capability::REBUILD)?;
        let task = match paths::flatten(&self.replace) {
            paths if paths.is_empty() => Maintenance::Rebuild,
            paths if backends.len() == 1 => Maintenance::Replace(paths),
            _ => {
                let cause =
                    "several backends can be rebuilt; say with --scheme which has the drive";
                return Err(Failure::Usage(cause.into()));
            }
        };
        self.backends.maintain(&runtime, &backends, &task)
    }
}

impl Status<'_> {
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
            findings(failed_objects)
        )
    }
}

impl Run<'_> {
    fn text(&self) -> String {
        format!(
            "{}: went through {} in {:.1} s, and repaired {}; failed objects: {}\n{}",
            escape(self.backend),
            ByteSize(self.bytes_done),
            self.seconds,
            ByteSize(self.bytes_repaired),
            self.failed_objects.count,
            findings(&self.failed_objects)
        )
    }
}

fn findings(findings: &Findings) -> String {
    let untold = findings.count.saturating_sub(findings.messages.len() as u64);
    let rest = (untold > 0).then(|| format!("and {untold} more"));
    findings.messages.iter().chain(&rest).map(|line| format!("  {}\n", escape(line))).collect()
}
