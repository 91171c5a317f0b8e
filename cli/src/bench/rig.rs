//! What a workload runs on: a runtime, objects of its own, and the loop of rounds.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use indicatif::ProgressBar;
use tempfile::TempDir;
use tutti::{
    BackendInfo, ByteSize, Capability, Code, Direction, DriveCounts, Error, Memory, MemoryKind,
    Request, Result, Spec, SpecEntry, StorageRuntime, Target,
};

use super::data::{POISON, Pattern};
use super::drive::{self, Drive};
use super::measure::Measurement;
use super::page::Outputs;
use super::pool::Place;
use super::system;
use crate::failure::{Failure, Outcome};
use crate::objects::backend_of;
use crate::output;
use crate::paths::{self, Drives};
use crate::temporary::{self, Temporary};
use crate::{gpu, interrupt};

const ROUNDS: usize = 2;
/// Objects are written and read back about this much at a time.
const WINDOW_BYTES: usize = 8 << 20;

#[derive(clap::Args)]
#[group(skip)]
pub(super) struct Storage {
    /// Use this config's backend, under temporary names [default: a scratch directory]
    #[arg(short, long, conflicts_with = "directories", value_parser = paths::file())]
    pub(super) config: Option<PathBuf>,
    /// Which of the config's backends to use [default: the first]
    #[arg(long, requires = "config")]
    scheme: Option<String>,
    /// Where to make the scratch directory; repeat it to stripe [default: .]
    #[arg(long = "directory", value_name = "DIRECTORY", value_parser = paths::drives())]
    directories: Vec<Drives>,
    #[command(flatten)]
    pub(super) outputs: Outputs,
}

impl Storage {
    pub(super) fn directories(&self) -> Vec<PathBuf> {
        paths::flatten(&self.directories)
    }
}

#[derive(clap::Args, serde::Serialize)]
pub(super) struct Destination {
    /// Where the blocks are when they are not in storage
    #[arg(long, value_enum, default_value = "host")]
    pub(super) memory: Place,
    /// The GPU for --memory device [default: the config's, or 0]
    #[arg(long, value_name = "ID")]
    #[serde(skip)]
    pub(super) gpu: Option<u16>,
}

#[derive(clap::Args, serde::Serialize)]
#[group(skip)]
pub(super) struct Overwrite {
    /// Run on this existing target, such as raw://0, and destroy its contents; repeat it for several
    #[arg(long, value_name = "URI", requires = "config", conflicts_with = "scheme")]
    pub(super) overwrite: Vec<String>,
}

/// What a workload asks of the machine.
#[derive(Default)]
pub(super) struct Needs<'a> {
    pub(super) stored_bytes: u64,
    pub(super) host_bytes: u64,
    pub(super) destination: Option<&'a Destination>,
    /// The URIs of targets to use in turn, in place of new objects.
    pub(super) overwrite: &'a [String],
    /// These two apply only to scratch directories: a config is measured as it is.
    pub(super) queues: Option<usize>,
    pub(super) stripe_unit: Option<usize>,
}

pub(super) struct Rig {
    /// The targets to overwrite, each with how much of it this round has handed out.
    given: Mutex<Vec<(Target, u64)>>,
    pub(super) runtime: StorageRuntime,
    pub(super) backend: BackendInfo,
    pub(super) drives: Vec<Drive>,
    status: ProgressBar,
    /// After the runtime, so that they are removed once it has stopped.
    _scratch: Vec<TempDir>,
}

/// An object of the benchmark's own, which is removed when dropped, or a part of one to overwrite.
pub(super) struct Object<'a> {
    pub(super) target: Target,
    start: u64,
    size: usize,
    _name: Option<Temporary<'a>>,
}

