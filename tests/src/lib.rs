//! What the test programs in `tests/` share.

pub mod scripted;
mod stores;

pub use stores::{Standard, Store, erasure, local, memfs, spec, striped};

/// The code of a failure, or `None` for a success.
pub fn code<T>(result: tutti::Result<T>) -> Option<tutti::Code> {
    result.err().map(|error| error.code())
}
