//! Finds room for each batch's area: in an object of its own, or in one half of a raw drive.

use std::fs::File;
use std::path::Path;

use data_encoding::HEXLOWER;
use tutti::{ByteSize, Capability, Code, Error, Result, StorageRuntime, Target};
use tutti_cli_common::output::log;
use tutti_os::lock::FileLock;

use super::area::{ALIGNMENT, Area, Extent, HEADER_BYTES, Header};
use super::raw::RawDrive;
use crate::batch::Batch;
use crate::output::lock_byte;

const OBJECT_EXTENT: Extent = Extent { header: 0, layers: ALIGNMENT };
const OBJECT_PREFIX: &str = "tutti-seal-";

pub(crate) struct Storage<'a> {
    runtime: &'a StorageRuntime,
    scheme: String,
    raw: Option<RawDrive>,
    /// Keeps other runs from these batches' objects, if they are in a directory. Raw drives are
    /// locked by their backend.
    _lock: Option<FileLock>,
}

impl<'a> Storage<'a> {
    /// Uses the backend with that scheme, or else the first. `batches` are all the job's.
    pub(crate) fn open(
        runtime: &'a StorageRuntime,
        scheme: Option<&str>,
        batches: &[Batch<'_>],
    ) -> Result<Self> {
        let wanted = scheme.map(|scheme| scheme.trim().trim_end_matches("://"));
        let is_wanted = |it: &str| wanted.is_none_or(|wanted| wanted.eq_ignore_ascii_case(it));
        let backend = runtime.backends().find(|it| is_wanted(&it.scheme)).ok_or_else(|| {
            let (wanted, known) = (wanted.unwrap_or(""), runtime.backends().map(|it| &*it.scheme));
            let remedy = tutti_sdk::config::suggest(wanted, known);
            Code::NotFound.error(format!("no backend has the scheme `{wanted}`; {remedy}"))
        })?;
        let scheme = backend.scheme.clone();
        if backend.supports(Capability::CREATE) {
            return Ok(Self { runtime, scheme, raw: None, _lock: lock(runtime, batches)? });
        }
        if backend.supports(Capability::WHOLE_OBJECTS) {
            return Err(Code::Unsupported.error(format!(
                "the backend `{}` cannot write in place, as layers need; use one on drives",
                backend.id
            )));
        }
        let raw = RawDrive::new(runtime.open(&format!("{scheme}://0"))?, batches)?;
        Ok(Self { runtime, scheme, raw: Some(raw), _lock: None })
    }

    fn object_uri(&self, batch: &Batch<'_>) -> String {
        format!("{}://{OBJECT_PREFIX}{}", self.scheme, HEXLOWER.encode(&batch.fingerprint[..12]))
    }

    /// Call it before the first [`area`](Self::area). It refuses raw drives that hold anything else.
    pub(crate) fn claim(&self, batches: &[Batch<'_>], may_overwrite: bool) -> Result<()> {
        if let Some(raw) = &self.raw {
            return raw.claim(self.runtime, batches, may_overwrite);
        }
        let ours: Vec<_> = batches.iter().map(|batch| self.object_uri(batch)).collect();
        let listed = self.runtime.list(&format!("{}://{OBJECT_PREFIX}", self.scheme));
        for object in listed.iter().flatten().filter(|object| !ours.contains(&object.uri)) {
            let (uri, size) = (&object.uri, ByteSize(object.size));
            let remedy = "if that job is given up, remove it with `tutti rm`, or delete its files";
            log("warning", &format!("{uri} has {size} of another job's layers; {remedy}"));
        }
        Ok(())
    }

    pub(crate) fn has_raw_layers(&self, batch: &Batch<'_>) -> bool {
        let has_layers = |raw: &RawDrive| raw.has_layers(self.runtime, batch, raw.slot(batch));
        self.raw.as_ref().is_some_and(|raw| has_layers(raw).unwrap_or(false))
    }

    /// Whether it may have room for two batches. Only opening their areas can tell for objects.
    pub(crate) fn may_hold_two(&self) -> bool {
        self.raw.as_ref().is_none_or(|raw| raw.slots == 2)
    }

    /// Whether both batches can have their areas at once.
    pub(crate) fn keeps_apart(&self, one: &Batch<'_>, other: &Batch<'_>) -> bool {
        self.raw.as_ref().is_none_or(|raw| raw.slot(one) != raw.slot(other))
    }

    /// Opens the batch's area, with any whole layers that an earlier run left, and reserves its space.
    pub(crate) fn area(&self, batch: &Batch<'_>) -> Result<Area<'a>> {
        if let Some(raw) = &self.raw {
            let target = self.runtime.open(raw.target.uri())?;
            return Area::open(self.runtime, target, raw.extents[raw.slot(batch)], false, batch);
        }
        let (uri, size) = (self.object_uri(batch), ALIGNMENT + batch.layout.total_bytes());
        let target = match self.open_object(&uri, size)? {
            Some(target) => target,
            None => self.runtime.create(&uri, size).map_err(|error| {
                error
                    .context(format_args!("cannot reserve {} for a batch's layers", ByteSize(size)))
            })?,
        };
        Area::open(self.runtime, target, OBJECT_EXTENT, true, batch)
    }

    /// Removes an object that is of no use: one that was never given its size, or that is lost.
    fn open_object(&self, uri: &str, size: u64) -> Result<Option<Target>> {
        match self.runtime.open(uri) {
            Ok(target) if target.size()? == size => return Ok(Some(target)),
            Ok(target) if target.size()? >= HEADER_BYTES as u64 => {
                Header::read(self.runtime, &target, OBJECT_EXTENT.header)?;
            }
            Ok(_) => {}
            Err(error) if error.code() == Code::NotFound => return Ok(None),
            Err(error) if error.code() == Code::DataLoss => {
                log("warning", &format!("a batch's layers will be computed again: {error}"));
            }
            Err(error) => return Err(error),
        }
        self.runtime.remove(uri).map(|()| None)
    }

    /// Frees the layers of a finished batch, in case a run was killed before it could.
    pub(crate) fn release_finished(&self, batch: &Batch<'_>) -> Result<()> {
        match &self.raw {
            Some(raw) if raw.has_layers(self.runtime, batch, raw.slot(batch))? => {
                Header::reset(self.runtime, &raw.target, raw.extents[raw.slot(batch)].header)
            }
            Some(_) => Ok(()),
            None => match self.runtime.remove(&self.object_uri(batch)) {
                Err(error) if error.code() == Code::NotFound => Ok(()),
                removed => removed,
            },
        }
    }
}

/// Locks a byte for each batch, of the first directory that the config names.
fn lock(runtime: &StorageRuntime, batches: &[Batch<'_>]) -> Result<Option<FileLock>> {
    let settings = serde_json::to_value(runtime.spec()).unwrap_or_default();
    let settings = settings.as_object().into_iter().flatten();
    let lists = settings.filter(|(key, _)| key.ends_with(".provider.paths"));
    let paths = lists.filter_map(|(_, paths)| paths.as_array()).flatten();
    let Some(path) = paths.filter_map(|path| path.as_str()).find(|it| Path::new(it).is_dir())
    else {
        return Ok(None);
    };
    let failed = |error| Error::io(format_args!("cannot lock {path}"), &error);
    let lock = FileLock::open(|| File::open(path)).map_err(failed)?;
    for batch in batches {
        if !lock.try_share_alone(&lock_byte(&batch.fingerprint)).map_err(failed)? {
            let cause =
                format!("another run has this job's layers in {path}; wait for it, or stop it");
            return Err(Code::Busy.error(cause));
        }
    }
    Ok(Some(lock))
}
