//! The `memfs` backend: objects in host memory, which last as long as their runtime. It is the
//! smallest backend, so read it first: `resource.rs`, `resolver.rs`, `datapath.rs`, then `object.rs`.
//!
//! `memfs://name` is a named object. `memfs://4096`, all digits, is a new zeroed object of that
//! many bytes at each open. Together they may not exceed the resource's `capacity_bytes`.

mod datapath;
mod object;
mod pages;
mod resolver;
mod resource;

use tutti_sdk::config::Empty;
use tutti_sdk::{Contract, Plugin};

struct Memfs;

impl Contract for Memfs {
    const NAME: &'static str = "memfs";
    const RESOURCE: &'static str = "memory";
    const RESOLVER: &'static str = "memfs";
    const SCHEME: &'static str = "memfs";
    const DATAPATH: &'static str = "memfs";
    type Config = Empty;
}

/// The plugin's factories and contract.
pub fn plugin() -> Plugin {
    Plugin::new("memfs", env!("CARGO_PKG_VERSION"))
        .resource::<resource::Memory>()
        .resolver::<resolver::MemfsResolver>()
        .datapath::<datapath::MemfsDataPath>()
        .contract::<Memfs>()
}
