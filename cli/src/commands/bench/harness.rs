//! What the storage workloads run on: it starts a runtime, creates objects and runs the rounds.

use std::ops::Range;
use std::path::Path;
use std::sync::{Mutex, MutexGuard};
use std::thread::{Builder, Scope, ScopedJoinHandle};

use indicatif::ProgressBar;
use tempfile::TempDir;
use tutti::{
    BackendInfo, ByteSize, Capability, Code, Direction, DriveCounts, Error, Memory, MemoryKind,
    Request, Result, Spec, StorageRuntime, Target,
};

use super::args::{MemoryArgs, StorageArgs};
use super::block_pool::MemoryType;
use super::drive::{self, DriveInfo};
use super::measure::Measurement;
use super::pattern::{POISON, Pattern};
use super::system;
use crate::failure::{CommandResult, Failure};
use crate::runtime::{backend_of, directory_spec, require_gpu};
use crate::temporary::{self, TemporaryObject};
use crate::{interrupt, output};

pub(super) const ROUNDS: usize = 2;
/// Objects are filled and verified about this much at a time.
const WINDOW_BYTES: usize = 8 << 20;

/// The space and settings that a workload needs.
#[derive(Default)]
pub(super) struct HarnessOptions<'a> {
    pub(super) stored_bytes: u64,
    pub(super) host_bytes: u64,
    pub(super) memory_args: Option<&'a MemoryArgs>,
    /// The URIs of existing targets to use instead of new objects.
    pub(super) overwrite: &'a [String],
    /// `queues` and `stripe_unit` apply only to scratch directories. A config is never altered.
    pub(super) queues: Option<usize>,
    pub(super) stripe_unit: Option<usize>,
}

pub(super) struct Harness {
    /// The `--overwrite` targets, each with the number of its bytes that this round has allocated.
    targets: Mutex<Vec<(Target, u64)>>,
    pub(super) runtime: StorageRuntime,
    pub(super) backend: BackendInfo,
    pub(super) drives: Vec<DriveInfo>,
    status: ProgressBar,
    /// Declared after `runtime`, so that the directories are removed only once it has stopped.
    _scratch: Vec<TempDir>,
}

/// A temporary object, which is removed when dropped, or a range of an `--overwrite` target.
pub(super) struct BenchObject<'a> {
    pub(super) target: Target,
    start: u64,
    size: usize,
    _temporary: Option<TemporaryObject<'a>>,
}

impl BenchObject<'_> {
    /// Wraps a whole target, which the caller must remove.
    pub(super) fn whole(target: Target, size: usize) -> Self {
        Self { target, start: 0, size, _temporary: None }
    }

    #[inline]
    pub(super) fn request<'a>(
        &'a self,
        direction: Direction,
        offset: u64,
        memory: &'a Memory,
        bytes: Range<usize>,
    ) -> Request<'a> {
        Request::new(direction, &self.target, self.start + offset, memory, bytes)
    }
}

