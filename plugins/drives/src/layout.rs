//! How an object's bytes are spread over files.

use std::sync::Arc;

use tutti_sdk::{Capability, Direction, Result, Target};

use crate::{File, Io};

/// A run of an object's bytes that is contiguous in one file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    /// The index into [`Layout::files`].
    pub drive: usize,
    /// Where the run starts in that file.
    pub offset: u64,
    /// The length in bytes, which is not 0. It may pass the object's end.
    pub length: u64,
}

/// A target that keeps each byte at one place in one file, so that [`Io::queue`](crate::Io::queue)
/// can serve it. These hooks are on the hot path: they must not block or allocate.
pub trait Layout: Target {
    /// The `type` of the [`FileDataPath`](crate::FileDataPath) that serves it.
    const DATAPATH: &'static str;
    /// What its datapath declares.
    const CAPABILITIES: &'static [Capability] = Io::CAPABILITIES;
    /// Whether [`revalidate`](Self::revalidate) does anything.
    const CAN_GO_STALE: bool = false;

    /// The object's files, one per drive, in the order of the drives.
    fn files(&self) -> &[Arc<File>];

    /// The run that starts at the object's byte `offset`.
    fn locate(&self, offset: u64) -> Extent;

    /// The size as this runtime last saw or set it.
    fn known_size(&self) -> u64;

    /// Looks for changes from outside that a request's own file would not show. It updates the known
    /// size, and fails if a write would be lost. Unlike the other hooks it may make system calls: a
    /// queue asks when it has been idle, and seldom otherwise.
    fn revalidate(&self, _: Direction) -> Result<()> {
        Ok(())
    }
}
