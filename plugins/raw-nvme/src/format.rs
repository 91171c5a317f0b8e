//! Writes the planned labels to the drives, in an order that survives a crash.

use tutti_drives::stripe::Record;
use tutti_drives::{Device, for_each_drive};
use tutti_sdk::{Code, Result};

use crate::label::{Label, RESERVED_BYTES};
use crate::probe::{Contents, Probe, tail_range};

/// Each new drive first gets a label that is not `ready`. Only when all of those have been read back
/// is any label made `ready`, so a crash never leaves a target that is in use but lacks a drive.
pub(crate) fn write_labels(devices: &[Device], probes: &[Probe], labels: &[Label]) -> Result<()> {
    let existing = |drive: usize| probes[drive].label().filter(|old| old.id == labels[drive].id);
    let unready = |drive: usize| Label { ready: false, ..labels[drive].clone() }.encode();
    let write =
        |device: &Device, bytes: &[u8]| device.write(0, bytes).and_then(|()| device.file().flush());
    let for_each_new_drive = |work: &(dyn Fn(usize, &Device) -> Result<()> + Sync)| {
        for_each_drive(devices.len(), &|drive| match existing(drive) {
            None => work(drive, &devices[drive]),
            Some(_) => Ok(()),
        })
    };
    for_each_new_drive(&|_, device| device.file().expect_writable())?;
    for_each_new_drive(&|drive, device| {
        if probes[drive].contents == Contents::Blank {
            return Ok(());
        }
        tracing::warn!("erasing the ends of {}, which was claimed", probes[drive].path);
        device.zero(tail_range(device)).and_then(|()| device.zero(0..RESERVED_BYTES))
    })?;
    for_each_new_drive(&|drive, device| write(device, &unready(drive)))?;
    for_each_new_drive(&|drive, device| {
        let (head, path) = (device.read(0..RESERVED_BYTES)?, &probes[drive].path);
        match (0..devices.len()).find(|&other| head.starts_with(&unready(other))) {
            Some(other) if other == drive => Ok(()),
            Some(other) => Err(Code::InvalidArgument.error(format!(
                "{path} is another name of {}; list each drive once",
                probes[other].path
            ))),
            None => Err(Code::DeviceError.error(format!(
                "{path} did not keep its label; check it, and that no other host uses it"
            ))),
        }
    })?;
    for_each_drive(devices.len(), &|drive| {
        let (device, ready) = (&devices[drive], Label { ready: true, ..labels[drive].clone() });
        let keep = existing(drive) == Some(&ready) || device.file().expect_writable().is_err();
        if keep { Ok(()) } else { write(device, &ready.encode()) }
    })
}