impl Object<'_> {
    /// All of a target whose name the caller looks after.
    pub(super) fn whole(target: Target, size: usize) -> Self {
        Self { target, start: 0, size, _name: None }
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

impl Rig {
    pub(super) fn new(storage: &Storage, needs: &Needs) -> Outcome<Self> {
        let config = storage.config.as_ref().map(Spec::from_file).transpose()?;
        interrupt::defer()?;
        let (here, given) = ([PathBuf::from(".")], storage.directories());
        let parents = match (&config, &given[..]) {
            (Some(_), _) => &[],
            (None, []) => &here[..],
            (None, given) => given,
        };
        let scratch = parents.iter().map(|dir| scratch_in(dir)).collect::<Result<Vec<_>>>()?;
        let mut spec = config.unwrap_or_else(|| scratch_spec(&scratch, needs));
        match needs.destination {
            Some(&Destination { memory: Place::Device, gpu }) => spec = gpu::require(spec, gpu)?,
            Some(Destination { gpu: Some(_), .. }) => {
                let cause = "--gpu has no effect on host memory; add --memory device";
                return Err(Failure::Usage(cause.into()));
            }
            _ => {}
        }
        let runtime = StorageRuntime::new(&spec)?;
        let first = runtime.backends().next().map(|backend| &backend.scheme);
        let scheme = storage.scheme.as_ref().or(first).cloned().unwrap_or_default();
        let uri = needs.overwrite.first().cloned().unwrap_or_else(|| format!("{scheme}://"));
        let backend = backend_of(&runtime, &uri)?.clone();
        let given = Mutex::new(open_given(&runtime, &backend, needs.overwrite)?);
        temporary::sweep_backend(&runtime, &backend.scheme);

        let counts = drive_counts(&runtime, &backend);
        let mut paths: Vec<_> = scratch.iter().filter_map(|dir| dir.path().parent()).collect();
        if paths.is_empty() {
            paths.extend(counts.iter().map(|drive| Path::new(&drive.path)));
        }
        // A backend that tolerates missing drives has started without them.
        let present = paths.into_iter().enumerate().filter(|(_, path)| path.exists());
        let drives =
            present.map(|(n, path)| Drive::describe(n, path)).collect::<Result<Vec<_>>>()?;
        let new_bytes = if needs.overwrite.is_empty() { needs.stored_bytes } else { 0 };
        let mut stored_in_memory = drive::check_space(&drives, new_bytes)?;
        if !backend.supports(Capability::DURABLE) {
            stored_in_memory = needs.stored_bytes;
        }
        system::check_memory(needs.host_bytes.saturating_add(stored_in_memory))?;
        let status = output::status_line();
        Ok(Self { given, runtime, backend, drives, status, _scratch: scratch })
    }

    pub(super) fn drive_counts(&self) -> Vec<DriveCounts> {
        drive_counts(&self.runtime, &self.backend)
    }

    /// Runs the rounds. Each makes its own objects and drops them, which is the reset.
    pub(super) fn rounds(
        &self,
        mut round: impl FnMut() -> Result<Measurement>,
    ) -> Result<Vec<Measurement>> {
        let rounds = (1..=ROUNDS).map(|number| {
            self.status.set_prefix(format!("round {number} of {ROUNDS}: "));
            self.given.lock().expect("no holder panics").iter_mut().for_each(|given| given.1 = 0);
            round().map_err(|error| error.context(format_args!("round {number}")))
        });
        let rounds = rounds.collect();
        self.status.finish_and_clear();
        rounds
    }

    /// Tells a terminal what the round is doing.
    pub(super) fn phase(&self, what: &'static str) {
        self.status.set_message(what);
    }

    pub(super) fn create(&self, label: &str, size: usize) -> Result<Object<'_>> {
        interrupt::check()?;
        let mut given = self.given.lock().expect("no holder panics");
        let Some((target, used)) = given.iter_mut().min_by_key(|(_, used)| *used) else {
            drop(given);
            let (name, target) =
                Temporary::create(&self.runtime, &self.backend.scheme, label, size as u64)?;
            return Ok(Object { target, start: 0, size, _name: Some(name) });
        };
        let (start, room) = (used.next_multiple_of(1 << 20), target.size()?);
        *used = start + size as u64;
        if *used > room {
            let (uri, room, used) = (target.uri(), ByteSize(room), ByteSize(*used));
            let fault =
                format!("{uri} has {room}, and the benchmark needs {used}; make it smaller");
            return Err(Code::OutOfRange.error(fault));
        }
        Ok(Object { target: self.runtime.open(target.uri())?, start, size, _name: None })
    }

    /// Writes all of an object. Holes would read at memory speed.
    pub(super) fn store(&self, object: &Object, pattern: Pattern) -> Result<()> {
        let size = object.size;
        let mut window = self.runtime.allocate(size.min(WINDOW_BYTES), MemoryKind::Host)?;
        for at in (0..size).step_by(window.len()) {
            interrupt::check()?;
            let length = window.len().min(size - at);
            pattern.at(at as u64).fill(&mut window.bytes_mut()?[..length]);
            let write = object.request(Direction::Write, at as u64, &window, 0..length);
            self.runtime.run(&[write])?.status()?;
        }
        // Writeback must not run on into the timed part.
        object.target.flush()
    }

    /// Reads all of an object back, and compares each block with what `expected` gives for it.
    pub(super) fn verify(
        &self,
        object: &Object,
        block_bytes: usize,
        expected: impl Fn(usize) -> Pattern,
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

fn open_given(
    runtime: &StorageRuntime,
    backend: &BackendInfo,
    uris: &[String],
) -> Outcome<Vec<(Target, u64)>> {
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

fn scratch_in(parent: &Path) -> Result<TempDir> {
    temporary::sweep_directory(parent);
    let prefix = format!("{}.", temporary::name());
    let made = parent.canonicalize();
    let made = made.and_then(|parent| tempfile::Builder::new().prefix(&prefix).tempdir_in(parent));
    made.map_err(|error| {
        Error::io("", &error).code().error(format!(
            "cannot make a scratch directory in {}: {error}; pass another --directory",
            parent.display()
        ))
    })
}

fn scratch_spec(scratch: &[TempDir], needs: &Needs) -> Spec {
    let striped = scratch.len() > 1;
    let (resolver, scheme, datapath, contract) = match striped {
        false => ("local-file", "file", "local-nvme", "ext4-local-nvme"),
        true => ("striped-file", "striped", "striped-local-nvme", "striped-local-nvme"),
    };
    let mut resource = SpecEntry::new("drives", "nvme")
        .set("provider.type", "directory")
        .set("provider.paths", scratch.iter().map(TempDir::path).collect::<Vec<_>>());
    if let Some(queues) = needs.queues {
        resource = resource.set("allocation.queues_per_controller", queues);
    }
    let mut backend = SpecEntry::new("scratch", contract)
        .set("resource", "drives")
        .set("resolver", "names")
        .set("datapath", "io");
    if let Some(unit) = needs.stripe_unit.filter(|_| striped) {
        backend = backend.set("config.stripe_unit", unit);
    }
    Spec::new()
        .resource(resource)
        .resolver(SpecEntry::new("names", resolver).set("scheme", scheme))
        .datapath(SpecEntry::new("io", datapath))
        .backend(backend)
}
