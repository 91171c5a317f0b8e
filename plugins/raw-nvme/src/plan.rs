//! Works out the label that each drive keeps or gets, with no I/O. The labels say which drives form
//! which target, because device names change from boot to boot.

use std::collections::BTreeMap;

use tutti_drives::stripe::new_id;
use tutti_sdk::{Code, Error, Result};

use crate::label::Label;
use crate::probe::{Contents, Probe};

/// One label for each of `drives`. `unit_bytes` is `None` if each drive is its own target. A drive
/// whose token is in `claims` is treated as blank.
pub(crate) fn plan_labels(
    drives: &[Probe],
    unit_bytes: Option<u64>,
    claims: &[String],
) -> Result<Vec<Label>> {
    // A target none of whose labels is `ready` has never held data.
    let is_in_use = |label: &Label| {
        drives.iter().filter_map(Probe::label).any(|other| other.id == label.id && other.ready)
    };
    let (mut kept, mut foreign, mut faults) = (vec![None; drives.len()], Vec::new(), Vec::new());
    for (drive, kept) in drives.iter().zip(&mut kept) {
        match &drive.contents {
            _ if claims.iter().any(|claim| claim.trim().eq_ignore_ascii_case(&drive.token)) => {}
            Contents::Labelled(label) if is_in_use(label) => *kept = Some(label),
            Contents::Foreign(what) => {
                foreign.push(drive);
                faults.push(format!("{} holds {what}", drive.path));
            }
            _ => {}
        }
    }
    if !foreign.is_empty() {
        let error = Code::AlreadyExists.error(format!("{}; list other drives", faults.join(", ")));
        return Err(offer_claim(error, foreign));
    }
    let Some(unit) = unit_bytes else { return plan_unstriped(drives, &kept) };
    let Some(first) = labelled(drives, &kept).next() else { return new_striped(drives, unit) };
    existing_striped(drives, &kept, first, unit)
        .map_err(|error| offer_claim(error, labelled(drives, &kept).map(|(drive, _)| drive)))
}

/// The drives that keep their labels, each with its label.
fn labelled<'a>(
    drives: &'a [Probe],
    kept: &[Option<&'a Label>],
) -> impl Iterator<Item = (&'a Probe, &'a Label)> {
    drives.iter().zip(kept).filter_map(|(drive, &label)| Some((drive, label?)))
}

/// Adds a second remedy to `error`: the `claim` setting that would erase `drives`.
fn offer_claim<'a>(error: Error, drives: impl IntoIterator<Item = &'a Probe>) -> Error {
    let tokens = drives.into_iter().map(|drive| &*drive.token).collect::<Vec<_>>().join(", ");
    let (code, message) = (error.code(), error.message());
    code.error(format!("{message}, or lose the data with `claim: [{tokens}]` in `provider`"))
}

/// Fails unless `label` fits its drive and a config with these `shards` and `unit`.
fn check_label(drive: &Probe, label: &Label, shards: usize, unit: u64) -> Result<()> {
    let Label { bytes, unit: stored_unit, .. } = *label;
    let (code, fault) = if label.shards != shards || label.shard >= shards {
        let fault = match label.shards {
            1 => "is a target by itself; set `striped: false`".into(),
            count => format!(
                "is one of {count} striped drives; list exactly those, with `striped: true`"
            ),
        };
        (Code::InvalidArgument, fault)
    } else if stored_unit != unit {
        let fault = format!("has unit {stored_unit}, but `stripe_unit` is {unit}");
        (Code::InvalidArgument, format!("{fault}; set it to {stored_unit}"))
    } else if bytes == 0 || bytes > drive.usable_bytes() {
        let fault = format!("is too short for the {bytes} bytes in its label");
        (Code::DataLoss, format!("{fault}; give it its size back"))
    } else if !label.is_valid() {
        (Code::DataLoss, "has a label that Tutti did not write; restore it".into())
    } else {
        return Ok(());
    };
    Err(code.error(format!("{} {fault}", drive.path)))
}

/// Labels for a new striped target, in which each drive holds as much as the smallest can.
fn new_striped(drives: &[Probe], unit: u64) -> Result<Vec<Label>> {
    let bytes = drives.iter().map(Probe::usable_bytes).min().unwrap_or(0) / unit * unit;
    if bytes == 0 {
        return Err(Code::InvalidArgument.error("a drive is smaller than `stripe_unit`; lower it"));
    }
    let (id, number, numbers, shards) = (new_id()?, 0, 1, drives.len());
    let label = Label { id, number, numbers, shard: 0, shards, unit, bytes, ready: true };
    Ok((0..shards).map(|shard| Label { shard, ..label.clone() }).collect())
}

/// The drives' own labels, if each is a different shard of the target that `first` belongs to.
fn existing_striped(
    drives: &[Probe],
    kept: &[Option<&Label>],
    (first_drive, first): (&Probe, &Label),
    unit: u64,
) -> Result<Vec<Label>> {
    check_label(first_drive, first, drives.len(), unit)?;
    let mut path_of_shard = vec![None; drives.len()];
    let member = |(drive, label): (&Probe, &Option<&Label>)| {
        label.map_or(Ok(()), |label| check_label(drive, label, drives.len(), unit))?;
        let fault = match label.filter(|label| label.id == first.id && label.bytes == first.bytes) {
            None => format!("is not of the target that {} is of", first_drive.path),
            Some(label) => match path_of_shard[label.shard].replace(drive.path.clone()) {
                None => return Ok(label.clone()),
                Some(original) => format!("is a copy of {original}"),
            },
        };
        Err(Code::DataLoss.error(format!("{} {fault}; list the target's own drives", drive.path)))
    };
    drives.iter().zip(kept).map(member).collect()
}

/// Labels for drives that are each their own target.
fn plan_unstriped(drives: &[Probe], kept: &[Option<&Label>]) -> Result<Vec<Label>> {
    let mut path_of_target = BTreeMap::new();
    for (drive, label) in labelled(drives, kept) {
        check_label(drive, label, 1, 0).map_err(|error| {
            let unfit = labelled(drives, kept).filter(|it| check_label(it.0, it.1, 1, 0).is_err());
            offer_claim(error, unfit.map(|(drive, _)| drive))
        })?;
        let (number, path) = (label.number, &drive.path);
        if let Some(other) = path_of_target.insert(number, path) {
            let fault = format!("{other} and {path} are both target {number}; leave out {path}");
            return Err(offer_claim(Code::InvalidArgument.error(fault), [drive]));
        }
    }
    // New drives get numbers above all that were ever used. Otherwise the URI of a missing drive
    // would come to mean a blank one.
    let used = kept.iter().flatten().map(|label| label.numbers).max().unwrap_or(0);
    let numbers = used.checked_add(drives.len() - path_of_target.len()).ok_or_else(|| {
        Code::DataLoss
            .error("the labels leave no number for a new drive; list it in another backend")
    })?;
    let mut free = used..numbers;
    let label = |(drive, label): (&Probe, &Option<&Label>)| match label {
        Some(label) => Ok(Label { numbers, ..(*label).clone() }),
        None => {
            let (number, bytes) = (free.next().unwrap_or_default(), drive.usable_bytes());
            let id = new_id()?;
            Ok(Label { id, number, numbers, shard: 0, shards: 1, unit: 0, bytes, ready: true })
        }
    };
    drives.iter().zip(kept).map(label).collect()
}

#[cfg(test)]
mod tests;
