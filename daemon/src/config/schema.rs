//! The keys of the YAML file, canonical and legacy. An empty value means the default.

use serde::{Deserialize, Deserializer};

#[derive(Deserialize)]
pub(super) struct Root {
    pub(super) grpc: Option<Grpc>,
    pub(super) accelerators: Option<Vec<Accelerator>>,
    pub(super) gpus: Option<Vec<Gpu>>,
    pub(super) nvmes: Vec<Nvme>,
    pub(super) queue_pool: Option<QueuePool>,
    pub(super) lease: Option<LeaseSection>,
    pub(super) unmount_retry: Option<UnmountRetry>,
}

#[derive(Default, Deserialize)]
pub(super) struct Grpc {
    pub(super) endpoint: Option<String>,
    pub(super) allow_remote: Option<bool>,
}

#[derive(Deserialize)]
pub(super) struct Accelerator {
    pub(super) accel_id: i32,
    pub(super) view_root: String,
}

#[derive(Deserialize)]
pub(super) struct Gpu {
    pub(super) id: i32,
    pub(super) mount_path: String,
}

#[derive(Deserialize)]
pub(super) struct Nvme {
    pub(super) device_id: Option<i32>,
    #[serde(default, deserialize_with = "not_blank")]
    pub(super) pci_addr: Option<String>,
    pub(super) backing_mount_path: Option<String>,
    pub(super) mount_path: Option<String>,
    pub(super) namespace_id: Option<u32>,
    pub(super) kernel_ioq_cap: Option<u32>,
    pub(super) allowed_accel_ids: Option<Vec<i32>>,
    pub(super) allowed_gpus: Option<Vec<i32>>,
    pub(super) auto_mount: Option<bool>,
    pub(super) queue_capacity: Option<u32>,
    pub(super) create: Option<bool>,
}

/// Refuses a blank `pci_addr`, which would otherwise make the drive a directory on the root disk.
fn not_blank<'de, D: Deserializer<'de>>(node: D) -> Result<Option<String>, D::Error> {
    String::deserialize(node).map(Some)
}

#[derive(Default, Deserialize)]
pub(super) struct QueuePool {
    pub(super) default_per_client: Option<u32>,
    pub(super) max_per_client: Option<u32>,
}

#[derive(Default, Deserialize)]
pub(super) struct LeaseSection {
    pub(super) heartbeat_interval_sec: Option<u32>,
    pub(super) timeout_sec: Option<u32>,
    pub(super) state_file: Option<String>,
}

#[derive(Default, Deserialize)]
pub(super) struct UnmountRetry {
    pub(super) interval_ms: Option<u32>,
    pub(super) max: Option<u32>,
}

/// The keys whose canonical and legacy names differ.
pub(super) struct KeyNames {
    pub(super) list: &'static str,
    pub(super) id: &'static str,
    pub(super) view_root: &'static str,
    pub(super) backing: &'static str,
    pub(super) allowed: &'static str,
}

pub(super) const CANONICAL: KeyNames = KeyNames {
    list: "accelerators",
    id: "accel_id",
    view_root: "view_root",
    backing: "backing_mount_path",
    allowed: "allowed_accel_ids",
};

pub(super) const LEGACY: KeyNames = KeyNames {
    list: "gpus",
    id: "id",
    view_root: "mount_path",
    backing: "mount_path",
    allowed: "allowed_gpus",
};
