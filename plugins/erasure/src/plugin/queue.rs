//! Turning requests into tasks of about a band: large ones are cut, and neighbours are joined, so
//! that small writes which together fill a stripe read nothing.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use tutti_drives::Io;
use tutti_os::thread_pool::{Task, ThreadPool};
use tutti_sdk::{Buffer, Direction, Error, Queue, Request, Result, Wait};

use super::datapath::OpenObject;
use super::files::Directories;
use crate::array::Workspace;
use crate::object::Object;

/// A thread waits for its task's I/O, so this is also how many tasks are at the drives.
const THREADS_MAX: usize = 16;

/// A request, which ends when its last piece is dropped.
struct Flight {
    /// `None` only while it is being dropped.
    request: Option<Request<OpenObject>>,
    bytes_left: AtomicU64,
    error: OnceLock<Error>,
}

impl Drop for Flight {
    fn drop(&mut self) {
        match (self.request.take(), self.error.take()) {
            (Some(request), Some(error)) => request.complete(Err(error)),
            (Some(request), None) if *self.bytes_left.get_mut() == 0 => request.complete(Ok(())),
            _ => {}
        }
    }
}

/// The part of a request that is in one band.
struct Piece {
    flight: Arc<Flight>,
    bytes: Range<u64>,
}

impl Piece {
    fn request(&self) -> &Request<OpenObject> {
        self.flight.request.as_ref().expect("a flight has its request")
    }

    fn object(&self) -> &Object<Directories> {
        &self.request().target().0
    }

    /// Pieces can share a task if these are equal.
    fn kind(&self) -> (Direction, *const Object<Directories>) {
        (self.request().direction(), self.object())
    }

    fn buffer(&self) -> (Buffer<'_>, usize) {
        (self.request().buffer(), (self.bytes.start - self.request().offset()) as usize)
    }

    fn end(&self, result: &Result<()>) {
        match result {
            Ok(()) => {
                self.flight.bytes_left.fetch_sub(self.bytes.end - self.bytes.start, Relaxed);
            }
            Err(error) => drop(self.flight.error.get_or_init(|| error.clone())),
        }
    }
}

/// Pieces of one object, in one direction.
struct CodingTask(Vec<Piece>);

impl Task for CodingTask {
    const THREAD_NAME: &str = "tutti-erasure";
    const STACK_BYTES: usize = 2 << 20;
    type WorkerState = Workspace<Directories>;

    fn run(self, workspace: &mut Self::WorkerState, mark_idle: impl FnOnce()) {
        // After a panic, dropping the task fails its requests.
        let _ = catch_unwind(AssertUnwindSafe(|| self.serve(workspace)));
        mark_idle();
    }
}

impl CodingTask {
    fn serve(&self, workspace: &mut Workspace<Directories>) {
        let result = transfer(&self.0, workspace);
        let is_shared_fault =
            result.as_ref().is_err_and(|error| error.code() == tutti_sdk::Code::Busy);
        if result.is_ok() || is_shared_fault || self.0.len() == 1 {
            return self.0.iter().for_each(|piece| piece.end(&result));
        }
        // Each request gets the result that it would have had alone.
        self.0.chunks(1).for_each(|piece| piece[0].end(&transfer(piece, workspace)));
    }
}

fn transfer(pieces: &[Piece], workspace: &mut Workspace<Directories>) -> Result<()> {
    let ranges: Vec<_> = pieces.iter().map(|piece| piece.bytes.clone()).collect();
    let object = pieces[0].object();
    match pieces[0].request().direction() {
        Direction::Read => object.read(workspace, &ranges, |number, at, bytes| {
            if let (Buffer::Read(mut into), start) = pieces[number].buffer() {
                into.copy_from(start + at, bytes);
            }
        }),
        Direction::Write => object.write(workspace, &ranges, |number, at, bytes| {
            if let (Buffer::Write(from), start) = pieces[number].buffer() {
                from.copy_to(start + at, bytes);
            }
        }),
    }
}

/// The threads that code, verify and move bytes. Each has one of the granted queues.
pub(super) struct Coders {
    pool: ThreadPool<CodingTask>,
    pub(super) io: Io,
}

impl Coders {
    pub(super) fn new(io: Io) -> Self {
        let threads_max = THREADS_MAX.min(io.limits().queues as usize);
        Self { pool: ThreadPool::new(threads_max, None), io }
    }

    fn assign(&self, task: CodingTask) {
        let workspace = || self.io.batcher().map(Workspace::new);
        if let Err((task, error)) = self.pool.submit(task, workspace) {
            task.0.iter().for_each(|piece| piece.end(&Err(error.clone())));
        }
    }
}

pub(super) struct ErasureQueue {
    coders: Arc<Coders>,
    held: Vec<Piece>,
}

impl ErasureQueue {
    pub(super) fn new(coders: Arc<Coders>) -> Self {
        Self { coders, held: Vec::new() }
    }

    /// Gives the pieces of each band to one task. Scattered ones share a task too, up to a band's
    /// rows, so that each thread keeps many commands at the drives.
    fn dispatch(&mut self) {
        self.held.sort_by_key(|piece| (piece.kind(), piece.bytes.start));
        let pieces_per_thread = self.held.len().div_ceil(self.coders.pool.threads_max());
        let (mut task, mut rows) = (Vec::<Piece>::new(), 0);
        for piece in self.held.drain(..) {
            let geometry = piece.object().array.geometry;
            let band = |piece: &Piece| piece.bytes.start / geometry.band_bytes();
            if let Some(last) = task.last() {
                let is_full = rows >= geometry.band_rows() || task.len() >= pieces_per_thread;
                if last.kind() != piece.kind() || band(last) != band(&piece) && is_full {
                    self.coders.assign(CodingTask(std::mem::take(&mut task)));
                    rows = 0;
                }
            }
            // It may straddle one more sector than its length needs.
            rows += (piece.bytes.end - piece.bytes.start).div_ceil(geometry.sector as u64) + 1;
            task.push(piece);
        }
        if !task.is_empty() {
            self.coders.assign(CodingTask(task));
        }
    }
}

impl Queue<OpenObject> for ErasureQueue {
    fn submit(&mut self, request: Request<OpenObject>) {
        let (start, length) = (request.offset(), request.len() as u64);
        let bands = request.target().0.array.geometry.bands(start..start + length);
        let (bytes_left, error) = (length.into(), OnceLock::new());
        let flight = Arc::new(Flight { request: Some(request), bytes_left, error });
        self.held.extend(bands.map(|bytes| Piece { flight: flight.clone(), bytes }));
    }

    fn poll(&mut self, wait: Wait<'_>) -> Result<()> {
        self.dispatch();
        wait.for_other_threads();
        Ok(())
    }
}
