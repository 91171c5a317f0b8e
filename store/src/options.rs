//! What a store is opened with.

use std::time::Duration;

use tutti::{Code, Result};

use crate::expiry;
use crate::protocol::remote::Provenance;

const NAME_BYTES_MAX: usize = 128;

/// How one handle's puts are treated. Each process that shares a store has its own.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct PutPolicy {
    pub(crate) ttl_ms: Option<u64>,
    pub(crate) is_gated: bool,
    pub(crate) provenance: Provenance,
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
    pub(crate) remote: Option<String>,
    pub(crate) remote_ttl: Option<Duration>,
    pub(crate) uses_remote_unasked: bool,
    pub(crate) schemes: Vec<String>,
    pub(crate) creates_directories: bool,
    pub(crate) is_for_maintenance: bool,
    pub(crate) gives_up_drives: bool,
    pub(crate) keeps_capacity: bool,
    pub(crate) serves_lookups: bool,
    pub(crate) write_queue_bytes: u64,
}

impl Options {
    /// A store that takes at most this much of its drives, metadata and parity included. Opening
    /// with less than it holds evicts the oldest values. A store that another process has open keeps
    /// its capacity, which only [`resize`](crate::Store::resize) changes.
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
            remote: None,
            remote_ttl: None,
            uses_remote_unasked: true,
            schemes: Vec::new(),
            creates_directories: true,
            is_for_maintenance: false,
            gives_up_drives: false,
            keeps_capacity: false,
            serves_lookups: false,
            write_queue_bytes: 4 << 30,
        }
    }

    /// Opens a store that exists and changes nothing, whatever the capacity. Puts and deletes give
    /// [`Code::PermissionDenied`](tutti::Code::PermissionDenied). A reader never owns the store,
    /// and on a backend that can be shared it never keeps a writer out.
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

    /// Shares values with the stores of the same name on other nodes, through `s3://bucket/prefix`. Puts
    /// are copied there in the background, and keys that the drives lack are looked for there. Use it
    /// only for keys that name their content. It needs the `s3` plugin, and the usual `AWS_*` variables.
    pub fn remote(self, url: impl Into<String>) -> Self {
        Self { remote: Some(url.into()), ..self }
    }

    /// How old the remote level's objects must be for this handle to remove them; a day by default.
    pub fn remote_ttl(self, remote_ttl: Duration) -> Self {
        Self { remote_ttl: Some(remote_ttl), ..self }
    }

    /// Promises that every put of a key has equivalent bytes, so that none hides a remote copy.
    #[doc(hidden)]
    pub fn content_addressed(mut self) -> Self {
        self.put_policy.provenance = Provenance::ContentAddressed;
        self
    }

    /// Leaves the remote level to [`Store::upload`](crate::Store::upload) and
    /// [`Store::submit_download`](crate::Store::submit_download), for a caller that knows whole chains.
    #[doc(hidden)]
    pub fn remote_on_request(self) -> Self {
        Self { uses_remote_unasked: false, ..self }
    }

    /// Picks a backend by its scheme. Needed only if the runtime has several.
    pub fn scheme(self, scheme: impl Into<String>) -> Self {
        self.drives([scheme])
    }

    /// Picks several backends by their schemes, each of which is an independent drive of the store.
    pub fn drives(self, schemes: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { schemes: schemes.into_iter().map(Into::into).collect(), ..self }
    }

    /// Makes the capacity apply only to a store that does not exist yet.
    pub fn keep_capacity(self, keeps_capacity: bool) -> Self {
        Self { keeps_capacity, ..self }
    }

    /// Whether [`Store::open_at`](crate::Store::open_at) may make a directory that is missing, as it does
    /// by default. A server should not, as its drive may be unmounted.
    pub fn create_directories(self, creates_directories: bool) -> Self {
        Self { creates_directories, ..self }
    }

    /// Opens a handle that neither gets nor puts, and so can attach to an owner on any backend.
    pub fn for_maintenance(self) -> Self {
        Self { is_for_maintenance: true, ..self }
    }

    /// Goes on without the drives that are absent, and loses their values. If those may have run
    /// without the others, the store starts empty.
    #[doc(hidden)]
    pub fn give_up_drives(self, gives_up_drives: bool) -> Self {
        Self { gives_up_drives, ..self }
    }

    /// Makes sure that [`Lookups`](crate::Lookups) can reach the index that this handle uses, even if
    /// it is read-only or its backend has no directories.
    #[doc(hidden)]
    pub fn serve_lookups(self) -> Self {
        Self { serves_lookups: true, ..self }
    }

    /// How many bytes of values may wait to be written; 4 GiB by default. The queue holds no copies,
    /// so this bounds how much of the caller's memory the store borrows. An empty queue accepts a
    /// batch of any size.
    pub fn write_queue_bytes(self, write_queue_bytes: u64) -> Self {
        Self { write_queue_bytes, ..self }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let name = &self.name;
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
        if !(1..=NAME_BYTES_MAX).contains(&name.len()) || !name.bytes().all(is_plain) {
            return Err(Code::InvalidArgument.error(format!(
                "a store cannot be named {name:?}; use 1 to {NAME_BYTES_MAX} ASCII letters, digits, \
                 `-` and `_`"
            )));
        }
        if self.put_policy.ttl_ms == Some(0) {
            return Err(Code::InvalidArgument
                .error("a `ttl` of zero would keep nothing; give a longer one, or leave it out"));
        }
        if self.remote_ttl.is_some() && self.remote.is_none() {
            return Err(Code::InvalidArgument.error(
                "`remote_ttl` is for a bucket; set `remote` too, or use `ttl` for the drives",
            ));
        }
        if self.remote_ttl == Some(Duration::ZERO) {
            return Err(Code::InvalidArgument.error(
                "a `remote_ttl` of zero would keep nothing; give a longer one, or leave it out",
            ));
        }
        Ok(())
    }

    pub(crate) fn check_writable(&self) -> Result<()> {
        if self.is_read_only { Err(crate::log::read_only()) } else { Ok(()) }
    }

    pub(crate) fn check_moves_bytes(&self) -> Result<()> {
        let message = "the store is open for maintenance; open it without `for_maintenance`";
        if self.is_for_maintenance { Err(Code::PermissionDenied.error(message)) } else { Ok(()) }
    }
}
