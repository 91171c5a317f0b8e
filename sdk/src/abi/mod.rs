//! The binary interface between the host and plugins. Only the host crate may use this module; it
//! is not part of the SDK's Rust API.
//!
//! Read `interface` first: it has every type that crosses the boundary. Within one major version it
//! may only gain trait methods that have a default body, and root-module fields marked
//! `missing_field(option)`. Calls that are off the I/O path exchange the JSON in [`message`], which
//! may only gain fields that have defaults. `adapter` connects all this to the safe traits.

pub(crate) mod adapter;
mod export;
pub(crate) mod interface;
mod log;
pub mod message;
pub(crate) mod panic;
pub(crate) mod private;

pub use abi_stable::library::{LibHeader, RootModuleResult};
pub use adapter::with_raw_source;
pub use export::{Builtin, ENTRY_SYMBOL, construct, header, instantiate, root_module};
pub use interface::*;
pub use inventory;

pub use crate::buffer::copy_shared;
