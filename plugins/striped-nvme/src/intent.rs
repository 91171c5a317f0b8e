//! Changes to names that stay whole across drives, wherever they are cut off.
//!
//! A change holds the locks on its names. While it is under way, each name has a `.intent` file on
//! drive 0, and whoever finds one there with the lock free ends the change first:
//!
//! | It holds | Meaning | Ending |
//! |---|---|---|
//! | An [`Intent`], and so does that of the other name, if any | Committed | Do it again |
//! | A [`Descriptor`] | The object is half made, or half removed from a full drive | Delete it |
//! | Anything else | The change has not begun, or is complete | None |
//!
//! So drive 0's files are made first and empty, are filled once the other drives' copies are
//! durable, are emptied once the change is durable, and are deleted last. The copies show that the
//! drives at a later ending are the same ones, in the same order.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tutti_drives::{Directory, File, NameLock};
use tutti_sdk::{Code, Result};

use crate::descriptor::Descriptor;
use crate::site::{Address, Site, if_found};
use tutti_drives::stripe::{Record, new_id};
use tutti_drives::{for_each_drive, on_drive};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Intent {
    /// Tells this change from every other.
    id: String,
    drive: usize,
    drives: usize,
    from: Address,
    /// `None` for a removal.
    to: Option<Address>,
    /// Whether `from` has descriptors.
    described: bool,
}

impl Record for Intent {
    const KIND: &'static str = "tutti-intent";
}

/// Waits for sole use of `sites`, with no earlier change to them left unfinished.
pub(crate) fn lock(sites: &[&Site]) -> Result<NameLock> {
    loop {
        let lock = lock_as_is(sites)?;
        let Some(site) = first_unsettled(sites)? else { return Ok(lock) };
        drop(lock);
        settle(site)?;
    }
}

/// Runs `look` while no change to `site` is under way.
pub(crate) fn steadily<T>(
    site: &Site,
    patience: Duration,
    look: impl Fn() -> Result<T>,
) -> Result<T> {
    let (place, slot) = site.lock();
    loop {
        let lock = NameLock::shared(&place, slot, patience)?;
        if first_unsettled(&[site])?.is_some() {
            if site.drives.directories.iter().any(Directory::is_read_only) {
                return expect_unchanged(site).and_then(|()| look());
            }
            drop(lock);
            settle(site)?;
            continue;
        }
        let seen = look();
        // Looking makes no lock file, as the drive may be read-only. A change would have made one.
        if lock.is_some() || !place.exists()? {
            return seen;
        }
    }
}

/// For drives that cannot be changed: fails if ending the change left at `site` would remove or move it.
fn expect_unchanged(site: &Site) -> Result<()> {
    let Some(file) = site.open_record(site.intent(0))? else { return Ok(()) };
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

fn lock_as_is(sites: &[&Site]) -> Result<NameLock> {
    NameLock::exclusive(&sites.iter().map(|site| site.lock()).collect::<Vec<_>>())
}

fn first_unsettled<'a, 'b>(sites: &[&'a Site<'b>]) -> Result<Option<&'a Site<'b>>> {
    for &site in sites {
        if site.intent(0).exists().map_err(on_drive(0))? {
            return Ok(Some(site));
        }
    }
    Ok(None)
}

fn read(site: &Site, drive: usize) -> Result<Option<Intent>> {
    site.open_record(site.intent(drive))?.map_or(Ok(None), |file| Intent::load(&file))
}

/// Ends the change that was left at `site`, unless someone else gets there first.
fn settle(site: &Site) -> Result<()> {
    let attempt = || {
        site.drives.prepare_change(&site.devs)?;
        let seen = read(site, 0)?;
        let change = seen.clone().map(|intent| Change::resume(site, intent)).transpose()?;
        let mut sites = change.as_ref().map_or_else(Vec::new, Change::sites);
        sites.push(site);
        let _lock = lock_as_is(&sites)?;
        let Some(file) = site.open_record(site.intent(0))? else { return Ok(()) };
        if Intent::load(&file)? != seen {
            return Ok(());
        }
        if let Some(first) = Descriptor::load(&file)? {
            first.expect_position(&file, 0, site.count())?;
            site.survey()?;
            return discard_object(site);
        }
        match change {
            Some(change) if change.is_committed()? => change.complete(),
            _ => clear(site),
        }
    };
    attempt().map_err(|error| error.context("cannot end an interrupted change"))
}

/// Makes the records of a change that is not committed, or no longer, go away.
fn clear(site: &Site) -> Result<()> {
    (0..site.count()).rev().try_for_each(|drive| site.unlink(&site.intent(drive)))
}

fn delete_files(site: &Site) -> Result<()> {
    for_each_drive(site.count(), |drive| {
        // For as long as a shard is there, its descriptor shows whether this is the right drive.
        site.unlink(&site.shard(drive))?;
        site.unlink(&site.descriptor(drive))?;
        site.shard(drive).sync_name()
    })
}

/// Deletes an object whose first descriptor is in the place of an intent.
pub(crate) fn discard_object(site: &Site) -> Result<()> {
    delete_files(site)?;
    clear(site)
}

/// Removes the object at `site`, which is locked.
pub(crate) fn remove(site: &Site, described: bool) -> Result<()> {
    let change = Change::new(site, None, described)?;
    match change.commit() {
        Ok(()) => change.complete(),
        // Removing is how a full drive gets space back, so it must work without any.
        Err(error) if error.code() == Code::ResourceExhausted => {
            if_found(site.files().rename(&site.descriptor(0), &site.intent(0)))?;
            site.intent(0).sync_name()?;
            discard_object(site)
        }
        Err(error) => Err(error),
    }
}

/// Moves the object at `from` over any at `to`. Both are locked.
pub(crate) fn rename(from: &Site, to: &Site, described: bool) -> Result<()> {
    let change = Change::new(from, Some(to), described)?;
    change.commit()?;
    change.complete()
}

struct Change<'a> {
    intent: Intent,
    from: Site<'a>,
    to: Option<Site<'a>>,
}

