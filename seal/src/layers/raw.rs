//! Raw drives, which have no objects: two headers, and then room for one or two batches.

use tutti::{ByteSize, Code, Result, StorageRuntime, Target};

use super::area::{ALIGNMENT, Extent, HEADER_BYTES, Header, read_bytes};
use crate::batch::Batch;

/// A job's batches take its slots in turn.
pub(super) struct RawDrive {
    pub(super) target: Target,
    pub(super) extents: [Extent; 2],
    /// How many of the extents fit.
    pub(super) slots: usize,
}

impl RawDrive {
    /// `batches` are all the job's, so that a second run finds the same extents.
    pub(super) fn new(target: Target, batches: &[Batch<'_>]) -> Result<Self> {
        let largest = batches.iter().map(|batch| batch.layout.total_bytes()).max().unwrap_or(0);
        let (area_bytes, size) = (largest.next_multiple_of(ALIGNMENT), target.size()?);
        let extents = [0, 1].map(|slot| Extent {
            header: slot * HEADER_BYTES as u64,
            layers: ALIGNMENT + slot * area_bytes,
        });
        match extents.iter().filter(|extent| extent.layers + area_bytes <= size).count() {
            0 => Err(Code::ResourceExhausted.error(format!(
                "a batch's layers need {}, and {} has {}; add drives, or lower --batch",
                ByteSize(ALIGNMENT + area_bytes),
                target.uri(),
                ByteSize(size)
            ))),
            slots => Ok(Self { target, extents, slots }),
        }
    }

    pub(super) fn slot(&self, batch: &Batch<'_>) -> usize {
        batch.index % self.slots
    }

    pub(super) fn has_layers(
        &self,
        runtime: &StorageRuntime,
        batch: &Batch<'_>,
        slot: usize,
    ) -> Result<bool> {
        let extent = self.extents[slot];
        Ok(Header::read(runtime, &self.target, extent.header)?.whole_layers(batch, extent) > 0)
    }

    pub(super) fn claim(
        &self,
        runtime: &StorageRuntime,
        batches: &[Batch<'_>],
        may_overwrite: bool,
    ) -> Result<()> {
        let Self { target, extents, .. } = self;
        let read = |extent: Extent| Header::read(runtime, target, extent.header);
        let headers = [read(extents[0])?, read(extents[1])?];
        let is_this_jobs = |slot: usize| {
            batches.iter().any(|batch| headers[slot].whole_layers(batch, extents[slot]) > 0)
        };
        let cause = if !headers.iter().any(Header::is_ours) && !self.is_blank(runtime)? {
            Some("holds data that tutti-seal did not write; use other drives")
        } else if (0..2).any(|slot| headers[slot].has_layers() && !is_this_jobs(slot)) {
            Some("holds the layers of an unfinished job; run that job again with the same --batch")
        } else {
            None
        };
        if let Some(cause) = cause.filter(|_| !may_overwrite) {
            return Err(
                Code::AlreadyExists.error(format!("{} {cause}, or pass --overwrite", target.uri()))
            );
        }
        let mut unused = (0..2).filter(|&slot| !is_this_jobs(slot));
        unused.try_for_each(|slot| Header::reset(runtime, target, extents[slot].header))
    }

    /// Whether its first and last MiB are zeros, which is how the raw backend judges a drive.
    fn is_blank(&self, runtime: &StorageRuntime) -> Result<bool> {
        let read = |offset| read_bytes(runtime, &self.target, offset, ALIGNMENT as usize);
        Ok([read(0)?, read(self.target.size()? - ALIGNMENT)?]
            .iter()
            .flatten()
            .all(|&byte| byte == 0))
    }
}
