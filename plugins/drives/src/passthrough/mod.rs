//! What the `passthrough` engine must know to send NVMe commands past a file's filesystem: the
//! namespace (`volume.rs`), the file's blocks in it (`extent_map.rs`), and that those cannot move
//! (`lease.rs`). `file/passthrough.rs` ties them to a file, so read that first.
//! `docs/reference/passthrough.md` says what the engine guards against, and what it cannot.

pub(crate) mod extent_map;
pub(crate) mod lease;
pub(crate) mod volume;

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use arc_swap::ArcSwap;
use extent_map::ExtentMap;
use lease::FileLease;
use rustix::fs::{Timespec, Timestamps, UTIME_NOW, UTIME_OMIT, futimens};
use rustix_futex_sync::Mutex;
use tutti_sdk::Result;
use volume::Volume;

/// The part of an open file that only passthrough uses.
pub(crate) struct Passthrough {
    pub(crate) volume: Arc<Volume>,
    /// The extents as last read. They guide planning, but a command's address comes from its guard.
    pub(crate) map: ArcSwap<ExtentMap>,
    /// Locked while the extents are read or changed. An error here stops I/O until the next open.
    pub(crate) health: Mutex<Result<()>>,
    /// How many of this runtime's own calls are changing the file.
    pub(crate) rewriters: AtomicUsize,
    /// Whether a command has written to the file since the last flush.
    pub(crate) is_modified: AtomicBool,
}

impl Passthrough {
    pub(crate) fn new(volume: Arc<Volume>) -> Self {
        let (map, rewriters, is_modified) = Default::default();
        Self { volume, map, health: Mutex::new(Ok(())), rewriters, is_modified }
    }

    /// Does the part of a flush that the filesystem would have done, had it seen the writes.
    pub(crate) fn flush(&self, file: impl AsFd, lease: Option<&Arc<FileLease>>) -> io::Result<()> {
        // Drop the cache even if `is_modified` is clear: a write that set it before the last flush
        // may have ended only after that flush.
        lease.inspect(|lease| lease.drop_cached_pages());
        if self.is_modified.swap(false, Relaxed) {
            // Backup tools go by the modification time. It is not data, so a failure is ignored.
            let [last_access, last_modification] =
                [UTIME_OMIT, UTIME_NOW].map(|tv_nsec| Timespec { tv_sec: 0, tv_nsec });
            let _ = futimens(file, &Timestamps { last_access, last_modification });
        }
        self.volume.flush()
    }

    /// Where a command that starts at `offset` must end: with its extent, or at the drive's limit.
    pub(crate) fn limit(&self, offset: u64) -> u64 {
        let window = (offset | (self.volume.command_bytes - 1)) + 1;
        let run = self.map.load().locate(offset);
        run.map_or(window, |run| window.min(offset + (run.end - run.start)))
    }
}
