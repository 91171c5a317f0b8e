//! Judging drives that have no labels by their files. They may be new, or hold the objects of
//! Tutti C++ or of a release that wrote no labels.

use std::collections::BTreeSet;

use tutti_drives::{DrivePath, on_drive};
use tutti_sdk::Result;

use crate::membership::{away, out_of_order};
use crate::site::{Drives, FOLDER, Role};

/// What one drive's `striped` folder holds.
#[derive(Default)]
struct Contents {
    has_folder: bool,
    /// Its files are explained by a label for another number of drives.
    is_in_another_set: bool,
    /// The names that have a shard or a descriptor.
    objects: BTreeSet<String>,
    described: BTreeSet<String>,
    intents: BTreeSet<String>,
    shard_numbers: BTreeSet<usize>,
}

impl Contents {
    fn read(drives: &Drives, drive: usize, dev: &DrivePath) -> Result<Self> {
        let (folder, mut this) = (dev.join(FOLDER), Self::default());
        this.has_folder = folder.is_folder();
        this.is_in_another_set = drives.expect_no_other_position(drive)?;
        for (name, role) in drives.list(drive, dev, "")? {
            match role {
                Role::Intent => _ = this.intents.insert(name.clone()),
                Role::Descriptor => _ = this.described.insert(name.clone()),
                Role::Shard(number) => _ = this.shard_numbers.insert(number),
            }
            this.objects.extend((role != Role::Intent).then_some(name));
        }
        match this.shard_numbers.first() {
            Some(&other) if !this.shard_numbers.contains(&drive) && !this.is_in_another_set => {
                Err(out_of_order(&drives.directories[drive], other))
            }
            _ => Ok(this),
        }
    }
}

/// Fails if some of `devs` have been used for objects and another has not.
pub(crate) fn expect_all(drives: &Drives, devs: &[DrivePath]) -> Result<()> {
    let read = |(drive, dev)| Contents::read(drives, drive, dev).map_err(on_drive(drive));
    let all: Vec<_> = devs.iter().enumerate().map(read).collect::<Result<_>>()?;
    // A creation that was cut short has not reached every drive.
    let is_half_made = |name: &String| {
        all[0].intents.contains(name)
            && !all[0].described.contains(name)
            && !all[1..].iter().any(|other| other.intents.contains(name))
    };
    let mut witnesses = all.iter().filter(|one| !one.is_in_another_set);
    let has_objects =
        witnesses.any(|one| one.objects.iter().chain(&one.intents).any(|name| !is_half_made(name)));
    // Drive 0's folder proves no use, as it is made for the lock file.
    let had_objects = all[0].intents.is_empty()
        && all[1..].iter().any(|one| one.has_folder && !one.is_in_another_set);
    let is_away = |one: &Contents| match has_objects {
        true => one.objects.is_empty() && one.intents.is_empty(),
        false => had_objects && !one.has_folder,
    };
    all.iter().position(is_away).map_or(Ok(()), |drive| {
        let fault = "has none of the other drives' objects, as if its drive were not mounted";
        Err(on_drive(drive)(away(&drives.directories[drive], fault)))
    })
}
