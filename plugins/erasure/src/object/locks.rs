//! Locks on an object between runtimes, and on its rows between threads.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix_futex_sync::{Condvar, Mutex};
use tutti_sdk::{Code, Result};

use crate::members::Members;
use crate::storage::{Drive, LockMode, Storage, is_shortage};

/// How long to wait for an object. It outlasts a runtime that only creates or recovers the object.
pub(crate) const OPEN_TIMEOUT: Duration = Duration::from_millis(250);

/// A lock on one object, held on at least N drives. N is above K, so any two groups of N overlap,
/// and conflicting locks meet on some drive.
pub(crate) struct ObjectLock<S: Storage> {
    /// The drives that are locked.
    pub(crate) members: Members<S>,
    pub(super) object: u64,
    pub(super) mode: LockMode,
}

impl<S: Storage> ObjectLock<S> {
    pub(crate) fn acquire(
        members: &Members<S>,
        object: u64,
        mode: LockMode,
        timeout: Duration,
    ) -> Result<Self> {
        let mut lock = Self { members: members.clone(), object, mode: LockMode::Unlocked };
        lock.set(mode, timeout).map(|()| lock)
    }

    /// Changes the mode, and gives up drives that fail to lock. After an error nothing has changed.
    pub(super) fn set(&mut self, mode: LockMode, timeout: Duration) -> Result<()> {
        let mut result = Ok(false);
        let _ = tutti_os::lock::wait_for(Instant::now() + timeout, || {
            result = if mode == self.mode { Ok(true) } else { self.try_set(mode) };
            Ok(result != Ok(false))
        });
        if result? {
            return Ok(());
        }
        let doing = if mode == LockMode::Shared { "writing" } else { "using" };
        Err(Code::Busy.error(format!(
            "another runtime is {doing} this object, which has either readers or one writer; \
             close it there, and retry"
        )))
    }

    fn try_set(&mut self, mode: LockMode) -> Result<bool> {
        let (mut locked, mut last_error) = (vec![None; self.members.drives.len()], None);
        for (slot, drive) in locked.iter_mut().zip(&self.members.drives) {
            match drive.as_ref().map(|drive| drive.lock(self.object, mode)) {
                Some(Ok(true)) => slot.clone_from(drive),
                Some(Err(error)) if !is_shortage(&error) => last_error = Some(error),
                Some(conflict_or_shortage) => {
                    self.force(locked.iter(), self.mode);
                    return conflict_or_shortage;
                }
                None => {}
            }
        }
        if let Some(error) = last_error
            && locked.iter().flatten().count() < self.members.array.geometry.data
        {
            self.force(locked.iter(), self.mode);
            return Err(error);
        }
        self.switch_to(locked);
        self.mode = mode;
        Ok(true)
    }

    /// Also locks the drives that have joined since, where no other runtime conflicts.
    pub(super) fn extend_to(&mut self, members: &Members<S>) {
        let lock = |drive: &Arc<S::Drive>| drive.lock(self.object, self.mode) == Ok(true);
        let drives = members.drives.iter().zip(&self.members.drives);
        let drives = drives.map(|(new, old)| new.clone().filter(lock).or_else(|| old.clone()));
        self.switch_to(drives.collect());
    }

    /// Records `drives` as the locked ones, and unlocks those that are no longer among them.
    fn switch_to(&mut self, drives: Vec<Option<Arc<S::Drive>>>) {
        let address = |drive: &Option<Arc<S::Drive>>| drive.as_ref().map(Arc::as_ptr);
        let pairs = self.members.drives.iter().zip(&drives);
        let left = pairs.filter(|(old, new)| address(old) != address(new));
        self.force(left.map(|(old, _)| old), LockMode::Unlocked);
        self.members.drives = drives;
    }

    /// Unlocks `drives` or undoes a change of mode, ignoring errors. A weaker lock cannot conflict.
    fn force<'a>(&self, drives: impl Iterator<Item = &'a Option<Arc<S::Drive>>>, mode: LockMode) {
        drives.flatten().for_each(|drive| drop(drive.lock(self.object, mode)));
    }
}

impl<S: Storage> Drop for ObjectLock<S> {
    fn drop(&mut self) {
        if self.mode != LockMode::Unlocked {
            self.force(self.members.drives.iter(), LockMode::Unlocked);
        }
    }
}

/// The rows that are being written. A write takes all of its rows at once, so none can deadlock.
#[derive(Default)]
pub(super) struct RowLocks {
    locked: Mutex<BTreeSet<u64>>,
    released: Condvar,
}

pub(super) struct RowGuard<'a>(&'a RowLocks, Vec<u64>);

impl RowLocks {
    pub(super) fn lock(&self, rows: Vec<u64>) -> RowGuard<'_> {
        let mut locked = self.locked.lock();
        while rows.iter().any(|row| locked.contains(row)) {
            locked = self.released.wait(locked);
        }
        locked.extend(&rows);
        RowGuard(self, rows)
    }
}

impl Drop for RowGuard<'_> {
    fn drop(&mut self) {
        let mut locked = self.0.locked.lock();
        self.1.iter().for_each(|row| _ = locked.remove(row));
        self.0.released.notify_all();
    }
}
