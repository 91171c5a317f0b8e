//! The `tutti` command. `docs/reference/commands.md` is its manual.
//!
//! Start in `commands/mod.rs`, which lists the subcommands. The other modules are what they share.

mod args;
mod atomic_file;
mod commands;
mod failure;
mod interrupt;
mod machine;
mod report;
mod runtime;
mod temporary;

use std::process::ExitCode;

use clap::Parser;
use tutti_cli_common::output;

// `cargo install` copies no `.so` files, so the standard backends are also linked in as a fallback.
tutti_sdk::link_plugin!(tutti_memfs::plugin);
tutti_sdk::link_plugin!(tutti_local_nvme::plugin);
tutti_sdk::link_plugin!(tutti_striped_nvme::plugin);
tutti_sdk::link_plugin!(tutti_erasure::plugin);
#[cfg(feature = "s3")]
tutti_sdk::link_plugin!(tutti_s3::plugin);

fn main() -> ExitCode {
    match commands::Command::parse().run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            interrupt::reraise_if_caught();
            failure.report()
        }
    }
}
