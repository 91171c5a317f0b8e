//! The part of a label that says where the store's remote level is, and which of its objects this node
//! must not use.

use borsh::{BorshDeserialize, BorshSerialize};

use super::{KeyHash, Prefix, Stamp};

pub(crate) const URL_BYTES_MAX: usize = 512;
pub(crate) const NAMESPACES_MAX: usize = 32;
pub(crate) const KEYS_MAX: usize = 128;

/// A *cutoff* hides the objects whose stamps are not after it.
#[derive(Clone, Debug, Default, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub(crate) struct RemoteRecord {
    pub(crate) url: String,
    /// The cutoff of every key.
    pub(crate) all: Stamp,
    pub(crate) namespaces: Vec<(Prefix, Stamp)>,
    pub(crate) keys: Vec<(KeyHash, Stamp)>,
    /// Whether puts may have followed it. If so, the next owner cuts off every key.
    pub(crate) is_incomplete: bool,
}
