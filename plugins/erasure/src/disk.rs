//! What the protocol asks of drives, real or simulated.
//!
//! Nothing is assumed of a write until a later sync has succeeded: it may be kept, lost or torn.

use std::sync::Arc;

pub(crate) use tutti_drives::{LockMode, Pages};
use tutti_sdk::{Code, Direction, Error, Result};

/// The two files of a shard.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Part {
    /// One sector of each row.
    Data,
    /// Headers, map pages and the log.
    Meta,
}

impl Part {
    pub(crate) const BOTH: [Self; 2] = [Self::Data, Self::Meta];
}

/// Whole sectors of a file, and their place in the memory of a batch.
pub(crate) struct Block<'a, F> {
    pub(crate) drive: usize,
    pub(crate) file: &'a F,
    pub(crate) offset: u64,
    pub(crate) bytes: std::ops::Range<usize>,
}

/// The places where a set's drives should be.
pub(crate) trait Disk: Send + Sync + 'static {
    type Drive: Drive<File = Self::File>;
    type File: File;
    /// Runs one batch at a time.
    type Port: Send;

    /// What the operator calls drive `index`.
    fn name(&self, index: usize) -> String;

    /// What is there now: the same value as last time, if it is the same drive.
    fn attach(&self, index: usize) -> Result<Arc<Self::Drive>>;

    /// Whether every drive is the very directory that it was at the start, so none is unmounted.
    fn has_its_first_directories(&self) -> bool {
        false
    }

    fn port(&self) -> Result<Self::Port>;

    /// Moves all blocks at once. An outer error is no drive's fault.
    fn run(
        port: &mut Self::Port,
        direction: Direction,
        memory: &mut Pages,
        blocks: &[Block<'_, Self::File>],
    ) -> Result<Vec<Result<()>>>;

    /// Does slow `work` on all items at once.
    fn each<T: Sync>(&self, items: &[T], work: impl Fn(&T) -> Result<()> + Sync)
    -> Vec<Result<()>>;

    fn random(&self) -> Result<u64>;

    /// Gives the holder of a lock a millisecond or so.
    fn pause(&self);
}

pub(crate) trait Drive: Send + Sync + 'static {
    type File;

    fn label(&self) -> Result<Option<Vec<u8>>>;

    /// Replaces the label, atomically and durably.
    fn set_label(&self, label: &[u8]) -> Result<()>;

    /// Changes this runtime's hold on an object, unless another runtime is in the way.
    fn lock(&self, object: u64, hold: LockMode) -> Result<bool>;

    fn open(&self, object: u64, part: Part) -> Result<Self::File>;

    /// Makes an empty file.
    fn create(&self, object: u64, part: Part) -> Result<Self::File>;

    fn remove(&self, object: u64, part: Part) -> Result<()>;

    /// The objects that have a file here, in any order and perhaps twice.
    fn objects(&self) -> Result<Vec<u64>>;
}

pub(crate) trait File: Send + Sync + 'static {
    /// Keeps later calls from failing for lack of a descriptor, for as long as the result lives.
    fn keep_open(&self) -> Result<Arc<dyn Send + Sync>>;

    fn length(&self) -> Result<u64>;

    /// Sets the length, reserving space for what is added.
    fn resize(&self, bytes: u64) -> Result<()>;

    /// Makes it at least this long, with space reserved for all of that.
    fn reserve(&self, bytes: u64) -> Result<()>;

    /// Frees whole sectors, whose contents no longer matter.
    fn free(&self, bytes: std::ops::Range<u64>) -> Result<()>;

    /// Makes completed writes durable.
    fn sync(&self) -> Result<()>;

    /// Makes the file's name durable.
    fn sync_name(&self) -> Result<()>;
}

/// Whether space, memory or descriptors ran out, which says nothing against a drive.
pub(crate) fn is_shortage(error: &Error) -> bool {
    error.code() == Code::ResourceExhausted
}
