//! `tutti store`: the commands for the KV store.

mod clear;
mod discovery;
mod open;
mod rebuild;
mod replay;
mod resize;
mod stat;
mod verify;

use crate::failure::CommandResult;

#[derive(clap::Subcommand)]
pub(crate) enum Store {
    /// Show a store's keys, namespaces, hit rate, drives and processes, and change nothing
    Stat(stat::Stat),
    /// Read and check every value, and drop the damaged ones; exits 1 unless all is well
    Verify(verify::Verify),
    /// Delete every value, or those of some namespaces, and erase them from the files and the bucket
    Clear(clear::Clear),
    /// Change a store's capacity, and evict the oldest values until it fits
    Resize(resize::Resize),
    /// Put drives that have returned or been replaced back to use
    Rebuild(rebuild::Rebuild),
    /// Replay a trace of requests, and show the hit ratio and drive writes at several capacities
    Replay(replay::Replay),
}

impl Store {
    pub(crate) fn run(self) -> CommandResult {
        match self {
            Self::Stat(command) => command.run(),
            Self::Verify(command) => command.run(),
            Self::Clear(command) => command.run(),
            Self::Resize(command) => command.run(),
            Self::Rebuild(command) => command.run(),
            Self::Replay(command) => command.run(),
        }
    }
}
