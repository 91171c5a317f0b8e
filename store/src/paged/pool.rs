//! The threads that move pages, and the order in which they take work.

use std::collections::{BTreeMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::thread::JoinHandle;

use tutti::{Copier, Result, Staging};

use super::{Job, Layout, get, put};
use crate::format::BLOCK_BYTES;
use crate::protocol::Link;
use crate::shared::{closed, lock, spawn};
use crate::site::Site;

/// A core reads and checks 4 to 5 GB/s from tmpfs, so this many fill a PCIe 5 link.
const THREADS: usize = 16;
/// The threads go on reading while the GPU empties the rest.
const BUFFERS: usize = 48;
/// tmpfs is read twice as fast into buffers that stay in the processor's caches. The two blocks more
/// are for reads that start and end inside blocks.
const STAGING_BYTES: usize = (1280 << 10) + 2 * BLOCK_BYTES as usize;
/// Pages larger than the usual buffer get fewer buffers.
const ALL_STAGING_BYTES_MAX: usize = 512 << 20;
/// Threads that each copy their own buffer queue up in the CUDA driver. So two at a time scatter
/// whatever is ready, and one's copy starts while the other's ends.
const SCATTERERS: usize = 2;
const SCATTER_BUFFERS_MAX: usize = 8;
/// A drive wants several writes at once, but more than a few only wait for a tmpfs file's lock.
const WRITERS_PER_SEGMENT_MAX: usize = 4;
/// How far reservations run ahead of their writes, so that several segments are written at once.
const RESERVED_BYTES_MAX: usize = 1 << 30;
/// The application's own threads, which feed its GPU, go first.
const NICENESS: i32 = 5;

pub(super) struct Pool {
    pub(super) site: Site,
    pub(super) link: Arc<Link>,
    pub(super) staging_bytes: usize,
    pub(super) process: u32,
    pub(super) gatherer: Mutex<Copier>,
    is_for_device: bool,
    /// A quarter of the threads are always free for gets, even if writes hang.
    writers_max: usize,
    state: Mutex<State>,
    /// Wakes the threads that move pages.
    work: Condvar,
    /// Wakes the thread that reserves places.
    room: Condvar,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

/// Lower goes first: a get's rank, its number, and a task's place in it. No two tasks share one.
pub(super) type Order = (u64, u64, (usize, usize, usize));

#[derive(Default)]
struct State {
    /// The last one freed goes out first, as it may be in a cache.
    buffers: Vec<Staging>,
    reads: BTreeMap<Order, get::Task>,
    readers: usize,
    checked: VecDeque<(get::Checked, Staging)>,
    /// Those that no thread has.
    scatterers: Vec<Copier>,
    gets: u64,
    /// A get's rank is this at its submission plus its size. So a short one passes a long one, but
    /// none is passed for ever.
    read_bytes: u64,
    /// Puts that have no places yet, each with whether it replaces.
    unplaced: VecDeque<(Arc<Job>, bool)>,
    is_placing: bool,
    puts: Vec<Weak<Job>>,
    writes: VecDeque<put::Task>,
    /// The segment of each write that is under way.
    writers: Vec<u64>,
    reserved_bytes: usize,
    is_closing: bool,
}

enum Task {
    Read(get::Task, Staging),
    Scatter(Copier, Vec<(get::Checked, Staging)>),
    Write(put::Task, Staging),
}

impl Pool {
    pub(super) fn start(site: Site, link: Arc<Link>, layout: &Layout) -> Result<Arc<Self>> {
        let staging_bytes = layout.staging_bytes_min().max(STAGING_BYTES);
        let count = (ALL_STAGING_BYTES_MAX / staging_bytes).clamp(2, BUFFERS);
        let (runtime, is_for_device) = (&site.runtime, layout.is_on_device());
        let state = Mutex::new(State {
            buffers: runtime.staging(count, staging_bytes, is_for_device)?,
            scatterers: (0..SCATTERERS)
                .map(|_| runtime.copier(is_for_device))
                .collect::<Result<_>>()?,
            ..State::default()
        });
        let (gatherer, count) = (runtime.copier(is_for_device)?.into(), count.min(THREADS));
        let (work, room, threads) = Default::default();
        let (process, writers_max) = (std::process::id(), count * 3 / 4);
        let pool = Arc::new(Self {
            site,
            link,
            staging_bytes,
            process,
            gatherer,
            is_for_device,
            writers_max,
            state,
            work,
            room,
            threads,
        });
        let placer = pool.clone();
        let movers = (0..count).map(|_| {
            let pool = pool.clone();
            spawn("tutti-pages", move || pool.move_pages())
        });
        for thread in [spawn("tutti-places", move || placer.place_puts())].into_iter().chain(movers)
        {
            let thread = thread.inspect_err(|_| pool.close())?;
            lock(&pool.threads).push(thread);
        }
        Ok(pool)
    }

    pub(super) fn suits(&self, layout: &Layout) -> bool {
        self.is_for_device == layout.is_on_device()
            && self.staging_bytes >= layout.staging_bytes_min()
    }

    pub(super) fn check_open(&self) -> Result<()> {
        self.open_state().map(drop)
    }

    fn open_state(&self) -> Result<MutexGuard<'_, State>> {
        Some(lock(&self.state)).filter(|state| !state.is_closing).ok_or_else(closed)
    }

    pub(super) fn add_get(&self, job: &Arc<Job>, by_layer: bool) -> Result<()> {
        let mut state = self.open_state()?;
        let bytes = job.work.keys.len() * job.work.layout.value_bytes();
        state.gets += 1;
        let rank = (state.read_bytes + bytes as u64, state.gets);
        self.queue_reads(state, get::Task::first(job, rank, by_layer));
        Ok(())
    }

    pub(super) fn add_reads(&self, tasks: Vec<(Order, get::Task)>) {
        self.queue_reads(lock(&self.state), tasks);
    }

    fn queue_reads(&self, mut state: MutexGuard<'_, State>, tasks: Vec<(Order, get::Task)>) {
        state.reads.extend(tasks);
        self.work.notify_one();
    }

    pub(super) fn add_put(&self, job: Arc<Job>, replace: bool) -> Result<()> {
        let mut state = self.open_state()?;
        // While a drive hangs, cancelled puts would pile up.
        state.unplaced.retain(|(job, _)| !job.has_ended());
        state.puts.retain(|job| job.strong_count() > 0);
        state.puts.push(Arc::downgrade(&job));
        state.unplaced.push_back((job, replace));
        self.room.notify_one();
        Ok(())
    }

    /// Queues the writes of a reservation, and returns when there is room for another.
    pub(super) fn add_writes(&self, tasks: Vec<put::Task>) {
        let mut state = lock(&self.state);
        state.reserved_bytes += tasks.iter().map(put::Task::bytes).sum::<usize>();
        self.work.notify_one();
        state.writes.extend(tasks);
        drop(self.room.wait_while(state, |state| state.reserved_bytes >= RESERVED_BYTES_MAX));
    }

    pub(super) fn wait_for_puts(&self) {
        let puts = lock(&self.state).puts.clone();
        puts.iter().filter_map(Weak::upgrade).for_each(|job| job.wait());
    }

    pub(super) fn close(&self) {
        lock(&self.state).is_closing = true;
        self.work.notify_all();
        self.room.notify_all();
        std::mem::take(&mut *lock(&self.threads)).into_iter().for_each(|thread| _ = thread.join());
    }

    /// Reserving may wait for an eviction, so it has a thread of its own.
    fn place_puts(&self) {
        loop {
            let is_idle = |state: &mut State| state.unplaced.is_empty() && !state.is_closing;
            let waited = self.room.wait_while(lock(&self.state), is_idle);
            let mut state = waited.unwrap_or_else(PoisonError::into_inner);
            let Some((job, replace)) = state.unplaced.pop_front() else {
                return self.work.notify_all();
            };
            state.is_placing = true;
            drop(state);
            contain(&job, || put::place(self, &job, replace));
            lock(&self.state).is_placing = false;
        }
    }

    fn move_pages(&self) {
        let thread = Some(rustix::thread::gettid());
        let nice = rustix::process::getpriority_process(thread);
        let _ = nice.and_then(|nice| rustix::process::setpriority_process(thread, nice + NICENESS));
        let mut state = lock(&self.state);
        loop {
            if let Some(task) = state.take_task(self.writers_max) {
                // Each thread that finds work calls another, if that one may find some too.
                let has_more = !state.buffers.is_empty()
                    && state.reads.len() + state.writes.len() > 0
                    || !state.scatterers.is_empty() && !state.checked.is_empty();
                drop(state);
                has_more.then(|| self.work.notify_one());
                state = self.run(task);
            } else if state.is_closing && !state.has_gets() && !state.has_puts() {
                return self.work.notify_all();
            } else {
                state = self.work.wait(state).unwrap_or_else(PoisonError::into_inner);
            }
        }
    }

    fn run(&self, task: Task) -> MutexGuard<'_, State> {
        match task {
            Task::Read(task, staging) => {
                let (job, bytes) = (task.job().clone(), task.bytes());
                let checked = contain(&job, || task.run(self, &staging)).flatten();
                drop(job);
                let mut state = lock(&self.state);
                (state.readers, state.read_bytes) =
                    (state.readers - 1, state.read_bytes + bytes as u64);
                match checked {
                    Some(checked) => state.checked.push_back((checked, staging)),
                    None => state.buffers.push(staging),
                }
                state
            }
            Task::Scatter(mut copier, mut batch) => {
                contain(&batch[0].0.job().clone(), || {
                    get::Checked::scatter(&mut copier, &mut batch)
                });
                let buffers: Vec<_> = batch.into_iter().map(|(_, staging)| staging).collect();
                let mut state = lock(&self.state);
                state.buffers.extend(buffers);
                state.scatterers.push(copier);
                state.readers -= 1;
                state
            }
            Task::Write(task, mut staging) => {
                let (bytes, segment) = (task.bytes(), task.segment());
                contain(&task.job().clone(), || task.run(self, &mut staging));
                let mut state = lock(&self.state);
                let ours = state.writers.iter().position(|&other| other == segment);
                state.writers.swap_remove(ours.expect("`take_write` added it"));
                state.buffers.push(staging);
                state.reserved_bytes -= bytes;
                self.room.notify_one();
                state
            }
        }
    }
}

impl State {
    fn has_gets(&self) -> bool {
        self.readers > 0 || !self.reads.is_empty() || !self.checked.is_empty()
    }

    fn has_puts(&self) -> bool {
        self.is_placing || !self.unplaced.is_empty() || !self.writes.is_empty()
    }

    fn take_task(&mut self, writers_max: usize) -> Option<Task> {
        if let Some(job) = self.checked.front().map(|(checked, _)| checked.job().clone())
            && let Some(copier) = self.scatterers.pop()
        {
            let is_alike = |(next, _): &mut (get::Checked, _)| Arc::ptr_eq(next.job(), &job);
            let batch = std::iter::from_fn(|| self.checked.pop_front_if(is_alike));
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

/// After a panic, nobody may be left waiting for the job.
fn contain<T>(job: &Job, work: impl FnOnce() -> T) -> Option<T> {
    let result = catch_unwind(AssertUnwindSafe(work)).ok();
    if result.is_none() {
        tracing::error!("a transfer of pages panicked");
        job.cancel();
    }
    result
}
