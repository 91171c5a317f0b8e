//! Objects on N+K drives that survive the loss of any K. Read `docs/contribute/erasure-design.md`
//! first.
//!
//! Each module uses only those below it.
//!
//! | Module | Job |
//! |---|---|
//! | `plugin` | The resolver, the datapath, and real drives |
//! | `set` | Named objects: the catalog, open objects, labels, scrub and rebuild |
//! | `object` | One object's reads, writes and commits. **Start here.** |
//! | `members`, `array`, `map` | The usable drives, shared state, and the checksum tree |
//! | `format`, `geometry` | The records on a drive, and where each sector lives |
//! | `storage` | The traits for drives, which `plugin` and the simulation in `sim` implement |
#![forbid(unsafe_code)]

mod array;
mod format;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod geometry;
mod map;
mod members;
mod object;
mod plugin;
mod set;
#[cfg(any(test, fuzzing))]
mod sim;
mod storage;

pub use plugin::plugin;
