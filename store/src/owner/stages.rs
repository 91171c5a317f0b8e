//! The stages that one drive goes through on its way into use: locked, rebuilt, and started.

use std::sync::Arc;

use tutti::{Code, Error, Result};

use super::placement::Measure;
use crate::backend::StoreBackend;
use crate::backend::label_file::LabelFile;
use crate::backend::lock::{Presence, StoreLock};
use crate::format::StoreId;
use crate::format::label::{LABEL_BYTES, Label, Settings};
use crate::format::roster::{MemberId, Roster};
use crate::log::{Common, Log};
use crate::recover::{self, Recovered};
use crate::sizing::Sizing;

/// A drive whose lock this process has.
pub(super) struct Claim {
    lock: StoreLock,
    label: Option<LabelFile>,
    /// Whether some process has the store open, and is waiting for it to have an owner.
    pub(super) is_in_use: bool,
}

/// A drive whose journals have been read.
pub(super) struct Rebuilt {
    lock: StoreLock,
    label: LabelFile,
    recovered: Recovered,
    pub(super) measure: Measure,
}

/// A running log, which is closed unless it is kept. Nobody waits for the start of a drive that hangs.
pub(super) struct Started(Option<Arc<Log>>);

impl Started {
    pub(super) fn log(&self) -> Arc<Log> {
        self.0.clone().expect("only `keep` takes the log")
    }

    pub(super) fn keep(mut self) -> Arc<Log> {
        self.0.take().expect("only `keep` takes the log")
    }
}

impl Drop for Started {
    fn drop(&mut self) {
        let _ = self.0.take().map(|log| log.close(false));
    }
}

impl Claim {
    pub(super) fn take(backend: &StoreBackend, is_writer: bool) -> Result<Self> {
        let in_context = |error: Error| error.context(&backend.uri_prefix);
        let lock = StoreLock::take(backend, is_writer).map_err(in_context)?;
        Ok(Self { label: LabelFile::open(backend)?, is_in_use: Presence::is_any(backend), lock })
    }

    pub(super) fn unlock(&mut self) {
        self.lock = StoreLock::default();
    }

    pub(super) fn label(&self) -> Option<&Label> {
        self.label.as_ref().map(|file| &file.label)
    }

    pub(super) fn check_id(&self, backend: &StoreBackend, id: StoreId) -> Result<()> {
        if self.label().is_none_or(|label| label.id == id) {
            return Ok(());
        }
        Err(Code::InvalidArgument.error(format!(
            "{} has another store of the same name; leave it out, or delete its files `{}.*`",
            backend.drive_name(),
            backend.name
        )))
    }

    /// Makes the drive a new member with no values. One write of its label does both.
    pub(super) fn empty(
        &mut self,
        backend: &StoreBackend,
        id: StoreId,
        member: MemberId,
        roster: &Roster,
    ) -> Result<()> {
        if self.label.is_some() {
            self.lock.take_by_id(backend, id, true)?;
        }
        let mut file =
            self.label.take().map_or_else(|| LabelFile::create(backend, Label::new(id)), Ok)?;
        let last = backend.segments()?.into_keys().next_back();
        let next_segment =
            last.map_or(0, |last| last.saturating_add(1)).max(file.label.next_segment);
        let (roster, listings) = (roster.clone(), Vec::new());
        file.stage(Label { member, roster, next_segment, listings, ..file.label.clone() });
        self.label.insert(file).ensure_stored(backend)
    }
}

impl Rebuilt {
    pub(super) fn from(claim: Claim, backend: &StoreBackend, is_writer: bool) -> Result<Self> {
        let (mut lock, label) = (claim.lock, claim.label.ok_or_else(|| absent(backend))?);
        let locked = lock.take_by_id(backend, label.label.id, is_writer);
        locked.map_err(|error| error.context(&backend.uri_prefix))?;
        let recovered = recover::index(backend, &label.label)?;
        let segments = || recovered.index.segments.iter().map(|(_, segment)| &segment.file);
        if is_writer {
            recovered
                .stale_segments
                .iter()
                .try_for_each(|&number| backend.remove_segment(number))?;
            backend.tighten_modes(&Vec::from_iter(segments().map(|file| file.number)));
        }
        let sizes = segments().map(|file| file.bytes).chain([LABEL_BYTES]);
        let used_bytes =
            sizes.map(|bytes| backend.space.footprint(bytes)).fold(0, u64::saturating_add);
        Ok(Self { lock, label, recovered, measure: Measure::of(backend, used_bytes) })
    }

    pub(super) fn start(
        self,
        backend: &StoreBackend,
        common: &Arc<Common>,
        (share_bytes, limit_bytes): (u64, u64),
        (roster, settings): (Roster, Settings),
    ) -> Result<Started> {
        let Self { lock, mut label, recovered, measure } = self;
        let Recovered { index, next_segment, salt, .. } = recovered;
        let sizing = Sizing::new(share_bytes, backend.space.clone(), measure.filesystems);
        let (member, contents) = (label.label.member, (index, measure.used_bytes));
        let log =
            Log::new(backend.clone(), common.clone(), member, lock, contents, sizing, limit_bytes);
        if common.is_read_only {
            return Ok(Started(Some(log)));
        }
        label.stage(Label { salt, roster, settings, ..label.label.clone() });
        log.start(label, next_segment).map(|()| Started(Some(log)))
    }
}

pub(super) fn absent(backend: &StoreBackend) -> Error {
    let place = backend.directories.first().map(|path| format!(" in {}", path.display()));
    Code::NotFound.error(format!(
        "there is no store {}{}; check its location and `name`, or create it by giving a capacity \
         and no `read_only`",
        backend.uri_prefix,
        place.unwrap_or_default()
    ))
}
