//! Whether the granted directories are the drives that the objects are on.
//!
//! An unmounted drive leaves an empty directory, and what is stored there is hidden when the drive
//! returns. So each drive has a [`DriveLabel`], and no name changes while a drive lacks its own,
//! unless that directory is provably the one that had it. Such a drive was emptied: its objects are
//! lost whatever happens next, and it is labelled again.
//!
//! Labels are replaced one at a time, each atomically. Every label names all the directories, so
//! after a crash the first one that was written vouches for the rest.

use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};
use tutti_drives::{Caching, Directory, DrivePath, Files, NameLock, on_drive};
use tutti_sdk::{Code, Error, Result};

use crate::site::{Drives, FOLDER, LOCKS, if_found};
use crate::unlabelled;
use tutti_drives::stripe::{Record, new_id};

const LABEL_PREFIX: &str = ".drive-";
/// Its slot in the lock file is that of the empty name, which no object has.
const LABELLING_SLOT: u32 = 0;

/// In `striped/.drive-I-of-N`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct DriveLabel {
    /// The same on all drives of a set.
    id: String,
    /// The fingerprint of each drive's directory.
    directories: Vec<String>,
}

impl Record for DriveLabel {
    const KIND: &'static str = "tutti-drive";
}

/// By drive. `None` stands for a label that is missing or damaged.
type Labels = Vec<Option<DriveLabel>>;

impl Drives {
    /// Fails unless every drive is there, and labels those that need it. It comes before each change
    /// to a name in `devs`, with no lock held.
    pub(crate) fn prepare_change(&self, devs: &[DrivePath]) -> Result<()> {
        self.for_each(|directory| directory.remake_if_deleted().map(drop))?;
        let (labels, directories) = (self.expect_all(devs)?, self.fingerprints()?);
        devs.iter().for_each(|dev| dev.join(FOLDER).tighten_folder());
        let is_current = |label: &Option<DriveLabel>| {
            label.as_ref().is_some_and(|label| label.directories == directories)
        };
        if labels.iter().all(is_current) || self.directories.iter().any(Directory::is_read_only) {
            return Ok(());
        }
        // The change goes on without labels, because removing is how a full drive gets space back.
        if let Err(error) = self.write_labels(directories) {
            tracing::warn!("cannot label the striped drives: {error}");
        }
        Ok(())
    }

    /// Fails if a drive is away, which would explain why files in `devs` are missing.
    pub(crate) fn expect_none_away(&self, devs: &[DrivePath]) -> Result<()> {
        self.expect_all(devs).map(drop)
    }

    /// Notes that an object was found whole in the granted directories.
    pub(crate) fn note_whole_object(&self) {
        if self.labels().is_ok_and(|labels| self.compare(&labels).is_ok()) {
            self.were_all_seen.store(true, Relaxed);
        }
    }

    /// Goes on in the new directory of each drive whose old one was deleted, and says if any was.
    pub(crate) fn reopen_deleted(&self) -> Result<bool> {
        self.directories.iter().try_fold(false, |any, one| Ok(one.reopen_if_deleted()? || any))
    }

    fn for_each(&self, call: impl Fn(&Directory) -> Result<()>) -> Result<()> {
        let mut all = self.directories.iter().enumerate();
        all.try_for_each(|(drive, directory)| call(directory).map_err(on_drive(drive)))
    }

    fn expect_all(&self, devs: &[DrivePath]) -> Result<Labels> {
        self.for_each(Directory::expect_mounted)?;
        let look = || {
            let labels = self.labels()?;
            self.compare(&labels)?;
            if labels.iter().all(Option::is_none) && !self.were_all_seen.load(Relaxed) {
                let own = self.own_devs()?;
                unlabelled::expect_all(self, &own)?;
                if own != devs {
                    unlabelled::expect_all(self, devs)?;
                }
            }
            Ok(labels)
        };
        let labels = look().or_else(|_: Error| {
            // Another runtime may have been halfway through labelling the drives.
            let _lock =
                NameLock::shared(&self.lock_file()?, LABELLING_SLOT, tutti_os::lock::LOCK_TIMEOUT)?;
            look()
        })?;
        self.were_all_seen.store(true, Relaxed);
        Ok(labels)
    }

