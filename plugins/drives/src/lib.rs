//! File I/O that Tutti's drive plugins share.
//!
//! | A plugin's | Is built from |
//! |---|---|
//! | Resolver | A [`Directory`] per drive, which turns names into [`DrivePath`]s, and one [`Files`] |
//! | Target | A [`Layout`] over [`File`]s |
//! | DataPath | A [`FileDataPath`] of its layout, or an [`Io`] made from a [`DataPathConfig`] |
//!
//! Its Rust API is internal to Tutti, and may change in any release.

mod batcher;
mod config;
mod cufile;
mod datapath;
mod directory;
mod engine;
mod file;
mod io;
mod layout;
mod lock_table;
mod monitor;
mod pages;
mod parallel;
mod passthrough;
mod queue;
pub mod stripe;
mod sys;
mod view;

pub use batcher::{Batcher, Block};
pub use config::DataPathConfig;
pub use cufile::probe_cufile;
pub use datapath::FileDataPath;
pub use directory::{Directory, DrivePath, NameLock, create_directories};
pub use file::{Caching, Device, EdgeLock, File, Files, OpeningSize};
pub use io::Io;
pub use layout::{Extent, Layout};
pub use lock_table::{LockMode, LockTable};
pub use pages::Pages;
pub use parallel::{for_each_drive, on_drive};
pub use passthrough::probe_passthrough;
pub use view::{DataPathSlice, DataPathView, ResolverSlice, ResolverView, SliceKind};

/// The most drives that one resource may have.
pub const DRIVES_MAX: u32 = 256;
