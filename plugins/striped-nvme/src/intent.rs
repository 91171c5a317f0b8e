//! Makes creations, renames and removals atomic across drives, wherever a crash interrupts them.
//!
//! A change holds the locks on its names. While it is under way, each name has a `.intent` file on
//! drive 0. Whoever gets a name's lock and finds that file must first recover from the change:
//!
//! | The file holds | Meaning | Recovery |
//! |---|---|---|
//! | An [`Intent`], and so does that of the other name, if any | Committed | Redo the change |
//! | A [`Descriptor`] | The object is half made, or half removed from a full drive | Delete the object |
//! | Anything else | The change has not begun, or is complete | Delete the intents |
//!
//! So drive 0's intents are created first, empty. They are written once the other drives' copies are
//! durable, truncated once the change is durable, and deleted last. The copies let a recovery check
//! that it has the same drives in the same order.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tutti_drives::stripe::{Record, new_id};
use tutti_drives::{File, FileTable, NameLock, for_each_drive, if_found, on_drive};
use tutti_sdk::{Code, Error, Result};

use crate::descriptor::Descriptor;

use crate::paths::{ObjectPaths, ObjectRef};

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Intent {
    /// Random, so that the intents of two changes are never equal.
    id: String,
    drive: usize,
    drives: usize,
    from: ObjectRef,
    /// `None` for a removal.
    to: Option<ObjectRef>,
    /// Whether `from` has descriptors.
    described: bool,
}

impl Record for Intent {
    const KIND: &'static str = "tutti-intent";
}

/// Begins a change to the names of `objects`: checks that every drive is there, recovers from any
/// interrupted change to those names, and locks them exclusively.
pub(crate) fn begin_change(objects: &[&ObjectPaths]) -> Result<NameLock> {
    objects[0].drives.prepare_change(&objects[0].devs)?;
    loop {
        let lock = lock_without_recovery(objects)?;
        let Some(paths) = first_with_intent(objects)? else { return Ok(lock) };
        drop(lock);
        recover(paths)?;
    }
}

/// Runs `inspect` under a shared lock on the name, after recovering from any interrupted change.
pub(crate) fn with_name_lock<T>(
    paths: &ObjectPaths,
    timeout: Duration,
    inspect: impl Fn() -> Result<T>,
) -> Result<T> {
    let (lock_file, slot) = paths.lock_slot();
    loop {
        let lock = NameLock::shared(&lock_file, slot, timeout)?;
        if first_with_intent(&[paths])?.is_some() {
            if paths.drives.is_read_only() {
                return expect_unchanged(paths).and_then(|()| inspect());
            }
            drop(lock);
            recover(paths)?;
            continue;
        }
        let result = inspect();
        // A reader creates no lock file, as the drive may be read-only. If there is still none, no
        // change can have overlapped `inspect`.
        if lock.is_some() || !lock_file.exists()? {
            return result;
        }
    }
}

/// Stands in for recovery on read-only drives: fails if recovering would remove or move the object.
fn expect_unchanged(paths: &ObjectPaths) -> Result<()> {
    let Some(file) = paths.drives.open_record(paths.intent(0))? else { return Ok(()) };
    let gone = || Code::NotFound.error("there is no such object; check the name");
    if Descriptor::load(&file)?.is_some() {
        return Err(gone());
    }
    match Intent::load(&file)? {
        None => Ok(()),
        Some(Intent { to: None, .. }) => Err(gone()),
        Some(_) => Err(Code::PermissionDenied.error(
            "a rename of it was interrupted; open the drives for writing once, which ends that",
        )),
    }
}

fn lock_without_recovery(objects: &[&ObjectPaths]) -> Result<NameLock> {
    NameLock::exclusive(&objects.iter().map(|paths| paths.lock_slot()).collect::<Vec<_>>())
}

fn first_with_intent<'a>(objects: &[&'a ObjectPaths<'a>]) -> Result<Option<&'a ObjectPaths<'a>>> {
    for &paths in objects {
        if paths.intent(0).exists().map_err(on_drive(0))? {
            return Ok(Some(paths));
        }
    }
    Ok(None)
}