    /// Fails for a drive that the labels, if there are any, do not vouch for.
    fn compare(&self, labels: &Labels) -> Result<()> {
        let Some(id) = commonest_id(labels) else { return Ok(()) };
        let check = |drive: usize| {
            let directory = &self.directories[drive];
            match &labels[drive] {
                Some(label) if label.id == id => return Ok(()),
                Some(_) => return Err(away(directory, "has the label of another set of drives")),
                None if self.were_all_seen.load(Relaxed) => return Ok(()),
                None => {}
            }
            let fingerprint = directory.fingerprint()?;
            let mut others = labels.iter().flatten();
            if others.any(|label| label.directories.get(drive) == Some(&fingerprint)) {
                return Ok(());
            }
            self.expect_no_other_position(drive)?;
            Err(away(directory, "has no label, as if its drive were not mounted"))
        };
        (0..labels.len()).try_for_each(|drive| check(drive).map_err(on_drive(drive)))
    }

    /// Fails if the drive is labelled for another position among as many drives. Otherwise says
    /// whether it is labelled for another number of drives.
    pub(crate) fn expect_no_other_position(&self, drive: usize) -> Result<bool> {
        let (directory, prefix) = (&self.directories[drive], format!("{FOLDER}/{LABEL_PREFIX}"));
        let mut is_in_another_set = false;
        for entry in directory.list(&prefix)? {
            let position = entry.name[prefix.len()..].split_once("-of-");
            let parse = |(at, of): (&str, &str)| at.parse().ok().zip(of.parse::<usize>().ok());
            match position.and_then(parse) {
                Some((_, of)) if of != self.directories.len() => is_in_another_set = true,
                Some((at, _)) if at != drive => return Err(out_of_order(directory, at)),
                _ => {}
            }
        }
        Ok(is_in_another_set)
    }

    fn label_place(&self, drive: usize, suffix: &str) -> Result<DrivePath> {
        let count = self.directories.len();
        self.directories[drive].place(&format!("{FOLDER}/{LABEL_PREFIX}{drive}-of-{count}{suffix}"))
    }

    fn lock_file(&self) -> Result<DrivePath> {
        self.directories[0].place(LOCKS)
    }

    fn labels(&self) -> Result<Labels> {
        let read = |drive| {
            let file = self.files.open_as(self.label_place(drive, "")?, Caching::Buffered);
            if_found(file)?.map_or(Ok(None), |file| DriveLabel::load(&file))
        };
        (0..self.directories.len()).map(|drive| read(drive).map_err(on_drive(drive))).collect()
    }

    fn fingerprints(&self) -> Result<Vec<String>> {
        self.directories.iter().map(Directory::fingerprint).collect()
    }

    fn write_labels(&self, directories: Vec<String>) -> Result<()> {
        let _lock = NameLock::exclusive(&[(self.lock_file()?, LABELLING_SLOT)])?;
        let labels = self.labels()?;
        let old_id = commonest_id(&labels);
        let wanted =
            DriveLabel { id: old_id.map_or_else(new_id, |id| Ok(id.into()))?, directories };
        for (drive, label) in labels.iter().enumerate() {
            if label.is_none() && old_id.is_some() {
                tracing::warn!(
                    "drive {drive} ({}) has lost its label, as if emptied, and is taken back; any \
                     object that has lost a shard with it gives DATA_LOSS until it is removed",
                    self.directories[drive].path().display()
                );
            }
            if label.as_ref() != Some(&wanted) {
                self.write_label(drive, &wanted).map_err(on_drive(drive))?;
            }
        }
        Ok(())
    }

    fn write_label(&self, drive: usize, label: &DriveLabel) -> Result<()> {
        let (next, place) = (self.label_place(drive, ".new")?, self.label_place(drive, "")?);
        if_found(self.files.remove(&next))?;
        let file = self.files.create_as(next.clone(), 0, Caching::Buffered)?;
        let written = label.store(&file).and_then(|()| file.sync_data());
        let moved = written.and_then(|()| self.files.rename(&next, &place));
        moved.inspect_err(|_| drop(self.files.remove(&next)))?;
        Files::sync_rename(&next, &place)
    }
}

fn commonest_id(labels: &Labels) -> Option<&str> {
    let ids = || labels.iter().flatten().map(|label| label.id.as_str());
    let first = ids().next()?;
    if ids().all(|id| id == first) {
        return Some(first);
    }
    ids().rev().max_by_key(|&id| ids().filter(|&other| other == id).count())
}

pub(crate) fn away(directory: &Directory, fault: &str) -> Error {
    Code::NotReady.error(format!(
        "{} {fault}; mount the right drive there or, if it is gone for good and all objects with \
         it, remove the folder `{FOLDER}` from every drive",
        directory.path().display()
    ))
}

pub(crate) fn out_of_order(directory: &Directory, position: usize) -> Error {
    Code::InvalidArgument.error(format!(
        "{} is drive {position} of its set, counting from 0; grant the drives in their first order",
        directory.path().display()
    ))
}
