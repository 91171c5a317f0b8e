//! Making a set, and replacing its drives. Labels change only under the catalog's lock.

use std::sync::Arc;

use tutti_sdk::{Code, Result};

use super::members::{Census, Members, Seen};
use crate::array::{Array, Counter};
use crate::disk::{Disk, Drive, LockMode, Part};
use crate::format::Label;
use crate::object::{CATALOG, Locks, Object, Patience};

/// Finds the set on the drives, or makes one if all are there and unused, and returns its id.
pub(super) fn start<D: Disk>(array: &Arc<Array<D>>) -> Result<u64> {
    let census = Census::take(array)?;
    let members = census.starters()?;
    if census.set().is_some() && census.labels().all(|(.., label)| label.complete) {
        return Ok(members.set);
    }
    let locks = Locks::take(&members, CATALOG, LockMode::Exclusive, Patience::LONG)?;
    // Another runtime may have been at the same work.
    let mut census = Census::take(array)?;
    let mut members = census.starters()?;
    let _catalog = if census.set().is_none() {
        members.set = array.disk.random()?;
        let catalog = found(&members, locks)?;
        census = Census::take(array)?;
        Ok(catalog)
    } else {
        Err(locks)
    };
    for (_, drive, label) in census.labels().filter(|(.., label)| !label.complete) {
        drive.set_label(&Label { complete: true, ..label.clone() }.to_file())?;
    }
    census.members(members.set).map(|members| members.set)
}

/// Gives every drive an incomplete label, and makes the catalog.
fn found<D: Disk>(members: &Members<D>, locks: Locks<D>) -> Result<Object<D>> {
    let array = &members.array;
    let roster: Vec<_> =
        members.drives.iter().map(|_| array.disk.random()).collect::<Result<_>>()?;
    for (index, drive) in members.drives.iter().flatten().enumerate() {
        let label = Label {
            set: members.set,
            index: index as u8,
            complete: false,
            scheme: array.scheme(),
            roster: roster.clone(),
            retired: Default::default(),
        };
        drive.set_label(&label.to_file())?;
        // An earlier try may have left these.
        Part::BOTH.into_iter().for_each(|part| drop(drive.remove(CATALOG, part)));
    }
    let catalog = array.work(|workspace| Object::create(members, locks, 0, workspace))?;
    catalog.reserve_for_catalog().map(|()| catalog)
}

/// Rewrites the labels that have a damaged copy. The catalog must be locked.
pub(super) fn mend<D: Disk>(members: &Members<D>) -> Result<()> {
    let census = Census::take(&members.array)?;
    for (_, drive, label) in census.labels().filter(|(index, ..)| members.drives[*index].is_some())
    {
        let whole = label.to_file();
        if drive.label()?.as_ref() != Some(&whole) {
            drive.set_label(&whole)?;
            members.array.add(Counter::RepairedBytes, whole.len() as u64);
        }
    }
    Ok(())
}

/// Takes the empty directories at `indices` in place of the drives that were there.
pub(super) fn replace<D: Disk>(array: &Arc<Array<D>>, set: u64, indices: &[usize]) -> Result<()> {
    let members = Census::take(array)?.members(set)?;
    let _locks = Locks::take(&members, CATALOG, LockMode::Exclusive, Patience::LONG)?;
    let census = Census::take(array)?;
    let members = census.members(set)?;
    let mut newcomers = Vec::new();
    for &index in indices {
        let name = array.disk.name(index);
        match &census.seen[index] {
            // It is no error, as a run that was cut short may have taken it.
            _ if members.drives[index].is_some() => tracing::warn!(
                "{name} is in the set already, and stays; if it is the old drive, put an empty \
                 directory in its place first"
            ),
            Seen::Unlabelled(drive) if drive.objects()?.is_empty() => {
                newcomers.push((index, drive))
            }
            Seen::Unusable(fault) => {
                let remedy = "put an empty directory there";
                return Err(Code::InvalidArgument.error(format!("{name} {fault}; {remedy}")));
            }
            _ => {
                return Err(Code::InvalidArgument.error(format!(
                    "{name} holds erasure data; if none of it is needed, remove its `erasure` folder"
                )));
            }
        }
    }
    if newcomers.is_empty() {
        return Ok(());
    }

    let ours = || census.labels().filter(|(index, ..)| members.drives[*index].is_some());
    let mut retired = census.retired(set);
    let mut ids = Vec::new();
    for &(index, _) in &newcomers {
        retired.extend(ours().map(|(.., label)| label.roster[index]));
        ids.push((index, array.disk.random()?));
    }
    let relabel = |drive: &D::Drive, label: &Label, index: usize| {
        let mut label = Label { index: index as u8, complete: true, ..label.clone() };
        label.retired.clone_from(&retired);
        ids.iter().for_each(|&(index, id)| label.roster[index] = id);
        drive.set_label(&label.to_file())
    };
    // N drives must know that the old ones are retired before the new ones can vote.
    ours().try_for_each(|(index, drive, label)| relabel(drive, label, index))?;
    let mut model = ours().next().expect("N members").2.clone();
    for (index, _, label) in ours() {
        model.roster[index] = label.roster[index];
    }
    newcomers.into_iter().try_for_each(|(index, drive)| relabel(drive, &model, index))
}

impl<D: Disk> Census<D> {
    /// The members of the set that is here or, if none is, the drives for a new one.
    fn starters(&self) -> Result<Members<D>> {
        if let Some(set) = self.set() {
            return self.check_config(set).and_then(|()| self.members(set));
        }
        let unused = |(index, seen): (usize, &Seen<D>)| {
            let (code, fault) = match seen {
                Seen::Unusable(fault) => (Code::NotReady, &**fault),
                Seen::Unlabelled(drive) | Seen::Labelled(drive, _) => {
                    if drive.objects()?.iter().all(|&object| object == CATALOG) {
                        return Ok(Some(drive.clone()));
                    }
                    (Code::DataLoss, "has shards but no label")
                }
            };
            Err(code.error(format!(
                "no drive has an erasure label, and {} {fault}; mount the set's drives or, for a \
                 new set, give every drive an empty directory",
                self.array.disk.name(index)
            )))
        };
        let drives = self.seen.iter().enumerate().map(unused).collect::<Result<_>>()?;
        Ok(Members { array: self.array.clone(), set: 0, drives })
    }
}
