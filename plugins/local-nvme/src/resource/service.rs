//! The `nvme-service` provider: drives on lease from `tutti daemon`.

use tutti_daemon_protocol::wire::{
    AcquireNvmeSlicesRequest, DriveKind, NvmeSelectionMode, NvmeSlice,
};
use tutti_daemon_protocol::{Client, Endpoint, Lease};
use tutti_drives::{DataPathSlice, ResolverSlice, SliceKind};
use tutti_sdk::{ResourceContext, Result};

use super::config::{Config, Selection};

pub(super) fn acquire(config: &Config, context: &ResourceContext) -> Result<Lease> {
    let endpoint: Endpoint = config.provider.endpoint.as_deref().unwrap_or_default().parse()?;
    let asked = config.allocation.as_ref();
    let selection = match asked.and_then(|asked| asked.selection) {
        None | Some(Selection::Allowed) => NvmeSelectionMode::NvmeSelectionAllowed,
        Some(Selection::Explicit) => NvmeSelectionMode::NvmeSelectionExplicit,
        Some(Selection::Striped) => NvmeSelectionMode::NvmeSelectionStriped,
    };
    let request = AcquireNvmeSlicesRequest {
        accel_id: context.accel_id,
        selection: selection.into(),
        device_ids: asked.and_then(|asked| asked.device_ids.clone()).unwrap_or_default(),
        queues_per_controller: config.queues(),
        allow_missing: context.allow_missing,
        ..AcquireNvmeSlicesRequest::default()
    };
    let revoker = context.revoker.clone();
    Client::new(&endpoint)?.lease(request, move |cause| {
        tracing::warn!("{}", cause.message());
        revoker.revoke(cause);
    })
}

/// One leased drive as the resolver and the datapath see it. A missing drive has an empty view path,
/// so nothing can be written to its bare mount point.
pub(super) fn views(slice: &NvmeSlice) -> (ResolverSlice, DataPathSlice) {
    let missing = !slice.missing_reason.is_empty();
    if missing {
        tracing::warn!("starting without device {}: {}", slice.device_id, slice.missing_reason);
    }
    let mut names = ResolverSlice::directory(slice.backing_mount_path.clone().into(), missing);
    names.view_path = slice.view_path.clone().into();
    if slice.kind() == DriveKind::Pci {
        names.kind = SliceKind::Pci;
    }
    let queues = DataPathSlice::of(&names, slice.granted_queues);
    (names, queues)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slice_keeps_its_kind_and_a_missing_one_has_no_view() {
        let drive = NvmeSlice { backing_mount_path: "/m".into(), ..NvmeSlice::default() };
        let (names, queues) = views(&NvmeSlice { missing_reason: "gone".into(), ..drive.clone() });
        assert!(names.missing && queues.missing && names.view_path.as_os_str().is_empty());
        assert_eq!((names.kind, queues.kind), (SliceKind::Pci, SliceKind::Pci));

        let kind = DriveKind::Directory.into();
        let slice = NvmeSlice { kind, view_path: "/v".into(), granted_queues: 3, ..drive };
        let (names, queues) = views(&slice);
        assert_eq!((names.backing_mount_path, names.view_path), ("/m".into(), "/v".into()));
        assert_eq!((queues.kind, queues.granted_queues), (SliceKind::Directory, 3));
    }
}
