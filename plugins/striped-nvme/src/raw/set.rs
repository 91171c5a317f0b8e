//! Which drives make which target. Labels decide, as device names change from boot to boot.

use std::collections::BTreeMap;

use tutti_drives::{Device, for_each_drive, on_drive};
use tutti_sdk::{Code, Error, Result};

use super::contents::{self, Contents, Found};
use super::label::Label;
use crate::geometry::Geometry;
use crate::record::{Record, new_id};

/// No target reaches this much of either end of a drive. So its bytes never look like a signature.
pub(super) const RESERVED_BYTES: u64 = 1 << 20;

/// One target's drives.
#[derive(Clone)]
pub(super) struct Set {
    pub(super) number: usize,
    pub(super) geometry: Geometry,
    pub(super) shard_bytes: u64,
    /// For each shard, its drive's place in the config.
    pub(super) drives: Vec<usize>,
}

/// Reads the labels, and labels the drives that are free. A refusal has written nothing.
/// `unit_bytes` is `None` if each drive is alone.
pub(super) fn assemble(
    devices: &[Device],
    unit_bytes: Option<u64>,
    claims: &[String],
) -> Result<Vec<Set>> {
    let read = |(drive, device)| Found::on(device).map_err(on_drive(drive));
    let found: Vec<_> = devices.iter().enumerate().map(read).collect::<Result<_>>()?;
    let labels = decide(&found, unit_bytes, claims)?;
    write_labels(devices, &found, &labels)?;
    Ok(group(&labels))
}

/// The targets that the drives make once they have `labels`.
pub(super) fn group(labels: &[Label]) -> Vec<Set> {
    let mut sets = BTreeMap::new();
    for (drive, &Label { number, shard, shards, unit, bytes, .. }) in labels.iter().enumerate() {
        let unit_bytes = if unit == 0 { bytes } else { unit };
        let geometry = Geometry { unit_bytes, shards: shards as u64, rotation: 0 };
        let set = Set { number, geometry, shard_bytes: bytes, drives: vec![0; shards] };
        sets.entry(number).or_insert(set).drives[shard] = drive;
    }
    sets.into_values().collect()
}

/// No label is ready before every drive has been seen to hold its own.
fn write_labels(devices: &[Device], found: &[Found], labels: &[Label]) -> Result<()> {
    let old = |drive: usize| match &found[drive].contents {
        Contents::Labelled(old) if old.id == labels[drive].id => Some(old),
        _ => None,
    };
    let forming = |drive: usize| Label { ready: false, ..labels[drive].clone() }.encode();
    let write =
        |device: &Device, bytes: &[u8]| device.write(0, bytes).and_then(|()| device.flush());
    let on_new = |work: &(dyn Fn(usize, &Device) -> Result<()> + Sync)| {
        for_each_drive(devices.len(), |drive| match old(drive) {
            None => work(drive, &devices[drive]),
            Some(_) => Ok(()),
        })
    };
    on_new(&|_, device| device.file().expect_writable())?;
    on_new(&|drive, device| {
        if found[drive].contents == Contents::Blank {
            return Ok(());
        }
        tracing::warn!("erasing the ends of {}, which was claimed", found[drive].path);
        device.zero(contents::tail(device)).and_then(|()| device.zero(0..RESERVED_BYTES))
    })?;
    on_new(&|drive, device| write(device, &forming(drive)))?;
    on_new(&|drive, device| {
        let head = device.read(0..RESERVED_BYTES)?;
        match (0..devices.len()).find(|&other| head.starts_with(&forming(other))) {
            Some(other) if other == drive => Ok(()),
            Some(other) => Err(Code::InvalidArgument.error(format!(
                "{} is another name of {}; list each drive once",
                found[drive].path, found[other].path
            ))),
            None => Err(Code::DeviceError.error(format!(
                "{} did not keep its label; check it, and that no other host uses it",
                found[drive].path
            ))),
        }
    })?;
    for_each_drive(devices.len(), |drive| {
        let (device, ready) = (&devices[drive], Label { ready: true, ..labels[drive].clone() });
        let is_settled = old(drive) == Some(&ready) || device.file().expect_writable().is_err();
        if is_settled { Ok(()) } else { write(device, &ready.encode()) }
    })
}

/// The label that each drive has, or is to get.
pub(super) fn decide(
    found: &[Found],
    unit_bytes: Option<u64>,
    claims: &[String],
) -> Result<Vec<Label>> {
    let is_claimed =
        |drive: &Found| claims.iter().any(|claim| claim.trim().eq_ignore_ascii_case(&drive.token));
    let is_in_use = |label: &Label| {
        let is_ready = |other: &Label| other.id == label.id && other.ready;
        found.iter().any(|one| matches!(&one.contents, Contents::Labelled(one) if is_ready(one)))
    };
    let mut foreign = Vec::new();
    let kept = found.iter().map(|drive| match &drive.contents {
        _ if is_claimed(drive) => None,
        Contents::Labelled(label) if is_in_use(label) => Some(label),
        Contents::Foreign(what) => {
            foreign.push((drive, format!("{} holds {what}", drive.path)));
            None
        }
        _ => None,
    });
    let kept: Vec<_> = kept.collect();
    if !foreign.is_empty() {
        let (drives, faults): (Vec<_>, Vec<_>) = foreign.into_iter().unzip();
        return Err(refusal(Code::AlreadyExists, &faults.join(", "), "list other drives", drives));
    }
    let labelled =
        || found.iter().zip(&kept).filter(|(_, label)| label.is_some()).map(|pair| pair.0);
    let Some(unit_bytes) = unit_bytes else { return alone(found, &kept) };
    let decided = striped(found, &kept, unit_bytes)?;
    decided.map_err(|(code, fault, remedy)| refusal(code, &fault, &remedy, labelled()))
}

