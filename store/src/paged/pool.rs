//! The threads that move pages, and the order in which they take work.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;

use rustix_futex_sync::{Condvar, Mutex, MutexGuard};
use tutti::{Copier, Result, Staging};
use tutti_os::fork::Process;
use tutti_os::thread::{catch_panic, spawn};

use super::context::Context;
use super::get::{self, Order};
use super::layout::Layout;
use super::put;
use super::transfer::TransferState;
use crate::backend::StoreBackend;
use crate::format::BLOCK_BYTES;
use crate::options::PutPolicy;
use crate::protocol::client::Client;
use crate::state::closed;

/// A core reads and checks 4 to 5 GB/s from tmpfs, so this many fill a PCIe 5 link.
const THREADS: usize = 16;
/// There are more buffers than threads, so that reading goes on while the GPU empties the full ones.
const BUFFERS: usize = 48;
/// tmpfs is read twice as fast into buffers that stay in the processor's caches. The two extra blocks
/// are for reads that start and end inside blocks.
const STAGING_BYTES: usize = (1280 << 10) + 2 * BLOCK_BYTES as usize;
/// Pages larger than the usual buffer get fewer buffers.
const ALL_STAGING_BYTES_MAX: usize = 512 << 20;
/// Threads that each copied their own buffer would queue up in the CUDA driver. So only two at a time
/// scatter, each taking whatever is ready, and one's copy starts as the other's ends.
const SCATTERERS: usize = 2;
const SCATTER_BUFFERS_MAX: usize = 8;
/// A drive wants several writes at once, but more than a few only wait for a tmpfs file's lock.
const WRITERS_PER_SEGMENT_MAX: usize = 4;
/// How far reservations run ahead of their writes, so that several segments are written at once.
const RESERVED_BYTES_MAX: usize = 1 << 30;
/// The pool runs at a lower priority than the application's own threads, which feed its GPU.
const NICENESS: i32 = 5;

pub(super) struct Pool {
    pub(super) context: Context,
    pub(super) process: Process,
    is_for_device: bool,
    /// A quarter of the threads are always free for gets, even if writes hang.
    writers_max: usize,
    state: Mutex<State>,
    /// Wakes the threads that move pages.
    work: Condvar,
    /// Wakes the thread that reserves space for puts.
    can_reserve: Condvar,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

#[derive(Default)]
struct State {
    /// The free buffers. The last one freed is used first, as it may still be in a processor's cache.
    buffers: Vec<Staging>,
    reads: BTreeMap<Order, get::Task>,
    /// How many threads are reading or scattering.
    readers: usize,
    verified: VecDeque<(get::VerifiedBuffer, Staging)>,
    /// The copiers that no thread is using.
    scatterers: Vec<Copier>,
    gets: u64,
    /// The bytes read so far. A get's rank is this number at its submission plus its own size, so a
    /// short get overtakes a long one, but none is overtaken for ever.
    read_bytes: u64,
    /// Puts that have no space reserved yet, each with whether it replaces keys that are present.
    unreserved: VecDeque<(Arc<TransferState>, bool)>,
    is_reserving: bool,
    puts: Vec<Weak<TransferState>>,
    writes: VecDeque<put::Task>,
    /// The segment of each write that is under way.
    writers: Vec<u64>,
    reserved_bytes: usize,
    is_closing: bool,
}

enum Task {
    Read(get::Task, Staging),
    Scatter(Copier, Vec<(get::VerifiedBuffer, Staging)>),
    Write(put::Task, Staging),
}

impl Pool {
    pub(super) fn start(
        backend: StoreBackend,
        client: Arc<Client>,
        policy: PutPolicy,
        layout: &Layout,
    ) -> Result<Arc<Self>> {
        let staging_bytes = layout.staging_bytes_min().max(STAGING_BYTES);
        let count = (ALL_STAGING_BYTES_MAX / staging_bytes).clamp(2, BUFFERS);
        let (runtime, is_for_device) = (&backend.runtime, layout.is_on_device());
        let buffers = runtime.staging(count, staging_bytes, is_for_device)?;
        let scatterers = (0..SCATTERERS).map(|_| runtime.copier(is_for_device));
        let scatterers = scatterers.collect::<Result<_>>()?;
        let state = Mutex::new(State { buffers, scatterers, ..State::default() });
        let (gatherer, count) = (runtime.copier(is_for_device)?.into(), count.min(THREADS));
        let (work, can_reserve, threads) = Default::default();
        let (process, writers_max) = (Process::current(), count * 3 / 4);
        let context = Context { backend, client, policy, staging_bytes, gatherer };
        let pool = Arc::new(Self {
            context,
            process,
            is_for_device,
            writers_max,
            state,
            work,
            can_reserve,
            threads,
        });
        let start = |name, body: fn(&Self)| -> Result<()> {
            let own = pool.clone();
            let thread = spawn(name, move || body(&own)).inspect_err(|_| pool.close())?;
            pool.threads.lock().push(thread);
            Ok(())
        };
        start("tutti-reserve", Self::reserve_for_puts)?;
        (0..count).try_for_each(|_| start("tutti-pages", Self::move_pages))?;
        Ok(pool)
    }

