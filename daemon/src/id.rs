//! Lease ids, which the protocol calls allocation ids.
//!
//! An id is 64 random bits followed by their keyed hash. So the daemon can tell a lease that has
//! ended from an id that it never issued, for ever, without remembering any past lease.

use std::fmt;

use serde::{Deserialize, Serialize};
use siphasher::sip::SipHasher24;
use tutti_os::random;
use tutti_sdk::Result;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct LeaseId(pub(crate) u64, pub(crate) u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct IdKey(u64, u64);

impl IdKey {
    pub(crate) fn generate() -> Result<Self> {
        Ok(Self(random()?, random()?))
    }

    pub(crate) fn issue(self) -> Result<LeaseId> {
        random().map(|nonce| self.sign(nonce))
    }

    /// Parses an id, and returns it only if this key issued it.
    pub(crate) fn verify(self, text: &str) -> Option<LeaseId> {
        let id = self.sign(u64::from_str_radix(text.get(..16)?, 16).ok()?);
        (id.to_string() == text).then_some(id)
    }

    fn sign(self, nonce: u64) -> LeaseId {
        LeaseId(nonce, SipHasher24::new_with_keys(self.0, self.1).hash(&nonce.to_le_bytes()))
    }
}

impl fmt::Display for LeaseId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}{:016x}", self.0, self.1)
    }
}
