//! `tutti store rebuild`: puts drives that have returned or been replaced back to use.

use std::time::Instant;

use serde::Serialize;
use tutti::{ByteSize, Code, Findings, Maintenance};
use tutti_store::DriveStatus;

use super::open::WritableStoreArgs;
use crate::commands::maintenance::{ReplaceArgs, list_findings};
use crate::failure::{CommandResult, Failure};
use crate::interrupt;
use crate::output::{Format, byte_progress, table};

#[derive(clap::Args)]
pub(crate) struct Rebuild {
    #[command(flatten)]
    store: WritableStoreArgs,
    #[command(flatten)]
    replace: ReplaceArgs,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Report<'a> {
    name: &'a str,
    healthy: bool,
    bytes_done: u64,
    bytes_repaired: u64,
    seconds: f64,
    failed_objects: Findings,
    drives: Vec<DriveStatus>,
}

impl Rebuild {
    pub(crate) fn run(self) -> CommandResult {
        let (open, task) = (self.store.open()?, self.replace.task()?);
        interrupt::defer()?;
        let (bar, start) = (byte_progress(Some(0)), Instant::now());
        let on_step =
            |so_far: &tutti::Progress| interrupt::step(&bar, so_far.bytes_done, so_far.bytes_total);
        let progress = open.store.maintain(&task, on_step)?;
        let seconds = start.elapsed().as_secs_f64();
        drop(bar);
        let status = open.finish()?;
        let report = Report {
            name: &open.name,
            healthy: status.healthy && progress.failed_objects.count == 0,
            bytes_done: progress.bytes_done,
            bytes_repaired: progress.bytes_repaired,
            seconds,
            failed_objects: progress.failed_objects,
            drives: status.drives,
        };
        self.format.print(&report, || report.text())?;
        interrupt::check()?;
        match (&task, report.healthy) {
            (_, true) => Ok(()),
            (Maintenance::Replace(paths), _) if open.is_live() => {
                // Processes keep the independent drives that they started with. Only those have `keys`.
                let waits = |drive: &&DriveStatus| {
                    let is_replaced = paths.iter().any(|path| *path == drive.name);
                    is_replaced && drive.problem.is_some() && drive.keys.is_some()
                };
                let Some(DriveStatus { name, .. }) = report.drives.iter().find(waits) else {
                    return Err(Failure::Reported);
                };
                Err(Failure::Error(Code::NotReady.error(format!(
                    "{name} is accepted, but the running processes started without it; restart them \
                     one at a time, and it joins"
                ))))
            }
            _ => Err(Failure::Reported),
        }
    }
}

impl Report<'_> {
    fn text(&self) -> String {
        let rows = self.drives.iter().map(|drive| {
            vec![format!("  {}", drive.name), drive.problem.as_deref().unwrap_or("ok").into()]
        });
        format!(
            "{}: {}; repaired {} in {:.1} s\n{}{}",
            self.name,
            if self.healthy { "healthy" } else { "degraded" },
            ByteSize(self.bytes_repaired),
            self.seconds,
            table(&rows.collect::<Vec<_>>(), &[]),
            list_findings(&self.failed_objects)
        )
    }
}
