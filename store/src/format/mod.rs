//! The bytes on the drives, as `docs/reference/formats/store.md` specifies them. Numbers are
//! little-endian.
//!
//! Each drive of a store has a [`label`] and a numbered run of segments. In a segment, values grow
//! from the front and a journal of [`page`]s from the back, and the journal holds an [`entry`] for each change.
//! The remote level has an [`object`] for a few values.

pub(crate) mod entry;
pub(crate) mod label;
pub(crate) mod object;
pub(crate) mod page;
pub(crate) mod remote_record;
pub(crate) mod roster;

use std::fmt;
use std::hash::Hasher;
use std::time::SystemTime;

use borsh::{BorshDeserialize, BorshSerialize};
use crc_fast::{CrcAlgorithm::Crc32Iscsi, Digest};
use siphasher::{sip::SipHasher13, sip128};

/// Every write starts and ends on a multiple of this, so none touches a block that holds older data.
pub(crate) const BLOCK_BYTES: u64 = 4096;

/// A store's random identity. It keys the hashes and salts the journal's checksums, so neither another
/// store's pages nor a caller's bytes can be mistaken for this store's journal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub(crate) struct StoreId(pub(crate) [u8; 16]);

/// The hash by which the index knows a key. If two keys collide, each put displaces the other's value.
/// A get compares the whole key, so it never returns the wrong one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, BorshSerialize, BorshDeserialize)]
pub(crate) struct KeyHash(pub(crate) u64);

/// Nanoseconds since the Unix epoch, by the clock of the node that took it.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, BorshSerialize, BorshDeserialize,
)]
pub(crate) struct Stamp(pub(crate) u64);

/// The hash of a namespace, which is stored in front of each of its keys.
pub(crate) type Prefix = [u8; 16];

impl fmt::Display for StoreId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", u128::from_be_bytes(self.0))
    }
}

impl Stamp {
    pub(crate) fn now() -> Self {
        Self(SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_nanos() as u64))
    }
}

impl StoreId {
    pub(crate) fn random() -> tutti::Result<Self> {
        let id = u128::from(tutti_os::random()?) << 64 | u128::from(tutti_os::random()?);
        Ok(Self(id.to_le_bytes()))
    }

    pub(crate) fn prefix(&self, namespace: &str) -> Prefix {
        sip128::SipHasher24::new_with_key(&self.0).hash(namespace.as_bytes()).as_bytes()
    }

    pub(crate) fn hash(&self, prefix: &Prefix, key: &[u8]) -> KeyHash {
        let mut hasher = SipHasher13::new_with_key(&self.0);
        hasher.write(prefix);
        hasher.write(key);
        KeyHash(hasher.finish())
    }
}

/// Splits the first `N` bytes off `bytes`.
fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    bytes.split_off(..N)?.try_into().ok()
}

/// The CRC32C of `pieces`, end to end.
pub(crate) fn crc32c(pieces: &[&[u8]]) -> u32 {
    let mut digest = Digest::new(Crc32Iscsi);
    pieces.iter().for_each(|piece| digest.update(piece));
    digest.finalize() as u32
}

#[test]
fn it_is_crc32c() {
    assert_eq!(crc32c(&[b"1234", b"56789"]), 0xe306_9283);
    assert_eq!(crc32c(&[]), 0);
}
