//! The `passthrough` engine's knowledge: which blocks of which namespace a file is, and for how
//! long that can be relied on. `docs/nvme.md` says what it guards against, and what it cannot.

mod command;
mod lease;
mod map;
mod volume;

pub(crate) use command::{NvmeCommand, status_error};
pub(crate) use lease::{Grip, Lease};
pub(crate) use map::Map;
pub use volume::probe_passthrough;
pub(crate) use volume::{Volume, Volumes};

/// Ends each message about something that only this engine needs.
pub(crate) const OR_AUTO: &str = "or set `io_engine` to `auto`";
