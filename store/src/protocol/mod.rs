//! How processes share a store.
//!
//! The process with the store's lock is its *owner*, and keeps the index and the journals. The others
//! ask it where values are or may go, and move the bytes themselves. A [`Session`] answers one
//! caller's requests, which come through a Unix socket or, in the owner itself, by a plain call.
//!
//! A reader checks each value's key and checksums, so a wrong answer costs a miss and no more.

mod link;
mod message;
mod server;
mod session;
mod socket;

pub(crate) use link::{Channel, Link};
pub(crate) use message::{Counts, Keys, Located, Location, Reply, Request, Reserved, Welcome};
pub(crate) use server::Server;
pub(crate) use session::Owner;
use session::Session;
pub(crate) use socket::Connection;
