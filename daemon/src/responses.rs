//! Builds the protocol's messages about drives and grants.

use std::path::Path;

use tutti_daemon_protocol::wire::{
    AllowedGpu, ConnectResponse, DeviceInfo, DriveKind, NvmeResource, NvmeSlice,
};

use crate::config::Source;
use crate::drives::BLOCK_BYTES_DEFAULT;
use crate::manager::LeaseManager;

/// The kernel runs every controller with pages of this size.
const CONTROLLER_PAGE_BYTES: u32 = 4096;

pub(crate) fn path_string(path: &Path) -> String {
    path.to_string_lossy().into()
}

/// The fields that do not change while the daemon runs.
fn static_fields(manager: &LeaseManager, device_id: i32) -> NvmeResource {
    let (config, drive) = (&manager.config, &manager.config.drives[&device_id]);
    let mut out = NvmeResource {
        device_id,
        backing_mount_path: path_string(&drive.backing),
        controller_queue_capacity: drive.queue_capacity,
        allowed_accel_ids: drive.allowed.clone(),
        heartbeat_interval_sec: config.heartbeat_interval_sec,
        lease_timeout_sec: config.timeout_sec,
        ..NvmeResource::default()
    };
    match &drive.source {
        Source::Directory { .. } => {
            out.set_kind(DriveKind::Directory);
            out.logical_block_size = BLOCK_BYTES_DEFAULT;
        }
        Source::Pci { address, namespace_id, .. } => {
            (out.pci_bdf, out.namespace_id) = (address.clone(), *namespace_id);
        }
    }
    if let Some(found) = manager.drives.namespace(device_id) {
        out.chrdev_minor = rustix::fs::minor(found.controller.number) as i32;
        out.chrdev_path = path_string(&found.controller.path);
        out.block_path = path_string(&found.block.path);
        out.page_size = CONTROLLER_PAGE_BYTES;
        out.logical_block_size = found.block_bytes;
        out.queue_depth = found.queue_depth;
        out.bar0_size = found.bar0_bytes;
        out.max_data_size = found.transfer_bytes_max;
        out.kernel_io_qps = found.kernel_queues;
    }
    out.logical_block_size_log = out.logical_block_size.checked_ilog2().unwrap_or(0);
    // Clients may compute the capacity as `max_user_qid - kernel_io_qps`.
    out.max_user_qid = out.kernel_io_qps.saturating_add(drive.queue_capacity);
    out
}

pub(crate) fn resource(manager: &LeaseManager, device_id: i32) -> NvmeResource {
    let (drive, budget) = (static_fields(manager, device_id), manager.budget(device_id));
    let views = drive.allowed_accel_ids.iter().map(|&accel| manager.drives.view(device_id, accel));
    let faults: Vec<_> = views.filter_map(Result::err).collect();
    let available = faults.len() < drive.allowed_accel_ids.len() && budget.free() > 0;
    let full = (budget.free() == 0).then(|| "every queue is leased".into());
    NvmeResource {
        reserved_queues: budget.reserved,
        available_queues: budget.free(),
        available,
        diagnostic: faults.into_iter().next().or(full).unwrap_or_default(),
        ..drive
    }
}

pub(crate) fn slice(
    manager: &LeaseManager,
    accel_id: i32,
    queues: u32,
    (device_id, missing): (i32, Option<String>),
) -> NvmeSlice {
    let drive = static_fields(manager, device_id);
    let link = manager.drives.link(device_id, accel_id).filter(|_| missing.is_none());
    NvmeSlice {
        device_id,
        accel_id,
        pci_bdf: drive.pci_bdf,
        chrdev_minor: drive.chrdev_minor,
        chrdev_path: drive.chrdev_path,
        block_path: drive.block_path,
        backing_mount_path: drive.backing_mount_path,
        view_path: link.map(path_string).unwrap_or_default(),
        namespace_id: drive.namespace_id,
        page_size: drive.page_size,
        logical_block_size: drive.logical_block_size,
        logical_block_size_log: drive.logical_block_size_log,
        queue_depth: drive.queue_depth,
        dstrd: drive.dstrd,
        bar0_size: drive.bar0_size,
        max_data_size: drive.max_data_size,
        controller_queue_capacity: drive.controller_queue_capacity,
        granted_queues: if missing.is_some() { 0 } else { queues },
        max_queues_per_group: drive.max_queues_per_group,
        allowed_accel_ids: drive.allowed_accel_ids,
        heartbeat_interval_sec: drive.heartbeat_interval_sec,
        lease_timeout_sec: drive.lease_timeout_sec,
        kind: drive.kind,
        missing_reason: missing.unwrap_or_default(),
    }
}

pub(crate) fn legacy_device(manager: &LeaseManager, device_id: i32) -> DeviceInfo {
    let drive = static_fields(manager, device_id);
    let gpu = |&cuda_device: &i32| AllowedGpu {
        cuda_device,
        mount_path: manager
            .drives
            .view(device_id, cuda_device)
            .map(path_string)
            .unwrap_or_default(),
    };
    DeviceInfo {
        device_id,
        pci_addr: drive.pci_bdf,
        snvme_dev_path: drive.chrdev_path,
        namespace_id: drive.namespace_id,
        page_size: drive.page_size,
        blk_size: drive.logical_block_size,
        blk_size_log: drive.logical_block_size_log,
        queue_depth: drive.queue_depth,
        dstrd: drive.dstrd,
        bar0_size: drive.bar0_size,
        max_user_qid: drive.max_user_qid,
        max_queues_per_group: drive.max_queues_per_group,
        allowed_gpus: drive.allowed_accel_ids.iter().map(gpu).collect(),
    }
}

pub(crate) fn legacy_grant(allocation_id: String, slice: NvmeSlice) -> ConnectResponse {
    ConnectResponse {
        allocation_id,
        pci_addr: slice.pci_bdf,
        snvme_dev_path: slice.chrdev_path,
        bar0_size: slice.bar0_size,
        granted_queues: slice.granted_queues as i32,
        namespace_id: slice.namespace_id,
        page_size: slice.page_size,
        blk_size: slice.logical_block_size,
        blk_size_log: slice.logical_block_size_log,
        queue_depth: slice.queue_depth,
        dstrd: slice.dstrd,
        max_data_size: slice.max_data_size,
        heartbeat_interval_sec: slice.heartbeat_interval_sec,
        lease_timeout_sec: slice.lease_timeout_sec,
        mount_path: slice.view_path,
        error_message: String::new(),
    }
}