impl Harness {
    pub(super) fn new(storage: &StorageArgs, options: &HarnessOptions) -> CommandResult<Self> {
        let config = storage.config.as_ref().map(Spec::from_file).transpose()?;
        interrupt::defer()?;
        let mut parents = storage.directories();
        if config.is_none() && parents.is_empty() {
            parents.push(".".into());
        }
        let scratch = parents.iter().map(|dir| create_scratch(dir)).collect::<Result<Vec<_>>>()?;
        let paths: Vec<_> = scratch.iter().map(TempDir::path).collect();
        let scratch_spec = || directory_spec(&paths, options.queues, options.stripe_unit);
        let mut spec = config.unwrap_or_else(scratch_spec);
        match options.memory_args {
            Some(&MemoryArgs { memory: MemoryType::Device, gpu }) => spec = require_gpu(spec, gpu)?,
            Some(MemoryArgs { gpu: Some(_), .. }) => {
                let cause = "--gpu has no effect on host memory; add --memory device";
                return Err(Failure::Usage(cause.into()));
            }
            _ => {}
        }
        let runtime = StorageRuntime::new(&spec)?;
        let first = runtime.backends().next().map(|backend| &backend.scheme);
        let scheme = storage.scheme.as_ref().or(first).cloned().unwrap_or_default();
        let uri = options.overwrite.first().cloned().unwrap_or_else(|| format!("{scheme}://"));
        let backend = backend_of(&runtime, &uri)?.clone();
        let targets = Mutex::new(open_overwrite_targets(&runtime, &backend, options.overwrite)?);
        temporary::remove_stale_objects(&runtime, &backend.scheme);

        let counts = drive_counts(&runtime, &backend);
        let mut paths: Vec<_> = scratch.iter().filter_map(|dir| dir.path().parent()).collect();
        if paths.is_empty() {
            paths.extend(counts.iter().map(|drive| Path::new(&drive.path)));
        }
        // Skip missing drives, since a backend with redundancy can start without them.
        let present = paths.into_iter().enumerate().filter(|(_, path)| path.exists());
        let drives: Vec<_> =
            present.map(|(n, path)| DriveInfo::describe(n, path)).collect::<Result<_>>()?;
        let new_bytes = if options.overwrite.is_empty() { options.stored_bytes } else { 0 };
        let on_tmpfs = drive::check_space(&drives, new_bytes)?;
        let is_durable = backend.supports(Capability::DURABLE);
        let stored_in_memory = if is_durable { on_tmpfs } else { options.stored_bytes };
        system::check_memory(options.host_bytes.saturating_add(stored_in_memory))?;
        let status = output::status_line();
        Ok(Self { targets, runtime, backend, drives, status, _scratch: scratch })
    }

    /// Like [`Measurement::time`], but it also adds each drive's traffic during `work`.
    pub(super) fn time<T>(&self, measured: &mut Measurement, work: impl FnOnce() -> T) -> T {
        let before = drive_counts(&self.runtime, &self.backend);
        let result = measured.time(work);
        measured.add_counts(&before, &drive_counts(&self.runtime, &self.backend));
        result
    }

    /// Runs the rounds. Each must create and drop its own objects, so that it starts from scratch.
    pub(super) fn rounds(
        &self,
        round: &mut dyn FnMut() -> Result<Measurement>,
    ) -> Result<Vec<Measurement>> {
        let rounds = (1..=ROUNDS).map(|number| {
            self.status.set_prefix(format!("round {number} of {ROUNDS}: "));
            self.targets().iter_mut().for_each(|(_, used)| *used = 0);
            round().map_err(|error| error.context(format_args!("round {number}")))
        });
        let rounds = rounds.collect();
        self.status.finish_and_clear();
        rounds
    }

