//! The work of I/O threads, and how a thread chooses the ops that it starts next.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix_futex_sync::Mutex;
use tutti_os::thread::catch_panic;
use tutti_sdk::abi::QueueBox;

use super::backend::Backend;
use super::batch::BatchState;
use super::driver::QueueDriver;
use crate::Code;
use crate::op::{OnDone, Op, OpResult, Report};

/// The least work, by [`Op::weight`], that is worth waking another thread for.
pub(super) const ITEM_WEIGHT_MIN: usize = 4 << 20;

/// Bounds on what one queue is given at a time: enough to merge and to keep drives busy, and little
/// enough that a later batch starts soon.
const REQUESTS_IN_FLIGHT_MAX: usize = 1024;
const BYTES_IN_FLIGHT_MAX: usize = 32 << 20;

/// How long a worker waits for its drives before it looks for new work.
const POLL_TIMEOUT: Duration = Duration::from_millis(1);

/// A batch's ops for one backend. Each work item and each op in flight holds a reference, and
/// dropping the last one reports the results. So a worker must record every op that it takes.
struct Job {
    ops: Vec<Op>,
    /// Set if the ops are of a batch that can be cancelled.
    batch: Option<Arc<BatchState>>,
    results: Mutex<(Report, Option<OnDone>)>,
}

impl Job {
    fn record(&self, op: &Op, result: OpResult) {
        if !matches!(result.result, Ok(None)) {
            self.results.lock().0.record(op, result);
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if let (report, Some(on_done)) = std::mem::take(self.results.get_mut()) {
            catch_panic(|| on_done(report));
        }
    }
}

/// Consecutive ops of a job, which one worker has yet to start. It is dropped once empty.
pub(super) struct WorkItem {
    job: Arc<Job>,
    ops: Range<usize>,
}

impl WorkItem {
    /// Splits `ops` into about `items_max` items or fewer, of similar weight. Neighbours stay
    /// together so that a queue can merge them, and background ops get items of their own.
    pub(super) fn split(
        mut ops: Vec<Op>,
        items_max: usize,
        batch: Option<Arc<BatchState>>,
        on_done: OnDone,
    ) -> impl Iterator<Item = Self> {
        if !ops.is_sorted_by_key(|op| op.background) {
            ops.sort_by_key(|op| op.background);
        }
        let total = weight(&ops);
        let goal = total.div_ceil((total / ITEM_WEIGHT_MIN).clamp(1, items_max));
        let results = Mutex::new((Report::default(), Some(on_done)));
        let job = Arc::new(Job { ops, batch, results });
        let mut next = 0;
        std::iter::from_fn(move || {
            let (start, mut taken) = (next, 0_usize);
            let is_alike = |op: &Op| op.background == job.ops[start].background;
            while job.ops.get(next).is_some_and(is_alike) && taken < goal {
                taken = taken.saturating_add(job.ops[next].weight());
                next += 1;
            }
            (next > start).then(|| Self { job: job.clone(), ops: start..next })
        })
    }

    pub(super) fn is_background(&self) -> bool {
        self.job.ops[self.ops.start].background
    }

    /// If its batch has been cancelled, fails the remaining ops and leaves the item empty.
    fn fail_if_cancelled(&mut self) {
        if self.job.batch.as_ref().is_some_and(|batch| batch.is_cancelled.load(Relaxed)) {
            let error = Code::NotReady.error("the batch was cancelled; submit this request again");
            for index in &mut self.ops {
                let result = OpResult { result: Err(error.clone()), abandoned: false };
                self.job.record(&self.job.ops[index], result);
            }
        }
    }
}

pub(super) fn weight(ops: &[Op]) -> usize {
    ops.iter().map(Op::weight).fold(0, usize::saturating_add)
}

/// Where a backend's background items wait while it has reads. Only one worker at a time takes ops
/// from it, so the whole backend has just one window of background bytes in flight.
#[derive(Default)]
pub(super) struct BackgroundLane {
    items: VecDeque<WorkItem>,
    has_owner: bool,
}

#[derive(Default)]
pub(super) struct Worker {
    driver: QueueDriver<Arc<Job>>,
    /// Served round-robin, so that a small batch is not stuck behind a large one.
    items: VecDeque<WorkItem>,
    owns_lane: bool,
    /// Whether the backend had reads at the last [`feed`](Self::feed).
    has_reads: bool,
}

impl Worker {
    pub(super) fn push(&mut self, item: WorkItem) {
        self.items.push_back(item);
    }

