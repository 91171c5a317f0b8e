//! Shares a backend's queues between its I/O threads and callers, and its work between the threads.
//!
//! A queue belongs to no thread. It is leased while there is work and returned empty, because
//! io_uring completes a command on the thread that issued it. Queues and threads are made on
//! demand, up to the backend's limit, and all but one of each end when idle.
//!
//! A `ThreadPool` runs each task to its end, in order of arrival, so it does not fit here: a thread
//! wakes only when a queue is free, takes foreground work first, takes more while it is busy, and
//! has a CPU of its own.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::JoinHandle;

use rustix_futex_sync::{Condvar, Mutex, MutexGuard};
use tutti_os::thread_pool::KEEP_ALIVE;
use tutti_sdk::abi::QueueBox;

use super::backend::{Backend, now_ms};
use super::batch::BatchState;
use super::worker::{BackgroundLane, ITEM_WEIGHT_MIN, WorkItem, Worker, weight};
use crate::op::{OnDone, Op};
use crate::{Code, Result, threads};

/// How long to wait, after failing to make a queue, before trying to make another.
const RETRY_MS: u64 = 1000;

pub(crate) struct Scheduler {
    pub(crate) backend: Arc<Backend>,
    state: Mutex<State>,
    wake: Condvar,
    /// Whether items wait that no thread was woken for. Busy workers read it without the lock.
    has_backlog: AtomicBool,
    lane: Mutex<BackgroundLane>,
}

#[derive(Default)]
struct State {
    /// Work that no thread has taken, foreground first.
    items: VecDeque<WorkItem>,
    /// Each with the time when it became idle. The newest goes first, as its registrations are warm.
    idle_queues: Vec<(QueueBox, u64)>,
    leases: usize,
    /// The backend's limit on queues, or less for a while if the machine cannot make that many.
    leases_max: usize,
    lowered_until_ms: Option<u64>,
    /// How many of the leases belong to a [`Queue`](crate::Queue), which may never return its own.
    long_leases: usize,
    /// A thread's index here decides its CPU.
    threads: Vec<JoinHandle<()>>,
    /// The indices of the threads that have exited.
    exited: BTreeSet<usize>,
    sleeping: usize,
    /// Wake-ups that no sleeping thread has consumed yet.
    wakeups: usize,
    /// Threads that were woken or started and have not yet looked for work.
    waking: usize,
    stopping: bool,
}

/// The right to use one of a backend's queues, on the thread that holds it.
pub(crate) struct QueueLease {
    pub(super) scheduler: Arc<Scheduler>,
    /// `None` until first used, and after the queue has failed.
    pub(super) queue: Option<QueueBox>,
    is_long: bool,
}

impl State {
    fn running(&self) -> usize {
        self.threads.len() - self.exited.len()
    }

    fn take_stale_queues(&mut self) -> Vec<(QueueBox, u64)> {
        let recently = now_ms().saturating_sub(KEEP_ALIVE.as_millis() as u64 / 2);
        let older = &self.idle_queues[..self.idle_queues.len().saturating_sub(1)];
        let stale = older.partition_point(|&(_, since)| since < recently);
        self.idle_queues.drain(..stale).collect()
    }
}

impl Scheduler {
    /// Makes the first queue and thread, so that a backend that cannot have them fails at once.
    pub(crate) fn start(backend: Arc<Backend>) -> Result<Arc<Self>> {
        let state = State { leases_max: backend.limits.queues as usize, ..State::default() };
        let (wake, has_backlog, lane) = Default::default();
        let this = Arc::new(Self { backend, state: Mutex::new(state), wake, has_backlog, lane });
        let lease = this.lease(&mut this.state.lock(), false);
        let started = lease.with_queue().map(drop);
        started.and_then(|()| this.add_thread(&mut this.state.lock())).map(|()| this)
    }

