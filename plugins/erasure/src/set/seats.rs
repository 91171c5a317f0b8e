//! The objects that this runtime has open, and deleting those that have lost their names.

use std::collections::{BTreeSet, HashMap};
use std::ops::Deref;
use std::sync::Arc;

use rustix_futex_sync::Mutex;
use tutti_sdk::Result;

use super::Set;
use crate::disk::{Disk, Drive, LockMode, Part};
use crate::object::{CATALOG, Locks, Object, Patience};

/// A runtime's locks on drives do not keep its own threads apart, so they take turns at this.
struct Seat<D: Disk> {
    /// Each [`Handle`] has a clone, made and dropped under the seat's lock.
    object: Option<Arc<Object<D>>>,
    doomed: bool,
}

pub(super) struct Seats<D: Disk>(Mutex<HashMap<u64, Arc<Mutex<Seat<D>>>>>);

impl<D: Disk> Seats<D> {
    pub(super) fn new() -> Self {
        Self(Mutex::default())
    }

    fn with<T>(&self, id: u64, job: impl FnOnce(&mut Seat<D>) -> T) -> T {
        let vacant = || Arc::new(Mutex::new(Seat { object: None, doomed: false }));
        let seat = self.0.lock().entry(id).or_insert_with(vacant).clone();
        let result = job(&mut seat.lock());
        let mut seats = self.0.lock();
        if Arc::strong_count(&seat) == 2 && seat.lock().object.is_none() {
            seats.remove(&id);
        }
        drop(seat);
        result
    }

    /// Asks something of an object, if it is open.
    pub(super) fn peek<T>(&self, id: u64, ask: impl FnOnce(&Object<D>) -> T) -> Option<T> {
        self.with(id, |seat| seat.object.as_deref().map(ask))
    }
}

/// One use of an open object. The last to be dropped commits what was written.
pub(crate) struct Handle<D: Disk> {
    set: Arc<Set<D>>,
    id: u64,
    /// `None` only while it is being dropped.
    object: Option<Arc<Object<D>>>,
}

impl<D: Disk> Deref for Handle<D> {
    type Target = Object<D>;

    fn deref(&self) -> &Object<D> {
        self.object.as_ref().expect("a handle has its object")
    }
}

impl<D: Disk> Drop for Handle<D> {
    fn drop(&mut self) {
        let set = &self.set;
        set.seats.with(self.id, |seat| {
            self.object = None;
            let Some(object) = seat.object.take_if(|object| Arc::strong_count(object) == 1) else {
                return;
            };
            let doomed = std::mem::take(&mut seat.doomed);
            if !doomed && let Err(error) = set.array.work(|workspace| object.close(workspace)) {
                tracing::warn!(
                    "an object was closed without its writes since the last flush: {error}"
                );
            }
            drop(object);
            if doomed {
                let _ = set.delete(self.id);
            }
        });
    }
}

impl<D: Disk> Set<D> {
    /// A handle on an object, which `open` is called for unless it is open already.
    pub(super) fn seat(
        self: &Arc<Self>,
        id: u64,
        open: impl FnOnce() -> Result<Object<D>>,
    ) -> Result<Handle<D>> {
        self.seats.with(id, |seat| {
            let object = seat.object.clone().map_or_else(|| open().map(Arc::new), Ok)?;
            seat.object = Some(object.clone());
            Ok(Handle { set: self.clone(), id, object: Some(object) })
        })
    }

    /// Deletes an object that has lost its name, now or at its last close. If another runtime has it
    /// open or a drive is away, a sweep gets the rest.
    pub(super) fn doom(&self, id: u64) {
        self.seats.with(id, |seat| match seat.object {
            Some(_) => seat.doomed = true,
            None => drop(self.delete(id)),
        });
    }

    /// Deletes the files that no name leads to.
    pub(super) fn sweep(&self) -> Result<()> {
        let members = self.catalog(LockMode::Shared, |catalog| Ok(catalog.members.clone()))?;
        let mut ids = BTreeSet::new();
        for drive in members.drives.iter().flatten() {
            ids.extend(drive.objects().unwrap_or_default());
        }
        self.catalog(LockMode::Shared, |catalog| {
            ids.retain(|id| *id != CATALOG && !catalog.names.by_id.contains_key(id));
            Ok(())
        })?;
        for id in ids {
            self.seats.with(id, |seat| seat.object.is_none().then(|| self.delete(id)));
        }
        Ok(())
    }

    /// A creator keeps its lock until the object has a name, so look for one after locking.
    fn delete(&self, id: u64) -> Result<()> {
        let members = super::Census::take(&self.array)?.members(self.id())?;
        let _locks = Locks::take(&members, id, LockMode::Exclusive, Patience::NONE)?;
        if !self.is_named(id)? {
            for drive in members.drives.iter().flatten() {
                Part::BOTH.into_iter().for_each(|part| drop(drive.remove(id, part)));
            }
        }
        Ok(())
    }
}
