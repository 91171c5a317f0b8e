//! What a store is opened with.

use std::time::Duration;

use crate::expiry;

/// How one handle's puts are treated. Each process that shares a store has its own.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct PutPolicy {
    pub(crate) ttl_ms: Option<u64>,
    pub(crate) is_gated: bool,
}

/// Which store to open, and its limits.
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(crate) capacity_bytes: Option<u64>,
    pub(crate) is_read_only: bool,
    pub(crate) name: String,
    pub(crate) namespace: String,
    pub(crate) put_policy: PutPolicy,
    pub(crate) scheme: Option<String>,
    pub(crate) write_queue_bytes: u64,
}

impl Options {
    /// A store that takes at most this much of its drives, metadata and parity included. Opening
    /// with less than it holds evicts the oldest values.
    pub fn new(capacity_bytes: u64) -> Self {
        Self { capacity_bytes: Some(capacity_bytes), ..Self::existing() }
    }

    /// A store that exists, with the capacity that it was last given. If there is none, the open
    /// gives [`Code::NotFound`](tutti::Code::NotFound) and creates nothing.
    pub fn existing() -> Self {
        Self {
            capacity_bytes: None,
            is_read_only: false,
            name: "kv".into(),
            namespace: String::new(),
            put_policy: PutPolicy::default(),
            scheme: None,
            write_queue_bytes: 4 << 30,
        }
    }

    /// Opens a store that exists and changes nothing, whatever the capacity. Puts and deletes give
    /// [`Code::PermissionDenied`](tutti::Code::PermissionDenied). Any number of readers can have a
    /// store open, while no writer has.
    pub fn read_only(self, is_read_only: bool) -> Self {
        Self { is_read_only, ..self }
    }

    /// Tells apart stores that share drives: 1 to 128 ASCII letters, digits, `-` and `_`. The
    /// default is `kv`.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// Any text, which becomes part of every key. Put in it all that decides a block's bytes: the
    /// model, dtype, parallel layout and rank. Namespaces share the store's capacity.
    pub fn namespace(self, namespace: impl Into<String>) -> Self {
        Self { namespace: namespace.into(), ..self }
    }

    /// Makes the values that this handle puts expire this long after their put, even across restarts.
    /// A hit does not renew a value. By default values never expire, and a `ttl` of zero is refused.
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.put_policy.ttl_ms = Some(expiry::milliseconds(ttl));
        self
    }

    /// Lets a store that is full, and too small for its workload, skip the puts of keys that it has
    /// not seen lately. Such a put succeeds and stores nothing, and the key's next put is stored. Use
    /// it only for a cache, where a put need not be followed by a hit. It is off by default.
    pub fn admission_gate(mut self, is_gated: bool) -> Self {
        self.put_policy.is_gated = is_gated;
        self
    }

    /// Picks a backend by its scheme. Needed only if the runtime has several.
    pub fn scheme(self, scheme: impl Into<String>) -> Self {
        Self { scheme: Some(scheme.into()), ..self }
    }

    /// How many bytes of values may wait to be written; 4 GiB by default. The queue holds no copies,
    /// so this bounds how much of the caller's memory the store borrows. An empty queue accepts a
    /// batch of any size.
    pub fn write_queue_bytes(self, write_queue_bytes: u64) -> Self {
        Self { write_queue_bytes, ..self }
    }
}
