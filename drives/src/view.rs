//! What the `nvme` resource shows to resolvers and datapaths, in any plugin.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use tutti_sdk::ParcelType;

/// How a drive was granted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum SliceKind {
    /// A directory on any filesystem.
    Directory,
    /// An NVMe namespace with a mounted filesystem.
    Pci,
    /// A block device with no filesystem.
    Block,
}

/// A resolver's view of the grant: where names live.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ResolverView {
    /// One per drive, in shard order.
    pub slices: Vec<ResolverSlice>,
}

/// One drive, as a resolver sees it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ResolverSlice {
    /// How it was granted.
    pub kind: SliceKind,
    /// The drive is absent, which only a contract that tolerates it ever sees.
    pub missing: bool,
    /// The directory that long names may reach.
    pub backing_mount_path: PathBuf,
    /// The directory where short names start.
    pub view_path: PathBuf,
    /// For a block device, whose paths are both its own: the operator's claims on what it may hold.
    #[serde(default)]
    pub claims: Vec<String>,
}

impl ResolverSlice {
    /// A drive that is the directory `path`.
    pub fn directory(path: PathBuf, missing: bool) -> Self {
        let (backing_mount_path, claims) = (path.clone(), Vec::new());
        Self { kind: SliceKind::Directory, missing, backing_mount_path, view_path: path, claims }
    }
}

/// A datapath's view of the grant: how hard each drive may be driven.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DataPathView {
    /// One per drive, in shard order.
    pub slices: Vec<DataPathSlice>,
}

/// One drive, as a datapath sees it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DataPathSlice {
    /// How it was granted.
    pub kind: SliceKind,
    /// The drive is absent, which only a contract that tolerates it ever sees.
    pub missing: bool,
    /// The most queues that may use it at once.
    pub granted_queues: u32,
    /// Its directory or device, for statistics.
    pub path: PathBuf,
}

impl DataPathSlice {
    /// The drive that a resolver sees as `names`.
    pub fn of(names: &ResolverSlice, granted_queues: u32) -> Self {
        let path = names.backing_mount_path.clone();
        Self { kind: names.kind, missing: names.missing, granted_queues, path }
    }
}

impl ParcelType for ResolverView {
    const TYPE_ID: &'static str = "nvme-resolver-view";
    const VERSION: u32 = 1;
}

impl ParcelType for DataPathView {
    const TYPE_ID: &'static str = "nvme-datapath-view";
    const VERSION: u32 = 1;
}
