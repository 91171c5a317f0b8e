//! What a backend declares about itself: its capabilities, its limits and its use of space.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::error::{Code, Error};

/// An optional ability of a backend.
///
/// A backend has the capabilities that its resolver or its datapath declares. The host refuses any
/// other operation with [`Code::Unsupported`], and never calls its hook.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Capability(&'static str);

impl Capability {
    /// The datapath serves reads.
    pub const READ: Self = Self("read");
    /// The datapath serves writes.
    pub const WRITE: Self = Self("write");
    /// [`Target::resize`](crate::Target::resize).
    pub const RESIZE: Self = Self("resize");
    /// [`Target::discard`](crate::Target::discard).
    pub const DISCARD: Self = Self("discard");
    /// Flushed objects survive the end of the runtime and a power cut.
    pub const DURABLE: Self = Self("durable");
    /// A completed write survives a kill of the process, even if it was not flushed. If a durable
    /// backend lacks this, a store flushes it every few seconds.
    pub const WRITE_THROUGH: Self = Self("write-through");
    /// [`Target::map`](crate::Target::map).
    pub const MAPPED: Self = Self("mapped");
    /// [`DataPath::enqueue`](crate::DataPath::enqueue).
    pub const DEVICE_MEMORY: Self = Self("device-memory");
    /// [`Resolver::create`](crate::Resolver::create) and
    /// [`Resolver::remove`](crate::Resolver::remove).
    pub const CREATE: Self = Self("create");
    /// [`Resolver::read_object`](crate::Resolver::read_object),
    /// [`Resolver::write_object`](crate::Resolver::write_object),
    /// [`Resolver::write_object_from`](crate::Resolver::write_object_from) and
    /// [`Resolver::remove`](crate::Resolver::remove). Since SDK 1.1.
    pub const WHOLE_OBJECTS: Self = Self("whole-objects");
    /// [`Resolver::rename`](crate::Resolver::rename).
    pub const RENAME: Self = Self("rename");
    /// [`Resolver::list`](crate::Resolver::list).
    pub const LIST: Self = Self("list");
    /// [`Resolver::health`](crate::Resolver::health).
    pub const HEALTH: Self = Self("health");
    /// [`Resolver::maintain`](crate::Resolver::maintain), for scrubbing.
    pub const SCRUB: Self = Self("scrub");
    /// [`Resolver::maintain`](crate::Resolver::maintain), for rebuilding and replacing drives.
    pub const REBUILD: Self = Self("rebuild");

    /// The name that reports show.
    pub fn name(self) -> &'static str {
        self.0
    }
}

impl fmt::Display for Capability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}

/// The error of a hook's default body, which runs if a capability is declared but not implemented.
pub(crate) fn unimplemented(hook: &str) -> Error {
    Code::Unsupported.error(format!("this backend does not implement `{hook}`; use one that does"))
}

/// How the host spreads work over a datapath. Start from the default. A limit of 0 counts as 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Limits {
    /// The most queues that exist at once, and so the most I/O threads.
    pub queues: u32,
    /// The most queues that one batch spreads over.
    pub queues_per_batch: u32,
    /// The most batches served at once. Further ones wait in `submit`, and fail in `try_submit`.
    pub batches_in_flight: u64,
    /// The most requests that one `try_submit` accepts.
    pub batch_requests: u64,
    /// The most bytes of background requests in flight while the backend serves reads. A longer
    /// background request is split at multiples of this.
    pub background_bytes: u64,
    /// A write that starts and ends on multiples of this needs no read-modify-write.
    pub write_unit_bytes: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            queues: 16,
            queues_per_batch: 16,
            batches_in_flight: 16,
            batch_requests: 256,
            background_bytes: 256 << 10,
            write_unit_bytes: 4096,
        }
    }
}

/// The most drive space that a plain file of `size` bytes takes: its blocks and its extent tree.
pub fn file_footprint(size: u64) -> u64 {
    const BLOCK_BYTES: u64 = 4096;
    let blocks = size.div_ceil(BLOCK_BYTES);
    (blocks + blocks / 1024 + 2).saturating_mul(BLOCK_BYTES)
}
