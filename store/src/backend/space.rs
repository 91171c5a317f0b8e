//! How much of the drives an object takes: its *footprint*, which includes metadata and parity.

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
        let (mut sum, mut devices) = (Self { total_bytes: 0, free_bytes: 0 }, Vec::new());
        for directory in directories {
            let stat = rustix::fs::statvfs(directory).ok().filter(|stat| stat.f_blocks > 0)?;
            let device = rustix::fs::stat(directory).ok()?.st_dev;
            if !devices.contains(&device) {
                devices.push(device);
                let bytes = |blocks: u64| blocks.saturating_mul(stat.f_frsize);
                sum.total_bytes = sum.total_bytes.saturating_add(bytes(stat.f_blocks));
                sum.free_bytes = sum.free_bytes.saturating_add(bytes(stat.f_bavail));
            }
        }
        (!devices.is_empty()).then_some(sum)
    }
}

#[derive(Clone)]
pub(crate) struct Space {
    runtime: Arc<StorageRuntime>,
    pub(super) scheme: String,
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
        self.runtime.footprint(&self.scheme, bytes).unwrap_or(u64::MAX).max(bytes)
    }

    /// The size of the largest object of whole write units whose footprint is at most `footprint`.
    pub(crate) fn largest_within(&self, footprint: u64) -> u64 {
        let unit = self.write_unit_bytes;
        let (mut fitting, mut too_many) = (0, footprint / unit + 1);
        while too_many - fitting > 1 {
            let units = fitting.midpoint(too_many);
            match self.footprint(units * unit) <= footprint {
                true => fitting = units,
                false => too_many = units,
            }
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
