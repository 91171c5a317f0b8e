//! Storage backends for the Tutti runtime, in safe Rust, behind a stable ABI.
//!
//! A backend is three components, which a [`Contract`] ties together:
//!
//! | Component | Owns | Made by |
//! |---|---|---|
//! | [`Resource`] | What is granted: memory, drives, a lease | [`ResourceFactory`] |
//! | [`Resolver`] | Names: resolve, create, list, rename, remove | [`ResolverFactory`] |
//! | [`DataPath`] | Bytes: the [`Target`]s it opens and the [`Queue`]s that serve them | [`DataPathFactory`] |
//!
//! They meet only through [`Parcel`]s, so they may come from different plugins. List the
//! factories and contracts in a [`Plugin`], pass it to [`export_plugin!`], and build the crate as a
//! `cdylib` named `tutti_plugin_<name>`.
//!
//! # Rules for every hook
//!
//! - **Threads.** Each hook says which threads call it and whether it may block.
//! - **Panics** never cross the boundary, not even from `Drop`: the call fails with
//!   [`Code::Internal`]. This needs the default `panic = "unwind"`.
//! - **Logs.** [`tracing`] events reach the host's subscriber.
//! - **Statics** exist once per `.so`, not once per process. A plugin is never unloaded.
//! - **Teardown.** The host finishes all I/O, then drops queues, targets, resolvers, datapaths and
//!   resources, in that order. A forked child calls and drops nothing of its parent's.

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
mod revoker;

pub use buffer::{Buffer, Destination, Region, Source};
pub use capability::Capability;
pub use contract::{BackendContext, Contract};
pub use datapath::{DataPath, DataPathFactory, Diagnostics, DriveCounts, Limits, Target};
pub use device::{DeviceBatch, DeviceRequest, Enqueued, Mapping};
pub use error::{Code, Error, Result};
pub use maintenance::{DriveHealth, Findings, Health, Maintenance, Progress};
pub use parcel::{Parcel, ParcelType};
pub use plugin::Plugin;
pub use queue::{Queue, Wait};
pub use request::{Direction, Request};
pub use resolver::{Entry, Resolved, Resolver, ResolverFactory, file_footprint};
pub use resource::{Consumer, Resource, ResourceContext, ResourceFactory};
pub use revoker::Revoker;
pub use tracing;

/// The version of this SDK. A host loads plugins built with any SDK of the same major version.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