fn read_intent(paths: &ObjectPaths, drive: usize) -> Result<Option<Intent>> {
    paths.drives.read_record(paths.intent(drive))
}

/// Completes or undoes the interrupted change to an object, unless another caller does so first.
fn recover(paths: &ObjectPaths) -> Result<()> {
    let attempt = || {
        paths.drives.prepare_change(&paths.devs)?;
        let seen = read_intent(paths, 0)?;
        let change = seen.clone().map(|intent| Change::resume(paths, intent)).transpose()?;
        let mut objects = change.as_ref().map_or_else(Vec::new, Change::objects);
        objects.push(paths);
        let _lock = lock_without_recovery(&objects)?;
        let Some(file) = paths.drives.open_record(paths.intent(0))? else { return Ok(()) };
        if Intent::load(&file)? != seen {
            return Ok(());
        }
        if let Some(first) = Descriptor::load(&file)? {
            first.expect_position(&file, 0, paths.devs.len())?;
            paths.check_existing()?;
            return delete_partial_object(paths);
        }
        match change {
            Some(change) if change.is_committed()? => change.complete(),
            _ => delete_intents(paths),
        }
    };
    attempt().map_err(|error| error.context("cannot end an interrupted change"))
}

/// Deletes an object's intents, drive 0's last. Their change must be uncommitted or complete.
fn delete_intents(paths: &ObjectPaths) -> Result<()> {
    (0..paths.devs.len()).rev().try_for_each(|drive| paths.drives.unlink(&paths.intent(drive)))
}

fn delete_files(paths: &ObjectPaths) -> Result<()> {
    for_each_drive(paths.devs.len(), &|drive| {
        // The descriptor goes last, as recovery needs it to tell that this is the right drive.
        paths.drives.unlink(&paths.shard(drive))?;
        paths.drives.unlink(&paths.descriptor(drive))?;
        paths.shard(drive).sync_name()
    })
}

/// Deletes an object whose drive 0 descriptor is stored under the intent's file name.
pub(crate) fn delete_partial_object(paths: &ObjectPaths) -> Result<()> {
    delete_files(paths)?;
    delete_intents(paths)
}

/// Removes an object whose name the caller has locked.
pub(crate) fn remove(paths: &ObjectPaths, described: bool) -> Result<()> {
    let change = Change::new(paths, None, described)?;
    match change.commit() {
        Ok(()) => change.complete(),
        // Removing is how a full drive gets space back, so it must work without any.
        Err(error) if error.code() == Code::ResourceExhausted => {
            if_found(paths.drives.files.rename(&paths.descriptor(0), &paths.intent(0)))?;
            paths.intent(0).sync_name()?;
            delete_partial_object(paths)
        }
        Err(error) => Err(error),
    }
}

/// Moves the object at `from` over any at `to`. The caller has locked both names.
pub(crate) fn rename(from: &ObjectPaths, to: &ObjectPaths, described: bool) -> Result<()> {
    let change = Change::new(from, Some(to), described)?;
    change.commit()?;
    change.complete()
}

/// A rename or a removal.
struct Change<'a> {
    intent: Intent,
    from: ObjectPaths<'a>,
    to: Option<ObjectPaths<'a>>,
}

impl<'a> Change<'a> {
    fn new(from: &ObjectPaths<'a>, to: Option<&ObjectPaths<'a>>, described: bool) -> Result<Self> {
        let intent = Intent {
            id: new_id()?,
            drive: 0,
            drives: from.devs.len(),
            from: from.to_ref(to.unwrap_or(from)),
            to: to.map(|to| to.to_ref(from)),
            described,
        };
        Ok(Self { intent, from: from.clone(), to: to.cloned() })
    }

