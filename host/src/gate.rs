//! Counts the work under way, so that shutdown can refuse more and wait for the rest.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use crate::sync::{AtomicU64, Condvar, Mutex};
use crate::{Code, Result};

const CLOSED: u64 = 1 << 63;

#[derive(Default)]
pub(crate) struct Gate {
    /// The number of guards, and the `CLOSED` bit.
    state: AtomicU64,
    lock: Mutex<()>,
    emptied: Condvar,
}

/// Counts as work under way. No plugin object is dropped while one exists.
pub(crate) struct GateGuard(Arc<Gate>);

impl Gate {
    pub(crate) fn enter(self: &Arc<Self>) -> Result<GateGuard> {
        self.state.fetch_add(1, Ordering::AcqRel);
        let guard = GateGuard(self.clone());
        self.check_open().map(|()| guard)
    }

    pub(crate) fn check_open(&self) -> Result<()> {
        if self.state.load(Ordering::Acquire) & CLOSED == 0 {
            return Ok(());
        }
        Err(Code::NotReady.error("the runtime has been told to shut down; create a new one"))
    }

    /// Closes the gate, and waits until no guard is left. On a timeout, returns how many are.
    pub(crate) fn drain(&self, timeout: Duration) -> Result<(), u64> {
        self.state.fetch_or(CLOSED, Ordering::AcqRel);
        let guards = || self.state.load(Ordering::Acquire) & !CLOSED;
        let mut remaining = 0;
        let busy = |_: &mut ()| {
            remaining = guards();
            remaining > 0
        };
        drop(self.emptied.wait_timeout_while(self.lock.lock(), timeout, busy));
        if remaining == 0 { Ok(()) } else { Err(remaining) }
    }
}

impl Drop for GateGuard {
    fn drop(&mut self) {
        if self.0.state.fetch_sub(1, Ordering::AcqRel) == CLOSED + 1 {
            let _lock = self.0.lock.lock();
            self.0.emptied.notify_all();
        }
    }
}
