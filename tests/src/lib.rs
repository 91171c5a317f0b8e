//! What the test programs in `tests/` share.

mod stores;

pub use stores::{Store, local, memfs, spec, striped};