    /// Serves `ops` on the backend's threads, then calls `on_done` on one of them. Cancelling
    /// `batch` fails the ops that have yet to start.
    pub(crate) fn submit(
        self: &Arc<Self>,
        ops: Vec<Op>,
        batch: Option<Arc<BatchState>>,
        on_done: OnDone,
    ) {
        let limits = &self.backend.limits;
        let items_max = limits.queues_per_batch.min(limits.queues) as usize;
        self.enqueue(WorkItem::split(ops, items_max, batch, on_done).collect());
    }

    fn enqueue(self: &Arc<Self>, items: VecDeque<WorkItem>) {
        let mut state = self.state.lock();
        if state.lowered_until_ms.is_some_and(|until| now_ms() >= until) {
            state.leases_max = self.backend.limits.queues as usize;
        }
        for item in items {
            let at = state.items.partition_point(|it| it.is_background() <= item.is_background());
            state.items.insert(at, item);
        }
        self.wake_threads(&mut state);
    }

    /// A queue for the caller to run `ops` on, if one is free and they are not worth spreading.
    pub(crate) fn lease_for(self: &Arc<Self>, ops: &[Op]) -> Option<QueueLease> {
        let is_large = ops.len() > 1 && weight(ops) >= 2 * ITEM_WEIGHT_MIN;
        if is_large || ops.iter().any(|op| op.background) {
            return None;
        }
        let mut state = self.state.lock();
        let is_free = state.items.is_empty() && state.leases < state.leases_max;
        let lease = is_free.then(|| self.lease(&mut state, false))?;
        drop(state);
        lease.with_queue().ok()
    }

    /// A queue that the caller may keep for as long as it likes.
    pub(super) fn long_lease(self: &Arc<Self>) -> Result<QueueLease> {
        let mut state = self.state.lock();
        let (id, queues) = (&self.backend.info.id, state.leases_max);
        if state.long_leases + 1 >= queues {
            return Err(Code::ResourceExhausted.error(format!(
                "the backend `{id}` has {queues} queues, and the runtime keeps the last; drop a \
                 queue or grant the backend more"
            )));
        }
        if state.leases >= queues {
            return Err(Code::Busy.error(format!(
                "all {queues} queues of the backend `{id}` are serving batches; retry when they end"
            )));
        }
        let lease = self.lease(&mut state, true);
        drop(state);
        lease.with_queue()
    }

    /// Ends the threads and drops the queues. No work may remain.
    pub(crate) fn stop(&self) {
        let mut state = self.state.lock();
        state.stopping = true;
        let threads = std::mem::take(&mut state.threads);
        state.exited.clear();
        drop(state);
        self.wake.notify_all();
        threads.into_iter().for_each(threads::join);
        let queues = std::mem::take(&mut self.state.lock().idle_queues);
        drop(queues);
    }

    fn lease(self: &Arc<Self>, state: &mut State, is_long: bool) -> QueueLease {
        state.leases += 1;
        state.long_leases += usize::from(is_long);
        let queue = state.idle_queues.pop().map(|(queue, _)| queue);
        QueueLease { scheduler: self.clone(), queue, is_long }
    }

    /// Wakes or starts a thread for each waiting item that a queue is free for.
    fn wake_threads(self: &Arc<Self>, state: &mut State) {
        while state.waking < state.items.len().min(state.leases_max.saturating_sub(state.leases)) {
            if state.sleeping > 0 {
                state.sleeping -= 1;
                state.wakeups += 1;
                state.waking += 1;
                self.wake.notify_one();
            } else if state.running() >= state.leases_max || self.add_thread(state).is_err() {
                // Every thread is awake, and will come to these items.
                break;
            }
        }
        self.update_backlog(state);
    }

    fn update_backlog(&self, state: &State) {
        self.has_backlog.store(state.items.len() > state.waking, Relaxed);
    }

    /// Gives a busy worker an item that no other thread was woken for.
    fn take_backlog(&self) -> Option<WorkItem> {
        let mut state = self.has_backlog.load(Relaxed).then(|| self.state.lock())?;
        let item = (state.items.len() > state.waking).then(|| state.items.pop_front())?;
        self.update_backlog(&state);
        item
    }

