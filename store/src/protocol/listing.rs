//! The requests with which a [`KeyListing`](crate::KeyListing) follows a namespace, and their replies.
//! The owner keeps nothing between them.

use borsh::{BorshDeserialize, BorshSerialize};

use crate::format::{KeyHash, Prefix};

#[derive(BorshSerialize, BorshDeserialize)]
pub(crate) enum ListRequest {
    /// Asks for the segments of the drives that are in use, oldest first.
    Segments,
    /// Asks for the live values that a namespace has in a segment.
    Values(SegmentId, Prefix),
    /// Has the owner read keys from their journal entries.
    Keys(Vec<KeyHash>),
}

#[derive(BorshSerialize, BorshDeserialize)]
pub(crate) enum ListReply {
    Segments(Vec<(SegmentId, SegmentVersion)>),
    Values(Vec<ListedValue>),
    /// A key that is absent or cannot be read is `None`.
    Keys(Vec<Option<Vec<u8>>>),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, BorshSerialize, BorshDeserialize)]
pub(crate) struct SegmentId {
    /// Its drive's member id.
    pub(crate) member: u64,
    pub(crate) number: u64,
}

/// Under one owner, a segment has the same live values for as long as it has the same version. A value
/// appears only when a reservation ends, and each new reservation raises the sequence number. While
/// those two stay the same, the count of keys can only fall.
#[derive(Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub(crate) struct SegmentVersion {
    pub(crate) last_sequence: u32,
    pub(crate) reservations: u32,
    pub(crate) keys: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, BorshSerialize, BorshDeserialize)]
pub(crate) struct ListedValue {
    pub(crate) hash: KeyHash,
    pub(crate) bytes: u64,
}
