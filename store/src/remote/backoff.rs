//! Resting a bucket that fails, and saying so once.

use std::ops::Range;
use std::time::{Duration, Instant};

use rustix_futex_sync::{Condvar, Mutex};

const PAUSE_MIN: Duration = Duration::from_millis(100);
const PAUSE_MAX: Duration = Duration::from_secs(4);
/// Errors that come closer together than this are one outage, which gets one warning.
const OUTAGE_GAP: Duration = Duration::from_secs(60);

/// After a failure, it lets one request at a time through, after pauses that double.
#[derive(Default)]
pub(super) struct Backoff {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    outage: Option<Outage>,
    is_closing: bool,
}

struct Outage {
    /// When its first failed request began, and when its last one ended.
    times: Range<Instant>,
    pause: Duration,
    next_try: Instant,
}

impl Backoff {
    /// The time through which every request has failed, if the last one did.
    pub(super) fn outage(&self) -> Option<Range<Instant>> {
        self.state.lock().outage.as_ref().map(|outage| outage.times.clone())
    }

    /// Returns whether the failure of a request that began at `start` starts an outage.
    pub(super) fn note_failure(&self, start: Instant) -> bool {
        let (outage, now) = (&mut self.state.lock().outage, Instant::now());
        let is_new = outage.is_none();
        let new = Outage { times: start..now, pause: PAUSE_MIN, next_try: now + PAUSE_MIN };
        outage.get_or_insert(new).times.end = now;
        is_new
    }

    pub(super) fn note_success(&self) {
        if self.state.lock().outage.take().is_some() {
            self.changed.notify_all();
        }
    }

    /// Waits until a request may be made. It returns `false` if the store closes first.
    pub(super) fn wait_for_turn(&self) -> bool {
        let mut state = self.state.lock();
        while !state.is_closing {
            let Some(outage) = &mut state.outage else { return true };
            let left = outage.next_try.saturating_duration_since(Instant::now());
            if left.is_zero() {
                outage.pause = (2 * outage.pause).min(PAUSE_MAX);
                // Nodes that lost the bucket together must not all come back together.
                let share = 0.5 + (tutti_os::random().unwrap_or(0) % 512) as f64 / 1024.0;
                outage.next_try = Instant::now() + outage.pause.mul_f64(share);
                return true;
            }
            state = self.changed.wait_timeout(state, left).0;
        }
        false
    }

    /// Ends the present pause.
    pub(super) fn hurry(&self) {
        self.state.lock().outage.iter_mut().for_each(|outage| outage.next_try = Instant::now());
        self.changed.notify_all();
    }

    pub(super) fn close(&self) {
        self.state.lock().is_closing = true;
        self.changed.notify_all();
    }
}

/// Holds the time of the last error.
#[derive(Default)]
pub(super) struct Warning(Mutex<Option<Instant>>);

impl Warning {
    /// Notes an error, and returns whether it deserves a warning.
    pub(super) fn is_due(&self) -> bool {
        self.0.lock().replace(Instant::now()).is_none_or(|last| last.elapsed() > OUTAGE_GAP)
    }
}