    fn targets(&self) -> MutexGuard<'_, Vec<(Target, u64)>> {
        self.targets.lock().expect("no holder panics")
    }

    /// Shows the round's current step on the terminal.
    pub(super) fn phase(&self, what: &'static str) {
        self.status.set_message(what);
    }

    /// Creates a temporary object or, with `--overwrite`, takes a range of the least used target.
    pub(super) fn create(&self, label: &str, size: usize) -> Result<BenchObject<'_>> {
        interrupt::check()?;
        let mut targets = self.targets();
        let Some((target, used)) = targets.iter_mut().min_by_key(|(_, used)| *used) else {
            drop(targets);
            let (name, target) =
                TemporaryObject::create(&self.runtime, &self.backend.scheme, label, size as u64)?;
            return Ok(BenchObject { target, start: 0, size, _temporary: Some(name) });
        };
        let (start, capacity) = (used.next_multiple_of(1 << 20), target.size()?);
        *used = start + size as u64;
        if *used > capacity {
            let (uri, size, used) = (target.uri(), ByteSize(capacity), ByteSize(*used));
            let cause =
                format!("{uri} has {size}, and the benchmark needs {used}; make it smaller");
            return Err(Code::OutOfRange.error(cause));
        }
        Ok(BenchObject { target: self.runtime.open(target.uri())?, start, size, _temporary: None })
    }

    /// Writes the whole object, because holes would be read at memory speed.
    pub(super) fn fill(&self, object: &BenchObject, pattern: Pattern) -> Result<()> {
        let size = object.size;
        let mut window = self.runtime.allocate(size.min(WINDOW_BYTES), MemoryKind::Host)?;
        for at in (0..size).step_by(window.len()) {
            interrupt::check()?;
            let length = window.len().min(size - at);
            pattern.at(at as u64).fill(&mut window.bytes_mut()?[..length]);
            let write = object.request(Direction::Write, at as u64, &window, 0..length);
            self.runtime.run(&[write])?.status()?;
        }
        // Flush, so that writeback does not compete with the timed I/O.
        object.target.flush()
    }

    /// Reads the whole object, and compares each block with the pattern that `expected` returns.
    pub(super) fn verify(
        &self,
        object: &BenchObject,
        block_bytes: usize,
        expected: &dyn Fn(usize) -> Pattern,
    ) -> Result<()> {
        let (size, target) = (object.size, &object.target);
        let window_bytes = size.min(WINDOW_BYTES.next_multiple_of(block_bytes));
        let mut window = self.runtime.allocate(window_bytes, MemoryKind::Host)?;
        for at in (0..size).step_by(window_bytes) {
            interrupt::check()?;
            let length = window_bytes.min(size - at);
            window.bytes_mut()?.fill(POISON);
            let read = object.request(Direction::Read, at as u64, &window, 0..length);
            self.runtime.run(&[read])?.status()?;
            let bytes = window.bytes()?;
            for (block, bytes) in (at / block_bytes..).zip(bytes[..length].chunks(block_bytes)) {
                expected(block).check(bytes, || format!("block {block} of {}", target.uri()))?;
            }
        }
        Ok(())
    }
}

fn drive_counts(runtime: &StorageRuntime, backend: &BackendInfo) -> Vec<DriveCounts> {
    let mut all = runtime.statistics().into_iter().flatten();
    all.find(|one| one.backend == backend.id).map(|one| one.drives).unwrap_or_default()
}

fn open_overwrite_targets(
    runtime: &StorageRuntime,
    backend: &BackendInfo,
    uris: &[String],
) -> CommandResult<Vec<(Target, u64)>> {
    if uris.is_empty() && !backend.supports(Capability::CREATE) {
        return Err(Failure::Usage(format!(
            "the backend `{}` cannot make objects; run `bench io` or `bench layers` with \
             --overwrite and a target whose contents may be lost",
            backend.id
        )));
    }
    for (index, uri) in uris.iter().enumerate() {
        if uris[..index].contains(uri) || backend_of(runtime, uri)?.id != backend.id {
            let cause = format!("--overwrite {uri}: give each target once, and all of one backend");
            return Err(Failure::Usage(cause));
        }
    }
    Ok(uris.iter().map(|uri| Ok((runtime.open(uri)?, 0))).collect::<Result<_>>()?)
}

fn create_scratch(parent: &Path) -> Result<TempDir> {
    temporary::remove_stale_files(parent);
    let prefix = format!("{}.", temporary::unique_name());
    let create = |parent| tempfile::Builder::new().prefix(&prefix).tempdir_in(parent);
    parent.canonicalize().and_then(create).map_err(|error| {
        Error::io("", &error).code().error(format!(
            "cannot make a scratch directory in {}: {error}; pass another --directory",
            parent.display()
        ))
    })
}

/// Starts a scoped thread. Unlike `Scope::spawn`, it does not panic if none can be started.
pub(super) fn spawn<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    work: impl FnOnce() -> T + Send + 'scope,
) -> Result<ScopedJoinHandle<'scope, T>> {
    Builder::new().spawn_scoped(scope, work).map_err(|e| Error::io("cannot start a thread", &e))
}

pub(super) fn join<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
