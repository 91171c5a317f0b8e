//! The backend as the host sees it.

mod config;
mod datapath;
mod drive_locks;
mod files;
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
