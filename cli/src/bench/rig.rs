//! What a workload runs on: a runtime, objects of its own, and the loop of rounds.

use std::path::{Path, PathBuf};

use indicatif::ProgressBar;
use serde_json::Value;
use tempfile::TempDir;
use tutti::{
    BackendInfo, Capability, Error, MemoryKind, Request, Result, Spec, SpecEntry, StorageRuntime,
    Target,
};

use super::data::{POISON, Pattern};
use super::measure::Measurement;
use super::page::Outputs;
use super::pool::Place;
use super::system::{self, Drive};
use crate::failure::{Failure, Outcome};
use crate::objects::backend_of;
use crate::output;
use crate::temporary::{self, Temporary};
use crate::{gpu, interrupt};

const ROUNDS: usize = 2;
/// Objects are written and read back about this much at a time.
const WINDOW_BYTES: usize = 8 << 20;

#[derive(clap::Args)]
#[group(skip)]
pub(super) struct Storage {
    /// Use this config's backend, under temporary names [default: a scratch directory]
    #[arg(short, long, conflicts_with = "directories")]
    pub(super) config: Option<PathBuf>,
    /// Which of the config's backends to use [default: the first]
    #[arg(long, requires = "config")]
    scheme: Option<String>,
    /// Where to make the scratch directory; repeat it to stripe [default: .]
    #[arg(long = "directory", value_name = "DIRECTORY")]
    pub(super) directories: Vec<PathBuf>,
    #[command(flatten)]
    pub(super) outputs: Outputs,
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

/// What a workload asks of the machine.
#[derive(Default)]
pub(super) struct Needs<'a> {
    pub(super) stored_bytes: u64,
    pub(super) host_bytes: u64,
    pub(super) destination: Option<&'a Destination>,
    /// These two apply only to scratch directories: a config is measured as it is.
    pub(super) queues: Option<usize>,
    pub(super) stripe_unit: Option<usize>,
}

pub(super) struct Rig {
    pub(super) runtime: StorageRuntime,
    pub(super) backend: BackendInfo,
    pub(super) drives: Vec<Drive>,
    status: ProgressBar,
    /// After the runtime, so that they are removed once it has stopped.
    _scratch: Vec<TempDir>,
}

/// An object of the benchmark's own, which is removed when dropped.
pub(super) struct Object<'a> {
    pub(super) target: Target,
    _name: Temporary<'a>,
}

impl Rig {
    pub(super) fn new(storage: &Storage, needs: &Needs) -> Outcome<Self> {
        let config = storage.config.as_ref().map(Spec::from_file).transpose()?;
        interrupt::defer()?;
        let here = [PathBuf::from(".")];
        let parents = match (&config, &storage.directories[..]) {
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
        let backend = backend_of(&runtime, &format!("{scheme}://"))?.clone();
        temporary::sweep_backend(&runtime, &scheme);

        let mut directories: Vec<_> =
            scratch.iter().filter_map(|dir| dir.path().parent()).collect();
        let configured = configured_directories(&runtime, &backend);
        if directories.is_empty() {
            // A backend that tolerates missing drives has started without them.
            directories.extend(configured.iter().map(Path::new).filter(|path| path.is_dir()));
        }
        let drives = directories.into_iter().map(Drive::describe).collect::<Result<Vec<_>>>()?;
        let mut stored_in_memory = system::check_space(&drives, needs.stored_bytes)?;
        if !backend.supports(Capability::DURABLE) {
            stored_in_memory = needs.stored_bytes;
        }
        system::check_memory(needs.host_bytes.saturating_add(stored_in_memory))?;
        Ok(Self { runtime, backend, drives, status: output::status_line(), _scratch: scratch })
    }

    /// Runs the rounds. Each makes its own objects and drops them, which is the reset.
    pub(super) fn rounds(
        &self,
        mut round: impl FnMut() -> Result<Measurement>,
    ) -> Result<Vec<Measurement>> {
        let rounds = (1..=ROUNDS).map(|number| {
            self.status.set_prefix(format!("round {number} of {ROUNDS}: "));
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
        let (_name, target) =
            Temporary::create(&self.runtime, &self.backend.scheme, label, size as u64)?;
        Ok(Object { target, _name })
    }

    /// Writes all of an object. Holes would read at memory speed.
    pub(super) fn store(&self, target: &Target, pattern: Pattern) -> Result<()> {
        let size = target.size()? as usize;
        let mut window = self.runtime.allocate(size.min(WINDOW_BYTES), MemoryKind::Host)?;
        for at in (0..size).step_by(window.len()) {
            interrupt::check()?;
            let length = window.len().min(size - at);
            pattern.at(at as u64).fill(&mut window.bytes_mut()?[..length]);
            self.runtime.run(&[Request::write(target, at as u64, &window, ..length)])?.status()?;
        }
        // Writeback must not run on into the timed part.
        target.flush()
    }

    /// Reads all of an object back, and compares each block with what `expected` gives for it.
    pub(super) fn verify(
        &self,
        target: &Target,
        block_bytes: usize,
        expected: impl Fn(usize) -> Pattern,
    ) -> Result<()> {
        let size = target.size()? as usize;
        let window_bytes = size.min(WINDOW_BYTES.next_multiple_of(block_bytes));
        let mut window = self.runtime.allocate(window_bytes, MemoryKind::Host)?;
        for at in (0..size).step_by(window_bytes) {
            interrupt::check()?;
            let length = window_bytes.min(size - at);
            window.bytes_mut()?.fill(POISON);
            self.runtime.run(&[Request::read(target, at as u64, &window, ..length)])?.status()?;
            let bytes = window.bytes()?;
            for (block, bytes) in (at / block_bytes..).zip(bytes[..length].chunks(block_bytes)) {
                expected(block).check(bytes, || format!("block {block} of {}", target.uri()))?;
            }
        }
        Ok(())
    }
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

/// The `provider.paths` of a backend's resource, if it has any.
fn configured_directories(runtime: &StorageRuntime, backend: &BackendInfo) -> Vec<String> {
    let spec = serde_json::to_value(runtime.spec()).unwrap_or_default();
    let value = |group: &str, id: &Value, key: &str| {
        let entries = (0..).map(|index| format!("storage.{group}[{index}]"));
        let mut ids = entries.map_while(|entry| Some((spec.get(format!("{entry}.id"))?, entry)));
        spec.get(format!("{}.{key}", ids.find(|(found, _)| *found == id)?.1))
    };
    let resource = value("backends", &backend.id.as_str().into(), "resource");
    let paths = resource.and_then(|id| value("resources", id, "provider.paths"));
    paths.and_then(|paths| serde_json::from_value(paths.clone()).ok()).unwrap_or_default()
}