    pub(super) fn suits(&self, layout: &Layout) -> bool {
        self.is_for_device == layout.is_on_device()
            && self.context.staging_bytes >= layout.staging_bytes_min()
    }

    pub(super) fn check_open(&self) -> Result<()> {
        self.open_state().map(drop)
    }

    fn open_state(&self) -> Result<MutexGuard<'_, State>> {
        Some(self.state.lock()).filter(|state| !state.is_closing).ok_or_else(closed)
    }

    pub(super) fn add_get(&self, transfer: &Arc<TransferState>, by_layer: bool) -> Result<()> {
        let mut state = self.open_state()?;
        let bytes = transfer.spec.keys.len() * transfer.spec.layout.value_bytes();
        state.gets += 1;
        let order =
            Order { rank: state.read_bytes + bytes as u64, get: state.gets, ..Order::default() };
        self.queue_reads(state, get::Task::first(transfer, order, by_layer));
        Ok(())
    }

    fn queue_reads(&self, mut state: MutexGuard<'_, State>, tasks: Vec<(Order, get::Task)>) {
        state.reads.extend(tasks);
        self.work.notify_one();
    }

    pub(super) fn add_put(&self, transfer: Arc<TransferState>, replace: bool) -> Result<()> {
        let mut state = self.open_state()?;
        // While a drive hangs, cancelled puts would pile up.
        state.unreserved.retain(|(transfer, _)| !transfer.has_ended());
        state.puts.retain(|transfer| transfer.strong_count() > 0);
        state.puts.push(Arc::downgrade(&transfer));
        state.unreserved.push_back((transfer, replace));
        self.can_reserve.notify_one();
        Ok(())
    }

    /// Queues the writes of a reservation, and returns when there is room for another.
    fn add_writes(&self, tasks: Vec<put::Task>) {
        let mut state = self.state.lock();
        state.reserved_bytes += tasks.iter().map(put::Task::bytes).sum::<usize>();
        self.work.notify_one();
        state.writes.extend(tasks);
        let is_full = |state: &mut State| state.reserved_bytes >= RESERVED_BYTES_MAX;
        drop(self.can_reserve.wait_while(state, is_full));
    }

    pub(super) fn wait_for_puts(&self) {
        let puts = self.state.lock().puts.clone();
        puts.iter().filter_map(Weak::upgrade).for_each(|transfer| transfer.wait());
    }

    pub(super) fn close(&self) {
        self.state.lock().is_closing = true;
        self.work.notify_all();
        self.can_reserve.notify_all();
        std::mem::take(&mut *self.threads.lock()).into_iter().for_each(|thread| _ = thread.join());
    }

    /// Reserving may wait for an eviction, so it has a thread of its own.
    fn reserve_for_puts(&self) {
        loop {
            let is_idle = |state: &mut State| state.unreserved.is_empty() && !state.is_closing;
            let mut state = self.can_reserve.wait_while(self.state.lock(), is_idle);
            let Some((transfer, replace)) = state.unreserved.pop_front() else {
                return self.work.notify_all();
            };
            state.is_reserving = true;
            drop(state);
            cancel_on_panic(&transfer, || {
                put::reserve_all(&self.context, &transfer, replace, &|tasks| self.add_writes(tasks))
            });
            self.state.lock().is_reserving = false;
        }
    }

