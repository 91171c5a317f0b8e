//! The catalog, which maps names to object ids. It is a log of changes stored in object 0, so it is
//! as safe as any object, and a drive that returns cannot revive a removed name.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use borsh::{BorshDeserialize, BorshSerialize};
use rustix_futex_sync::Mutex;
use tutti_os::lock::LOCK_TIMEOUT;
use tutti_sdk::{Code, Error, Result};
use twox_hash::XxHash3_64;

use super::labels;
use crate::array::{Array, Workspace};
use crate::format::{CATALOG, to_borsh};
use crate::members::{LabelScan, Members};
use crate::object::Object;
use crate::object::headers::HeaderScan;
use crate::object::locks::ObjectLock;
use crate::storage::{LockMode, Storage};

/// The encoded size of a [`Record::Bind`], not counting the bytes of its name.
const BIND_BYTES: u64 = 13;
/// The ids that a name may have. Naming the catalog would let it be deleted, and an id is also the
/// offset of a file lock, which is signed.
const IDS: std::ops::Range<u64> = CATALOG + 1..1 << 63;
/// How much of the log is read at once. It is more than the longest record.
const READ_SECTORS: u64 = 64;
/// The space kept free for removals, which is also the least waste that is worth compacting.
const SLACK_SECTORS: u64 = 16;

/// One change in the log. The order of the variants is part of the format.
#[derive(BorshSerialize, BorshDeserialize)]
pub(super) enum Record {
    Bind(String, u64),
    Unbind(String),
    Move(String, String),
}

/// Stored as the user data of the catalog's root. A new catalog has none, which means the default.
#[derive(Clone, Copy, Default, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
struct LogState {
    /// The live records are the bytes `start..end` of the object.
    start: u64,
    end: u64,
    /// The XXH3-64 of the last record, seeded with that of the one before, and so on from 0.
    chain: u64,
    scrub: ScrubState,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub(super) struct ScrubState {
    /// The object and row at which an unfinished scrub resumes.
    pub(super) resume: (u64, u64),
    /// The first object in which the last scrub found a loss, or 0.
    pub(super) lost: u64,
}

impl LogState {
    fn extend(&mut self, record: &[u8]) {
        self.end += record.len() as u64;
        self.chain = XxHash3_64::oneshot_with_seed(self.chain, record);
    }
}

/// The names as of `state`, cached so that each use replays only the records added since.
#[derive(Default)]
pub(super) struct Names {
    pub(super) by_name: BTreeMap<Arc<str>, u64>,
    pub(super) by_id: BTreeMap<u64, Arc<str>>,
    /// The length that the log would have after compaction.
    bytes: u64,
    state: LogState,
}

impl Names {
    fn apply(&mut self, record: Record) {
        match record {
            Record::Bind(name, id) => self.bind(name, id),
            Record::Unbind(name) => drop(self.unbind(&name)),
            Record::Move(from, to) => {
                self.unbind(&from).into_iter().for_each(|id| self.bind(&*to, id))
            }
        }
    }

    fn bind(&mut self, name: impl Into<Arc<str>>, id: u64) {
        let name = name.into();
        self.unbind(&name);
        self.bytes += BIND_BYTES + name.len() as u64;
        self.by_id.insert(id, name.clone());
        self.by_name.insert(name, id);
    }

    fn unbind(&mut self, name: &str) -> Option<u64> {
        let id = self.by_name.remove(name)?;
        self.by_id.remove(&id);
        self.bytes -= BIND_BYTES + name.len() as u64;
        Some(id)
    }

    /// Applies the records in `bytes`, up to the first that is cut short or impossible.
    fn replay(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let before = bytes;
            let Ok(record) = Record::deserialize(&mut bytes) else { return };
            if matches!(record, Record::Bind(_, id) if !IDS.contains(&id)) {
                return;
            }
            self.state.extend(&before[..before.len() - bytes.len()]);
            self.apply(record);
        }
    }
}

/// A runtime's access to the catalog.
pub(crate) struct Catalog<S: Storage> {
    pub(super) array: Arc<Array<S>>,
    /// It changes only if every drive has been emptied.
    set_id: AtomicU64,
    /// File locks exclude only other runtimes, so this mutex keeps our own threads apart.
    names: Mutex<Names>,
}

