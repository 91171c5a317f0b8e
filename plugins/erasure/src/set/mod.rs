//! A set of drives, and the named objects on it.

mod catalog;
mod labelling;
mod maintain;
mod members;
mod seats;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use catalog::{Catalog, Names, Record};
use members::Census;
pub(crate) use members::Members;
use rustix_futex_sync::Mutex;
pub(crate) use seats::Handle;
use seats::Seats;
use tutti_sdk::{Code, Entry, Error, Result};

use crate::array::Array;
use crate::disk::{Disk, LockMode, is_shortage};
use crate::object::{Locks, Object, Patience, Survey};

const NAME_BYTES_MAX: usize = 4096;

/// A seat's lock is taken before the catalog's, never after.
pub(crate) struct Set<D: Disk> {
    pub(crate) array: Arc<Array<D>>,
    /// It changes only if every drive has been emptied.
    id: AtomicU64,
    /// Whoever holds this has the runtime's turn at the catalog.
    names: Mutex<Names>,
    seats: Seats<D>,
    swept: AtomicBool,
}

impl<D: Disk> Set<D> {
    pub(crate) fn start(array: Array<D>) -> Result<Arc<Self>> {
        let array = Arc::new(array);
        let id = labelling::start(&array)?.into();
        let (names, swept) = Default::default();
        Ok(Arc::new(Self { array, id, names, seats: Seats::new(), swept }))
    }

