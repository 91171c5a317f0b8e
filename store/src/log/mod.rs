//! One drive's log: its index, its segments and their journals. Only a store's owner has logs.
//!
//! A log moves no bytes for its callers. It says where a value is, reserves space for new ones, and
//! journals them once they are written. Whatever may block, such as making room or flushing, is done
//! by whichever thread holds its [`Writer`]. Gets never wait for that.
//!
//! | File | Job |
//! |---|---|
//! | `state.rs` | [`Log`], and what is under its lock |
//! | `reservation.rs` | Gives space to values, and publishes them |
//! | `lease.rs` | Takes space back from a write that never ends |
//! | `writer.rs` | The [`Writer`]. The next six files add methods to it. |
//! | `eviction.rs` | Decides what is evicted, and creates segments |
//! | `rescue.rs` | Copies values that were hit out of a segment that is being evicted |
//! | `flush.rs` | Writes tombstones, journal pages and the label |
//! | `losses.rs` | Carries on after files are removed under the open store |
//! | `erase.rs` | Zeroes what a clear has deleted |
//! | `upkeep.rs` | The background thread: expiry, hit marks, and probing a drive that has failed |
//! | `removal.rs` | Removes evicted segments in the background |
//! | `stored.rs`, `damage.rs` | Read values into the log's own memory, and drop those that are damaged |
//! | `listing.rs` | Lists values, and reads their keys |

mod damage;
mod erase;
mod eviction;
mod flush;
mod lease;
mod listing;
mod losses;
mod removal;
mod rescue;
mod reservation;
mod state;
mod stored;
mod upkeep;
mod writer;

pub(crate) use lease::Lease;
pub(crate) use reservation::{Allocation, Item, Origin, Put, weight};
pub(crate) use state::{Common, Log, closed, read_only};
pub(crate) use writer::Writer;
