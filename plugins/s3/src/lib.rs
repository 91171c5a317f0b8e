//! The `s3` backend: objects in an S3-compatible store. `docs/reference/backends/s3.md` is its manual.
//!
//! `resolver.rs` and `datapath.rs` have the hooks. They call `read.rs`, `upload.rs` and `list.rs`,
//! which make every request through `client.rs`. The `object_store` crate signs and retries each
//! request, `transport.rs` sends it, and `watchdog.rs` bounds its time.
//!
//! A server's error can quote a request's credentials. So `fault.rs` writes every message about a
//! request, from little more than the reply's status and error code.
#![forbid(unsafe_code)]

mod client;
mod config;
mod datapath;
mod dns;
mod environment;
mod fault;
mod list;
mod name;
mod read;
mod resolver;
mod resource;
mod transport;
mod upload;
mod watchdog;

use tutti_sdk::config::Empty;
use tutti_sdk::{Contract, Plugin};

struct S3;

impl Contract for S3 {
    const NAME: &'static str = "s3";
    const RESOURCE: &'static str = "s3";
    const RESOLVER: &'static str = "s3";
    const SCHEME: &'static str = "s3";
    const DATAPATH: &'static str = "s3";
    type Config = Empty;
}

/// The plugin's factories and contract.
pub fn plugin() -> Plugin {
    Plugin::new("s3", env!("CARGO_PKG_VERSION"))
        .resource::<resource::S3Resource>()
        .resolver::<resolver::S3Resolver>()
        .datapath::<datapath::S3DataPath>()
        .contract::<S3>()
}
