//! `plugins` and `check`, which touch no hardware.

use std::path::PathBuf;

use tutti::Spec;

use crate::failure::Outcome;
use crate::output::{Format, remark, table};
use crate::paths;

#[derive(clap::Args)]
pub(crate) struct Plugins {
    /// Search as this config would, starting with its `plugins.dirs`
    #[arg(short, long, value_parser = paths::file())]
    config: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

impl Plugins {
    pub(crate) fn run(self) -> Outcome {
        let report = self.config.map_or_else(|| Ok(Spec::new()), Spec::from_file)?.plugins();
        report.refused.iter().for_each(|file| remark("warning", &file.to_string()));
        report.conflicts.iter().for_each(|conflict| remark("warning", conflict));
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

#[derive(clap::Args)]
pub(crate) struct Check {
    /// The YAML config
    #[arg(value_name = "CONFIG", required_unless_present = "config", conflicts_with = "config", value_parser = paths::file())]
    path: Option<PathBuf>,
    /// The same, spelt as for the other commands
    #[arg(short, long, value_parser = paths::file())]
    config: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

impl Check {
    pub(crate) fn run(self) -> Outcome {
        let spec = Spec::from_file(self.path.or(self.config).unwrap_or_default())?.validate()?;
        spec.notes().iter().for_each(|note| remark("note", note));
        Ok(self.format.print(&spec, || spec.to_string())?)
    }
}
