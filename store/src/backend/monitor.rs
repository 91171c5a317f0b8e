//! Noticing that a drive hangs. No call to a drive can be interrupted, so each is timed, and other
//! threads ask whether one is overdue.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix_futex_sync::Mutex;
use slab::Slab;

/// A call is overdue after this long, plus the time for the bytes in flight at [`BYTES_PER_SECOND_MIN`].
pub(crate) const STALL: Duration = Duration::from_secs(10);
const BYTES_PER_SECOND_MIN: f64 = 100e6;
/// A store asks several times a second. A longer gap than this means that the process was stopped.
const PAUSE_MIN: Duration = Duration::from_secs(2);

/// The calls that this process has in flight on one drive.
pub(crate) struct Monitor(Mutex<Calls>);

struct Calls {
    deadlines: Slab<Instant>,
    bytes: u64,
    asked_at: Instant,
}

/// One call, which has ended when this is dropped.
pub(crate) struct Watch {
    monitor: Arc<Monitor>,
    slot: usize,
    bytes: u64,
}

impl Monitor {
    pub(crate) fn new() -> Arc<Self> {
        let calls = Calls { deadlines: Slab::new(), bytes: 0, asked_at: Instant::now() };
        Arc::new(Self(Mutex::new(calls)))
    }

    pub(crate) fn watch(self: &Arc<Self>, bytes: u64) -> Watch {
        let (mut calls, bytes) = (self.0.lock(), bytes.min(1 << 40));
        calls.bytes += bytes;
        let transfer = Duration::from_secs_f64(calls.bytes as f64 / BYTES_PER_SECOND_MIN);
        let slot = calls.deadlines.insert(Instant::now() + STALL + transfer);
        Watch { monitor: self.clone(), slot, bytes }
    }

    /// Whether a call is overdue. Time in which the process was stopped does not count.
    pub(crate) fn is_stalled(&self) -> bool {
        let (calls, now) = (&mut *self.0.lock(), Instant::now());
        let asked_at = std::mem::replace(&mut calls.asked_at, now);
        let gap = now.saturating_duration_since(asked_at);
        if gap > PAUSE_MIN {
            let running = calls.deadlines.iter_mut().filter(|(_, due)| **due > asked_at);
            running.for_each(|(_, due)| *due = (*due).max(now + STALL));
        }
        calls.deadlines.iter().any(|(_, &due)| due < now)
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let mut calls = self.monitor.0.lock();
        calls.deadlines.remove(self.slot);
        calls.bytes -= self.bytes;
    }
}
