//! The threads that move pages, and the order in which they take work.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

use rustix_futex_sync::{Condvar, Mutex, MutexGuard};
use tutti::{Copier, Result, Staging, StorageRuntime};
use tutti_os::fork::Process;
use tutti_os::thread::{catch_panic, spawn};

use super::context::Context;
use super::get::{self, Order};
use super::layout::Layout;
use super::put;
use super::transfer::TransferState;
use crate::client::Client;
use crate::format::BLOCK_BYTES;
use crate::log::closed;
use crate::options::Options;
use crate::remote::Remote;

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
/// How far each drive's reservations run ahead of their writes, so that several segments are written at once.
const RESERVED_BYTES_MAX: usize = 1 << 30;
/// The pool runs at a lower priority than the application's own threads, which feed its GPU.
const NICENESS: i32 = 5;
/// How often a close that is waiting checks whether a drive hangs.
const CLOSE_POLL: Duration = Duration::from_millis(250);

pub(super) struct Pool {
    pub(super) context: Context,
    pub(super) process: Process,
    is_for_device: bool,
    limits: Limits,
    state: Mutex<State>,
    /// Wakes the threads that move pages.
    work: Condvar,
    /// Wakes the threads that begin puts and reserve space for them.
    can_reserve: Condvar,
    /// Signalled when a thread exits.
    exited: Condvar,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

#[derive(Clone, Copy)]
struct Limits {
    /// A quarter of the threads are always free for gets, even if writes hang.
    writers: usize,
    /// In a set, half of the threads are always free for the other drives, even if one hangs.
    threads_per_drive: usize,
}

#[derive(Default)]
struct DriveState {
    reads: BTreeMap<Order, get::Task>,
    /// How many threads are reading or writing it.
    threads: usize,
    /// The bytes of its writes that have space and have not ended.
    reserved_bytes: usize,
}

#[derive(Default)]
struct State {
    /// The free buffers. The last one freed is used first, as it may still be in a processor's cache.
    buffers: Vec<Staging>,
    lookups: BTreeMap<Order, get::Task>,
    drives: Vec<DriveState>,
    /// How many threads are reading or scattering.
    readers: usize,
    verified: VecDeque<(get::VerifiedBuffer, Staging)>,
    /// The copiers that no thread is using.
    scatterers: Vec<Copier>,
    gets: u64,
    /// The bytes read so far. A get's rank is this number at its submission plus its own size, so a
    /// short get overtakes a long one, but none is overtaken for ever.
    read_bytes: u64,
    /// Puts that have not begun, each with whether it replaces keys that are present.
    waiting: VecDeque<(Arc<TransferState>, bool)>,
    /// How many puts are being begun, or are reserving space on some drive.
    reserving: usize,
    puts: Vec<Weak<TransferState>>,
    writes: VecDeque<put::Task>,
    /// The segment of each write that is under way.
    writers: Vec<(usize, u64)>,
    running_threads: usize,
    is_closing: bool,
}

enum Task {
    Read(get::Task, Staging),
    Scatter(Copier, Vec<(get::VerifiedBuffer, Staging)>),
    Write(put::Task, Staging),
}

impl Pool {
    pub(super) fn start(
        runtime: Arc<StorageRuntime>,
        (client, remote): (Arc<Client>, Option<Arc<Remote>>),
        options: &Options,
        layout: &Layout,
    ) -> Result<Arc<Self>> {
        let staging_bytes = layout.staging_bytes_min().max(STAGING_BYTES);
        let count = (ALL_STAGING_BYTES_MAX / staging_bytes).clamp(2, BUFFERS);
        let is_for_device = layout.is_on_device();
        let buffers = runtime.staging(count, staging_bytes, is_for_device)?;
        let scatterers = (0..SCATTERERS).map(|_| runtime.copier(is_for_device));
        let scatterers = scatterers.collect::<Result<_>>()?;
        let drives = client.drives.iter().map(|_| DriveState::default()).collect();
        let state = Mutex::new(State { buffers, scatterers, drives, ..State::default() });
        let (gatherer, count) = (runtime.copier(is_for_device)?.into(), count.min(THREADS));
        let (work, can_reserve, exited, threads) = Default::default();
        let threads_per_drive = if client.drives.len() > 1 { count / 2 } else { count };
        let (process, limits) =
            (Process::current(), Limits { writers: count * 3 / 4, threads_per_drive });
        let context =
            Context { runtime, client, remote, options: options.clone(), staging_bytes, gatherer };
        let pool = Arc::new(Self {
            context,
            process,
            is_for_device,
            limits,
            state,
            work,
            can_reserve,
            exited,
            threads,
        });
        let start = |name, body: fn(&Arc<Self>)| -> Result<()> {
            let own = pool.clone();
            let thread = spawn(name, move || {
                body(&own);
                own.state.lock().running_threads -= 1;
                own.exited.notify_all();
            });
            let thread = thread.inspect_err(|_| pool.close(&|| false))?;
            pool.state.lock().running_threads += 1;
            pool.threads.lock().push(thread);
            Ok(())
        };
        start("tutti-begin", Self::begin_puts)?;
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
        for (order, task) in tasks {
            match task.drive() {
                Some(drive) => state.drives[drive].reads.insert(order, task),
                None => state.lookups.insert(order, task),
            };
        }
        self.work.notify_one();
    }

