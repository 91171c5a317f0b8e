//! The runtime's protocols under loom, which tries their interleavings and the stale reads that the
//! memory model allows. The source files are the host's own, compiled here against `sync`, with
//! stand-ins for their neighbours.
#![allow(dead_code, unreachable_pub, reason = "the models use a part of each file")]

#[path = "../../src/op.rs"]
mod op;

mod completion;
mod event_fd;
mod ring;
mod sync;

use tutti::{Code, Direction, Error, Result};

mod checksum {
    pub(crate) use tutti::join_checksums;

    #[allow(unsafe_code)]
    pub(crate) unsafe fn crc32c(_: usize, _: usize) -> u32 {
        unreachable!("no model asks for a checksum")
    }
}

fn check(preemptions: usize, model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = builder.preemption_bound.or(Some(preemptions));
    builder.max_branches = 10_000;
    builder.check(model);
}
