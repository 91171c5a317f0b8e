//! How an object's bytes are spread over files.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tutti_sdk::{Capability, Direction, Result, Target};

use crate::file::File;

/// A range of an object's bytes that is contiguous in one file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    /// The index into [`Layout::files`].
    pub drive: usize,
    /// Where the range starts in that file.
    pub offset: u64,
    /// The length in bytes, which is not 0. It may pass the object's end.
    pub length: u64,
}

/// A target that keeps each byte at one place in one file, so that a
/// [`FileDataPath`](crate::FileDataPath) can serve it. These hooks are on the hot path: they must
/// not block or allocate.
pub trait Layout: Target {
    /// The `type` of the [`FileDataPath`](crate::FileDataPath) that serves it.
    const DATAPATH: &'static str;
    /// The capabilities that its datapath declares.
    const CAPABILITIES: &'static [Capability] = &[
        Capability::READ,
        Capability::WRITE,
        Capability::RESIZE,
        Capability::DISCARD,
        Capability::DURABLE,
        Capability::WRITE_THROUGH,
    ];
    /// Whether [`revalidate`](Self::revalidate) does anything.
    const CAN_GO_STALE: bool = false;

    /// The object's files, one per drive, in the order of the drives.
    fn files(&self) -> &[Arc<File>];

    /// The extent that starts at the object's byte `offset`.
    fn locate(&self, offset: u64) -> Extent;

    /// The size as this runtime last saw or set it.
    fn known_size(&self) -> u64;

    /// Checks for outside changes that a request's own file would not show. It updates the known
    /// size, and fails if a write would be lost. Unlike the other hooks it may make system calls: a
    /// queue calls it after being idle, and otherwise about every 10 ms.
    fn revalidate(&self, _: Direction) -> Result<()> {
        Ok(())
    }
}

/// The size that an open has just seen. The host asks for it at once, so keeping it for that one
/// answer saves every open a system call.
pub struct OpeningSize(AtomicU64);

impl OpeningSize {
    const TAKEN: u64 = u64::MAX;

    /// Keeps `size` for one [`take`](Self::take).
    pub fn new(size: u64) -> Self {
        Self(AtomicU64::new(size))
    }

    /// The size on the first call, and `None` after that.
    pub fn take(&self) -> Option<u64> {
        Some(self.0.swap(Self::TAKEN, Relaxed)).filter(|&size| size != Self::TAKEN)
    }
}
