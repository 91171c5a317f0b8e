//! One drive's locks on objects, between runtimes.
//!
//! Each lock is taken twice. Every release locks the file `erasure/locks`, but deleting that would
//! let a second writer in. So the lock is also taken on the catalog's data file, which cannot go
//! without the set's data.

use std::collections::HashMap;

use tutti_drives::{DrivePath, LockMode, LockTable};
use tutti_sdk::{Code, Result};

use crate::disk::is_shortage;

/// Every id but the catalog's has this bit. It keeps the catalog's lock clear of the file's bytes,
/// parts of which are locked while they are freed.
const PAST_THE_DATA: u64 = 1 << 62;

pub(super) struct DriveLocks {
    /// `None` if it is missing from a read-only drive.
    lock_file: Option<LockTable>,
    /// `None` until the drive has a catalog.
    catalog: Option<LockTable>,
    catalog_place: DrivePath,
    /// What to go back to if only the first of the two locks can be changed.
    holds: HashMap<u64, LockMode>,
}

impl DriveLocks {
    pub(super) fn open(
        lock_file: DrivePath,
        catalog_place: DrivePath,
        is_read_only: bool,
    ) -> Result<Self> {
        let lock_file = match LockTable::open(lock_file, true) {
            Err(error) if is_read_only && error.code() == Code::NotFound => None,
            opened => Some(opened?),
        };
        Ok(Self { lock_file, catalog: None, catalog_place, holds: HashMap::new() })
    }

    /// Whether `lock_file` still leads to the file that was opened.
    pub(super) fn is_at(&self, lock_file: &DrivePath) -> bool {
        self.lock_file
            .as_ref()
            .map_or_else(|| lock_file.exists() == Ok(false), |open| open.is_at(lock_file))
    }

    /// Changes the hold on an object, unless another runtime is in the way.
    pub(super) fn set(&mut self, object: u64, hold: LockMode) -> Result<bool> {
        if self.catalog.is_none() && hold != LockMode::Unlocked {
            match LockTable::open(self.catalog_place.clone(), false) {
                Err(error) if is_shortage(&error) && !self.holds.contains_key(&object) => {
                    return Err(error);
                }
                opened => self.catalog = opened.ok(),
            }
        }
        let first = |hold| self.lock_file.as_ref().map_or(Ok(true), |open| open.set(object, hold));
        if !first(hold)? {
            return Ok(false);
        }
        let second = self.catalog.as_ref().map(|table| table.set(object | PAST_THE_DATA, hold));
        let second = second.unwrap_or(Ok(true));
        match (second == Ok(true), hold) {
            (_, LockMode::Unlocked) => _ = self.holds.remove(&object),
            (true, _) => _ = self.holds.insert(object, hold),
            (false, _) => {
                _ = first(self.holds.get(&object).copied().unwrap_or(LockMode::Unlocked))?
            }
        }
        second
    }
}
