//! `tutti rm`: removes objects.

use tutti::{Capability, Code, Result, StorageRuntime};

use crate::args::ObjectConfigArgs;
use crate::failure::CommandResult;
use crate::output::log;
use crate::runtime::backend_of;

#[derive(clap::Args)]
pub(crate) struct Rm {
    #[command(flatten)]
    config: ObjectConfigArgs,
    /// The objects to remove. If one fails, the others are still removed
    #[arg(value_name = "URI", required = true)]
    uris: Vec<String>,
}

impl Rm {
    pub(crate) fn run(self) -> CommandResult {
        let runtime = self.config.start(&self.uris[0])?;
        let mut errors: Vec<_> =
            self.uris.iter().filter_map(|u| remove(&runtime, u).err()).collect();
        let last = errors.pop();
        errors.iter().for_each(|error| log("error", &error.to_string()));
        last.map_or(Ok(()), |error| Err(error.into()))
    }
}

fn remove(runtime: &StorageRuntime, uri: &str) -> Result<()> {
    // A bucket reports success for a name that it lacks, which would hide a mistyped one.
    if backend_of(runtime, uri)?.supports(Capability::WHOLE_OBJECTS)
        && let Err(error) = runtime.read_object(uri, 0, &mut [])
        && error.code() == Code::NotFound
    {
        return Err(error);
    }
    runtime.remove(uri)
}
