//! The bytes on the drives, as `docs/store.md` specifies them. Numbers are little-endian.
//!
//! A store is a [`label`] and a numbered run of segments. In a segment, values grow from the front
//! and a journal of [`page`]s from the back, and the journal holds an [`entry`] for each change.

pub(crate) mod entry;
pub(crate) mod label;
pub(crate) mod page;

use borsh::{BorshDeserialize, BorshSerialize};
use siphasher::{sip::SipHasher13, sip128};

/// Every write starts and ends on a multiple of this, so none touches a block that holds older data.
pub(crate) const BLOCK_BYTES: u64 = 4096;

/// A store's random identity. It keys the hashes and salts the journal's checksums, so neither
/// another store's pages nor a caller's bytes can pass for this one's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub(crate) struct StoreId(pub(crate) [u8; 16]);

/// What the index knows a key by. Two keys that share one displace each other, and nothing worse.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct KeyHash(pub(crate) u64);

/// What stands for a namespace at the front of each of its keys.
pub(crate) type Prefix = [u8; 16];

impl StoreId {
    pub(crate) fn prefix(&self, namespace: &str) -> Prefix {
        sip128::SipHasher24::new_with_key(&self.0).hash(namespace.as_bytes()).as_bytes()
    }

    pub(crate) fn hash(&self, prefix: &Prefix, key: &[u8]) -> KeyHash {
        use std::hash::Hasher;
        let mut hasher = SipHasher13::new_with_key(&self.0);
        hasher.write(prefix);
        hasher.write(key);
        KeyHash(hasher.finish())
    }
}

/// Takes the first `N` of `bytes`.
fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    bytes.split_off(..N)?.try_into().ok()
}
