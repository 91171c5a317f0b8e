//! `tutti store replay`: the prefix hit ratio and the writes of a trace, against capacity.
//!
//! Each request gets the longest prefix of its blocks that is present, and then puts those that are
//! absent. `scale_model.rs` does that on the real store, and `lru.rs` on the yardstick.

mod capacity;
mod lru;
mod report;
mod scale_model;
mod trace;

use std::path::PathBuf;

use tutti::ByteSize;

use crate::failure::CommandResult;
use crate::report::OutputArgs;
use crate::{args, output};
use capacity::Capacity;
use report::Row;
use scale_model::ScaleModel;
use trace::Trace;

#[derive(clap::Args)]
pub(crate) struct Replay {
    /// A trace in Mooncake's format, with one JSON request on each line; `-` is standard input
    #[arg(value_parser = args::file())]
    trace: PathBuf,
    /// A percentage of the trace's unique blocks, or a size with --block-size; repeat it for several
    #[arg(long, value_parser = Capacity::parse, default_values = ["2%", "5%", "10%", "25%"])]
    capacity: Vec<Capacity>,
    /// The bytes of KV in one of the trace's blocks, such as 64MiB
    #[arg(long, value_name = "SIZE", value_parser = args::size)]
    block_size: Option<ByteSize>,
    #[command(flatten)]
    outputs: OutputArgs,
}

/// What a cache did with a trace, in blocks.
#[derive(Default)]
struct Counts {
    hits: u64,
    /// Absent blocks that the cache was asked to put.
    offered: u64,
    /// Blocks that it stored, or copied to save them from eviction.
    written: u64,
}

impl Replay {
    pub(crate) fn run(self) -> CommandResult {
        // Refuse a missing --block-size before a long trace is read.
        for capacity in &self.capacity {
            capacity.check(self.block_size)?;
        }
        let trace = Trace::read(&self.trace)?;
        let mut models = Vec::new();
        for capacity in self.capacity {
            let blocks = capacity.blocks(trace.unique_blocks, self.block_size)?;
            models.push((capacity, blocks, ScaleModel::new(&trace, blocks)?));
        }
        let (status, mut rows) = (output::status_line(), Vec::new());
        for (capacity, blocks, model) in models {
            status.set_message(format!("Replaying at {capacity}, with the admission gate"));
            let (gated, _) = model.replay(&trace, true)?;
            status.set_message(format!("Replaying at {capacity}, without the admission gate"));
            let (ungated, held_blocks) = model.replay(&trace, false)?;
            let lru = lru::replay(&trace, held_blocks.unwrap_or(blocks));
            rows.push(Row { capacity, blocks, held_blocks, counts: [gated, ungated, lru] });
        }
        drop(status);
        Ok(report::build(&trace, self.block_size, &rows).print(&self.outputs)?)
    }
}
