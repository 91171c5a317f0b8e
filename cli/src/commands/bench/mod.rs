//! `tutti bench`: the workloads `kv`, `io`, `layers`, `open` and `ec`, and their shared code.
//!
//! A run is two rounds of warm-up, measurement, verification and cleanup, and reports nothing if a
//! round fails. Start with `harness.rs`, which runs the rounds, and then `open.rs`.

mod args;
mod block_pool;
mod drive;
mod ec;
mod harness;
mod io;
mod kv;
mod layers;
mod measure;
mod open;
mod pattern;
mod storage_report;
mod system;

use crate::failure::CommandResult;

#[derive(clap::Subcommand)]
pub(crate) enum Bench {
    /// Layerwise KV cache: read the next layer and write the previous one while computing
    Kv(kv::Kv),
    /// Reads or writes of one block size, at a queue depth or in whole-object batches
    Io(io::Io),
    /// Write layers in order while reading their pages at random, as batch sealing does
    Layers(layers::Layers),
    /// Compare opening objects in a batch, one by one, and with bare system calls
    Open(open::Open),
    /// Time the erasure codec on each engine, with data in the CPU cache and streaming from memory
    Ec(ec::Ec),
}

impl Bench {
    pub(crate) fn run(self) -> CommandResult {
        match self {
            Self::Kv(workload) => workload.run(),
            Self::Io(workload) => workload.run(),
            Self::Layers(workload) => workload.run(),
            Self::Ec(workload) => workload.run(),
            Self::Open(workload) => workload.run(),
        }
    }
}
