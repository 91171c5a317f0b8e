//! The binary interface between hosts and plugins. Only the host crate may use this module; it is
//! not part of the SDK's Rust API.
//!
//! `interface` is the frozen layout. Within one major version it changes only by appending: a
//! trait method with a default body, or a root-module field marked `missing_field(option)`. Cold
//! calls exchange the JSON in [`message`], which grows by fields that have defaults.

mod adapter;
pub(crate) mod catalog;
mod export;
mod guard;
mod interface;
mod log;
pub mod message;
mod private;
mod queue;

pub use abi_stable::library::{LibHeader, RootModuleResult};
pub use export::{Builtin, ENTRY_SYMBOL, construct, header, instantiate, root_module};
pub(crate) use guard::guard;
pub use interface::*;
pub use inventory;
pub(crate) use private::PrivateValue;

pub use crate::buffer::copy_shared;
