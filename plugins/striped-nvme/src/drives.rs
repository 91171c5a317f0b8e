//! The granted directories, and the check that they are the drives that the objects are on.
//!
//! An unmounted drive leaves an empty directory, and anything stored there is hidden when the drive
//! returns. So each drive has a [`DriveLabel`], and no name may change while a drive lacks its label.
//! The exception is a directory that is provably the one that had the label. That drive was emptied:
//! its objects are lost whatever happens next, so it is labelled again.
//!
//! Labels are replaced one at a time, each atomically. Every label lists all the directories, so
//! after a crash the first label that was written identifies the other drives.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use serde::{Deserialize, Serialize};
use tutti_drives::stripe::{Record, new_id};
use tutti_drives::{
    Caching, Directory, DrivePath, File, FileTable, NameLock, ResolverView, if_found, on_drive,
};
use tutti_os::lock::LOCK_TIMEOUT;
use tutti_sdk::{Code, Error, Result};

use crate::layout::{FOLDER, FileKind, LABEL_PREFIX, LOCK_FILE, list_files};

/// The slot of the lock file that guards labelling. It is the empty name's, which no object has.
const LABELLING_SLOT: u32 = 0;

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct DriveLabel {
    /// The same on all drives of a set.
    id: String,
    /// The fingerprint of each drive's directory.
    directories: Vec<String>,
}

impl Record for DriveLabel {
    const KIND: &'static str = "tutti-drive";
}

/// Each drive's label, or `None` if that is missing or damaged.
type Labels = Vec<Option<DriveLabel>>;

pub(crate) struct Drives {
    /// In shard order.
    pub(crate) directories: Vec<Directory>,
    pub(crate) files: FileTable,
    /// Set once every open directory has been seen to be the right drive. One that is found empty
    /// after that was emptied, and is not a bare mount point.
    pub(crate) is_verified: AtomicBool,
}

impl Drives {
    pub(crate) fn open(view: &ResolverView) -> Result<Self> {
        let files = FileTable::default();
        let open = |drive: usize| Directory::open(&view.slices[drive], &files);
        let directories = map_drives(view.slices.len(), open)?;
        let this = Self { directories, files, is_verified: false.into() };
        this.default_devs()?.iter().for_each(|dev| dev.join(FOLDER).remove_world_access());
        Ok(this)
    }

    pub(crate) fn count(&self) -> usize {
        self.directories.len()
    }

    pub(crate) fn is_read_only(&self) -> bool {
        self.directories.iter().any(|directory| directory.view.read_only)
    }

    /// The *devs* of short names. A dev is a directory on one drive that holds a `striped` folder.
    pub(crate) fn default_devs(&self) -> Result<Vec<DrivePath>> {
        map_drives(self.count(), |drive| self.directories[drive].folder(""))
    }

    /// The devs that a long name or an intent lists, each of which must be inside its drive.
    pub(crate) fn devs(&self, paths: &[impl AsRef<str>]) -> Result<Vec<DrivePath>> {
        let (given, count) = (paths.len(), self.count());
        if given != count {
            return Err(Code::InvalidArgument.error(format!(
                "`devs` has {given} directories, but the backend has {count} drives; give one on \
                 each, in order"
            )));
        }
        map_drives(count, |drive| self.directories[drive].folder(paths[drive].as_ref()))
    }

    pub(crate) fn open_record(&self, path: DrivePath) -> Result<Option<Arc<File>>> {
        if_found(self.files.open(path, Caching::Buffered))
    }

    /// The record at `path`, or `None` if it is missing or damaged.
    pub(crate) fn read_record<R: Record>(&self, path: DrivePath) -> Result<Option<R>> {
        self.open_record(path)?.map_or(Ok(None), |file| R::load(&file))
    }

    pub(crate) fn create_record(&self, path: DrivePath) -> Result<Arc<File>> {
        self.files.create(path, 0, Caching::Buffered)
    }

    /// Removes a file if it exists.
    pub(crate) fn unlink(&self, path: &DrivePath) -> Result<()> {
        if_found(self.files.remove(path)).map(drop)
    }

    /// Fails unless every drive is there, and labels those that need it. Call it before each change
    /// to a name in `devs`, with no lock held.
    pub(crate) fn prepare_change(&self, devs: &[DrivePath]) -> Result<()> {
        map_drives(self.count(), |drive| self.directories[drive].view.remake_if_deleted())?;
        let labels = self.verify(devs)?;
        let fingerprints: Vec<_> =
            self.directories.iter().map(|one| one.view.fingerprint()).collect::<Result<_>>()?;
        devs.iter().for_each(|dev| dev.join(FOLDER).remove_world_access());
        let is_current = |label: &Option<DriveLabel>| {
            label.as_ref().is_some_and(|label| label.directories == fingerprints)
        };
        if labels.iter().all(is_current) || self.is_read_only() {
            return Ok(());
        }
        // A failure must not stop the change, because removing is how a full drive gets space back.
        if let Err(error) = self.write_labels(fingerprints) {
            tracing::warn!("cannot label the striped drives: {error}");
        }
        Ok(())
    }