impl<'a> Change<'a> {
    fn new(from: &Site<'a>, to: Option<&Site<'a>>, described: bool) -> Result<Self> {
        let intent = Intent {
            id: new_id()?,
            drive: 0,
            drives: from.count(),
            from: from.address(to.unwrap_or(from)),
            to: to.map(|to| to.address(from)),
            described,
        };
        Ok(Self { intent, from: from.clone(), to: to.cloned() })
    }

    fn resume(found_at: &Site<'a>, intent: Intent) -> Result<Self> {
        if (intent.drive, intent.drives) != (0, found_at.count()) {
            return Err(other_drives(found_at, 0));
        }
        let to = intent.to.as_ref().map(|to| found_at.follow(to)).transpose()?;
        Ok(Self { from: found_at.follow(&intent.from)?, to, intent })
    }

    fn sites(&self) -> Vec<&Site<'a>> {
        [&self.from].into_iter().chain(&self.to).collect()
    }

    fn for_drive(&self, drive: usize) -> Intent {
        Intent { drive, ..self.intent.clone() }
    }

    /// Stores the intent on every drive. After a failure, nothing has changed.
    fn commit(&self) -> Result<()> {
        let make = |site: &Site, drive| {
            // A power cut may have left a copy with none on drive 0.
            site.unlink(&site.intent(drive))?;
            site.create_record(site.intent(drive))
        };
        let fill = |file: &Arc<File>, drive| {
            self.for_drive(drive).store(file)?;
            file.flush()
        };
        let sites = self.sites();
        let attempt = || {
            let firsts = sites.iter().map(|site| make(site, 0).map_err(on_drive(0)));
            let firsts = firsts.collect::<Result<Vec<_>>>()?;
            for_each_drive(self.intent.drives, |drive| match drive {
                0 => Ok(()),
                _ => sites.iter().try_for_each(|site| fill(&make(site, drive)?, drive)),
            })?;
            firsts.iter().try_for_each(|file| fill(file, 0).map_err(on_drive(0)))
        };
        attempt().inspect_err(|_| drop(self.retire()))
    }

    fn is_committed(&self) -> Result<bool> {
        for site in self.sites() {
            if read(site, 0)?.as_ref() != Some(&self.intent) {
                return Ok(false);
            }
        }
        for drive in 1..self.intent.drives {
            match read(&self.from, drive)? {
                Some(copy) if copy == self.for_drive(drive) => {}
                // Every drive is known to be there, so this one has lost its copy for good.
                None if self.from.is_in_own_devs() => {}
                _ => return Err(other_drives(&self.from, drive)),
            }
        }
        // The process that wrote them may have died before it could sync them.
        for site in self.sites() {
            site.open_record(site.intent(0))?.map_or(Ok(()), |file| file.flush())?;
        }
        Ok(true)
    }

    /// Does a committed change, or what is left of it.
    fn complete(&self) -> Result<()> {
        let done = match &self.to {
            Some(to) => self.move_files(to),
            None => delete_files(&self.from),
        };
        done.and_then(|()| self.retire())
            .map_err(|error| error.context("the next use of the name will finish this change"))
    }

    fn move_files(&self, to: &Site) -> Result<()> {
        let (from, files) = (&self.from, self.from.files());
        for_each_drive(self.intent.drives, |drive| {
            match self.intent.described {
                true => _ = if_found(files.rename(&from.descriptor(drive), &to.descriptor(drive)))?,
                false => to.unlink(&to.descriptor(drive))?,
            }
            if_found(files.rename(&from.shard(drive), &to.shard(drive)))?;
            tutti_drives::Files::sync_rename(&from.shard(drive), &to.shard(drive))
        })
    }

    /// Durably ends the commitment, and then deletes the records.
    fn retire(&self) -> Result<()> {
        if let Some(first) = self.from.open_record(self.from.intent(0))? {
            first.set_length(0)?;
            first.sync_data()?;
        }
        self.sites().into_iter().try_for_each(clear)
    }
}

fn other_drives(site: &Site, drive: usize) -> tutti_sdk::Error {
    Code::NotReady.error(format!(
        "drive {drive}: {} is missing or is another drive's; grant the drives that the change \
         began on, in the same order",
        site.intent(drive)
    ))
}
