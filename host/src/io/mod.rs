//! The path of a request on host memory.
//!
//! `admission` checks [`Request`]s and turns them into `Op`s, with the `Holds` that keep their
//! targets and memory alive. A backend's `scheduler` cuts them into shares for its `worker`s, or
//! lends a plugin queue to the caller. Either way a `driver` feeds that queue and reaps it, and the
//! holds are released only when every op has been answered.

mod admission;
mod backend;
mod batch;
mod checksum;
mod driver;
mod ending;
mod inline;
mod job;
mod join;
mod op;
mod outcome;
mod priority;
mod queue;
mod request;
mod scheduler;
mod worker;

pub(crate) use admission::{Admission, Holds, Route};
pub(crate) use backend::{Backend, Tally};
pub use batch::Batch;
pub(crate) use ending::BatchState;
pub(crate) use inline::InlineRun;
pub(crate) use job::OnDone;
pub use join::join_checksums;
pub(crate) use op::{Op, SpareLists, Way};
pub use outcome::Outcome;
pub(crate) use outcome::Report;
pub use queue::{Completion, Queue};
pub use request::Request;