    /// Takes an object that opened whole in the default devs as proof that every drive is there,
    /// unless the labels disagree.
    pub(crate) fn note_whole_object(&self) {
        if self.read_labels().is_ok_and(|labels| self.check_labels(&labels).is_ok()) {
            self.is_verified.store(true, Relaxed);
        }
    }

    /// Reopens each directory that was deleted and made again, and returns whether any was.
    pub(crate) fn reopen_deleted(&self) -> Result<bool> {
        self.directories.iter().try_fold(false, |any, one| Ok(one.view.reopen_if_deleted()? || any))
    }

    /// Returns the labels, or fails if a drive is unmounted or has been replaced.
    pub(crate) fn verify(&self, devs: &[DrivePath]) -> Result<Labels> {
        map_drives(self.count(), |drive| self.directories[drive].view.expect_mounted())?;
        let attempt = || {
            let labels = self.read_labels()?;
            self.check_labels(&labels)?;
            if labels.iter().all(Option::is_none) && !self.is_verified.load(Relaxed) {
                let default_devs = self.default_devs()?;
                self.check_unlabelled(&default_devs)?;
                if default_devs != devs {
                    self.check_unlabelled(devs)?;
                }
            }
            Ok(labels)
        };
        let labels = attempt().or_else(|_: Error| {
            // Another runtime may have been halfway through labelling the drives.
            let lock_file = self.directories[0].resolve(LOCK_FILE)?;
            let _lock = NameLock::shared(&lock_file, LABELLING_SLOT, LOCK_TIMEOUT)?;
            attempt()
        })?;
        self.is_verified.store(true, Relaxed);
        Ok(labels)
    }

    /// Fails for a drive that is not in the set that the labels describe, if there are any labels.
    fn check_labels(&self, labels: &Labels) -> Result<()> {
        let Some(id) = most_common_id(labels) else { return Ok(()) };
        let check = |drive: usize| {
            match &labels[drive] {
                Some(label) if label.id == id => return Ok(()),
                Some(_) => return Err(self.absent(drive, "has the label of another set of drives")),
                None if self.is_verified.load(Relaxed) => return Ok(()),
                None => {}
            }
            let fingerprint = self.directories[drive].view.fingerprint()?;
            let mut others = labels.iter().flatten();
            if others.any(|label| label.directories.get(drive) == Some(&fingerprint)) {
                return Ok(());
            }
            self.check_position(drive)?;
            Err(self.absent(drive, "has no label, as if its drive were not mounted"))
        };
        map_drives(self.count(), check).map(drop)
    }

    /// Fails if the drive is labelled for another position in a set of this size. Otherwise returns
    /// whether it is labelled for a set of another size.
    fn check_position(&self, drive: usize) -> Result<bool> {
        let mut is_in_another_set = false;
        for entry in self.directories[drive].list(LABEL_PREFIX)? {
            let position = entry.name[LABEL_PREFIX.len()..].split_once("-of-");
            let parse = |(at, of): (&str, &str)| at.parse().ok().zip(of.parse::<usize>().ok());
            match position.and_then(parse) {
                Some((_, of)) if of != self.count() => is_in_another_set = true,
                Some((at, _)) if at != drive => return Err(self.out_of_order(drive, at)),
                _ => {}
            }
        }
        Ok(is_in_another_set)
    }

    /// Checks drives with no labels by their files, and fails if some of `devs` have held objects and
    /// another has not. Such drives are new, or were written by Tutti C++ or an early release.
    fn check_unlabelled(&self, devs: &[DrivePath]) -> Result<()> {
        let all = map_drives(devs.len(), |drive| self.read_contents(drive, &devs[drive]))?;
        // An interrupted creation has not reached every drive, so its files prove nothing.
        let is_half_made = |name: &String| {
            all[0].intents.contains(name)
                && !all[0].descriptors.contains(name)
                && !all[1..].iter().any(|other| other.intents.contains(name))
        };
        let mut names = all.iter().filter(|one| !one.is_in_another_set).flat_map(|one| &one.names);
        let has_objects = names.any(|name| !is_half_made(name));
        // Drive 0's folder is no sign of past objects, as it is also made for the lock file.
        let had_objects = all[0].intents.is_empty()
            && all[1..].iter().any(|one| one.has_folder && !one.is_in_another_set);
        let is_absent = |one: &Contents| match has_objects {
            true => one.names.is_empty(),
            false => had_objects && !one.has_folder,
        };
        all.iter().position(is_absent).map_or(Ok(()), |drive| {
            let fault = "has none of the other drives' objects, as if its drive were not mounted";
            Err(on_drive(drive)(self.absent(drive, fault)))
        })
    }

