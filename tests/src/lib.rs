//! What the test programs in `tests/` share.

pub mod scripted;
mod stores;

pub use stores::{Standard, Store, erasure, local, memfs, spec, striped};
