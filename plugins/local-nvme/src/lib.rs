//! The `ext4-local-nvme` backend: one file per object, on one drive. Start with `resolver.rs`. This
//! plugin also has the `nvme` resource (`resource/`), which grants drives to every drive backend.
//!
//! `file://a/b.bin` is relative to the drive's directory, and `file:///mnt/d0/a/b.bin` is an
//! absolute path inside it.

mod object;
mod resolver;
mod resource;

use tutti_drives::FileDataPath;
use tutti_sdk::config::Empty;
use tutti_sdk::{Contract, Plugin};

struct Ext4LocalNvme;

impl Contract for Ext4LocalNvme {
    const NAME: &'static str = "ext4-local-nvme";
    const RESOURCE: &'static str = "nvme";
    const RESOLVER: &'static str = "local-file";
    const SCHEME: &'static str = "file";
    const DATAPATH: &'static str = "local-nvme";
    type Config = Empty;
}

/// The plugin's factories and contract.
pub fn plugin() -> Plugin {
    Plugin::new("local-nvme", env!("CARGO_PKG_VERSION"))
        .resource::<resource::Nvme>()
        .resolver::<resolver::LocalResolver>()
        .datapath::<FileDataPath<object::LocalObject>>()
        .contract::<Ext4LocalNvme>()
}
