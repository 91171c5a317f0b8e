//! The operations that the protocol needs from drives, real or simulated.
//!
//! Until a later sync has succeeded, a crash may keep, lose or tear any write.

use std::sync::Arc;

pub(crate) use tutti_drives::{BlockTransfer, LockMode, Pages};
use tutti_sdk::{Code, Direction, Error, Result};

/// The two files of a *shard*, which is one drive's part of an object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum FileKind {
    /// One sector of each row.
    Data,
    /// Headers, map pages and the log.
    Meta,
}

/// The N+K positions where the drives of a set should be, and the means to do I/O on them.
pub(crate) trait Storage: Send + Sync + 'static {
    type Drive: Drive<File = Self::File>;
    type File: File;
    /// One thread's queue, which runs one batch of commands at a time.
    type IoQueue: Send;

    /// The name of drive `index` in messages.
    fn drive_name(&self, index: usize) -> String;

    /// The drive that is at `index` now. While it stays the same, so does the returned `Arc`.
    fn attach(&self, index: usize) -> Result<Arc<Self::Drive>>;

    /// Whether every drive is the same directory as at start-up, so that none has been unmounted.
    fn directories_are_unchanged(&self) -> bool {
        false
    }

    fn new_queue(&self) -> Result<Self::IoQueue>;

    /// Runs commands concurrently, each with its own result. An outer error is no drive's fault.
    fn transfer(
        queue: &mut Self::IoQueue,
        direction: Direction,
        memory: &mut Pages,
        commands: &[BlockTransfer<'_, Self::File>],
    ) -> Result<Vec<Result<()>>>;

    /// Runs `count` blocking calls of `work`, such as syncs, concurrently.
    fn map_parallel(count: usize, work: &(dyn Fn(usize) -> Result<()> + Sync)) -> Vec<Result<()>>;

    fn random(&self) -> Result<u64>;
}

pub(crate) trait Drive: Send + Sync + 'static {
    type File;

    fn label(&self) -> Result<Option<Vec<u8>>>;

    /// Replaces the label, atomically and durably.
    fn set_label(&self, label: &[u8]) -> Result<()>;

    /// Sets this runtime's lock on an object. Returns false if another runtime's lock conflicts.
    fn lock(&self, object: u64, mode: LockMode) -> Result<bool>;

    fn open(&self, object: u64, kind: FileKind) -> Result<Self::File>;

    /// Creates an empty file, whose name is not durable until [`File::sync_name`].
    fn create(&self, object: u64, kind: FileKind) -> Result<Self::File>;

    fn remove(&self, object: u64, kind: FileKind) -> Result<()>;

    /// Removes both files of a shard, as far as that is possible.
    fn remove_shard(&self, object: u64) {
        let _ = (self.remove(object, FileKind::Data), self.remove(object, FileKind::Meta));
    }

    /// The objects that have a file here, in any order and perhaps twice.
    fn objects(&self) -> Result<Vec<u64>>;
}

pub(crate) trait File: Send + Sync + 'static {
    /// Pins the descriptor while the result lives, so that no later call can fail for lack of one.
    fn keep_open(&self) -> Result<Arc<dyn Send + Sync>>;

    fn length(&self) -> Result<u64>;

    /// Sets the length, reserving space for what is added.
    fn resize(&self, bytes: u64) -> Result<()>;

    /// Makes the file at least this long, and reserves space for all of that length.
    fn reserve(&self, bytes: u64) -> Result<()>;

    /// Frees whole sectors, whose contents no longer matter.
    fn free(&self, bytes: std::ops::Range<u64>) -> Result<()>;

    /// Makes completed writes durable.
    fn sync(&self) -> Result<()>;

    /// Makes the file's name durable.
    fn sync_name(&self) -> Result<()>;
}

/// Whether space, memory or descriptors ran out, which does not mean that a drive has failed.
pub(crate) fn is_shortage(error: &Error) -> bool {
    error.code() == Code::ResourceExhausted
}

/// A safeguard that a test turns off, to prove that the simulation notices its absence.
#[cfg(test)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Sabotage {
    NoBarrier,
    NoChecksum,
}

#[cfg(test)]
thread_local!(pub(crate) static SABOTAGE: std::cell::Cell<Option<Sabotage>> = Default::default());
