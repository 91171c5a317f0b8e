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

/// A resolver's view of the grant: the directory or device of each drive.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ResolverView {
    /// One per drive, in shard order.
    pub slices: Vec<ResolverSlice>,
}

/// One drive, as a resolver sees it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ResolverSlice {
    /// How the drive was granted.
    pub kind: SliceKind,
    /// The drive is absent. Only a contract that tolerates missing drives sees this.
    pub missing: bool,
    /// The directory that long names may reach.
    pub backing_mount_path: PathBuf,
    /// The directory where short names start.
    pub view_path: PathBuf,
    /// For a block device, where both paths name the device: the `provider.claim` tokens, with
    /// which the operator lets Tutti erase what a drive holds.
    #[serde(default)]
    pub claims: Vec<String>,
    /// Nothing on it may be opened for writing, made, renamed or removed.
    #[serde(default)]
    pub read_only: bool,
}

impl ResolverSlice {
    /// A drive that is the directory `path`.
    pub fn directory(path: PathBuf, missing: bool) -> Self {
        let (backing_mount_path, claims) = (path.clone(), Vec::new());
        let (kind, read_only) = (SliceKind::Directory, false);
        Self { kind, missing, backing_mount_path, view_path: path, claims, read_only }
    }
}

/// A datapath's view of the grant: how many queues each drive allows.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DataPathView {
    /// One per drive, in shard order.
    pub slices: Vec<DataPathSlice>,
}

/// One drive, as a datapath sees it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DataPathSlice {
    /// How the drive was granted.
    pub kind: SliceKind,
    /// The drive is absent. Only a contract that tolerates missing drives sees this.
    pub missing: bool,
    /// The most queues that may use it at once.
    pub granted_queues: u32,
    /// Its device, or the directory where short names start, for statistics.
    pub path: PathBuf,
}

impl DataPathSlice {
    /// The drive that a resolver sees as `slice`.
    pub fn of(slice: &ResolverSlice, granted_queues: u32) -> Self {
        let path = if slice.missing { &slice.backing_mount_path } else { &slice.view_path }.clone();
        Self { kind: slice.kind, missing: slice.missing, granted_queues, path }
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

/// The views are a format: plugins of other versions and other authors read them.
#[test]
fn the_views_keep_their_fields() {
    use serde_json::{json, to_value};
    let names = ResolverSlice::directory("/d".into(), false);
    let io = DataPathView { slices: vec![DataPathSlice::of(&names, 4)] };
    let slice = json!({"kind": "directory", "missing": false, "granted_queues": 4, "path": "/d"});
    assert_eq!(to_value(io).unwrap(), json!({"slices": [slice]}));
    let slice = json!({"kind": "directory", "missing": false, "backing_mount_path": "/d",
        "view_path": "/d", "claims": [], "read_only": false});
    assert_eq!(to_value(ResolverView { slices: vec![names] }).unwrap(), json!({"slices": [slice]}));
    assert_eq!(to_value([SliceKind::Pci, SliceKind::Block]).unwrap(), json!(["pci", "block"]));
}
