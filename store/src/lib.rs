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
//! | `shared_store` | Opens one store from several processes |
//! | `store` | [`Store`], the public handle |
//! | `paged` | Moves an engine's blocks by their numbers |
//! | `protocol` | Asks the process that owns the store where values are or may go |
//! | `write` | The writer thread. `write/eviction.rs` decides what is evicted. |
//! | `read` | Reads values, and verifies their checksums |
//! | `state`, `queue`, `sizing` | What the threads share, the queued changes, and the sizes of segments |
//! | `admission`, `expiry` | Which puts are worth storing, and for how long |
//! | `recover`, `index`, `journal` | What is stored where, and rebuilding that at an open |
//! | `backend` | The store's objects, lock and label on a backend |
//! | `format` | The bytes on the drives |

mod admission;
mod backend;
mod expiry;
mod format;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod index;
mod journal;
mod options;
mod paged;
mod pending;
mod protocol;
mod queue;
mod read;
mod recover;
mod shared_store;
mod sizing;
mod state;
mod statistics;
mod store;
mod value;
mod write;

pub use options::Options;
pub use paged::{Layer, PagedCache, Transfer};
pub use pending::Pending;
#[doc(hidden)]
pub use protocol::lookups::{Lookups, Pin};
#[doc(hidden)]
pub use shared_store::SharedStore;
pub use statistics::Statistics;
pub use store::Store;
pub use value::{Span, Value};
