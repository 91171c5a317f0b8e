//! A bound on the bytes that several threads hold.

use std::sync::Arc;

use rustix_futex_sync::{Condvar, Mutex};

#[derive(Clone)]
pub(super) struct Budget {
    limit_bytes: u64,
    taken_bytes: Arc<(Mutex<u64>, Condvar)>,
}

/// Gives its bytes back when it is dropped.
pub(super) struct Permit(Budget, u64);

impl Budget {
    pub(super) fn new(limit_bytes: u64) -> Self {
        Self { limit_bytes, taken_bytes: Arc::default() }
    }

    /// Waits for room. An unused budget has room for any size. The caller must hold no other permit.
    pub(super) fn take(&self, bytes: u64) -> Permit {
        let (taken, returned) = &*self.taken_bytes;
        let is_full = |taken: &mut u64| *taken > 0 && *taken + bytes > self.limit_bytes;
        *returned.wait_while(taken.lock(), is_full) += bytes;
        Permit(self.clone(), bytes)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let (taken, returned) = &*self.0.taken_bytes;
        *taken.lock() -= self.1;
        returned.notify_all();
    }
}
