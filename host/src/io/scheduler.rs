//! Shares out a backend's queues between its workers and callers, and its work between workers.
//!
//! A queue belongs to no thread. It is leased while there is work and given back empty, because
//! io_uring completes a command on the thread that issued it. Queues and threads are made on
//! demand, up to the backend's limit, and all but one of each end when idle.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::JoinHandle;
use std::time::Duration;

use rustix_futex_sync::{Condvar, Mutex, MutexGuard};
use tutti_sdk::abi::QueueBox;

use super::job::{Job, OnDone, SHARE_WEIGHT_MIN, Share, weight};
use super::priority::now_ms;
use super::{Backend, BatchState, Op, worker};
use crate::runtime::shared::answer;
use crate::{Code, Result, threads};

const KEEP_ALIVE: Duration = Duration::from_secs(10);
/// How long after a queue could not be made the next is tried.
const RETRY_MS: u64 = 1000;

pub(super) struct Scheduler {
    state: Mutex<State>,
    wake: Condvar,
    /// Whether shares wait that no worker has been called for. Busy workers read it without the lock.
    backlog: AtomicBool,
}

#[derive(Default)]
struct State {
    shares: VecDeque<Share>,
    /// Idle queues, and since when. The last one used goes out first, as its registrations are warm.
    spare: Vec<(QueueBox, u64)>,
    /// The most leases at once. It drops for a while if the machine cannot make that many queues.
    ceiling: usize,
    lowered_until_ms: Option<u64>,
    leases: usize,
    /// How many of the leases are a caller's for as long as it likes.
    kept: usize,
    /// A thread's seat, which is its index here, decides its CPU.
    threads: Vec<JoinHandle<()>>,
    /// The seats of threads that have ended.
    vacant: BTreeSet<usize>,
    sleeping: usize,
    /// Wake-ups that no sleeper has taken yet.
    tickets: usize,
    /// Workers that were woken or started and have not yet looked for work.
    called: usize,
    stopping: bool,
}

/// The right to use one queue, on the thread that holds it.
pub(crate) struct Lease {
    pub(super) backend: Arc<Backend>,
    /// `None` until first used, and after the queue broke.
    pub(super) queue: Option<QueueBox>,
    kept: bool,
}

impl State {
    fn running(&self) -> usize {
        self.threads.len() - self.vacant.len()
    }

    fn take_stale_queues(&mut self) -> Vec<(QueueBox, u64)> {
        let recently = now_ms().saturating_sub(KEEP_ALIVE.as_millis() as u64 / 2);
        let older = &self.spare[..self.spare.len().saturating_sub(1)];
        let stale = older.partition_point(|&(_, since)| since < recently);
        self.spare.drain(..stale).collect()
    }
}

impl Scheduler {
    pub(super) fn new(queues: usize) -> Self {
        let state = Mutex::new(State { ceiling: queues, ..State::default() });
        Self { state, wake: Condvar::new(), backlog: AtomicBool::new(false) }
    }

    /// Waits for a call. `None` tells the thread in `seat` to end.
    fn sleep<'a>(
        &self,
        mut state: MutexGuard<'a, State>,
        seat: usize,
    ) -> Option<MutexGuard<'a, State>> {
        let is_idle = |state: &mut State| state.tickets == 0 && !state.stopping;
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
            if state.tickets > 0 {
                state.tickets -= 1;
                return Some(state);
            }
            if state.running() > 1 {
                state.sleeping -= 1;
                state.vacant.insert(seat);
                return None;
            }
        }
    }
}

impl Backend {
    /// Makes the first queue and thread, so that a backend that can have neither fails at once.
    pub(super) fn warm_up(self: &Arc<Self>) -> Result<()> {
        let mut lease = self.lease(&mut self.scheduler.state.lock(), false);
        lease.queue()?;
        self.add_thread(&mut self.scheduler.state.lock())
    }

    /// Serves `ops` on the backend's threads, then calls `on_done` on one of them. Cancelling `batch`
    /// fails those that have yet to start.
    pub(crate) fn run(
        self: &Arc<Self>,
        ops: Vec<Op>,
        batch: Option<Arc<BatchState>>,
        on_done: OnDone,
    ) {
        let ways = self.limits.queues_per_batch.min(self.limits.queues) as usize;
        self.offer(Job::shares(ops, ways, batch, on_done).collect());
    }

    pub(super) fn offer(self: &Arc<Self>, shares: VecDeque<Share>) {
        let mut state = self.scheduler.state.lock();
        if state.lowered_until_ms.is_some_and(|until| now_ms() >= until) {
            state.ceiling = self.limits.queues as usize;
        }
        for share in shares {
            // Those that wait for a queue are in order of priority too.
            let is_background = |share: &Share| share.job.ops[share.ops.start].background;
            let at =
                state.shares.partition_point(|other| is_background(other) <= is_background(&share));
            state.shares.insert(at, share);
        }
        self.call_workers(&mut state);
    }

    /// A queue for the caller to run `ops` on, if one is free and they are not worth spreading.
    pub(crate) fn lease_for(self: &Arc<Self>, ops: &[Op]) -> Option<Lease> {
        let is_large = ops.len() > 1 && weight(ops) >= 2 * SHARE_WEIGHT_MIN;
        if is_large || ops.iter().any(|op| op.background) {
            return None;
        }
        let mut state = self.scheduler.state.lock();
        let free = state.shares.is_empty() && state.leases < state.ceiling;
        let mut lease = free.then(|| self.lease(&mut state, false))?;
        drop(state);
        lease.queue().is_ok().then_some(lease)
    }

