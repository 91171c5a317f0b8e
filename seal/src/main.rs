//! The `tutti-seal` command. `docs/operate/sealing.md` is its guide.
//!
//! Start in `commands/run.rs`. A `job` is cut into `batch`es, whose labels `pc1` computes into
//! `layers` on a backend. `pc2` reads those back, and builds the files that `output` publishes.
//! The arithmetic is in the crate `tutti-porep`.

mod batch;
mod commands;
mod data;
mod estimate;
mod graph_cache;
mod job;
mod layers;
mod output;
mod pc1;
mod pc2;
mod pipeline;
mod progress;
mod record;
mod report;
mod threads;

use std::process::ExitCode;

use clap::Parser;
use tutti_cli_common::output::{init_warnings, log};

// `cargo install` copies no `.so` files, so the backends are also linked in as a fallback.
tutti_sdk::link_plugin!(tutti_memfs::plugin);
tutti_sdk::link_plugin!(tutti_local_nvme::plugin);
tutti_sdk::link_plugin!(tutti_striped_nvme::plugin);
tutti_sdk::link_plugin!(tutti_erasure::plugin);

fn main() -> ExitCode {
    let command = commands::Command::parse();
    init_warnings();
    match command.run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            log("error", &error.to_string());
            ExitCode::FAILURE
        }
    }
}