    /// The labels are read each time, so drives may leave, return and be replaced meanwhile.
    fn catalog<T>(
        &self,
        hold: LockMode,
        job: impl FnOnce(&mut Catalog<'_, D>) -> Result<T>,
    ) -> Result<T> {
        let mut names = self.names.lock();
        let mut census = Census::take(&self.array)?;
        if census.is_blank()
            && self.array.disk.has_its_first_directories()
            && let Ok(id) = labelling::start(&self.array)
        {
            tracing::warn!("every drive was emptied while in use, so a new set starts on them");
            self.id.store(id, Relaxed);
            (*names, census) = (Names::default(), Census::take(&self.array)?);
        }
        let members = census.members(self.id())?;
        self.array.work(|workspace| {
            let catalog = Catalog::open(members, hold, &mut names, workspace);
            job(&mut catalog.map_err(in_catalog)?)
        })
    }

    fn id(&self) -> u64 {
        self.id.load(Relaxed)
    }

    fn find(&self, name: &str) -> Result<(Members<D>, Option<u64>)> {
        check_name(name)?;
        self.catalog(LockMode::Shared, |catalog| Ok((catalog.members.clone(), catalog.find(name))))
    }

    pub(crate) fn open(self: &Arc<Self>, name: &str) -> Result<Handle<D>> {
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

    fn open_id(self: &Arc<Self>, members: &Members<D>, id: u64) -> Result<Handle<D>> {
        self.seat(id, || {
            let locks = Locks::take(members, id, LockMode::Shared, Patience::BRIEF)?;
            self.array.work(|workspace| Object::open(members, locks, workspace))
        })
    }

    /// The files come first and the name second, so a crash leaves only files for the next sweep.
    pub(crate) fn create(self: &Arc<Self>, name: &str, size: u64) -> Result<Handle<D>> {
        let (members, None) = self.find(name)? else { return Err(taken()) };
        if !self.swept.swap(true, Relaxed) {
            let _ = self.sweep();
        }
        // An id is also the position of a lock in a file, which is a signed number.
        let id = self.array.disk.random()? >> 2 | 1 << 62;
        let create = || {
            let handle = self.seat(id, || {
                let locks = Locks::take(&members, id, LockMode::Exclusive, Patience::NONE)?;
                self.array.work(|workspace| Object::create(&members, locks, size, workspace))
            })?;
            self.catalog(LockMode::Exclusive, |catalog| match catalog.find(name) {
                None => catalog.change(Record::Bind(name.into(), id)),
                Some(_) => Err(taken()),
            })?;
            handle.share().map(|()| handle)
        };
        create().inspect_err(|error| {
            self.swept.store(!is_shortage(error), Relaxed);
            self.doom(id);
        })
    }

    pub(crate) fn remove(&self, name: &str) -> Result<()> {
        check_name(name)?;
        let id = self.catalog(LockMode::Exclusive, |catalog| {
            let id = catalog.find(name).ok_or_else(not_found)?;
            catalog.expect_known_format(id)?;
            catalog.change(Record::Unbind(name.into())).map(|()| id)
        })?;
        self.doom(id);
        Ok(())
    }

    pub(crate) fn rename(&self, from: &str, to: &str) -> Result<()> {
        check_name(from).and(check_name(to))?;
        let replaced = self.catalog(LockMode::Exclusive, |catalog| {
            catalog.find(from).ok_or_else(not_found)?;
            if from == to {
                return Ok(None);
            }
            let replaced = catalog.find(to);
            replaced.map(|id| catalog.expect_known_format(id)).transpose()?;
            catalog.change(Record::Move(from.into(), to.into())).map(|()| replaced)
        })?;
        replaced.into_iter().for_each(|id| self.doom(id));
        Ok(())
    }

    pub(crate) fn list(&self, prefix: &str) -> Result<Vec<Entry>> {
        let mut entries = Vec::new();
        self.survey_all(prefix, |name, _, survey| {
            let survey =
                survey.inspect_err(|error| tracing::warn!("`{name}` has no size: {error}"));
            entries.push(Entry::new(name, survey.map_or(0, |survey| survey.root.size)));
        })?;
        Ok(entries)
    }

    /// Looks at each object whose name starts with `prefix`, without getting in anyone's way.
    fn survey_all(
        &self,
        prefix: &str,
        mut visit: impl FnMut(&str, u64, Result<Survey<D>>),
    ) -> Result<()> {
        let (members, objects) = self.catalog(LockMode::Shared, |catalog| {
            let names = catalog.names.by_name.range(Arc::from(prefix)..);
            let names = names.take_while(|(name, _)| name.starts_with(prefix));
            let objects: Vec<_> = names.map(|(name, &id)| (name.clone(), id)).collect();
            Ok((catalog.members.clone(), objects))
        })?;
        for (name, id) in objects {
            match self.array.work(|workspace| Survey::take(&members, id, workspace)) {
                Err(error) if is_shortage(&error) => return Err(error),
                Err(_) if !self.is_named(id)? => {}
                survey => visit(&name, id, survey),
            }
        }
        Ok(())
    }

    /// `false` only if the id has no name, and can never have one again.
    fn is_named(&self, id: u64) -> Result<bool> {
        self.catalog(LockMode::Shared, |catalog| {
            Ok(catalog.names.by_id.contains_key(&id) || !catalog.object.is_settled())
        })
    }
}

/// A name is only ever a key in the catalog. These rules keep it usable on the other backends.
fn check_name(name: &str) -> Result<()> {
    let fault = if name.len() > NAME_BYTES_MAX {
        format!("the name is longer than {NAME_BYTES_MAX} bytes; shorten it")
    } else if name.contains('\0') {
        "the name has a NUL character; remove it".into()
    } else if name.split('/').any(|step| matches!(step, "" | "." | "..")) {
        "a part of the name is empty, `.` or `..`; write one such as `a/b.bin`".into()
    } else {
        return Ok(());
    };
    Err(Code::InvalidArgument.error(fault))
}

fn in_catalog(error: Error) -> Error {
    let error = error.context("the catalog of names");
    match error.code() {
        Code::DataLoss => Code::DataLoss.error(format!(
            "{}; if its files were deleted, remove the `erasure` folder of every drive to start an \
             empty set",
            error.message()
        )),
        _ => error,
    }
}

fn not_found() -> Error {
    Code::NotFound.error("there is no such object; check the name")
}

fn taken() -> Error {
    Code::AlreadyExists.error("the name is taken; remove that object first or choose another name")
}