    pub(super) fn add_put(&self, transfer: Arc<TransferState>, replace: bool) -> Result<()> {
        let mut state = self.open_state()?;
        // While a drive hangs, cancelled puts would pile up.
        state.waiting.retain(|(transfer, _)| !transfer.has_ended());
        state.puts.retain(|transfer| transfer.strong_count() > 0);
        state.puts.push(Arc::downgrade(&transfer));
        state.waiting.push_back((transfer, replace));
        self.can_reserve.notify_all();
        Ok(())
    }

    /// Queues the writes of a reservation, and returns when there is room for another.
    fn add_writes(&self, drive: usize, tasks: Vec<put::Task>) {
        let mut state = self.state.lock();
        state.drives[drive].reserved_bytes += tasks.iter().map(put::Task::bytes).sum::<usize>();
        self.work.notify_one();
        state.writes.extend(tasks);
        let is_full = |state: &mut State| state.drives[drive].reserved_bytes >= RESERVED_BYTES_MAX;
        drop(self.can_reserve.wait_while(state, is_full));
    }

    pub(super) fn wait_for_puts(&self) {
        let puts = self.state.lock().puts.clone();
        puts.iter().filter_map(Weak::upgrade).for_each(|transfer| transfer.wait());
    }

    pub(super) fn close(&self, hangs: &dyn Fn() -> bool) {
        let mut state = self.state.lock();
        state.is_closing = true;
        self.work.notify_all();
        self.can_reserve.notify_all();
        while state.running_threads > 0 {
            state = self.exited.wait_timeout(state, CLOSE_POLL).0;
            let is_only_hung = state.waiting.is_empty()
                && state.puts.iter().filter_map(Weak::upgrade).all(|it| it.has_ended());
            if is_only_hung && hangs() {
                return;
            }
        }
        drop(state);
        std::mem::take(&mut *self.threads.lock()).into_iter().for_each(|thread| _ = thread.join());
    }

    /// Beginning a put may wait for a stream or for the owner, so it has a thread of its own.
    fn begin_puts(self: &Arc<Self>) {
        loop {
            let is_idle = |state: &mut State| state.waiting.is_empty() && !state.is_closing;
            let mut state = self.can_reserve.wait_while(self.state.lock(), is_idle);
            let Some((transfer, replaces)) = state.waiting.pop_front() else {
                return self.work.notify_all();
            };
            state.reserving += 1;
            drop(state);
            let puts =
                cancel_on_panic(&transfer, || put::begin(&self.context, &transfer, replaces));
            for put in puts.into_iter().flatten() {
                let (pool, drive) = (self.clone(), put.drive());
                self.state.lock().reserving += 1;
                self.context.client.queue_put(drive, move || {
                    let queue = |tasks| pool.add_writes(drive, tasks);
                    cancel_on_panic(&put.transfer().clone(), || {
                        put.reserve_all(&pool.context, &queue)
                    });
                    pool.end_reserving();
                });
            }
            self.end_reserving();
        }
    }

