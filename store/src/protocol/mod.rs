//! How processes share a store.
//!
//! The process with the store's lock is its *owner*, and keeps the index and the journals. The others
//! ask it where values are or may go, and move the bytes themselves. A `session` answers one
//! caller's requests, which come through a Unix socket or, in the owner itself, by a plain call.
//!
//! A reader checks each value's key and checksums, so a wrong answer costs a miss and no more.
//!
//! Start at `message.rs`, which lists the requests.

pub(crate) mod client;
pub(crate) mod lookups;
pub(crate) mod message;
pub(crate) mod server;
mod session;
pub(crate) mod socket;