    fn resume(found_at: &ObjectPaths<'a>, intent: Intent) -> Result<Self> {
        if (intent.drive, intent.drives) != (0, found_at.devs.len()) {
            return Err(wrong_drives(found_at, 0));
        }
        let to = intent.to.as_ref().map(|to| found_at.resolve_ref(to)).transpose()?;
        Ok(Self { from: found_at.resolve_ref(&intent.from)?, to, intent })
    }

    fn objects(&self) -> Vec<&ObjectPaths<'a>> {
        [&self.from].into_iter().chain(&self.to).collect()
    }

    fn for_drive(&self, drive: usize) -> Intent {
        Intent { drive, ..self.intent.clone() }
    }

    /// Stores the intent on every drive. After a failure, nothing has changed.
    fn commit(&self) -> Result<()> {
        let create = |paths: &ObjectPaths, drive| {
            // After a power cut, a stale copy may be here although drive 0 has no intent.
            paths.drives.unlink(&paths.intent(drive))?;
            paths.drives.create_record(paths.intent(drive))
        };
        let write = |file: &Arc<File>, drive| {
            self.for_drive(drive).store(file)?;
            file.flush()
        };
        let objects = self.objects();
        let attempt = || {
            let firsts = objects.iter().map(|paths| create(paths, 0).map_err(on_drive(0)));
            let firsts = firsts.collect::<Result<Vec<_>>>()?;
            for_each_drive(self.intent.drives, &|drive| match drive {
                0 => Ok(()),
                _ => objects.iter().try_for_each(|paths| write(&create(paths, drive)?, drive)),
            })?;
            firsts.iter().try_for_each(|file| write(file, 0).map_err(on_drive(0)))
        };
        attempt().inspect_err(|_| drop(self.uncommit()))
    }

    fn is_committed(&self) -> Result<bool> {
        for paths in self.objects() {
            if read_intent(paths, 0)?.as_ref() != Some(&self.intent) {
                return Ok(false);
            }
        }
        for drive in 1..self.intent.drives {
            match read_intent(&self.from, drive)? {
                Some(copy) if copy == self.for_drive(drive) => {}
                // The labels have shown that this is the right drive, so its copy is lost for good.
                None if self.from.is_in_default_devs() => {}
                _ => return Err(wrong_drives(&self.from, drive)),
            }
        }
        // The process that wrote them may have died before it could sync them.
        for paths in self.objects() {
            paths.drives.open_record(paths.intent(0))?.map_or(Ok(()), |file| file.flush())?;
        }
        Ok(true)
    }

    /// Carries out a committed change. Steps that are already done are skipped.
    fn complete(&self) -> Result<()> {
        let done = match &self.to {
            Some(to) => self.move_files(to),
            None => delete_files(&self.from),
        };
        done.and_then(|()| self.uncommit())
            .map_err(|error| error.context("the next use of the name will finish this change"))
    }

    fn move_files(&self, to: &ObjectPaths) -> Result<()> {
        let (from, files) = (&self.from, &self.from.drives.files);
        for_each_drive(self.intent.drives, &|drive| {
            match self.intent.described {
                true => _ = if_found(files.rename(&from.descriptor(drive), &to.descriptor(drive)))?,
                false => to.drives.unlink(&to.descriptor(drive))?,
            }
            if_found(files.rename(&from.shard(drive), &to.shard(drive)))?;
            FileTable::sync_rename(&from.shard(drive), &to.shard(drive))
        })
    }

    /// Durably truncates drive 0's intent so that the change is never redone, then deletes them all.
    fn uncommit(&self) -> Result<()> {
        if let Some(first) = self.from.drives.open_record(self.from.intent(0))? {
            first.set_length(0)?;
            first.sync_data()?;
        }
        self.objects().into_iter().try_for_each(delete_intents)
    }
}

fn wrong_drives(paths: &ObjectPaths, drive: usize) -> Error {
    Code::NotReady.error(format!(
        "drive {drive}: {} is missing or is another drive's; grant the drives that the change \
         began on, in the same order",
        paths.intent(drive)
    ))
}
