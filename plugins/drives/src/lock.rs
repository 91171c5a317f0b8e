//! Numbered locks between threads and processes, on the bytes of an empty lock file.
//!
//! Which bytes are locked, and how, is a format: other releases lock the same files.

use std::io;
use std::ops::Range;
use std::time::{Duration, Instant};

use rustix::fs::OFlags;
use rustix::io::Errno;
use tutti_os::fork::PrivateFd;
use tutti_os::lock::{FileLock, LOCK_TIMEOUT, wait_for};
use tutti_sdk::{Code, Result};

use crate::drive_path::DrivePath;

/// Readers-writer locks on numbered slots, held until this is dropped or its process ends.
///
/// Slot `n` is byte `2n + 1`. Byte `2n` is its gate, which everyone locks first and a writer holds
/// while it waits, so that a stream of readers cannot starve the writer.
pub struct NameLock {
    _files: Vec<FileLock>,
}

impl NameLock {
    /// Waits for sole use of each slot of each file, making the files and directories if needed.
    pub fn exclusive(slots: &[(DrivePath, u32)]) -> Result<Self> {
        let mut wanted = Vec::new();
        for (path, slot) in slots {
            let open = || FileLock::open(|| path.open_or_create());
            let file = path.with_fd_retry(|| path.with_parents(open));
            wanted.push((file.map_err(|error| path.error("lock", &error))?, *slot, path));
        }
        // To rule out deadlock, everyone locks in one order, and through one descriptor per file.
        wanted.sort_unstable_by_key(|(file, slot, _)| (file.identity(), *slot));
        let mut files = Vec::<FileLock>::new();
        for (file, slot, path) in wanted {
            if files.last().is_none_or(|last| last.identity() != file.identity()) {
                files.push(file);
            }
            lock_slot(&files[files.len() - 1], path, slot, PrivateFd::try_lock, LOCK_TIMEOUT)?;
        }
        Ok(Self { _files: files })
    }

    /// Waits until `slot` has no writer. Returns `None` if no writer has ever made the file.
    pub fn shared(path: &DrivePath, slot: u32, timeout: Duration) -> Result<Option<Self>> {
        let file = match path.with_fd_retry(|| FileLock::open(|| path.open(OFlags::NONBLOCK))) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            opened => opened.map_err(|error| path.error("lock", &error))?,
        };
        lock_slot(&file, path, slot, PrivateFd::try_share, timeout)?;
        Ok(Some(Self { _files: vec![file] }))
    }
}

/// Locks the slot's gate and then its own byte, and releases the gate.
fn lock_slot(
    file: &FileLock,
    path: &DrivePath,
    slot: u32,
    try_lock: fn(&PrivateFd, &Range<u64>) -> io::Result<bool>,
    timeout: Duration,
) -> Result<()> {
    let (gate, deadline) = (2 * u64::from(slot), Instant::now() + timeout);
    let failed = |error| path.error("lock", &error);
    for byte in [gate, gate + 1] {
        if !wait_for(deadline, || try_lock(file, &(byte..byte + 1))).map_err(failed)? {
            return Err(Code::Busy.error(format!(
                "another process has held the name for {timeout:?}; find it with `fuser {path}`, \
                 and resume or end it"
            )));
        }
    }
    file.unlock(&(gate..gate + 1)).map_err(failed)
}

/// How a lock of a [`LockTable`] is held.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LockMode {
    /// The lock is not held.
    Unlocked,
    /// A read lock, which others may hold too.
    Shared,
    /// A write lock.
    Exclusive,
}

/// Any number of non-blocking locks on one descriptor, held until this is dropped or its process
/// ends. Lock `n` is byte `n`. Two tables on one file exclude each other, even in one process.
pub struct LockTable {
    path: DrivePath,
    file: FileLock,
    /// Why the file could not be opened for writing, if it is read-only.
    write_error: Option<Errno>,
}

impl LockTable {
    /// Opens the file, making it and its directories first if `create` is set. If it is read-only,
    /// its locks can only be shared.
    pub fn open(path: DrivePath, create: bool) -> Result<Self> {
        let mut write_error = None;
        let open = || {
            path.open(OFlags::RDWR).or_else(|error| match Errno::from_io_error(&error) {
                errno @ Some(Errno::ROFS | Errno::ACCESS) => {
                    write_error = errno;
                    path.open(OFlags::NONBLOCK)
                }
                _ if create => path.with_parents(|| path.open_or_create()),
                _ => Err(error),
            })
        };
        let file = FileLock::open(open).map_err(|error| path.error("open", &error))?;
        Ok(Self { path, file, write_error })
    }

    /// Whether `path` leads to this table's file.
    pub fn is_at(&self, path: &DrivePath) -> bool {
        path.identity() == Some(self.file.identity())
    }

    /// Changes how lock `number` is held, without waiting. `false` means that another holder is in
    /// the way, and nothing has changed.
    pub fn set(&self, number: u64, mode: LockMode) -> Result<bool> {
        let byte = number..number + 1;
        let changed = match (mode, self.write_error) {
            (LockMode::Unlocked, _) => self.file.unlock(&byte).map(|()| true),
            (LockMode::Shared, _) => self.file.try_share(&byte),
            (LockMode::Exclusive, None) => self.file.try_lock(&byte),
            (LockMode::Exclusive, Some(errno)) => Err(errno.into()),
        };
        changed.map_err(|error| self.path.error("lock", &error))
    }
}
