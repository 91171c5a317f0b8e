//! What a store's processes say to its *owner*, which is the one that has its locks.
//!
//! The owner keeps the index and the journals. Every process, the owner too, asks it where values are
//! or may go, and moves the bytes itself. Requests come through a Unix socket or, in the owner, by a
//! plain call. A reader checks each value's key and checksums, so a wrong answer costs a miss and no
//! more.
//!
//! Start at `message.rs`, which lists the requests.

pub(crate) mod listing;
pub(crate) mod message;
pub(crate) mod remote;
pub(crate) mod socket;

use std::time::Duration;

/// How often an attached process pings the owner.
pub(crate) const PING_PERIOD: Duration = Duration::from_millis(250);
/// An owner that takes this long to answer a ping counts as stopped.
pub(crate) const OWNER_TIMEOUT: Duration = Duration::from_secs(2);
/// A process that sends no ping for this long counts as stopped, and loses all that it holds.
pub(crate) const CLIENT_TIMEOUT: Duration = Duration::from_secs(5);
