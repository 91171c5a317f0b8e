//! The objects that this runtime has open, and the deletion of objects that have no name.

use std::collections::{BTreeSet, HashMap};
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use rustix_futex_sync::Mutex;
use tutti_sdk::Result;

use super::catalog::Catalog;
use crate::format::CATALOG;
use crate::members::LabelScan;
use crate::object::Object;
use crate::object::locks::ObjectLock;
use crate::storage::{Drive, LockMode, Storage};

/// File locks do not keep one runtime's threads apart, so each object has a slot whose mutex
/// serializes opening, closing and deleting it. Take that before the catalog's lock, never after.
struct Slot<S: Storage> {
    /// Each [`Handle`] has a clone, made and dropped under the slot's mutex.
    object: Option<Arc<Object<S>>>,
    delete_on_close: bool,
}

pub(super) struct OpenObjects<S: Storage> {
    catalog: Arc<Catalog<S>>,
    slots: Mutex<HashMap<u64, Arc<Mutex<Slot<S>>>>>,
}

impl<S: Storage> OpenObjects<S> {
    pub(super) fn new(catalog: Arc<Catalog<S>>) -> Self {
        Self { catalog, slots: Mutex::default() }
    }

    fn with_slot<T>(&self, id: u64, job: impl FnOnce(&mut Slot<S>) -> T) -> T {
        let vacant = || Arc::new(Mutex::new(Slot { object: None, delete_on_close: false }));
        let slot = self.slots.lock().entry(id).or_insert_with(vacant).clone();
        let result = job(&mut slot.lock());
        let mut slots = self.slots.lock();
        // With only our reference and the table's, no other thread is waiting for the slot.
        if Arc::strong_count(&slot) == 2 && slot.lock().object.is_none() {
            slots.remove(&id);
        }
        drop(slot);
        result
    }

    pub(super) fn if_open<T>(&self, id: u64, job: impl FnOnce(&Object<S>) -> T) -> Option<T> {
        self.with_slot(id, |slot| slot.object.as_deref().map(job))
    }

    pub(super) fn get_or_open(
        self: &Arc<Self>,
        id: u64,
        open: impl FnOnce() -> Result<Object<S>>,
    ) -> Result<Handle<S>> {
        self.with_slot(id, |slot| {
            let object = slot.object.clone().map_or_else(|| open().map(Arc::new), Ok)?;
            slot.object = Some(object.clone());
            Ok(Handle { table: self.clone(), id, object: Some(object) })
        })
    }

    /// Deletes an object that has lost its name, now or at its last close. If another runtime has
    /// it open or a drive is absent, what remains is left for `delete_orphans`.
    pub(super) fn delete_when_closed(&self, id: u64) {
        self.with_slot(id, |slot| match slot.object {
            Some(_) => slot.delete_on_close = true,
            None => drop(self.delete(id)),
        });
    }

    /// Deletes the files of every object that has no name and is not open.
    pub(super) fn delete_orphans(&self) -> Result<()> {
        let (members, ()) = self.catalog.read(|_| ())?;
        let drives = members.drives.iter().flatten();
        let mut ids: BTreeSet<_> = drives.flat_map(|drive| drive.objects()).flatten().collect();
        self.catalog
            .read(|names| ids.retain(|id| *id != CATALOG && !names.by_id.contains_key(id)))?;
        for id in ids {
            self.with_slot(id, |slot| slot.object.is_none().then(|| self.delete(id)));
        }
        Ok(())
    }

    /// Locks the object before it checks for a name. A creator holds that lock until it has bound
    /// the name, so an object that is being created is never taken for an orphan.
    fn delete(&self, id: u64) -> Result<()> {
        let members = LabelScan::read(&self.catalog.array)?.members(self.catalog.set_id())?;
        let _lock = ObjectLock::acquire(&members, id, LockMode::Exclusive, Duration::ZERO)?;
        if !self.catalog.may_be_named(id)? {
            members.drives.iter().flatten().for_each(|drive| drive.remove_shard(id));
        }
        Ok(())
    }
}

/// One use of an open object. The last to be dropped commits what was written.
pub(crate) struct Handle<S: Storage> {
    table: Arc<OpenObjects<S>>,
    id: u64,
    /// `None` only while it is being dropped.
    object: Option<Arc<Object<S>>>,
}

impl<S: Storage> Deref for Handle<S> {
    type Target = Object<S>;

    fn deref(&self) -> &Object<S> {
        self.object.as_ref().expect("a handle has its object")
    }
}

impl<S: Storage> Drop for Handle<S> {
    fn drop(&mut self) {
        self.table.with_slot(self.id, |slot| {
            self.object = None;
            let Some(object) = slot.object.take_if(|object| Arc::strong_count(object) == 1) else {
                return;
            };
            if std::mem::take(&mut slot.delete_on_close) {
                drop(object);
                let _ = self.table.delete(self.id);
            } else if let Err(error) = object.with_committer(|committer| committer.close()) {
                tracing::warn!(
                    "an object was closed without its writes since the last flush: {error}"
                );
            }
        });
    }
}
