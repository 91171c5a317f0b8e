//! The protocol between a batch's kernel and the host. `docs/gpu.md` has the overview.
//!
//! A `plan` cuts a batch into chunks, each of which fits one staging slot. Its `board` is the pinned
//! memory that host and kernel talk through. A `flight` is the host's side of one batch, and the
//! `poller` is the thread that moves every flight on and shares the slots between them.
//!
//! ```text
//! kernel: started ............ takes orders, copies, marks each done ........ finished
//!            |                      ^                  |               ^         |
//! read:      +-> slot -> drive I/O -+-> order          +-> free slot   |         |
//! write:     +-> slot -> order -----+                  +-> drive I/O -> free     |
//! host:                                      all chunks ended: statuses, verdict +-> outcome
//! ```

mod board;
mod flight;
mod plan;
mod poller;
mod pool;
#[cfg(test)]
mod tests;

pub(crate) use board::Board;
pub(super) use board::Launch;
pub(super) use flight::Flight;
pub(super) use plan::Plan;
pub(super) use poller::{Event, Poller};
pub(super) use pool::{Arena, Boards};

const SLOTS: usize = 64;
const SLOT_BYTES: usize = 512 << 10;
pub(super) const STAGING_BYTES: usize = SLOTS * SLOT_BYTES;