    fn add_thread(self: &Arc<Self>, state: &mut State) -> Result<()> {
        let this = self.clone();
        let index = state.exited.first().copied().unwrap_or(state.threads.len());
        let cpus = self.backend.shared.placement.io_thread(self.backend.index, index);
        let thread = threads::spawn_io("tutti-io", cpus, move || this.run_thread(index))?;
        match state.exited.remove(&index) {
            true => threads::join(std::mem::replace(&mut state.threads[index], thread)),
            false => state.threads.push(thread),
        }
        state.waking += 1;
        Ok(())
    }

    fn run_thread(self: &Arc<Self>, index: usize) {
        let mut worker = Worker::default();
        let mut state = self.state.lock();
        loop {
            state.waking -= 1;
            while state.leases < state.leases_max
                && let Some(item) = state.items.pop_front()
            {
                let lease = self.lease(&mut state, false);
                self.update_backlog(&state);
                MutexGuard::unlocked(&mut state, || self.serve(&mut worker, lease, item));
            }
            self.update_backlog(&state);
            let Some(woken) = self.sleep(state, index) else { return };
            state = woken;
        }
    }

    /// Serves `item`, and any backlog, until the leased queue is empty.
    fn serve(self: &Arc<Self>, worker: &mut Worker, mut lease: QueueLease, item: WorkItem) {
        let Some(item) = self.requeue_if_no_queue(item, &mut lease) else { return };
        worker.push(item);
        while !worker.is_idle() {
            worker.feed(&self.backend, &self.lane, || self.take_backlog());
            if let Some(items) = worker.feed_from_lane(&self.backend, &self.lane) {
                self.enqueue(items);
            }
            worker.poll(&self.backend, &mut lease.queue);
        }
    }

    /// If `lease` cannot make a queue (for lack of descriptors, say) and other workers have one,
    /// leaves `item` to them. Otherwise returns it, to be served or to fail with the reason.
    fn requeue_if_no_queue(&self, item: WorkItem, lease: &mut QueueLease) -> Option<WorkItem> {
        let Err(error) = self.backend.ensure_queue(&mut lease.queue) else { return Some(item) };
        let mut state = self.state.lock();
        let (id, others) = (&self.backend.info.id, state.leases - 1 + state.idle_queues.len());
        if others <= state.long_leases {
            return Some(item);
        }
        state.leases_max = state.leases_max.min(others);
        state.items.push_front(item);
        let is_first_time = state.lowered_until_ms.replace(now_ms() + RETRY_MS).is_none();
        drop(state);
        if is_first_time {
            tracing::warn!("backend {id} has only {others} queues for now: {error}");
        }
        None
    }

    /// Waits for a wake-up. `None` tells thread number `index` to exit.
    fn sleep<'a>(
        &self,
        mut state: MutexGuard<'a, State>,
        index: usize,
    ) -> Option<MutexGuard<'a, State>> {
        let is_idle = |state: &mut State| state.wakeups == 0 && !state.stopping;
        state.sleeping += 1;
        loop {
            state = self.wake.wait_timeout_while(state, KEEP_ALIVE, is_idle).0;
            if is_idle(&mut state) {
                let stale = state.take_stale_queues();
                MutexGuard::unlocked(&mut state, || drop(stale));
            }
            if state.stopping {
                return None;
            }
            if state.wakeups > 0 {
                state.wakeups -= 1;
                return Some(state);
            }
            if state.running() > 1 {
                state.sleeping -= 1;
                state.exited.insert(index);
                return None;
            }
        }
    }
}

impl QueueLease {
    fn with_queue(mut self) -> Result<Self> {
        self.scheduler.backend.ensure_queue(&mut self.queue)?;
        Ok(self)
    }
}

impl Drop for QueueLease {
    fn drop(&mut self) {
        let mut state = self.scheduler.state.lock();
        state.leases -= 1;
        state.long_leases -= usize::from(self.is_long);
        state.idle_queues.extend(self.queue.take().map(|queue| (queue, now_ms())));
        self.scheduler.wake_threads(&mut state);
    }
}
