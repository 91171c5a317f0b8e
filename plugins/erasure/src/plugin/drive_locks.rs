//! One drive's locks on objects, between runtimes.
//!
//! An object is locked through the byte at its id, in two files. Every version of the plugin locks
//! `erasure/locks`, but deleting that file would let a second writer in. So the lock is also taken
//! on the catalog's data file, which cannot be deleted without losing the set.

use std::collections::HashMap;

use tutti_drives::{DrivePath, LockMode, LockTable};
use tutti_sdk::{Code, Result};

use crate::storage::is_shortage;

/// Every id but the catalog's has this bit already. Setting it moves the catalog's lock past the
/// data in its file, parts of which are locked while they are being freed.
const PAST_THE_DATA: u64 = 1 << 62;

pub(super) struct DriveLocks {
    /// `None` if it is missing from a read-only drive.
    lock_file: Option<LockTable>,
    /// `None` until the drive has a catalog.
    catalog: Option<LockTable>,
    catalog_path: DrivePath,
    /// The mode of each lock, to roll back to if only the first of the two files can be locked.
    modes: HashMap<u64, LockMode>,
}

impl DriveLocks {
    pub(super) fn open(
        lock_file: DrivePath,
        catalog_path: DrivePath,
        is_read_only: bool,
    ) -> Result<Self> {
        let lock_file = match LockTable::open(lock_file, true) {
            Err(error) if is_read_only && error.code() == Code::NotFound => None,
            opened => Some(opened?),
        };
        Ok(Self { lock_file, catalog: None, catalog_path, modes: HashMap::new() })
    }

    /// Whether `lock_file` still leads to the file that was opened.
    pub(super) fn is_at(&self, lock_file: &DrivePath) -> bool {
        self.lock_file
            .as_ref()
            .map_or_else(|| lock_file.exists() == Ok(false), |open| open.is_at(lock_file))
    }

    /// Sets the lock on an object. Returns false if another runtime's lock conflicts.
    pub(super) fn set(&mut self, object: u64, mode: LockMode) -> Result<bool> {
        if self.catalog.is_none() && mode != LockMode::Unlocked {
            match LockTable::open(self.catalog_path.clone(), false) {
                Err(error) if is_shortage(&error) && !self.modes.contains_key(&object) => {
                    return Err(error);
                }
                opened => self.catalog = opened.ok(),
            }
        }
        let first = |mode| self.lock_file.as_ref().map_or(Ok(true), |open| open.set(object, mode));
        if !first(mode)? {
            return Ok(false);
        }
        let second = self.catalog.as_ref().map(|table| table.set(object | PAST_THE_DATA, mode));
        let second = second.unwrap_or(Ok(true));
        match (second == Ok(true), mode) {
            (_, LockMode::Unlocked) => _ = self.modes.remove(&object),
            (true, _) => _ = self.modes.insert(object, mode),
            (false, _) => {
                _ = first(self.modes.get(&object).copied().unwrap_or(LockMode::Unlocked))?
            }
        }
        second
    }
}
