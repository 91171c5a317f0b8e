//! `tutti plugins`: lists the plugins that load, without touching any hardware.

use std::path::PathBuf;

use tutti::Spec;

use crate::args;
use crate::failure::CommandResult;
use crate::output::{Format, log, table};

#[derive(clap::Args)]
pub(crate) struct Plugins {
    /// Search this config's `plugins.dirs` first
    #[arg(short, long, value_parser = args::file())]
    config: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

impl Plugins {
    pub(crate) fn run(self) -> CommandResult {
        let report = self.config.map_or_else(|| Ok(Spec::new()), Spec::from_file)?.plugins();
        report.refused.iter().for_each(|file| log("warning", &file.to_string()));
        report.conflicts.iter().for_each(|conflict| log("warning", conflict));
        Ok(self.format.print(&report.loaded, || {
            let heading = ["NAME", "VERSION", "SDK", "CONTRACTS", "ORIGIN"].map(String::from);
            let mut rows = vec![heading.to_vec()];
            rows.extend(report.loaded.iter().cloned().map(|plugin| {
                let contracts = plugin.contracts.join(",");
                vec![plugin.name, plugin.version, plugin.sdk_version, contracts, plugin.origin]
            }));
            table(&rows, &[])
        })?)
    }
}
