//! Names. They are a log of changes in object 0, and so as safe as any object's bytes: a drive that
//! returns can revive nothing.

use std::collections::BTreeMap;
use std::sync::Arc;

use borsh::{BorshDeserialize, BorshSerialize};
use tutti_sdk::{Code, Result};
use twox_hash::XxHash3_64;

use super::Members;
use crate::array::Workspace;
use crate::disk::{Disk, LockMode};
use crate::format::encode;
use crate::object::{CATALOG, Locks, Object, Patience, Survey};

/// What [`Record::Bind`] takes beside its name.
const BIND_BYTES: u64 = 13;
/// A name for the catalog itself could delete it, and an id is also a signed position in a file.
const IDS: std::ops::Range<u64> = CATALOG + 1..1 << 63;
/// How much of the log is read at once. It is more than the longest record.
const PIECE_SECTORS: u64 = 64;
/// The room that is kept for removals, and the least waste that is worth compacting.
const SLACK_SECTORS: u64 = 16;

#[derive(BorshSerialize, BorshDeserialize)]
pub(super) enum Record {
    Bind(String, u64),
    Unbind(String),
    Move(String, String),
}

/// In the catalog's root. A new catalog has none, which means the default.
#[derive(Clone, Copy, Default, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
struct Note {
    /// Where the records are.
    start: u64,
    end: u64,
    /// The XXH3-64 of the last record, seeded with that of the one before, and so on from 0.
    chain: u64,
    scrub: ScrubNote,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub(super) struct ScrubNote {
    /// The object and row where an unfinished scrub goes on.
    pub(super) resume: (u64, u64),
    /// The first object in which the last scrub found a loss, or 0.
    pub(super) lost: u64,
}

impl Note {
    fn extend(&mut self, record: &[u8]) {
        self.end += record.len() as u64;
        self.chain = XxHash3_64::oneshot_with_seed(self.chain, record);
    }
}

/// The names, as of the last look.
#[derive(Default)]
pub(super) struct Names {
    pub(super) by_name: BTreeMap<Arc<str>, u64>,
    pub(super) by_id: BTreeMap<u64, Arc<str>>,
    /// The length of the shortest log that gives them.
    bytes: u64,
    note: Note,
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
            self.note.extend(&before[..before.len() - bytes.len()]);
            self.apply(record);
        }
    }
}

/// The catalog, locked and up to date.
pub(super) struct Catalog<'a, D: Disk> {
    pub(super) members: Members<D>,
    pub(super) object: Object<D>,
    pub(super) names: &'a mut Names,
    pub(super) workspace: &'a mut Workspace<D>,
}

impl<'a, D: Disk> Catalog<'a, D> {
    pub(super) fn open(
        members: Members<D>,
        hold: LockMode,
        names: &'a mut Names,
        workspace: &'a mut Workspace<D>,
    ) -> Result<Self> {
        let mut open = |hold| {
            let locks = Locks::take(&members, CATALOG, hold, Patience::LONG)?;
            Object::open(&members, locks, workspace)
        };
        let mut object = open(hold)?;
        if !object.is_settled() && hold == LockMode::Shared {
            drop(object);
            object = open(LockMode::Exclusive).or_else(|_| open(hold))?;
        }
        let mut catalog = Self { members, object, names, workspace };
        catalog.catch_up().inspect_err(|_| *catalog.names = Names::default())?;
        Ok(catalog)
    }

    fn catch_up(&mut self) -> Result<()> {
        let note = match &self.object.note()[..] {
            [] => Note::default(),
            bytes => borsh::from_slice(bytes).map_err(|_| {
                Code::Unsupported.error("the catalog is in a newer format; upgrade the plugin")
            })?,
        };
        let misfit = || {
            Code::DataLoss.error("the catalog's records do not fit its root; restore the drives")
        };
        if note.start > note.end || note.end > self.object.size() {
            return Err(misfit());
        }
        let known = self.names.note;
        if known.start == note.start && known.end <= note.end && self.replay(note)? {
            return Ok(());
        }
        let empty = Note { start: note.start, end: note.start, ..Note::default() };
        *self.names = Names { note: empty, ..Names::default() };
        self.replay(note)?.then_some(()).ok_or_else(misfit)
    }

    /// Applies the records that are new to `names`, and says whether that leads to `note`. It reads
    /// a piece at a time, so a root that claims too many costs no memory.
    fn replay(&mut self, note: Note) -> Result<bool> {
        let piece_bytes = self.members.array.geometry.bytes(PIECE_SECTORS);
        while self.names.note.end < note.end {
            let start = self.names.note.end;
            let piece = start..note.end.min(start.saturating_add(piece_bytes));
            self.names.replay(&self.object.read_to_vec(self.workspace, piece)?);
            if self.names.note.end == start {
                return Ok(false);
            }
        }
        self.names.note.scrub = note.scrub;
        Ok(self.names.note == note)
    }

    pub(super) fn find(&self, name: &str) -> Option<u64> {
        self.names.by_name.get(name).copied()
    }

    /// An object may be deleted however damaged it is, but not if a newer plugin has written it.
    pub(super) fn expect_known_format(&mut self, id: u64) -> Result<()> {
        match Survey::take(&self.members, id, self.workspace) {
            Err(error) if error.code() == Code::Unsupported => Err(error),
            _ => Ok(()),
        }
    }

    /// Makes a change atomically and durably. After a failure it may or may not have been made.
    pub(super) fn change(&mut self, record: Record) -> Result<()> {
        let slack = self.members.array.geometry.bytes(SLACK_SECTORS);
        let (mut note, mut bytes) = (self.names.note, Vec::new());
        let is_removal = matches!(record, Record::Unbind(_));
        let mut add = |note: &mut Note, record: &Record| {
            let record = encode(record);
            note.extend(&record);
            bytes.extend(record);
        };
        let length = self.names.bytes + encode(&record).len() as u64;
        let fits_before = length <= note.start;
        let fits = fits_before || !is_removal || note.end + length <= self.object.size();
        if note.end - note.start > 2 * length + slack && fits {
            let start = if fits_before { 0 } else { note.end };
            note = Note { start, end: start, chain: 0, ..note };
            let names = self.names.by_name.iter();
            names.for_each(|(name, &id)| add(&mut note, &Record::Bind(name.to_string(), id)));
        }
        add(&mut note, &record);

        if note.end + if is_removal { 0 } else { slack } > self.object.size() {
            self.object.resize(self.workspace, note.end + note.end / 4 + 2 * slack)?;
        }
        self.object.write_all(self.workspace, note.end - bytes.len() as u64, &bytes)?;
        self.conclude(note)?;
        self.names.apply(record);
        Ok(())
    }

    pub(super) fn scrub_note(&self) -> ScrubNote {
        self.names.note.scrub
    }

    pub(super) fn set_scrub_note(&mut self, scrub: ScrubNote) -> Result<()> {
        self.conclude(Note { scrub, ..self.names.note })
    }

    fn conclude(&mut self, note: Note) -> Result<()> {
        self.object.conclude(self.workspace, encode(&note))?;
        self.names.note = note;
        Ok(())
    }
}
