//! Opening a store: its lock, its label, its index and its threads.

use std::sync::Arc;

use rustix_futex_sync::Mutex;
use tutti::{ByteSize, Code, Error, Result, StorageRuntime};
use tutti_os::fork::ProcessLocal;
use tutti_os::thread::{BackgroundThread, spawn};

use super::{Running, Store};
use crate::backend::StoreBackend;
use crate::backend::label_file::LabelFile;
use crate::backend::lock::StoreLock;
use crate::backend::space::Filesystems;
use crate::format::label::{LABEL_BYTES, Label};
use crate::options::Options;
use crate::paged::Pools;
use crate::protocol::client::Client;
use crate::recover::{self, Recovered};
use crate::sizing::Sizing;
use crate::state::{State, StoreCore};
use crate::statistics::Statistics;
use crate::write::Writer;

/// Who else may use the store.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    Alone,
    /// Other processes attach to this one. A read-only open then takes no lock, so that it never keeps
    /// a writer out.
    Shared,
}

impl Store {
    /// Opens a store, or creates it. [`Code::Busy`] names the process that has it open.
    ///
    /// The memory of its values must come from `runtime`.
    pub fn open(runtime: Arc<StorageRuntime>, options: &Options) -> Result<Self> {
        Self::open_at(StoreBackend::new(runtime, options)?, options, Mode::Alone)
    }

    pub(crate) fn open_at(backend: StoreBackend, options: &Options, mode: Mode) -> Result<Self> {
        let (drives, is_read_only) = (Filesystems::of(&backend.directories), options.is_read_only);
        let given_bytes = options.capacity_bytes.filter(|_| !is_read_only);
        // Refuse a bad capacity or a missing store first, so that no lock file or label is left
        // behind.
        if let Some(bytes) = given_bytes {
            Sizing::new(bytes, backend.space.clone(), drives)?;
        } else if backend.open_unless_lost(&backend.label_uri())?.is_none() {
            return Err(absent(&backend));
        }
        let (lock, mut label) =
            lock_and_read_label(&backend, options, mode, given_bytes.is_some())?;
        let salt = tutti_os::random()? as u32 | 1;
        let Recovered { mut index, next_segment, stale_segments } =
            recover::index(&backend, &label.label, salt)?;
        if let Some(head) = index.head().filter(|_| mode == Mode::Shared) {
            // Seal the head, as a process that was attached to the last owner may still write to space
            // that it had reserved there.
            head.data_end = head.file.bytes;
        }
        let numbers: Vec<_> = index.segments.iter().map(|(_, it)| it.file.number).collect();
        let sizes = index.segments.iter().map(|(_, segment)| segment.file.bytes);
        let footprints = sizes.chain([LABEL_BYTES]).map(|bytes| backend.space.footprint(bytes));
        let used_bytes = footprints.fold(0, u64::saturating_add);
        let known_bytes = given_bytes.or(label.label.capacity_bytes);
        let least = used_bytes.max(Sizing::capacity_bytes_min(&backend.space));
        let capacity_bytes = given_bytes.unwrap_or(known_bytes.unwrap_or(0).max(least));
        let sizing = Sizing::new(capacity_bytes, backend.space.clone(), drives)?;

        let counts = Statistics { capacity_bytes, used_bytes, ..Statistics::default() };
        let state = Mutex::new(State { index, counts, ..State::default() });
        let completions = BackgroundThread::start("tutti-store-end")?.into();
        let (id, (work, progress)) = (label.label.id, Default::default());
        let core = Arc::new(StoreCore {
            backend,
            id,
            is_read_only,
            sizing,
            completions,
            state,
            work,
            progress,
        });
        let (backend, lock) = (&core.backend, Arc::new(Mutex::new(lock)));
        let writer = (!is_read_only).then(|| {
            stale_segments.into_iter().try_for_each(|number| backend.remove_segment(number))?;
            backend.tighten_modes(&options.name, &numbers);
            label.stage(Label { salt, capacity_bytes: known_bytes, ..label.label.clone() });
            let writer = Writer::new(core.clone(), lock.clone(), label, next_segment)?;
            warn_of_capacity(&core, known_bytes.is_some(), drives);
            spawn("tutti-store", move || writer.run())
        });
        let running = Running { writer: writer.transpose()?, _lock: lock };
        Ok(Self {
            pools: Pools::new(
                backend.clone(),
                Client::local(core.clone()).into(),
                options.put_policy,
            ),
            core: ProcessLocal::new(core),
            options: options.clone(),
            prefix: id.prefix(&options.namespace),
            running: ProcessLocal::new(Mutex::new(Some(running))),
        })
    }
}

fn lock_and_read_label(
    backend: &StoreBackend,
    options: &Options,
    mode: Mode,
    may_create: bool,
) -> Result<(StoreLock, LabelFile)> {
    let (is_writer, in_context) =
        (!options.is_read_only, |error: Error| error.context(&backend.uri_prefix));
    let mut lock = match is_writer || mode == Mode::Alone {
        true => StoreLock::take(backend, &options.name, is_writer).map_err(in_context)?,
        false => StoreLock::default(),
    };
    let label = match LabelFile::open(backend)? {
        Some(label) => label,
        None if may_create => LabelFile::create(backend)?,
        None => return Err(absent(backend)),
    };
    lock.take_by_id(label.label.id, is_writer).map_err(in_context)?;
    Ok((lock, label))
}

fn absent(backend: &StoreBackend) -> Error {
    let place = backend.directories.first().map(|path| format!(" in {}", path.display()));
    Code::NotFound.error(format!(
        "there is no store {}{}; check its location and `name`, or create it by giving a capacity \
         and no `read_only`",
        backend.uri_prefix,
        place.unwrap_or_default()
    ))
}

fn warn_of_capacity(core: &StoreCore, is_known: bool, drives: Option<Filesystems>) {
    let Statistics { capacity_bytes, used_bytes, .. } = core.state().counts;
    let (uri_prefix, capacity) = (&core.backend.uri_prefix, ByteSize(capacity_bytes));
    let missing_bytes = capacity_bytes.saturating_sub(used_bytes);
    if !is_known {
        tracing::warn!(
            "{uri_prefix}: the store has no capacity on record, so it stays at {capacity}; open it once \
             with a capacity"
        );
    } else if let Some(drives) = drives.filter(|drives| drives.free_bytes < missing_bytes) {
        tracing::warn!(
            "{uri_prefix}: the capacity is {capacity}, and the drives have only {} free, so the store \
             will fill them; lower the capacity, or make room",
            ByteSize(drives.free_bytes)
        );
    }
}