    fn end_reserving(&self) {
        let mut state = self.state.lock();
        state.reserving -= 1;
        if state.is_closing {
            self.work.notify_all();
        }
    }

    fn move_pages(self: &Arc<Self>) {
        let thread = Some(rustix::thread::gettid());
        let nice = rustix::process::getpriority_process(thread);
        let _ = nice.and_then(|nice| rustix::process::setpriority_process(thread, nice + NICENESS));
        let mut state = self.state.lock();
        loop {
            if let Some(task) = state.take_task(self.limits) {
                // A thread that finds work wakes one more, if there may be work for that one too.
                let has_more = !state.buffers.is_empty()
                    && (state.has_queued_reads() || !state.writes.is_empty())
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
                let (transfer, bytes, drive) =
                    (task.transfer().clone(), task.bytes(), task.drive());
                let queue = |tasks| self.queue_reads(self.state.lock(), tasks);
                let read = || task.run(&self.context, &staging, queue);
                let verified = cancel_on_panic(&transfer, read).flatten();
                drop(transfer);
                let mut state = self.state.lock();
                state.readers -= 1;
                drive.inspect(|&drive| state.drives[drive].threads -= 1);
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
                state.drives[segment.0].reserved_bytes -= bytes;
                state.drives[segment.0].threads -= 1;
                self.can_reserve.notify_all();
                state
            }
        }
    }
}

impl State {
    fn has_queued_reads(&self) -> bool {
        !self.lookups.is_empty() || self.drives.iter().any(|drive| !drive.reads.is_empty())
    }

    fn has_gets(&self) -> bool {
        self.readers > 0 || self.has_queued_reads() || !self.verified.is_empty()
    }

    fn has_puts(&self) -> bool {
        self.reserving > 0 || !self.waiting.is_empty() || !self.writes.is_empty()
    }

    fn take_task(&mut self, limits: Limits) -> Option<Task> {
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
        if self.writers.len() < limits.writers
            && let Some(task) = self.take_write(limits)
        {
            return Some(Task::Write(task, self.buffers.pop()?));
        }
        let open = self.drives.iter_mut().filter(|drive| drive.threads < limits.threads_per_drive);
        let queues = open.map(|drive| &mut drive.reads).chain([&mut self.lookups]);
        let first = queues.filter_map(BTreeMap::first_entry).min_by_key(|first| *first.key());
        let task = first?.remove();
        task.drive().inspect(|&drive| self.drives[drive].threads += 1);
        self.readers += 1;
        Some(Task::Read(task, self.buffers.pop()?))
    }

    /// The oldest write whose segment has the fewest writers.
    fn take_write(&mut self, limits: Limits) -> Option<put::Task> {
        let has_gets = self.has_gets();
        let writers = |task: &put::Task| {
            let (drive, number) = task.segment();
            let on_drive = self.writers.iter().filter(|(other, _)| *other == drive);
            // While there are gets, one write at a time on each drive keeps puts moving.
            let is_open = self.drives[drive].threads < limits.threads_per_drive
                && !(has_gets && on_drive.clone().next().is_some());
            let count = on_drive.filter(|(_, other)| *other == number).count();
            (is_open && count < WRITERS_PER_SEGMENT_MAX).then_some(count)
        };
        let open =
            self.writes.iter().enumerate().filter_map(|(at, task)| Some((writers(task)?, at)));
        let task = self.writes.remove(open.min()?.1)?;
        self.writers.push(task.segment());
        self.drives[task.segment().0].threads += 1;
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