/// A kind of error, its cause and its remedy, where labels disagree with each other or the config.
type Mismatch = (Code, String, String);

fn refusal<'a>(
    code: Code,
    fault: &str,
    remedy: &str,
    drives: impl IntoIterator<Item = &'a Found>,
) -> Error {
    let tokens: Vec<_> = drives.into_iter().map(|drive| drive.token.as_str()).collect();
    let tokens = tokens.join(", ");
    code.error(format!(
        "{fault}; {remedy}, or lose the data with `claim: [{tokens}]` in `provider`"
    ))
}

fn usable_bytes(drive: &Found) -> u64 {
    (drive.size / RESERVED_BYTES - 2) * RESERVED_BYTES
}

fn check(drive: &Found, label: &Label, shards: usize, unit: u64) -> Result<(), Mismatch> {
    let path = &drive.path;
    let (code, fault, remedy) = if label.shards != shards || label.shard >= shards {
        let (fault, remedy) = match label.shards {
            1 => ("a target by itself".into(), "set `striped: false`"),
            count => (format!("one of {count} striped drives"), "stripe over exactly those"),
        };
        (Code::InvalidArgument, format!("{path} is {fault}"), remedy.into())
    } else if label.unit != unit {
        let fault = format!("{path} has unit {}, but `stripe_unit` is {unit}", label.unit);
        (Code::InvalidArgument, fault, format!("set it to {}", label.unit))
    } else if label.bytes == 0 || label.bytes > usable_bytes(drive) {
        let fault = format!("{path} is too short for the {} bytes in its label", label.bytes);
        (Code::DataLoss, fault, "give it its size back".into())
    } else if !label.is_possible() {
        (
            Code::DataLoss,
            format!("{path} has a label that Tutti did not write"),
            "restore it".into(),
        )
    } else {
        return Ok(());
    };
    Err((code, fault, remedy))
}

fn striped(
    found: &[Found],
    kept: &[Option<&Label>],
    unit: u64,
) -> Result<Result<Vec<Label>, Mismatch>> {
    let shards = found.len();
    let Some((witness, first)) =
        found.iter().zip(kept).find_map(|(one, label)| Some((one, (*label)?)))
    else {
        let bytes = found.iter().map(usable_bytes).min().unwrap_or(0) / unit * unit;
        if bytes == 0 {
            return Err(
                Code::InvalidArgument.error("a drive is smaller than `stripe_unit`; lower it")
            );
        }
        let (id, number, numbers) = (new_id()?, 0, 1);
        let label = Label { id, number, numbers, shard: 0, shards, unit, bytes, ready: true };
        return Ok(Ok((0..shards).map(|shard| Label { shard, ..label.clone() }).collect()));
    };
    let mut holders = BTreeMap::new();
    let member = |(drive, label): (&'_ Found, &Option<&Label>)| {
        label.map_or(Ok(()), |label| check(drive, label, shards, unit))?;
        let fault = match label.filter(|label| (&label.id, label.bytes) == (&first.id, first.bytes))
        {
            None => format!("{} is not of the target that {} is of", drive.path, witness.path),
            Some(label) => match holders.insert(label.shard, drive.path.clone()) {
                None => return Ok(label.clone()),
                Some(twin) => format!("{} is a copy of {twin}", drive.path),
            },
        };
        Err((Code::DataLoss, fault, "list the target's own drives".into()))
    };
    Ok(check(witness, first, shards, unit)
        .and_then(|()| found.iter().zip(kept).map(member).collect()))
}

fn alone(found: &[Found], kept: &[Option<&Label>]) -> Result<Vec<Label>> {
    let mut holders = BTreeMap::new();
    for (drive, label) in found.iter().zip(kept).filter_map(|(one, label)| Some((one, (*label)?))) {
        check(drive, label, 1, 0)
            .map_err(|(code, fault, remedy)| refusal(code, &fault, &remedy, [drive]))?;
        if let Some(twin) = holders.insert(label.number, &drive.path) {
            let fault = format!("{twin} and {} are both target {}", drive.path, label.number);
            let remedy = format!("leave out {}", drive.path);
            return Err(refusal(Code::InvalidArgument, &fault, &remedy, [drive]));
        }
    }
    // The URI of a drive that is missing must not come to mean a blank one.
    let taken = kept.iter().flatten().map(|label| label.numbers).max().unwrap_or(0);
    let numbers = taken.checked_add(found.len() - holders.len()).ok_or_else(|| {
        Code::DataLoss
            .error("the labels leave no number for a new drive; list it in another backend")
    })?;
    let mut free = taken..numbers;
    let label = |(drive, label): (&Found, &Option<&Label>)| match label {
        Some(label) => Ok(Label { numbers, ..(*label).clone() }),
        None => {
            let (number, bytes) = (free.next().unwrap_or_default(), usable_bytes(drive));
            let id = new_id()?;
            Ok(Label { id, number, numbers, shard: 0, shards: 1, unit: 0, bytes, ready: true })
        }
    };
    found.iter().zip(kept).map(label).collect()
}

#[cfg(test)]
mod tests;
