//! File I/O that Tutti's drive plugins share.
//!
//! | A plugin's | Is built from |
//! |---|---|
//! | Resolver | A [`Directory`] per drive, which turns names into [`DrivePath`]s, and one [`FileTable`] |
//! | Target | A [`Layout`] over [`File`]s |
//! | DataPath | A [`FileDataPath`] of its layout, or a [`QueueFactory`] made from a [`DataPathConfig`] |
//!
//! To follow a read or a write, start at `queue/mod.rs`. The layers, from the top, are `datapath`,
//! `queue`, `file`, `passthrough`, `engine` and `sys`, and none uses a layer above it.
//!
//! Its Rust API is internal to Tutti, and may change in any release.

mod blocking;
mod config;
mod cufile;
mod datapath;
mod descriptor_cache;
mod directory;
mod drive_path;
mod engine;
mod file;
mod layout;
mod lock;
mod pages;
mod parallel;
mod passthrough;
mod queue;
mod stats;
pub mod stripe;
mod sys;
mod view;

pub use blocking::{BlockTransfer, BlockingQueue};
pub use config::DataPathConfig;
pub use cufile::probe_cufile;
pub use datapath::{FileDataPath, QueueFactory};
pub use directory::Directory;
pub use drive_path::{DrivePath, if_found, root::Root, root::create_directories};
pub use file::{File, device::Device, handle::EdgeLock, open::Caching, table::FileTable};
pub use layout::{Extent, Layout, OpeningSize};
pub use lock::{LockMode, LockTable, NameLock};
pub use pages::Pages;
pub use parallel::{for_each_drive, on_drive};
pub use passthrough::volume::probe_passthrough;
pub use view::{DataPathSlice, DataPathView, ResolverSlice, ResolverView, SliceKind};

/// The most drives that one resource may have.
pub const DRIVES_MAX: u32 = 256;