    pub(super) fn is_idle(&self) -> bool {
        !self.owns_lane && self.items.is_empty() && self.driver.is_empty()
    }

    /// Fills the driver from this worker's items, and from any more that `take_backlog` gives.
    pub(super) fn feed(
        &mut self,
        backend: &Backend,
        lane: &Mutex<BackgroundLane>,
        take_backlog: impl Fn() -> Option<WorkItem>,
    ) {
        self.has_reads = self.driver.has_reads() || backend.priority.has_reads();
        // Wait until the queue is half empty: refilling op by op would leave it nothing to merge.
        if !self.has_room(2) {
            return;
        }
        while self.has_room(1) {
            if (self.items.len() as u64) < backend.limits.batches_in_flight {
                self.items.extend(take_backlog());
            }
            let Some(mut item) = self.items.pop_front() else { return };
            if item.is_background() && self.has_reads {
                let mut lane = lane.lock();
                lane.items.push_back(item);
                self.owns_lane |= !std::mem::replace(&mut lane.has_owner, true);
                continue;
            }
            item.fail_if_cancelled();
            let mut taken = 0;
            while taken < ITEM_WEIGHT_MIN
                && self.has_room(1)
                && let Some(index) = item.ops.next()
            {
                let op = item.job.ops[index];
                taken = op.weight().saturating_add(taken);
                self.driver.push(op, item.job.clone());
            }
            if !item.ops.is_empty() {
                self.items.push_back(item);
            }
        }
    }

    /// If this worker owns the lane, refills the window from it. Once the reads have stopped, it
    /// gives the lane up and returns the items there, to be scheduled at full speed.
    pub(super) fn feed_from_lane(
        &mut self,
        backend: &Backend,
        lane: &Mutex<BackgroundLane>,
    ) -> Option<VecDeque<WorkItem>> {
        let mut lane = self.owns_lane.then(|| lane.lock())?;
        if !self.has_reads {
            self.owns_lane = false;
            return Some(std::mem::take(&mut *lane).items);
        }
        // As in `feed`, wait until the window is half empty.
        let window = backend.priority.window_bytes;
        let goal = if self.driver.background_bytes <= window / 2 { window } else { 0 };
        while self.driver.background_bytes < goal
            && let Some(item) = lane.items.front_mut()
        {
            let op = item.job.ops[item.ops.next().expect("an item is never empty")];
            self.driver.push(op, item.job.clone());
            lane.items.pop_front_if(|item| item.ops.is_empty());
        }
        self.owns_lane = self.driver.background_bytes > 0;
        lane.has_owner = self.owns_lane;
        None
    }

    pub(super) fn poll(&mut self, backend: &Backend, queue: &mut Option<QueueBox>) {
        let record = |job: Arc<Job>, op: &Op, result| job.record(op, result);
        self.driver.progress(backend, queue, Some(POLL_TIMEOUT), record);
    }

    /// Whether the queue holds less than its limits divided by `divisor`.
    fn has_room(&self, divisor: usize) -> bool {
        // A long background op is at the drives a slice at a time, and must not keep reads out.
        let bytes = self.driver.bytes - self.driver.background_bytes * usize::from(self.has_reads);
        self.driver.len() < REQUESTS_IN_FLIGHT_MAX / divisor
            && bytes < BYTES_IN_FLIGHT_MAX / divisor
    }
}
