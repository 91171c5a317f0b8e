//! Checks a lease request before it is sent, and the daemon's grant before it is used.

use tutti_sdk::Code;

use crate::wire::{
    AcceleratorInfo, AcquireNvmeSlicesRequest as Request, AcquireNvmeSlicesResponse, DriveKind,
    NvmeResource, NvmeSelectionMode, NvmeSlice,
};

/// Compares a request with the daemon's lists, for errors that no retry can cure. Whether a drive
/// is up and has free queues can change, so that is left to the daemon.
pub(crate) fn request(
    request: &Request,
    accelerators: &[AcceleratorInfo],
    drives: &[NvmeResource],
) -> Result<(), (Code, String)> {
    if accelerators.is_empty() || drives.is_empty() {
        return Err((Code::NotReady, "lists no accelerators or no drives; check its log".into()));
    }
    let accel_id = request.accel_id;
    let Some(ours) = accelerators.iter().find(|known| known.accel_id == accel_id) else {
        let known: Vec<_> = accelerators.iter().map(|known| known.accel_id).collect();
        let host = if accel_id == -1 { " (the HOST profile)" } else { "" };
        let remedy = format!("use one of {known:?}, or add it to the daemon's `accelerators`");
        return Err((Code::NotFound, format!("has no accelerator {accel_id}{host}; {remedy}")));
    };
    if ours.view_root.is_empty() {
        let text = format!("has no `view_root` for accelerator {accel_id}; fix its config");
        return Err((Code::InvalidArgument, text));
    }
    for &id in &request.device_ids {
        let Some(drive) = drives.iter().find(|drive| drive.device_id == id) else {
            let known: Vec<_> = drives.iter().map(|drive| drive.device_id).collect();
            return Err((Code::NotFound, format!("has no device {id}; use one of {known:?}")));
        };
        if !drive.allowed_accel_ids.contains(&accel_id) {
            let text = format!(
                "does not allow accelerator {accel_id} on device {id}; use another device, or \
                 add it to that device's `allowed_accel_ids`"
            );
            return Err((Code::InvalidArgument, text));
        }
    }
    Ok(())
}

pub(crate) fn grant(request: &Request, grant: &AcquireNvmeSlicesResponse) -> Result<(), String> {
    if grant.allocation_id.is_empty() {
        return Err("it has no allocation id".into());
    }
    let granted: Vec<_> = grant.slices.iter().map(|slice| slice.device_id).collect();
    if request.selection() == NvmeSelectionMode::NvmeSelectionAllowed {
        if granted.len() != 1 {
            return Err(format!("it has {} slices, not one", granted.len()));
        }
    } else if granted != request.device_ids {
        return Err(format!("it has devices {granted:?}, not {:?}", request.device_ids));
    }
    for slice in &grant.slices {
        check_slice(request, slice)
            .map_err(|fault| format!("device {} {fault}", slice.device_id))?;
    }
    let present = || grant.slices.iter().filter(|slice| slice.missing_reason.is_empty());
    if present().next().is_none() {
        return Err("it has no drive that is present".into());
    }
    let namespaces = present().filter(|slice| slice.kind() == DriveKind::Pci);
    let sizes: Vec<_> = namespaces.map(|slice| slice.logical_block_size).collect();
    if sizes.iter().any(|&size| size != sizes[0]) {
        return Err(format!("it mixes the block sizes {sizes:?}"));
    }
    Ok(())
}

fn check_slice(request: &Request, slice: &NvmeSlice) -> Result<(), String> {
    if slice.device_id < 0 {
        return Err("has a negative id".into());
    }
    if slice.accel_id != request.accel_id || !slice.allowed_accel_ids.contains(&request.accel_id) {
        return Err(format!("is not for accelerator {}", request.accel_id));
    }
    let Ok(kind) = DriveKind::try_from(slice.kind) else {
        return Err(format!("is of kind {}, which this client does not know", slice.kind));
    };
    if !slice.missing_reason.is_empty() {
        return if request.allow_missing { Ok(()) } else { Err("is missing".into()) };
    }
    let pci = kind == DriveKind::Pci;
    let lacks = [
        ("backing_mount_path", slice.backing_mount_path.is_empty()),
        ("view_path", slice.view_path.is_empty()),
        ("logical_block_size", slice.logical_block_size == 0),
        ("granted_queues", slice.granted_queues == 0),
        ("pci_bdf", pci && slice.pci_bdf.is_empty()),
        ("chrdev_path", pci && slice.chrdev_path.is_empty()),
        ("block_path", pci && slice.block_path.is_empty()),
        ("namespace_id", pci && slice.namespace_id == 0),
        ("bar0_size", pci && slice.bar0_size == 0),
        ("max_data_size", pci && slice.max_data_size == 0),
    ];
    if let Some((field, _)) = lacks.iter().find(|(_, lacking)| *lacking) {
        return Err(format!("has no `{field}`"));
    }
    match u32::try_from(request.queues_per_controller) {
        Ok(asked @ 1..) if slice.granted_queues > asked => {
            Err(format!("has {} queues where {asked} were asked for", slice.granted_queues))
        }
        _ => Ok(()),
    }
}