impl<S: Storage> Catalog<S> {
    pub(super) fn start(array: Arc<Array<S>>) -> Result<Self> {
        let set_id = labels::find_or_create_set(&array)?.into();
        Ok(Self { array, set_id, names: Mutex::default() })
    }

    pub(super) fn set_id(&self) -> u64 {
        self.set_id.load(Relaxed)
    }

    /// Runs `job` on the locked catalog. It reads the labels each time, so drives may leave, return
    /// and be replaced while the runtime runs.
    pub(super) fn with<T>(
        &self,
        mode: LockMode,
        job: impl FnOnce(&mut LockedCatalog<'_, S>) -> Result<T>,
    ) -> Result<T> {
        let mut names = self.names.lock();
        let members = self.scan_members(&mut names)?;
        self.array.with_workspace(|workspace| {
            let catalog = LockedCatalog::open(members, mode, &mut names, workspace);
            job(&mut catalog.map_err(add_context)?)
        })
    }

    /// The current members. If every drive has been emptied, it starts a new set with no `names`.
    fn scan_members(&self, names: &mut Names) -> Result<Members<S>> {
        let mut scan = LabelScan::read(&self.array)?;
        if scan.is_blank()
            && self.array.storage.directories_are_unchanged()
            && let Ok(id) = labels::find_or_create_set(&self.array)
        {
            tracing::warn!("every drive was emptied while in use, so a new set starts on them");
            self.set_id.store(id, Relaxed);
            (*names, scan) = (Names::default(), LabelScan::read(&self.array)?);
        }
        scan.members(self.set_id())
    }

    /// Returns the current members, and the result of `query` on the current names.
    pub(super) fn read<T>(&self, query: impl FnOnce(&Names) -> T) -> Result<(Members<S>, T)> {
        self.with(LockMode::Shared, |catalog| Ok((catalog.members.clone(), query(catalog.names))))
    }

    /// False only if `id` can never have a name again. An unstable catalog may yet give way to a
    /// newer root that names it.
    pub(super) fn may_be_named(&self, id: u64) -> Result<bool> {
        self.with(LockMode::Shared, |catalog| {
            Ok(catalog.names.by_id.contains_key(&id) || !catalog.object.is_stable())
        })
    }

    pub(crate) fn replace_drives(&self, drives: &[usize]) -> Result<()> {
        let _guard = self.names.lock();
        labels::replace_drives(&self.array, self.set_id(), drives)
    }
}

fn add_context(error: Error) -> Error {
    let error = error.context("the catalog of names");
    match error.code() {
        Code::DataLoss => Code::DataLoss.error(format!(
            "{}; if its files were deleted, remove the `erasure` folder of every drive to start an \
             empty set",
            error.message()
        )),
        _ => error,
    }
}

/// The catalog, locked against other runtimes and up to date.
pub(super) struct LockedCatalog<'a, S: Storage> {
    pub(super) members: Members<S>,
    pub(super) object: Object<S>,
    pub(super) names: &'a mut Names,
    pub(super) workspace: &'a mut Workspace<S>,
}

impl<'a, S: Storage> LockedCatalog<'a, S> {
    fn open(
        members: Members<S>,
        mode: LockMode,
        names: &'a mut Names,
        workspace: &'a mut Workspace<S>,
    ) -> Result<Self> {
        let mut open = |mode| {
            let lock = ObjectLock::acquire(&members, CATALOG, mode, LOCK_TIMEOUT)?;
            Object::open(lock, workspace)
        };
        let mut object = open(mode)?;
        if !object.is_stable() && mode == LockMode::Shared {
            // Recovery needs the exclusive lock, so wait for that. Failing that, read it as it is.
            drop(object);
            object = open(LockMode::Exclusive).or_else(|_| open(mode))?;
        }
        let mut catalog = Self { members, object, names, workspace };
        catalog.catch_up().inspect_err(|_| *catalog.names = Names::default())?;
        Ok(catalog)
    }

