//! Runs the real owner and clients on simulated drives, on one thread and a step at a time.
//!
//! `history.rs` makes a random run from a seed, and `client.rs` has each process's steps. `disk.rs`
//! injects the faults, through the backend in `plugin.rs`. `model.rs` says what a get may return.

mod client;
mod disk;
mod history;
pub(crate) mod hooks;
mod model;
mod plugin;
mod tests;