    fn read_contents(&self, drive: usize, dev: &DrivePath) -> Result<Contents> {
        let (mut contents, mut shards) = (Contents::default(), BTreeSet::new());
        contents.has_folder = dev.join(FOLDER).is_folder();
        contents.is_in_another_set = self.check_position(drive)?;
        for (name, kind) in list_files(&self.directories[drive], dev, "")? {
            match kind {
                FileKind::Intent => contents.intents.insert(name.clone()),
                FileKind::Descriptor => contents.descriptors.insert(name.clone()),
                FileKind::Shard(number) => shards.insert(number),
            };
            contents.names.insert(name);
        }
        match shards.first() {
            Some(&other) if !shards.contains(&drive) && !contents.is_in_another_set => {
                Err(self.out_of_order(drive, other))
            }
            _ => Ok(contents),
        }
    }

    fn label_path(&self, drive: usize, suffix: &str) -> Result<DrivePath> {
        self.directories[drive]
            .resolve(&format!("{LABEL_PREFIX}{drive}-of-{}{suffix}", self.count()))
    }

    fn read_labels(&self) -> Result<Labels> {
        map_drives(self.count(), |drive| self.read_record(self.label_path(drive, "")?))
    }

    fn write_labels(&self, fingerprints: Vec<String>) -> Result<()> {
        let lock_file = self.directories[0].resolve(LOCK_FILE)?;
        let _lock = NameLock::exclusive(&[(lock_file, LABELLING_SLOT)])?;
        let labels = self.read_labels()?;
        let old_id = most_common_id(&labels);
        let id = old_id.map_or_else(new_id, |id| Ok(id.into()))?;
        let wanted = DriveLabel { id, directories: fingerprints };
        for (drive, label) in labels.iter().enumerate() {
            if label.is_none() && old_id.is_some() {
                tracing::warn!(
                    "drive {drive} ({}) has lost its label, as if emptied, and is taken back; any \
                     object that has lost a shard with it gives DATA_LOSS until it is removed",
                    self.directories[drive].view.path.display()
                );
            }
            if label.as_ref() != Some(&wanted) {
                self.write_label(drive, &wanted).map_err(on_drive(drive))?;
            }
        }
        Ok(())
    }

    fn write_label(&self, drive: usize, label: &DriveLabel) -> Result<()> {
        let (path, temporary) = (self.label_path(drive, "")?, self.label_path(drive, ".new")?);
        self.files.replace(&path, &temporary, &label.encode())
    }

    fn absent(&self, drive: usize, fault: &str) -> Error {
        Code::NotReady.error(format!(
            "{} {fault}; mount the right drive there or, if it is gone for good and all objects \
             with it, remove the folder `{FOLDER}` from every drive",
            self.directories[drive].view.path.display()
        ))
    }

    fn out_of_order(&self, drive: usize, position: usize) -> Error {
        Code::InvalidArgument.error(format!(
            "{} is drive {position} of its set, counting from 0; grant the drives in their first \
             order",
            self.directories[drive].view.path.display()
        ))
    }
}

/// What the `striped` folder of one unlabelled drive holds.
#[derive(Default)]
struct Contents {
    has_folder: bool,
    /// The drive has a label for a set of another size, which its files may belong to.
    is_in_another_set: bool,
    /// The objects that have any file here. The next two are those with a descriptor, and an intent.
    names: BTreeSet<String>,
    descriptors: BTreeSet<String>,
    intents: BTreeSet<String>,
}

fn most_common_id(labels: &Labels) -> Option<&str> {
    let ids = || labels.iter().flatten().map(|label| label.id.as_str());
    let first = ids().next()?;
    if ids().all(|id| id == first) {
        return Some(first);
    }
    ids().rev().max_by_key(|&id| ids().filter(|&other| other == id).count())
}

/// Calls `work` for each drive in order, and stops at the first error, which then names its drive.
pub(crate) fn map_drives<T>(
    count: usize,
    mut work: impl FnMut(usize) -> Result<T>,
) -> Result<Vec<T>> {
    (0..count).map(|drive| work(drive).map_err(on_drive(drive))).collect()
}
