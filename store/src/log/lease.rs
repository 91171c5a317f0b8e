//! Taking space back from a client whose write never ends, such as one on a GPU stream that hangs.
//!
//! That is safe because reserved space is never given out again, so a late write harms no value.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rustix_futex_sync::{Mutex, MutexGuard};

use super::reservation::Reservation;
use super::state::{Log, State};
use crate::stepping;
use crate::watched::POLL_PERIOD;

/// How long a client may keep space that the writer is waiting for.
const TERM: Duration = Duration::from_secs(10);

/// A [`Reservation`] that a client holds, and that its log may revoke.
pub(crate) struct Lease(Arc<Mutex<Option<Reservation>>>);

/// The leases that a log has given, some of which have ended, each with the end of its term.
pub(super) type Leases = Mutex<Vec<(Weak<Mutex<Option<Reservation>>>, Instant)>>;

impl Lease {
    pub(crate) fn new(reservation: Reservation) -> Self {
        let log = reservation.log.clone();
        let (lease, mut leases) = (Arc::new(Mutex::new(Some(reservation))), log.leases.lock());
        leases.retain(|(other, _)| other.strong_count() > 0);
        leases.push((Arc::downgrade(&lease), Instant::now() + TERM));
        Self(lease)
    }

    /// `None` if it has been revoked.
    pub(crate) fn redeem(self) -> Option<Reservation> {
        self.0.lock().take()
    }
}

impl Log {
    /// Waits until the segment in `slot`, or every segment, has no reservation. Only the writer may call
    /// it, so no new one is made meanwhile.
    pub(super) fn wait_for_writes(&self, slot: Option<usize>) -> MutexGuard<'_, State> {
        let is_busy = |state: &mut State| match slot {
            Some(slot) => state.index.segments[slot].reservations > 0,
            None => state.index.segments.iter().any(|(_, segment)| segment.reservations > 0),
        };
        let timeout = if stepping::is_stepped() { Duration::ZERO } else { POLL_PERIOD };
        loop {
            let (mut state, _) = self.progress.wait_timeout_while(self.state(), timeout, is_busy);
            if !is_busy(&mut state) {
                return state;
            }
            drop(state);
            self.revoke_leases(slot);
        }
    }

    fn revoke_leases(&self, slot: Option<usize>) {
        let overdue = |(lease, end): &(Weak<_>, Instant)| {
            lease.upgrade().filter(|_| stepping::is_stepped() || *end <= Instant::now())
        };
        let leases: Vec<_> = self.leases.lock().iter().filter_map(overdue).collect();
        let is_in_the_way = |it: &mut Reservation| slot.is_none_or(|slot| it.slot == slot);
        let revoked = leases.iter().filter_map(|lease| lease.lock().take_if(is_in_the_way)).count();
        if revoked > 0 {
            tracing::warn!(
                "{}: failed puts that had not written their values after {} s; check for a process whose \
                 GPU stream or memory hangs",
                self.backend.drive_name(),
                TERM.as_secs()
            );
        }
    }
}