    fn move_pages(&self) {
        let thread = Some(rustix::thread::gettid());
        let nice = rustix::process::getpriority_process(thread);
        let _ = nice.and_then(|nice| rustix::process::setpriority_process(thread, nice + NICENESS));
        let mut state = self.state.lock();
        loop {
            if let Some(task) = state.take_task(self.writers_max) {
                // A thread that finds work wakes one more, if there may be work for that one too.
                let has_more = !state.buffers.is_empty()
                    && state.reads.len() + state.writes.len() > 0
                    || !state.scatterers.is_empty() && !state.verified.is_empty();
                drop(state);
                has_more.then(|| self.work.notify_one());
                state = self.run(task);
            } else if state.is_closing && !state.has_gets() && !state.has_puts() {
                return self.work.notify_all();
            } else {
                state = self.work.wait(state);
            }
        }
    }

    fn run(&self, task: Task) -> MutexGuard<'_, State> {
        match task {
            Task::Read(task, staging) => {
                let (transfer, bytes) = (task.transfer().clone(), task.bytes());
                let queue = |tasks| self.queue_reads(self.state.lock(), tasks);
                let read = || task.run(&self.context, &staging, queue);
                let verified = cancel_on_panic(&transfer, read).flatten();
                drop(transfer);
                let mut state = self.state.lock();
                state.readers -= 1;
                state.read_bytes += bytes as u64;
                match verified {
                    Some(verified) => state.verified.push_back((verified, staging)),
                    None => state.buffers.push(staging),
                }
                state
            }
            Task::Scatter(mut copier, mut batch) => {
                cancel_on_panic(&batch[0].0.transfer().clone(), || {
                    get::VerifiedBuffer::scatter(&mut copier, &mut batch)
                });
                let buffers: Vec<_> = batch.into_iter().map(|(_, staging)| staging).collect();
                let mut state = self.state.lock();
                state.buffers.extend(buffers);
                state.scatterers.push(copier);
                state.readers -= 1;
                state
            }
            Task::Write(task, mut staging) => {
                let (bytes, segment) = (task.bytes(), task.segment());
                cancel_on_panic(&task.transfer().clone(), || task.run(&self.context, &mut staging));
                let mut state = self.state.lock();
                let ours = state.writers.iter().position(|&other| other == segment);
                state.writers.swap_remove(ours.expect("`take_write` added it"));
                state.buffers.push(staging);
                state.reserved_bytes -= bytes;
                self.can_reserve.notify_one();
                state
            }
        }
    }
}

impl State {
    fn has_gets(&self) -> bool {
        self.readers > 0 || !self.reads.is_empty() || !self.verified.is_empty()
    }

    fn has_puts(&self) -> bool {
        self.is_reserving || !self.unreserved.is_empty() || !self.writes.is_empty()
    }

    fn take_task(&mut self, writers_max: usize) -> Option<Task> {
        if let Some(transfer) =
            self.verified.front().map(|(verified, _)| verified.transfer().clone())
            && let Some(copier) = self.scatterers.pop()
        {
            let is_alike =
                |(next, _): &mut (get::VerifiedBuffer, _)| Arc::ptr_eq(next.transfer(), &transfer);
            let batch = std::iter::from_fn(|| self.verified.pop_front_if(is_alike));
            let batch = batch.take(SCATTER_BUFFERS_MAX).collect();
            self.readers += 1;
            return Some(Task::Scatter(copier, batch));
        }
        self.buffers.last()?;
        // While there are gets, one write at a time keeps puts moving.
        if self.writers.len() < if self.has_gets() { 1 } else { writers_max }
            && let Some(task) = self.take_write()
        {
            return Some(Task::Write(task, self.buffers.pop()?));
        }
        let (_, task) = self.reads.pop_first()?;
        self.readers += 1;
        Some(Task::Read(task, self.buffers.pop()?))
    }

    /// The oldest write whose segment has the fewest writers.
    fn take_write(&mut self) -> Option<put::Task> {
        let writers =
            |task: &put::Task| self.writers.iter().filter(|&&n| n == task.segment()).count();
        let counts = self.writes.iter().map(writers).enumerate();
        let open = counts.filter(|&(_, writers)| writers < WRITERS_PER_SEGMENT_MAX);
        let task = self.writes.remove(open.min_by_key(|&(_, writers)| writers)?.0)?;
        self.writers.push(task.segment());
        Some(task)
    }
}

/// Runs `work`, and cancels the transfer if it panics, so that nobody is left waiting.
fn cancel_on_panic<T>(transfer: &TransferState, work: impl FnOnce() -> T) -> Option<T> {
    let result = catch_panic(work);
    if result.is_none() {
        transfer.cancel();
    }
    result
}
