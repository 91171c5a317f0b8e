//! How much of the drives an object takes: its *footprint*, which includes metadata and parity.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use tutti::{BackendInfo, StorageRuntime};

use crate::format::BLOCK_BYTES;

/// The total and free space of the filesystems that a backend is on.
#[derive(Clone, Copy)]
pub(crate) struct Filesystems {
    pub(crate) total_bytes: u64,
    pub(crate) free_bytes: u64,
}

impl Filesystems {
    /// Returns `None` if there is no directory, or if one's filesystem reports no size.
    pub(crate) fn of(directories: &[PathBuf]) -> Option<Self> {
        let measure = |directory: &PathBuf| {
            let stat = rustix::fs::statvfs(directory).ok().filter(|stat| stat.f_blocks > 0)?;
            let [total_bytes, free_bytes] =
                [stat.f_blocks, stat.f_bavail].map(|blocks| blocks.saturating_mul(stat.f_frsize));
            Some((rustix::fs::stat(directory).ok()?.st_dev, Self { total_bytes, free_bytes }))
        };
        let by_device: HashMap<_, _> = directories.iter().map(measure).collect::<Option<_>>()?;
        by_device.into_values().reduce(|a, b| Self {
            total_bytes: a.total_bytes.saturating_add(b.total_bytes),
            free_bytes: a.free_bytes.saturating_add(b.free_bytes),
        })
    }
}

#[derive(Clone)]
pub(crate) struct Space {
    runtime: Arc<StorageRuntime>,
    scheme: String,
    /// The backend's write unit, in whole blocks. Writing part of a unit is slower than writing all of
    /// it.
    pub(crate) write_unit_bytes: u64,
}

impl Space {
    pub(crate) fn new(runtime: &Arc<StorageRuntime>, backend: &BackendInfo) -> Self {
        let write_unit_bytes = backend.write_unit_bytes.next_multiple_of(BLOCK_BYTES);
        Self { runtime: runtime.clone(), scheme: backend.scheme.clone(), write_unit_bytes }
    }

    /// The most that an object of this size takes. If the backend cannot say, it is `u64::MAX`, so
    /// that nothing fits.
    pub(crate) fn footprint(&self, bytes: u64) -> u64 {
        self.runtime
            .footprint(&self.scheme, bytes)
            .map_or(u64::MAX, |footprint| footprint.max(bytes))
    }

    /// The size of the largest object of whole write units whose footprint is at most `footprint`.
    pub(crate) fn largest_within(&self, footprint: u64) -> u64 {
        let unit = self.write_unit_bytes;
        let (mut fitting, mut too_many) = (0, footprint / unit + 1);
        while too_many - fitting > 1 {
            let units = fitting.midpoint(too_many);
            *if self.footprint(units * unit) <= footprint { &mut fitting } else { &mut too_many } =
                units;
        }
        fitting * unit
    }

    /// Rounds `bytes` up to whole write units, and then as far as the footprint stays the same.
    pub(crate) fn round_up(&self, bytes: u64) -> u64 {
        let bytes = bytes.next_multiple_of(self.write_unit_bytes);
        match self.footprint(bytes) {
            u64::MAX => bytes,
            footprint => self.largest_within(footprint),
        }
    }
}
