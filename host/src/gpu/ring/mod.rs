//! The protocol between a batch's kernel and the host. `docs/gpu.md` has the overview.
//!
//! A batch's `board` is the pinned memory that host and kernel talk through, and its `station`
//! watches that for *runs*: one, or any number if the batch is prepared. A `flight` is the host's
//! side of one run, which the `plan` cuts into chunks as `slots` come free. The `poller` is the
//! thread that moves them all on.
//!
//! ```text
//! kernel: started ............ takes orders, copies, marks each done ........ ended
//!            |                      ^                  |               ^        |
//! read:      +-> slot -> drive I/O -+-> order          +-> free slot   |        |
//! write:     +-> slot -> order -----+                  +-> drive I/O -> free    |
//! host:                                all chunks ended: statuses, stop orders  +-> outcome
//! ```

mod board;
mod flight;
mod orders;
mod plan;
mod poller;
mod pool;
mod slots;
mod station;
#[cfg(test)]
mod tests;

pub(crate) use board::Board;
pub(super) use board::{BLOCKS_MAX, Launch};
pub(super) use plan::{VECTOR_BYTES, blocks_for};
pub(super) use poller::{Drives, Event, Poller};
pub(super) use pool::{Arena, Block, Boards};
pub(super) use slots::{SEGMENT_WORDS, SEGMENTS_MAX, STAGING_BYTES, Slots};
pub(super) use station::{Owner, Station, Work};
