//! Serves requests on a backend's queues. A submitted batch goes through these files in order:
//!
//! 1. `admission` checks each `request`, turns it into ops, and guards its `target` and memory.
//! 2. `scheduler` splits the ops into work items, and wakes an I/O thread with a queue for each.
//! 3. `worker` chooses the ops that the thread starts next.
//! 4. `driver` passes them to the plugin's queue, reaps the completions and computes checksums.
//! 5. `batch` holds the outcome, which is set once the guards have been released.
//!
//! `queue` skips steps 2 and 3 and drives a plugin's queue on the caller's own thread.

pub(crate) mod admission;
pub(crate) mod backend;
pub(crate) mod batch;
mod driver;
pub(crate) mod queue;
pub(crate) mod request;
pub(crate) mod scheduler;
pub(crate) mod target;
mod worker;
