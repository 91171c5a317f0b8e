//! Locks on an object between runtimes, and on its rows between threads.

use std::collections::BTreeSet;
use std::sync::Arc;

use rustix_futex_sync::{Condvar, Mutex};
use tutti_sdk::{Code, Result};

use crate::array::Array;
use crate::disk::{Disk, Drive, LockMode, is_shortage};
use crate::set::Members;

/// How many pauses to wait for a lock.
#[derive(Clone, Copy)]
pub(crate) struct Patience(u32);

impl Patience {
    pub(crate) const NONE: Self = Self(0);
    /// Outlasts a runtime that holds the lock only to create or recover the object.
    pub(crate) const BRIEF: Self = Self(200);
    /// For the catalog, which nobody holds for longer than one change takes.
    pub(crate) const LONG: Self = Self(30_000);
}

/// A hold on one object on at least N drives, and so on a drive that any rival must lock too.
pub(crate) struct Locks<D: Disk> {
    array: Arc<Array<D>>,
    object: u64,
    hold: LockMode,
    drives: Vec<Option<Arc<D::Drive>>>,
}

impl<D: Disk> Locks<D> {
    pub(crate) fn take(
        members: &Members<D>,
        object: u64,
        hold: LockMode,
        patience: Patience,
    ) -> Result<Self> {
        let (array, drives) = (members.array.clone(), members.drives.clone());
        let mut locks = Self { array, object, hold: LockMode::Unlocked, drives };
        locks.set(hold, patience).map(|()| locks)
    }

    pub(crate) fn object(&self) -> u64 {
        self.object
    }

    pub(super) fn hold(&self) -> LockMode {
        self.hold
    }

    pub(super) fn covers(&self, index: usize) -> bool {
        self.drives[index].is_some()
    }

    /// Those of `members` that are locked.
    pub(crate) fn narrow(&self, members: &Members<D>) -> Members<D> {
        Members { drives: self.drives.clone(), ..members.clone() }
    }

    /// Changes the hold, leaving out drives that cannot be locked. A failure changes nothing.
    pub(super) fn set(&mut self, hold: LockMode, patience: Patience) -> Result<()> {
        for _ in 0..=patience.0 {
            if hold == self.hold || self.try_set(hold)? {
                return Ok(());
            }
            self.array.disk.pause();
        }
        let doing = if hold == LockMode::Shared { "writing" } else { "using" };
        Err(Code::Busy.error(format!(
            "another runtime is {doing} this object, which has either readers or one writer; \
             close it there, and retry"
        )))
    }

    fn try_set(&mut self, hold: LockMode) -> Result<bool> {
        let (mut locked, mut refusal) = (vec![None; self.drives.len()], None);
        for (place, drive) in locked.iter_mut().zip(&self.drives) {
            match drive.as_ref().map(|drive| drive.lock(self.object, hold)) {
                Some(Ok(true)) => place.clone_from(drive),
                Some(Ok(false)) => {
                    self.force(locked.iter(), self.hold);
                    return Ok(false);
                }
                Some(Err(error)) if is_shortage(&error) => {
                    self.force(locked.iter(), self.hold);
                    return Err(error);
                }
                Some(Err(error)) => refusal = Some(error),
                None => {}
            }
        }
        if let Some(error) = refusal
            && locked.iter().flatten().count() < self.array.geometry.data
        {
            self.force(locked.iter(), self.hold);
            return Err(error);
        }
        self.switch_to(locked);
        self.hold = hold;
        Ok(true)
    }

    /// Extends the hold to drives that have come since, if they allow it.
    pub(super) fn follow(&mut self, members: &Members<D>) {
        let lock = |drive: &Arc<D::Drive>| drive.lock(self.object, self.hold) == Ok(true);
        let drives = members.drives.iter().zip(&self.drives);
        let drives = drives.map(|(new, old)| new.clone().filter(lock).or_else(|| old.clone()));
        self.switch_to(drives.collect());
    }

    fn switch_to(&mut self, drives: Vec<Option<Arc<D::Drive>>>) {
        let address = |drive: &Option<Arc<D::Drive>>| drive.as_ref().map(Arc::as_ptr);
        let left =
            self.drives.iter().zip(&drives).filter(|(old, new)| address(old) != address(new));
        self.force(left.map(|(old, _)| old), LockMode::Unlocked);
        self.drives = drives;
    }

    /// For weakening a hold, which nobody can be in the way of.
    fn force<'a>(&self, drives: impl Iterator<Item = &'a Option<Arc<D::Drive>>>, hold: LockMode) {
        drives.flatten().for_each(|drive| drop(drive.lock(self.object, hold)));
    }
}

impl<D: Disk> Drop for Locks<D> {
    fn drop(&mut self) {
        if self.hold != LockMode::Unlocked {
            self.force(self.drives.iter(), LockMode::Unlocked);
        }
    }
}

/// The rows that are being written. A write takes all of its rows at once, so none can deadlock.
#[derive(Default)]
pub(super) struct RowLocks {
    taken: Mutex<BTreeSet<u64>>,
    released: Condvar,
}

pub(super) struct RowGuard<'a>(&'a RowLocks, Vec<u64>);

impl RowLocks {
    pub(super) fn lock(&self, rows: Vec<u64>) -> RowGuard<'_> {
        let mut taken = self.taken.lock();
        while rows.iter().any(|row| taken.contains(row)) {
            taken = self.released.wait(taken);
        }
        taken.extend(&rows);
        RowGuard(self, rows)
    }
}

impl Drop for RowGuard<'_> {
    fn drop(&mut self) {
        let mut taken = self.0.taken.lock();
        self.1.iter().for_each(|row| _ = taken.remove(row));
        self.0.released.notify_all();
    }
}
