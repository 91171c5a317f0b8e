//! `tutti store verify`: reads and checks every value.

use std::time::Instant;

use serde::Serialize;
use tutti::ByteSize;
use tutti_store::Verification;

use super::open::WritableStoreArgs;
use crate::failure::{CommandResult, Failure};
use crate::interrupt;
use crate::output::{Format, byte_progress, escape, plural};

#[derive(clap::Args)]
pub(crate) struct Verify {
    #[command(flatten)]
    store: WritableStoreArgs,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Report<'a> {
    name: &'a str,
    clean: bool,
    seconds: f64,
    #[serde(flatten)]
    found: Verification,
}

impl Verify {
    pub(crate) fn run(self) -> CommandResult {
        let open = self.store.open()?;
        interrupt::defer()?;
        let (bar, start) = (byte_progress(Some(open.status.bytes)), Instant::now());
        let found = open
            .store
            .verify(|so_far| interrupt::step(&bar, so_far.bytes_done, so_far.bytes_total))?;
        let seconds = start.elapsed().as_secs_f64();
        drop(bar);
        open.store.close()?;
        let report = Report { name: &open.name, clean: found.is_clean(), seconds, found };
        self.format.print(&report, || report.text())?;
        interrupt::check()?;
        if report.clean { Ok(()) } else { Err(Failure::Reported) }
    }
}

impl Report<'_> {
    fn text(&self) -> String {
        let Verification { keys, bytes_done, damaged, unreadable, finished, .. } = self.found;
        let verdict = match (self.clean, finished) {
            (true, _) => "clean",
            (false, true) => "not clean",
            (false, false) => "stopped early",
        };
        let (values, size) = (plural(keys as usize, "value"), ByteSize(bytes_done));
        let mut text = format!(
            "{}: {verdict}; checked {values} ({size}) in {:.1} s; damaged and dropped: {damaged}, \
             unreadable: {unreadable}\n",
            self.name, self.seconds
        );
        for problem in &self.found.unchecked_drives {
            text += &format!("  not checked: {}\n", escape(problem));
        }
        text
    }
}
