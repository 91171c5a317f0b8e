//! Creates a set, and repairs and replaces its drives' labels. All of it needs the catalog's lock.

use std::sync::Arc;

use tutti_os::lock::LOCK_TIMEOUT;
use tutti_sdk::{Code, Result};

use crate::array::{Array, Counter};
use crate::format::{CATALOG, Label};
use crate::members::{DriveState, LabelScan, Members};
use crate::object::Object;
use crate::object::locks::ObjectLock;
use crate::storage::{Drive, LockMode, Storage};

/// Returns the id of the set on the drives, creating one if all of them are present and unused.
///
/// Labels are marked complete only after the catalog exists. After a crash, the next start begins
/// again if no label is complete, and otherwise completes the rest.
pub(super) fn find_or_create_set<S: Storage>(array: &Arc<Array<S>>) -> Result<u64> {
    let scan = LabelScan::read(array)?;
    let members = initial_members(&scan)?;
    if scan.set().is_some() && scan.labels().all(|(.., label)| label.complete) {
        return Ok(members.set);
    }
    let mut lock = ObjectLock::acquire(&members, CATALOG, LockMode::Exclusive, LOCK_TIMEOUT)?;
    // Another runtime may have created the set while we waited for the lock.
    let mut scan = LabelScan::read(array)?;
    let mut members = initial_members(&scan)?;
    // A new catalog takes over the lock, which must last until the labels are complete.
    let _catalog;
    if scan.set().is_none() {
        members.set = array.storage.random()?;
        lock.members.set = members.set;
        _catalog = create_set(&members, lock)?;
        scan = LabelScan::read(array)?;
    }
    for (_, drive, label) in scan.labels().filter(|(.., label)| !label.complete) {
        drive.set_label(&Label { complete: true, ..label.clone() }.to_file())?;
    }
    scan.members(members.set).map(|members| members.set)
}

/// Gives every drive an incomplete label, and makes the catalog.
fn create_set<S: Storage>(members: &Members<S>, lock: ObjectLock<S>) -> Result<Object<S>> {
    let array = &members.array;
    let drive_ids = members.drives.iter().map(|_| array.storage.random()).collect::<Result<_>>()?;
    let (set, scheme, retired) = (members.set, array.scheme(), Default::default());
    let template = Label { set, index: 0, complete: false, scheme, drive_ids, retired };
    for (index, drive) in members.drives.iter().flatten().enumerate() {
        let label = Label { index: index as u8, ..template.clone() };
        drive.set_label(&label.to_file())?;
        // An interrupted attempt may have left a catalog.
        drive.remove_shard(CATALOG);
    }
    let catalog = Object::create(lock, 0)?;
    catalog.with_committer(|committer| committer.reserve_for_catalog()).map(|()| catalog)
}

/// Rewrites the labels that have a damaged copy. The catalog must be locked.
pub(super) fn repair<S: Storage>(members: &Members<S>) -> Result<()> {
    let scan = LabelScan::read(&members.array)?;
    for (_, drive, label) in scan.labels().filter(|one| members.contains(one.0)) {
        let intact = label.to_file();
        if drive.label()?.as_ref() != Some(&intact) {
            drive.set_label(&intact)?;
            members.array.add(Counter::RepairedBytes, intact.len() as u64);
        }
    }
    Ok(())
}

/// Makes the empty directories at `indices` members, and retires the drives that were there.
pub(super) fn replace_drives<S: Storage>(
    array: &Arc<Array<S>>,
    set: u64,
    indices: &[usize],
) -> Result<()> {
    let members = LabelScan::read(array)?.members(set)?;
    let _lock = ObjectLock::acquire(&members, CATALOG, LockMode::Exclusive, LOCK_TIMEOUT)?;
    let scan = LabelScan::read(array)?;
    let members = scan.members(set)?;
    let mut newcomers = Vec::new();
    for &index in indices {
        let name = array.storage.drive_name(index);
        match &scan.states[index] {
            // This is not an error, since an interrupted run may have added it already.
            _ if members.contains(index) => tracing::warn!(
                "{name} is in the set already, and stays; if it is the old drive, put an empty \
                 directory in its place first"
            ),
            DriveState::Unlabelled(drive) if drive.objects()?.is_empty() => {
                newcomers.push((index, drive))
            }
            DriveState::Unusable(problem) => {
                let remedy = "put an empty directory there";
                return Err(Code::InvalidArgument.error(format!("{name} {problem}; {remedy}")));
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

    let ours = || scan.labels().filter(|(index, ..)| members.contains(*index));
    let mut retired = scan.retired(set);
    let mut ids = Vec::new();
    for &(index, _) in &newcomers {
        retired.extend(ours().map(|(.., label)| label.drive_ids[index]));
        ids.push((index, array.storage.random()?));
    }
    let relabel = |drive: &S::Drive, label: &Label, index: usize| {
        let mut label = Label { index: index as u8, complete: true, ..label.clone() };
        label.retired.clone_from(&retired);
        ids.iter().for_each(|&(index, id)| label.drive_ids[index] = id);
        drive.set_label(&label.to_file())
    };
    // Relabel the members first. N drives must know that the old drives are retired before the new
    // ones count, or a crash could leave two valid drives for one index.
    ours().try_for_each(|(index, drive, label)| relabel(drive, label, index))?;
    // After an interrupted replacement labels can disagree, so take each member's id from its own.
    let mut template = ours().next().expect("N members").2.clone();
    for (index, _, label) in ours() {
        template.drive_ids[index] = label.drive_ids[index];
    }
    newcomers.into_iter().try_for_each(|(index, drive)| relabel(drive, &template, index))
}

/// The members of the set that is on the drives or, if there is none, the drives for a new set.
fn initial_members<S: Storage>(scan: &LabelScan<S>) -> Result<Members<S>> {
    if let Some(set) = scan.set() {
        return scan.check_config(set).and_then(|()| scan.members(set));
    }
    let unused = |(index, state): (usize, &DriveState<S>)| {
        let (code, problem) = match state {
            DriveState::Unusable(problem) => (Code::NotReady, &**problem),
            DriveState::Unlabelled(drive) | DriveState::Labelled(drive, _) => {
                if drive.objects()?.iter().all(|&object| object == CATALOG) {
                    return Ok(Some(drive.clone()));
                }
                (Code::DataLoss, "has shards but no label")
            }
        };
        Err(code.error(format!(
            "no drive has an erasure label, and {} {problem}; mount the set's drives or, for a \
             new set, give every drive an empty directory",
            scan.array.storage.drive_name(index)
        )))
    };
    let drives = scan.states.iter().enumerate().map(unused).collect::<Result<_>>()?;
    Ok(Members { array: scan.array.clone(), set: 0, drives })
}
