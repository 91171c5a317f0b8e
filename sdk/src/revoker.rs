//! How a resource tells the host that its grant is gone.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use abi_stable::std_types::RArc;

use crate::{Error, Result};

/// Withdraws a [`Resource`](crate::Resource) from its runtime, as when a lease is lost.
///
/// Clones are the same handle, and any thread may use them.
#[derive(Clone, Debug, Default)]
pub struct Revoker {
    /// The host reads this on every submission, and asks for the cause only once it is set.
    pub(crate) flag: RArc<AtomicBool>,
    cause: Arc<OnceLock<Error>>,
}

impl Revoker {
    /// Makes every later submission to the resource's backends fail with `cause`, for good.
    ///
    /// I/O in flight finishes, and targets can still be flushed. The first cause is kept.
    pub fn revoke(&self, cause: Error) {
        self.cause.get_or_init(|| cause);
        self.flag.store(true, Ordering::Release);
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.cause.get().cloned().map_or(Ok(()), Err)
    }
}
