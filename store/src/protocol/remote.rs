//! What a client with a remote level asks of the owner. The owner itself never uses the bucket.

use borsh::{BorshDeserialize, BorshSerialize};

use crate::format::{KeyHash, Stamp};

/// How a put's values relate to the remote level.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub(crate) enum Provenance {
    /// They may differ from the bucket's values of their keys.
    #[default]
    Put,
    /// Their keys name their content, so no copy of them can be stale.
    ContentAddressed,
    /// They come from an object with this stamp, and are stored only if no cutoff hides that.
    Downloaded(Stamp),
}

/// What a client has done with the bucket.
#[derive(Default, BorshSerialize, BorshDeserialize)]
pub(crate) struct RemoteReport {
    pub(crate) hits: u64,
    pub(crate) misses: u64,
    pub(crate) read_bytes: u64,
    pub(crate) written_bytes: u64,
    pub(crate) dropped: u64,
    pub(crate) errors: u64,
    /// The keys whose values it has uploaded, and that object's stamp.
    pub(crate) uploaded: (Vec<KeyHash>, Stamp),
}
