//! `tutti check`: validates a config without touching any hardware.

use std::path::PathBuf;

use tutti::Spec;

use crate::args;
use crate::failure::CommandResult;
use crate::output::{Format, log};

#[derive(clap::Args)]
pub(crate) struct Check {
    /// The YAML config
    #[arg(value_name = "CONFIG", required_unless_present = "config", conflicts_with = "config", value_parser = args::file())]
    path: Option<PathBuf>,
    /// The YAML config, as an alternative to CONFIG
    #[arg(short, long, value_parser = args::file())]
    config: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

impl Check {
    pub(crate) fn run(self) -> CommandResult {
        let spec = Spec::from_file(self.path.or(self.config).unwrap_or_default())?.validate()?;
        spec.notes().iter().for_each(|note| log("note", note));
        Ok(self.format.print(&spec, || spec.to_string())?)
    }
}
