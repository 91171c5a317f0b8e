//! Connects the backend to the host. `resolver.rs` serves names and `queue.rs` serves reads and
//! writes. `directories.rs` implements the storage traits on real drives.

mod config;
mod datapath;
mod directories;
mod drive_locks;
mod queue;
mod resolver;

use tutti_sdk::Plugin;

/// The plugin's factories and contract.
pub fn plugin() -> Plugin {
    Plugin::new("erasure", env!("CARGO_PKG_VERSION"))
        .resolver::<resolver::ErasureFiles>()
        .datapath::<datapath::ErasureNvme>()
        .contract::<config::ErasureContract>()
}
