//! Write a storage backend for the Tutti runtime, in safe Rust, behind a stable ABI.
//!
//! # Adding a backend
//!
//! Copy `examples/mirror`, which is a whole backend in one file, with a config that runs it. The
//! *host* (the `tutti` crate) loads a backend from a `.so` file, so Tutti itself needs no change.
//!
//! 1. Acquire the drives or memory: implement [`Resource`] and [`ResourceFactory`].
//! 2. Find and create objects by name: implement [`Resolver`] and [`ResolverFactory`].
//! 3. Read and write them: implement [`Target`], [`DataPath`] and [`DataPathFactory`]. To keep many
//!    requests in flight on one thread, also implement [`Queue`].
//! 4. Declare that these three components work together: implement [`Contract`].
//! 5. List them all in a [`Plugin`], pass it to [`export_plugin!`], and build the crate as a
//!    `cdylib` named `tutti_plugin_<name>`.
//! 6. Put its directory in your config's `plugins.dirs`, and test it with `tutti conformance`.
//!
//! Components hand values to each other only in [`Parcel`]s, so a backend can reuse a component of
//! another plugin. The trait methods that the host calls are named *hooks*.
//!
//! # Rules for every hook
//!
//! - **Threads.** Each hook says which threads call it and whether it may block.
//! - **Panics** never cross the boundary, not even from `Drop`: the call fails with
//!   [`Code::Internal`]. This needs the default `panic = "unwind"`.
//! - **Logs.** [`tracing`] events reach the host's subscriber.
//! - **Statics** exist once per `.so`, not once per process. A plugin is never unloaded.
//! - **Teardown.** The host finishes all I/O, then drops queues, targets, resolvers, datapaths and
//!   resources, in that order. A forked child never calls or drops its parent's components.

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("Tutti runs on 64-bit Linux only");

#[doc(hidden)]
pub mod abi;
mod buffer;
mod capability;
pub mod config;
mod contract;
mod datapath;
mod device;
mod error;
mod maintenance;
mod parcel;
mod plugin;
mod queue;
mod request;
mod resolver;
mod resource;

pub use buffer::{Buffer, Destination, Direction, Region, Source};
pub use capability::{Capability, Limits, file_footprint};
pub use contract::{BackendContext, Contract};
pub use datapath::{DataPath, DataPathFactory, Diagnostics, DriveCounts, Target};
pub use device::{DeviceBatch, DeviceRequest, Enqueued, Mapping};
pub use error::{Code, Error, Result};
pub use maintenance::{DriveHealth, Findings, Health, Maintenance, Progress};
pub use parcel::{Parcel, ParcelType};
pub use plugin::Plugin;
pub use queue::{Queue, Wait};
pub use request::Request;
pub use resolver::{Entry, ObjectSource, Resolved, Resolver, ResolverFactory};
pub use resource::{Consumer, Resource, ResourceContext, ResourceFactory, Revoker};
pub use tracing;

/// The version of this SDK. A host loads plugins built with any SDK of the same major version.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
