//! `bench`: workloads, and the method that they share.
//!
//! A result is two rounds of warm-up, measure, verify and reset. A round that fails gives no figure.

mod data;
mod drive;
mod ec;
mod io;
mod kv;
mod layers;
mod measure;
mod open;
mod page;
mod pool;
mod report;
mod rig;
mod system;

use std::thread::{Builder, Scope, ScopedJoinHandle};

use clap::builder::RangedU64ValueParser;
use tutti::{Error, Result};

use crate::failure::Outcome;

#[derive(clap::Subcommand)]
pub(crate) enum Workload {
    /// Layerwise KV cache: read the next layer and write the last while computing this one
    Kv(kv::Kv),
    /// Reads or writes of one block size, at a queue depth or in whole-object batches
    Io(io::Io),
    /// Batch sealing's pattern: write layers in order while reading their pages at random
    Layers(layers::Layers),
    /// Open many objects at once, against one by one and against bare system calls
    Open(open::Open),
    /// The erasure codec's tasks on each engine, in cache and streaming
    Ec(ec::Ec),
}

impl Workload {
    pub(crate) fn run(self) -> Outcome {
        match self {
            Self::Kv(workload) => workload.run(),
            Self::Io(workload) => workload.run(),
            Self::Layers(workload) => workload.run(),
            Self::Ec(workload) => workload.run(),
            Self::Open(workload) => workload.run(),
        }
    }
}

fn spawn<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    work: impl FnOnce() -> T + Send + 'scope,
) -> Result<ScopedJoinHandle<'scope, T>> {
    Builder::new().spawn_scoped(scope, work).map_err(|e| Error::io("cannot start a thread", &e))
}

fn join<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Parses a flag that counts from 1 to `most`.
fn up_to<T: TryFrom<u64>>(most: u64) -> RangedU64ValueParser<T> {
    RangedU64ValueParser::new().range(1..=most)
}
