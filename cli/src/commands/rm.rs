//! `tutti rm`: removes objects.

use crate::args::ConfigArgs;
use crate::failure::CommandResult;
use crate::output::log;

#[derive(clap::Args)]
pub(crate) struct Rm {
    #[command(flatten)]
    config: ConfigArgs,
    /// The objects to remove. If one fails, the others are still removed
    #[arg(value_name = "URI", required = true)]
    uris: Vec<String>,
}

impl Rm {
    pub(crate) fn run(self) -> CommandResult {
        let runtime = self.config.start()?;
        let mut errors: Vec<_> = self.uris.iter().filter_map(|u| runtime.remove(u).err()).collect();
        let last = errors.pop();
        errors.iter().for_each(|error| log("error", &error.to_string()));
        last.map_or(Ok(()), |error| Err(error.into()))
    }
}
