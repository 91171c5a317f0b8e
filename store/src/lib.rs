//! A keyed store for KV-cache blocks, on any backend of a [`StorageRuntime`](tutti::StorageRuntime).
//!
//! A [`Store`] has a hard capacity, evicts to stay within it, survives restarts and crashes, and
//! checks every byte that it returns. `docs/reference/store.md` has its guarantees.
//!
//! ```no_run
//! use std::sync::Arc;
//!
//! use tutti::{MemoryKind, StorageRuntime};
//! use tutti_store::{Options, Span, Store, Value};
//!
//! # fn main() -> tutti::Result<()> {
//! let runtime = Arc::new(StorageRuntime::from_file("config/local.yaml")?);
//! let store = Store::open(runtime.clone(), &Options::new(1 << 30).namespace("llama-8b/bf16"))?;
//! let memory = Arc::new(runtime.allocate(1 << 20, MemoryKind::Host)?);
//! let block = |at: usize| Value::from(Span::new(&memory, at..at + 65536));
//!
//! store.put(&[b"prefix"], vec![block(0)])?.remove(0)?;
//! assert_eq!(store.get(&[b"prefix"], vec![block(65536)], ..)?, [Ok(true)]);
//! store.close()
//! # }
//! ```
//!
//! # The source
//!
//! Each module uses only those below it.
//!
//! | Module | Job |
//! |---|---|
//! | `store`, `location` | [`Store`], the public handle, and where it is |
//! | `paged` | Moves an engine's blocks by their numbers |
//! | `remote` | Copies values to and from a bucket that other nodes share |
//! | `client` | Finds the store's owner or becomes it, asks it where values go, and moves their bytes |
//! | `owner` | What one process does for all: it keeps the drives' logs, and answers requests |
//! | `protocol`, `report`, `statistics` | Those requests, and what the store says of itself |
//! | `log` | One drive's values. `log/eviction.rs` decides what is evicted. |
//! | `read`, `write_plan` | Read values and verify their checksums, and write them |
//! | `admission`, `expiry`, `sizing` | Which puts are worth storing, for how long, and in what segments |
//! | `recover`, `index`, `journal` | What is stored where, and rebuilding that at an open |
//! | `drives`, `watched`, `backend` | The drives, their locks and labels, and noticing that one hangs |
//! | `format` | The bytes on the drives |
//!
//! `sim` is a seeded simulation of them all, from `client` down.

mod admission;
mod backend;
mod client;
mod drives;
mod expiry;
mod format;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod index;
mod journal;
mod location;
mod log;
mod options;
mod owner;
mod paged;
mod pending;
mod protocol;
mod read;
mod recover;
mod remote;
mod report;
#[cfg(test)]
mod sim;
mod sizing;
mod statistics;
mod stepping;
mod store;
mod value;
mod watched;
mod write_plan;

#[doc(hidden)]
pub use client::lookups::{Lookups, Pin, maintain_in_owner};
pub use location::Location;
pub use options::Options;
pub use paged::{Layer, PagedCache, Transfer};
pub use pending::Pending;
#[doc(hidden)]
pub use remote::bucket::Bucket;
pub use report::{DriveStatus, NamespaceStatus, ProcessStatus, Status, Verification};
pub use statistics::Statistics;
pub use store::Store;
#[doc(hidden)]
pub use store::listing::{KeyChanges, KeyListing};
pub use value::{Span, Value};
