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
}

impl Worker {
    /// Serves `first`, and any backlog, until the queue is empty.
    pub(super) fn serve(&mut self, lease: &mut Lease, first: Share) {
        self.shares.push_back(first);
        while !(self.shares.is_empty() && self.driver.is_empty()) {
            self.feed(lease);
            self.driver.progress(lease, Some(PATIENCE), |job, op, answer| job.record(op, answer));
        }
    }

    fn feed(&mut self, lease: &Lease) {
        let backend = &lease.backend;
        // Refilling a nearly full queue op by op would leave it nothing to merge.
        if !self.has_room(2) {
            return;
        }
        while self.has_room(1) {
            if (self.shares.len() as u64) < backend.limits.batches_in_flight {
                self.shares.extend(backend.take_backlog());
            }
            let Some(mut share) = self.shares.pop_front() else { return };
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

    /// Whether the queue is less than one `part`th full.
    fn has_room(&self, part: usize) -> bool {
        self.driver.len() < REQUESTS_IN_FLIGHT_MAX / part
            && self.driver.bytes() < BYTES_IN_FLIGHT_MAX / part
    }
}
