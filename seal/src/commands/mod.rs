//! The subcommands. `args` has the flags that they share.

mod args;
mod bench;
mod preflight;
mod run;

use tutti::Result;

/// Seals Filecoin sectors in batches: PC1 and PC2
#[derive(clap::Parser)]
#[command(name = "tutti-seal", version)]
pub(crate) enum Command {
    /// Seal a job's sectors, or resume doing so
    Run(run::Run),
    /// Measure one phase on this machine, and keep nothing
    #[command(subcommand)]
    Bench(bench::Bench),
}

impl Command {
    pub(crate) fn run(self) -> Result<()> {
        match self {
            Self::Run(command) => command.run(),
            Self::Bench(command) => command.run(),
        }
    }
}
