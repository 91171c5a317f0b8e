//! Turns requests into coding tasks of about a band. Large requests are split, and neighbours are
//! joined, so that small writes which together fill a stripe need no reads.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use tutti_drives::QueueFactory;
use tutti_os::thread_pool::{Task, ThreadPool};
use tutti_sdk::{Buffer, Direction, Error, Queue, Request, Result, Wait};

use super::directories::Directories;
use super::resolver::ErasureTarget;
use crate::array::Workspace;
use crate::object::Object;

/// Each thread blocks on its task's I/O, so this also limits the tasks in flight on the drives.
const THREADS_MAX: usize = 16;

/// A request that completes when its last fragment is dropped. If bytes are left and no error was
/// recorded, as after a panic, the request is dropped unanswered, which fails it.
struct SplitRequest {
    /// `None` only while it is being dropped.
    request: Option<Request<ErasureTarget>>,
    bytes_left: AtomicU64,
    error: OnceLock<Error>,
}

impl Drop for SplitRequest {
    fn drop(&mut self) {
        match (self.request.take(), self.error.take()) {
            (Some(request), Some(error)) => request.complete(Err(error)),
            (Some(request), None) if *self.bytes_left.get_mut() == 0 => request.complete(Ok(())),
            _ => {}
        }
    }
}

/// The part of a request that is in one band.
struct Fragment {
    parent: Arc<SplitRequest>,
    bytes: Range<u64>,
}

impl Fragment {
    fn request(&self) -> &Request<ErasureTarget> {
        self.parent.request.as_ref().expect("the request outlives its fragments")
    }

    fn object(&self) -> &Object<Directories> {
        &self.request().target().0
    }

    /// Fragments can share a task if their keys are equal.
    fn task_key(&self) -> (Direction, *const Object<Directories>) {
        (self.request().direction(), self.object())
    }

    /// The request's buffer, and this fragment's offset in it.
    fn buffer(&self) -> (Buffer<'_>, usize) {
        (self.request().buffer(), (self.bytes.start - self.request().offset()) as usize)
    }

    fn finish(&self, result: &Result<()>) {
        match result {
            Ok(()) => {
                self.parent.bytes_left.fetch_sub(self.bytes.end - self.bytes.start, Relaxed);
            }
            Err(error) => drop(self.parent.error.get_or_init(|| error.clone())),
        }
    }
}

/// Fragments of one object, in one direction.
struct CodingTask(Vec<Fragment>);

impl Task for CodingTask {
    const THREAD_NAME: &str = "tutti-erasure";
    const STACK_BYTES: usize = 2 << 20;
    type WorkerState = Workspace<Directories>;

    fn run(self, workspace: &mut Self::WorkerState, mark_idle: impl FnOnce()) {
        // After a panic, dropping the task fails its requests.
        let _ = catch_unwind(AssertUnwindSafe(|| self.execute(workspace)));
        mark_idle();
    }
}

impl CodingTask {
    fn execute(&self, workspace: &mut Workspace<Directories>) {
        let result = transfer(&self.0, workspace);
        let is_busy = result.as_ref().is_err_and(|error| error.code() == tutti_sdk::Code::Busy);
        if result.is_ok() || is_busy || self.0.len() == 1 {
            return self.0.iter().for_each(|fragment| fragment.finish(&result));
        }
        // Retry singly, so that no request fails because of a neighbour. `BUSY` would only recur.
        self.0.chunks(1).for_each(|fragment| fragment[0].finish(&transfer(fragment, workspace)));
    }
}

fn transfer(fragments: &[Fragment], workspace: &mut Workspace<Directories>) -> Result<()> {
    let ranges: Vec<_> = fragments.iter().map(|fragment| fragment.bytes.clone()).collect();
    let object = fragments[0].object();
    match fragments[0].request().direction() {
        Direction::Read => object.read(workspace, &ranges, |number, at, bytes| {
            if let (Buffer::Read(mut into), start) = fragments[number].buffer() {
                into.copy_from(start + at, bytes);
            }
        }),
        Direction::Write => object.write(workspace, &ranges, |number, at, bytes| {
            if let (Buffer::Write(from), start) = fragments[number].buffer() {
                from.copy_to(start + at, bytes);
            }
        }),
    }
}

/// The threads that code, verify and move bytes. Each has one of the granted queues.
pub(super) struct CodingPool {
    threads: ThreadPool<CodingTask>,
    pub(super) io: QueueFactory,
}

impl CodingPool {
    pub(super) fn new(io: QueueFactory) -> Self {
        let threads_max = THREADS_MAX.min(io.limits.queues as usize);
        Self { threads: ThreadPool::new(threads_max, None), io }
    }

    fn submit(&self, task: CodingTask) {
        let workspace = || self.io.blocking_queue().map(Workspace::new);
        if let Err((task, error)) = self.threads.submit(task, workspace) {
            task.0.iter().for_each(|fragment| fragment.finish(&Err(error.clone())));
        }
    }
}

pub(super) struct ErasureQueue {
    pool: Arc<CodingPool>,
    pending: Vec<Fragment>,
}

impl ErasureQueue {
    pub(super) fn new(pool: Arc<CodingPool>) -> Self {
        Self { pool, pending: Vec::new() }
    }

    /// Gives the fragments of each band to one task. Scattered ones share a task too, up to a
    /// band's worth of rows, so that each thread keeps many commands in flight.
    fn dispatch(&mut self) {
        self.pending.sort_by_key(|fragment| (fragment.task_key(), fragment.bytes.start));
        let per_thread = self.pending.len().div_ceil(self.pool.threads.threads_max());
        let (mut task, mut rows) = (Vec::<Fragment>::new(), 0);
        for fragment in self.pending.drain(..) {
            let geometry = fragment.object().array.geometry;
            let band = |fragment: &Fragment| fragment.bytes.start / geometry.band_bytes();
            if let Some(last) = task.last() {
                let is_full = rows >= geometry.band_rows() || task.len() >= per_thread;
                if last.task_key() != fragment.task_key()
                    || band(last) != band(&fragment) && is_full
                {
                    self.pool.submit(CodingTask(std::mem::take(&mut task)));
                    rows = 0;
                }
            }
            // An unaligned fragment can touch one more sector than its length suggests.
            rows +=
                (fragment.bytes.end - fragment.bytes.start).div_ceil(geometry.sector as u64) + 1;
            task.push(fragment);
        }
        if !task.is_empty() {
            self.pool.submit(CodingTask(task));
        }
    }
}

impl Queue<ErasureTarget> for ErasureQueue {
    fn submit(&mut self, request: Request<ErasureTarget>) {
        let (start, length) = (request.offset(), request.len() as u64);
        let bands = request.target().0.array.geometry.bands(start..start + length);
        let (bytes_left, error) = (length.into(), OnceLock::new());
        let parent = Arc::new(SplitRequest { request: Some(request), bytes_left, error });
        self.pending.extend(bands.map(|bytes| Fragment { parent: parent.clone(), bytes }));
    }

    fn poll(&mut self, wait: Wait<'_>) -> Result<()> {
        self.dispatch();
        wait.for_other_threads();
        Ok(())
    }
}
