//! What an I/O thread does while it has a queue.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::driver::Driver;
use super::job::{Job, SHARE_WEIGHT_MIN, Share};
use super::scheduler::Lease;

/// Bounds on what one queue is given at a time: enough to merge and to keep drives busy, and little
/// enough that a batch that comes later soon gets a turn.
const REQUESTS_IN_FLIGHT_MAX: usize = 1024;
const BYTES_IN_FLIGHT_MAX: usize = 32 << 20;

/// How long a worker waits for its drives before it looks for new work.
const PATIENCE: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(super) struct Worker {
    driver: Driver<Arc<Job>>,
    /// Served in turns, so that a small batch is not stuck behind a large one.
    shares: VecDeque<Share>,
    /// It also serves the backend's parked background shares.
    has_lane: bool,
    /// Whether the backend had reads at the last feed.
    has_reads: bool,
}

impl Worker {
    /// Serves `first`, and any backlog, until the queue is empty.
    pub(super) fn serve(&mut self, lease: &mut Lease, first: Share) {
        self.shares.push_back(first);
        while self.has_lane || !(self.shares.is_empty() && self.driver.is_empty()) {
            self.feed(lease);
            self.feed_lane(lease);
            self.driver.progress(lease, Some(PATIENCE), |job, op, answer| job.record(op, answer));
        }
    }

    fn feed(&mut self, lease: &Lease) {
        let backend = &lease.backend;
        self.has_reads = self.driver.has_reads() || backend.priority.has_reads();
        // Refilling a nearly full queue op by op would leave it nothing to merge.
        if !self.has_room(2) {
            return;
        }
        while self.has_room(1) {
            if (self.shares.len() as u64) < backend.limits.batches_in_flight {
                self.shares.extend(backend.take_backlog());
            }
            let Some(mut share) = self.shares.pop_front() else { return };
            if share.job.ops[share.ops.start].background && self.has_reads {
                self.has_lane |= backend.priority.park(share);
                continue;
            }
            share.fail_if_cancelled();
            let mut turn = 0;
            while turn < SHARE_WEIGHT_MIN
                && self.has_room(1)
                && let Some(index) = share.ops.next()
            {
                let op = share.job.ops[index];
                turn = op.weight().saturating_add(turn);
                self.driver.push(op, share.job.clone());
            }
            if !share.ops.is_empty() {
                self.shares.push_back(share);
            }
        }
    }

    fn feed_lane(&mut self, Lease { backend, .. }: &Lease) {
        if self.has_lane && self.has_reads {
            let in_flight = self.driver.background_bytes();
            self.has_lane = backend.priority.serve(in_flight, |op, job| self.driver.push(op, job));
        } else if std::mem::take(&mut self.has_lane) {
            backend.offer(backend.priority.release());
        }
    }

    /// Whether the queue is less than one `part`th full.
    fn has_room(&self, part: usize) -> bool {
        // A long background op is at the drives a slice at a time, and must not keep reads out.
        let background = self.driver.background_bytes();
        let bytes = self.driver.bytes() - background * usize::from(self.has_reads);
        self.driver.len() < REQUESTS_IN_FLIGHT_MAX / part && bytes < BYTES_IN_FLIGHT_MAX / part
    }
}
