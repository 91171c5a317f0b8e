//! A batch's layers on a backend.
//!
//! `layout` says where each label is, and `checksum` how pages are checked. An `area` holds one
//! batch's layers and records which are whole. `storage` finds room for areas on the backend, which
//! may be a `raw` drive.

mod area;
mod checksum;
mod layout;
mod raw;
mod storage;

pub(crate) use area::Area;
pub(crate) use layout::Layout;
pub(crate) use storage::Storage;