    /// A queue for the caller to keep.
    pub(super) fn lease_to_keep(self: &Arc<Self>) -> Result<Lease> {
        let mut state = self.scheduler.state.lock();
        let (id, queues) = (&self.info.id, state.ceiling);
        if state.kept + 1 >= queues {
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
        let mut lease = self.lease(&mut state, true);
        drop(state);
        lease.queue()?;
        Ok(lease)
    }

    /// For a busy worker: a share that would otherwise have to wait.
    pub(super) fn take_backlog(&self) -> Option<Share> {
        if !self.scheduler.backlog.load(Relaxed) {
            return None;
        }
        let mut state = self.scheduler.state.lock();
        let share = (state.shares.len() > state.called).then(|| state.shares.pop_front())?;
        self.note_backlog(&state);
        share
    }

    /// Ends the threads and drops the queues. No work may remain.
    pub(crate) fn stop(&self) {
        let mut state = self.scheduler.state.lock();
        state.stopping = true;
        let threads = std::mem::take(&mut state.threads);
        state.vacant.clear();
        drop(state);
        self.scheduler.wake.notify_all();
        threads.into_iter().for_each(threads::join);
        let spare = std::mem::take(&mut self.scheduler.state.lock().spare);
        drop(spare);
    }

    fn lease(self: &Arc<Self>, state: &mut State, kept: bool) -> Lease {
        state.leases += 1;
        state.kept += usize::from(kept);
        Lease { backend: self.clone(), queue: state.spare.pop().map(|(queue, _)| queue), kept }
    }

    /// Calls a worker for each waiting share that a queue is free for.
    fn call_workers(self: &Arc<Self>, state: &mut State) {
        while state.called < state.shares.len().min(state.ceiling.saturating_sub(state.leases)) {
            if state.sleeping > 0 {
                state.sleeping -= 1;
                state.tickets += 1;
                state.called += 1;
                self.scheduler.wake.notify_one();
            } else if state.running() >= state.ceiling || self.add_thread(state).is_err() {
                // Every thread is awake, and will come to these shares.
                break;
            }
        }
        self.note_backlog(state);
    }

    fn note_backlog(&self, state: &State) {
        self.scheduler.backlog.store(state.shares.len() > state.called, Relaxed);
    }

    fn add_thread(self: &Arc<Self>, state: &mut State) -> Result<()> {
        let backend = self.clone();
        let seat = state.vacant.first().copied().unwrap_or(state.threads.len());
        let cpus = self.shared.placement.io_thread(self.index, seat);
        let thread = threads::spawn_io("tutti-io", cpus, move || backend.work(seat))?;
        match state.vacant.remove(&seat) {
            true => threads::join(std::mem::replace(&mut state.threads[seat], thread)),
            false => state.threads.push(thread),
        }
        state.called += 1;
        Ok(())
    }

    fn work(self: &Arc<Self>, seat: usize) {
        let mut worker = worker::Worker::default();
        let mut state = self.scheduler.state.lock();
        loop {
            state.called -= 1;
            while state.leases < state.ceiling
                && let Some(share) = state.shares.pop_front()
            {
                let mut lease = self.lease(&mut state, false);
                self.note_backlog(&state);
                MutexGuard::unlocked(&mut state, || {
                    if let Some(share) = self.keep_or_return(share, &mut lease) {
                        worker.serve(&mut lease, share);
                    }
                    drop(lease);
                });
            }
            self.note_backlog(&state);
            let Some(called) = self.scheduler.sleep(state, seat) else { return };
            state = called;
        }
    }

    /// If `lease` cannot get a queue (for lack of descriptors, say) while other workers have one,
    /// leaves `share` to them. With none, the share is served anyway, and fails with the reason.
    fn keep_or_return(&self, share: Share, lease: &mut Lease) -> Option<Share> {
        let Err(error) = lease.queue() else { return Some(share) };
        let mut state = self.scheduler.state.lock();
        let others = state.leases - 1 + state.spare.len();
        if others <= state.kept {
            return Some(share);
        }
        state.ceiling = state.ceiling.min(others);
        state.shares.push_front(share);
        let is_news = state.lowered_until_ms.replace(now_ms() + RETRY_MS).is_none();
        drop(state);
        if is_news {
            tracing::warn!("backend {} has only {others} queues for now: {error}", self.info.id);
        }
        None
    }
}

impl Lease {
    pub(super) fn queue(&mut self) -> Result<&mut QueueBox> {
        let backend = &self.backend;
        let queue = match self.queue.take() {
            Some(queue) => queue,
            None => {
                backend.shared.with_live(|live| answer(backend.parts(live).datapath.queue()))?
            }
        };
        Ok(self.queue.insert(queue))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut state = self.backend.scheduler.state.lock();
        state.leases -= 1;
        state.kept -= usize::from(self.kept);
        state.spare.extend(self.queue.take().map(|queue| (queue, now_ms())));
        self.backend.call_workers(&mut state);
    }
}
