//! `tutti store`: the commands for the KV store.

mod replay;

use crate::failure::CommandResult;

#[derive(clap::Subcommand)]
pub(crate) enum Store {
    /// Replay a trace of requests, and show the hit ratio and drive writes at several capacities
    Replay(replay::Replay),
}

impl Store {
    pub(crate) fn run(self) -> CommandResult {
        match self {
            Self::Replay(command) => command.run(),
        }
    }
}
