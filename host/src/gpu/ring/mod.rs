//! The protocol between a batch's kernel and the host. `docs/contribute/gpu-ring.md` has the overview.
//!
//! The host and the kernel talk through the batch's `control_block` in pinned memory. The `poller`
//! thread watches that for each registered `batch`. Each time the kernel starts, a `run` begins:
//! the `chunker` cuts it into chunks as staging `slots` come free, and `commands` tell the kernel
//! to copy them. Read `run` first.
//!
//! ```text
//! kernel: started ............ takes commands, copies, marks each done ...... ended
//!            |                      ^                  |               ^        |
//! read:      +-> slot -> drive I/O -+-> command        +-> free slot   |        |
//! write:     +-> slot -> command ---+                  +-> drive I/O -> free    |
//! host:                              all chunks ended: statuses, stop commands  +-> outcome
//! ```

pub(super) mod batch;
pub(super) mod chunker;
mod commands;
pub(super) mod control_block;
pub(super) mod poller;
pub(super) mod pool;
pub(super) mod run;
pub(super) mod slots;
#[cfg(test)]
mod tests;
