//! Finds room for each batch's area: in an object of its own, or in one half of a raw drive.

use data_encoding::HEXLOWER;
use tutti::{ByteSize, Capability, Code, Result, StorageRuntime, Target};
use tutti_cli_common::output::log;

use super::area::{Area, Extent, HEADER_BYTES, Header, read_bytes};
use crate::batch::Batch;

/// Layers start at multiples of this, and the first such stretch holds the headers.
const ALIGNMENT: u64 = 1 << 20;
const OBJECT_EXTENT: Extent = Extent { header: 0, layers: ALIGNMENT };
const OBJECT_PREFIX: &str = "tutti-seal-";

pub(crate) struct Storage<'a> {
    runtime: &'a StorageRuntime,
    scheme: String,
    /// The extents of a raw drive, one or two, which batches take in turn. Empty on other backends.
    raw_extents: Vec<Extent>,
}

impl<'a> Storage<'a> {
    /// Uses the backend with that scheme, or else the first. `batches` are all the job's.
    pub(crate) fn open(
        runtime: &'a StorageRuntime,
        scheme: Option<&str>,
        batches: &[Batch<'_>],
        may_overwrite: bool,
    ) -> Result<Self> {
        let wanted = scheme.map(|scheme| scheme.trim().trim_end_matches("://"));
        let is_wanted = |it: &str| wanted.is_none_or(|wanted| wanted.eq_ignore_ascii_case(it));
        let backend = runtime.backends().find(|it| is_wanted(&it.scheme)).ok_or_else(|| {
            let (wanted, known) = (wanted.unwrap_or(""), runtime.backends().map(|it| &*it.scheme));
            let remedy = tutti_sdk::config::suggest(wanted, known);
            Code::NotFound.error(format!("no backend has the scheme `{wanted}`; {remedy}"))
        })?;
        let mut storage = Self { runtime, scheme: backend.scheme.clone(), raw_extents: Vec::new() };
        if backend.supports(Capability::CREATE) {
            storage.warn_of_other_jobs(batches);
        } else if backend.supports(Capability::WHOLE_OBJECTS) {
            return Err(Code::Unsupported.error(format!(
                "the backend `{}` cannot write in place, as layers need; use one on drives",
                backend.id
            )));
        } else {
            storage.claim_raw_drive(batches, may_overwrite)?;
        }
        Ok(storage)
    }

    fn object_uri(&self, batch: &Batch<'_>) -> String {
        format!("{}://{OBJECT_PREFIX}{}", self.scheme, HEXLOWER.encode(&batch.fingerprint[..12]))
    }

    fn raw_uri(&self) -> String {
        format!("{}://0", self.scheme)
    }

    fn warn_of_other_jobs(&self, batches: &[Batch<'_>]) {
        let ours: Vec<_> = batches.iter().map(|batch| self.object_uri(batch)).collect();
        let listed = self.runtime.list(&format!("{}://{OBJECT_PREFIX}", self.scheme));
        for object in listed.iter().flatten().filter(|object| !ours.contains(&object.uri)) {
            let (uri, size) = (&object.uri, ByteSize(object.size));
            log(
                "warning",
                &format!("{uri} has {size} of another job's layers; finish or remove it"),
            );
        }
    }

    fn claim_raw_drive(&mut self, batches: &[Batch<'_>], may_overwrite: bool) -> Result<()> {
        let (uri, target) = (self.raw_uri(), self.runtime.open(&self.raw_uri())?);
        let largest = batches.iter().map(|batch| batch.layout.total_bytes()).max().unwrap_or(0);
        let (area_bytes, size) = (largest.next_multiple_of(ALIGNMENT), target.size()?);
        let extents = [0, 1].map(|slot| Extent {
            header: slot * HEADER_BYTES as u64,
            layers: ALIGNMENT + slot * area_bytes,
        });
        self.raw_extents =
            extents.into_iter().filter(|it| it.layers + area_bytes <= size).collect();
        if self.raw_extents.is_empty() {
            return Err(Code::ResourceExhausted.error(format!(
                "a batch's layers need {}, and {uri} has {}; add drives, or lower --batch",
                ByteSize(ALIGNMENT + area_bytes),
                ByteSize(size)
            )));
        }
        let read = |extent: Extent| Header::read(self.runtime, &target, extent.header);
        let headers = [read(extents[0])?, read(extents[1])?];
        let is_this_jobs = |slot: usize| {
            batches.iter().any(|batch| headers[slot].whole_layers(batch, extents[slot]) > 0)
        };
        let cause = if !headers.iter().any(Header::is_ours) && !self.is_blank(&target)? {
            Some("holds data that tutti-seal did not write; use other drives")
        } else if (0..2).any(|slot| headers[slot].has_layers() && !is_this_jobs(slot)) {
            Some("holds the layers of an unfinished job; run that job again with the same --batch")
        } else {
            None
        };
        if let Some(cause) = cause.filter(|_| !may_overwrite) {
            return Err(Code::AlreadyExists.error(format!("{uri} {cause}, or pass --overwrite")));
        }
        let mut unused = (0..2).filter(|&slot| !is_this_jobs(slot));
        unused.try_for_each(|slot| Header::reset(self.runtime, &target, extents[slot].header))
    }

    /// Whether its first and last MiB are zeros, which is how the raw backend judges a drive.
    fn is_blank(&self, target: &Target) -> Result<bool> {
        let read = |offset| read_bytes(self.runtime, target, offset, ALIGNMENT as usize);
        Ok([read(0)?, read(target.size()? - ALIGNMENT)?].iter().flatten().all(|&byte| byte == 0))
    }

    fn raw_slot(&self, batch: &Batch<'_>) -> Option<usize> {
        batch.index.checked_rem(self.raw_extents.len())
    }

    /// Whether both batches can have their areas at once.
    pub(crate) fn keeps_apart(&self, one: &Batch<'_>, other: &Batch<'_>) -> bool {
        self.raw_slot(one).is_none() || self.raw_slot(one) != self.raw_slot(other)
    }

    /// Opens the batch's area, with any whole layers that an earlier run left, and reserves its space.
    pub(crate) fn area(&self, batch: &Batch<'_>) -> Result<Area<'a>> {
        if let Some(slot) = self.raw_slot(batch) {
            let target = self.runtime.open(&self.raw_uri())?;
            return Area::open(self.runtime, target, self.raw_extents[slot], false, batch);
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
            Err(error) if error.code() == Code::DataLoss => {}
            Err(error) => return Err(error),
        }
        self.runtime.remove(uri).map(|()| None)
    }

    /// Frees the layers of a finished batch, in case a run was killed before it could.
    pub(crate) fn release_finished(&self, batch: &Batch<'_>) -> Result<()> {
        let Some(slot) = self.raw_slot(batch) else {
            return match self.runtime.remove(&self.object_uri(batch)) {
                Err(error) if error.code() == Code::NotFound => Ok(()),
                removed => removed,
            };
        };
        let (target, extent) = (self.runtime.open(&self.raw_uri())?, self.raw_extents[slot]);
        if Header::read(self.runtime, &target, extent.header)?.whole_layers(batch, extent) > 0 {
            Header::reset(self.runtime, &target, extent.header)?;
        }
        Ok(())
    }
}
