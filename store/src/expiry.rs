//! When a value expires. It is wall-clock time, so that it means the same after a restart and in
//! every process.

use std::time::{Duration, SystemTime};

use borsh::{BorshDeserialize, BorshSerialize};

/// Milliseconds since the Unix epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, BorshSerialize, BorshDeserialize)]
pub(crate) struct Expiry(pub(crate) u64);

impl Expiry {
    pub(crate) const NEVER: Self = Self(u64::MAX);

    /// The expiry of a value that is put now. It is rounded down to 1/256 of the `ttl`, so that
    /// values which are put close together share one, and the index keeps it once for all of them.
    pub(crate) fn after(ttl_ms: Option<u64>) -> Self {
        let Some(ttl_ms) = ttl_ms else { return Self::NEVER };
        let step = (ttl_ms / 256).max(1);
        Self(now_ms().saturating_add(ttl_ms) / step * step)
    }

    /// The time that is left, unless it never expires.
    pub(crate) fn left_ms(self) -> Option<u64> {
        (self != Self::NEVER).then(|| self.0.saturating_sub(now_ms()))
    }

    /// Reads the clock only for a value that can expire.
    pub(crate) fn has_passed(self) -> bool {
        self != Self::NEVER && self.0 <= now_ms()
    }
}

/// Whole milliseconds, rounded up.
pub(crate) fn milliseconds(duration: Duration) -> u64 {
    duration.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(u64::MAX)
}

fn now_ms() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as u64)
}