    /// Replays the records that other runtimes have added, or the whole log if it was compacted.
    fn catch_up(&mut self) -> Result<()> {
        let state = match &self.object.user_data()[..] {
            [] => LogState::default(),
            bytes => borsh::from_slice(bytes).map_err(|_| {
                Code::Unsupported.error("the catalog is in a newer format; upgrade the plugin")
            })?,
        };
        let corrupt = || {
            Code::DataLoss.error("the catalog's records do not fit its root; restore the drives")
        };
        if state.start > state.end || state.end > self.object.size() {
            return Err(corrupt());
        }
        let known = self.names.state;
        if known.start == state.start && known.end <= state.end && self.replay(state)? {
            return Ok(());
        }
        let empty = LogState { start: state.start, end: state.start, ..LogState::default() };
        *self.names = Names { state: empty, ..Names::default() };
        self.replay(state)?.then_some(()).ok_or_else(corrupt)
    }

    /// Applies the records that `names` lacks, and returns whether they lead to `state`. It reads a
    /// chunk at a time, so a corrupt root that claims a huge log costs no memory.
    fn replay(&mut self, state: LogState) -> Result<bool> {
        let chunk_bytes = self.members.array.geometry.bytes(READ_SECTORS);
        while self.names.state.end < state.end {
            let start = self.names.state.end;
            let chunk = start..state.end.min(start.saturating_add(chunk_bytes));
            self.names.replay(&self.object.read_to_vec(self.workspace, chunk)?);
            if self.names.state.end == start {
                return Ok(false);
            }
        }
        self.names.state.scrub = state.scrub;
        Ok(self.names.state == state)
    }

    pub(super) fn find(&self, name: &str) -> Option<u64> {
        self.names.by_name.get(name).copied()
    }

    /// Fails if a newer plugin wrote the object. Any other object may be deleted, however damaged.
    pub(super) fn check_format(&mut self, id: u64) -> Result<()> {
        match HeaderScan::read(&self.members, id, self.workspace) {
            Err(error) if error.code() == Code::Unsupported => Err(error),
            _ => Ok(()),
        }
    }

    /// Makes a change atomically and durably. After a failure it may or may not have been made.
    ///
    /// New records never overwrite live ones, and count only once a root with their bounds commits.
    pub(super) fn change(&mut self, record: Record) -> Result<()> {
        let slack = self.members.array.geometry.bytes(SLACK_SECTORS);
        let (mut state, mut bytes) = (self.names.state, Vec::new());
        let is_removal = matches!(record, Record::Unbind(_));
        let mut add = |state: &mut LogState, record: &Record| {
            let record = to_borsh(record);
            state.extend(&record);
            bytes.extend(record);
        };
        // Compact a log that is mostly waste, into the space before or after the live records. A
        // removal must work on a full set, so it compacts only if the object need not grow.
        let length = self.names.bytes + to_borsh(&record).len() as u64;
        let fits_before = length <= state.start;
        let fits = fits_before || !is_removal || state.end + length <= self.object.size();
        if state.end - state.start > 2 * length + slack && fits {
            let start = if fits_before { 0 } else { state.end };
            state = LogState { start, end: start, chain: 0, ..state };
            let names = self.names.by_name.iter();
            names.for_each(|(name, &id)| add(&mut state, &Record::Bind(name.to_string(), id)));
        }
        add(&mut state, &record);

        if state.end + if is_removal { 0 } else { slack } > self.object.size() {
            self.object.committer(self.workspace).resize(state.end + state.end / 4 + 2 * slack)?;
        }
        self.object.write_all(self.workspace, state.end - bytes.len() as u64, &bytes)?;
        self.commit(state)?;
        self.names.apply(record);
        Ok(())
    }

    pub(super) fn scrub_state(&self) -> ScrubState {
        self.names.state.scrub
    }

    pub(super) fn set_scrub_state(&mut self, scrub: ScrubState) -> Result<()> {
        self.commit(LogState { scrub, ..self.names.state })
    }

    fn commit(&mut self, state: LogState) -> Result<()> {
        self.object.committer(self.workspace).commit_user_data(&to_borsh(&state))?;
        self.names.state = state;
        Ok(())
    }
}
