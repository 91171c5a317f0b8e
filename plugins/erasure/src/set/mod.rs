//! A set of drives and its named objects. This file has open, create, remove, rename and list.
//!
//! Names are in `catalog.rs`, and an object's files are named by its id. Files are created before
//! their name is bound and deleted after it is unbound, so a crash can leave only *orphans*: files
//! with no name, which `open_objects.rs` deletes later.

mod catalog;
mod labels;
mod maintenance;
pub(crate) mod open_objects;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use catalog::{Catalog, Record};
use open_objects::{Handle, OpenObjects};
use tutti_sdk::{Code, Entry, Error, Result};

use crate::array::Array;
use crate::members::Members;
use crate::object::Object;
use crate::object::headers::HeaderScan;
use crate::object::locks::{OPEN_TIMEOUT, ObjectLock};
use crate::storage::{LockMode, Storage, is_shortage};

const NAME_BYTES_MAX: usize = 4096;

pub(crate) struct Set<S: Storage> {
    pub(crate) array: Arc<Array<S>>,
    pub(crate) catalog: Arc<Catalog<S>>,
    objects: Arc<OpenObjects<S>>,
    /// Cleared when space runs out, so that the next `create` looks for orphans again.
    orphans_deleted: AtomicBool,
}

impl<S: Storage> Set<S> {
    pub(crate) fn start(array: Array<S>) -> Result<Self> {
        let array = Arc::new(array);
        let catalog = Arc::new(Catalog::start(array.clone())?);
        let objects = Arc::new(OpenObjects::new(catalog.clone()));
        Ok(Self { array, catalog, objects, orphans_deleted: false.into() })
    }

    fn find(&self, name: &str) -> Result<(Members<S>, Option<u64>)> {
        check_name(name)?;
        self.catalog.read(|names| names.by_name.get(name).copied())
    }

    pub(crate) fn open(&self, name: &str) -> Result<Handle<S>> {
        let (mut members, mut id) = self.find(name)?;
        loop {
            let tried = id.ok_or_else(not_found)?;
            let opened = self.open_id(&members, tried);
            if opened.is_err() {
                // It may have been removed or replaced since we looked.
                (members, id) = self.find(name)?;
            }
            if id == Some(tried) {
                return opened;
            }
        }
    }

    fn open_id(&self, members: &Members<S>, id: u64) -> Result<Handle<S>> {
        self.objects.get_or_open(id, || {
            let lock = ObjectLock::acquire(members, id, LockMode::Shared, OPEN_TIMEOUT)?;
            self.array.with_workspace(|workspace| Object::open(lock, workspace))
        })
    }

    pub(crate) fn create(&self, name: &str, size: u64) -> Result<Handle<S>> {
        let (members, None) = self.find(name)? else { return Err(name_taken()) };
        if !self.orphans_deleted.swap(true, Relaxed) {
            let _ = self.objects.delete_orphans();
        }
        // An id is also a signed file offset, for its lock. `drive_locks.rs` needs bit 62 set.
        let id = self.array.storage.random()? >> 2 | 1 << 62;
        let create = || {
            let handle = self.objects.get_or_open(id, || {
                let lock = ObjectLock::acquire(&members, id, LockMode::Exclusive, Duration::ZERO)?;
                Object::create(lock, size)
            })?;
            self.catalog.with(LockMode::Exclusive, |catalog| match catalog.find(name) {
                None => catalog.change(Record::Bind(name.into(), id)),
                Some(_) => Err(name_taken()),
            })?;
            handle.downgrade_lock().map(|()| handle)
        };
        create().inspect_err(|error| {
            self.orphans_deleted.store(!is_shortage(error), Relaxed);
            self.objects.delete_when_closed(id);
        })
    }

    pub(crate) fn remove(&self, name: &str) -> Result<()> {
        check_name(name)?;
        let id = self.catalog.with(LockMode::Exclusive, |catalog| {
            let id = catalog.find(name).ok_or_else(not_found)?;
            catalog.check_format(id)?;
            catalog.change(Record::Unbind(name.into())).map(|()| id)
        })?;
        self.objects.delete_when_closed(id);
        Ok(())
    }

    pub(crate) fn rename(&self, from: &str, to: &str) -> Result<()> {
        check_name(from).and(check_name(to))?;
        let replaced = self.catalog.with(LockMode::Exclusive, |catalog| {
            catalog.find(from).ok_or_else(not_found)?;
            if from == to {
                return Ok(None);
            }
            let replaced = catalog.find(to);
            replaced.map(|id| catalog.check_format(id)).transpose()?;
            catalog.change(Record::Move(from.into(), to.into())).map(|()| replaced)
        })?;
        replaced.into_iter().for_each(|id| self.objects.delete_when_closed(id));
        Ok(())
    }

    pub(crate) fn list(&self, prefix: &str) -> Result<Vec<Entry>> {
        let mut entries = Vec::new();
        self.scan_objects(prefix, |name, _, scan| {
            let scan = scan.inspect_err(|error| tracing::warn!("`{name}` has no size: {error}"));
            entries.push(Entry::new(name, scan.map_or(0, |scan| scan.root.size)));
        })?;
        Ok(entries)
    }

    fn scan(&self, members: &Members<S>, id: u64) -> Result<HeaderScan<S>> {
        self.array.with_workspace(|workspace| HeaderScan::read(members, id, workspace))
    }

    /// Reads the headers of each object under `prefix` without locking it, and skips removed ones.
    fn scan_objects(
        &self,
        prefix: &str,
        mut visit: impl FnMut(&str, u64, Result<HeaderScan<S>>),
    ) -> Result<()> {
        let (members, objects) = self.catalog.read(|names| {
            let names = names.by_name.range(Arc::from(prefix)..);
            let names = names.take_while(|(name, _)| name.starts_with(prefix));
            Vec::from_iter(names.map(|(name, &id)| (name.clone(), id)))
        })?;
        for (name, id) in objects {
            match self.scan(&members, id) {
                Err(error) if is_shortage(&error) => return Err(error),
                Err(_) if !self.catalog.may_be_named(id)? => {}
                scan => visit(&name, id, scan),
            }
        }
        Ok(())
    }
}

/// A name is only ever a key in the catalog. These rules keep it usable on the other backends.
fn check_name(name: &str) -> Result<()> {
    let problem = if name.len() > NAME_BYTES_MAX {
        format!("the name is longer than {NAME_BYTES_MAX} bytes; shorten it")
    } else if name.contains('\0') {
        "the name has a NUL character; remove it".into()
    } else if name.split('/').any(|step| matches!(step, "" | "." | "..")) {
        "a part of the name is empty, `.` or `..`; write one such as `a/b.bin`".into()
    } else {
        return Ok(());
    };
    Err(Code::InvalidArgument.error(problem))
}

fn not_found() -> Error {
    Code::NotFound.error("there is no such object; check the name")
}

fn name_taken() -> Error {
    Code::AlreadyExists.error("the name is taken; remove that object first or choose another name")
}
