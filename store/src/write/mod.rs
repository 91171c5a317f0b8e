//! The writer: one thread that gives each change its place in the log, in the order of submission.
//! It may block, to make room or to flush. Gets never wait for it.
//!
//! | File | Job |
//! |---|---|
//! | `writer.rs` | The thread's state and main loop. The next five files add methods to it. |
//! | `eviction.rs` | Decides what is evicted, and creates segments |
//! | `rescue.rs` | Copies values that were hit out of a segment that is being evicted |
//! | `flush.rs` | Writes tombstones, journal pages and the label |
//! | `losses.rs` | Carries on after files are removed under the open store |
//! | `upkeep.rs` | Drops expired values, and journals hits |
//! | `group.rs`, `plan.rs` | Allocate space to values, write them, and publish them |
//! | `removal.rs` | Removes evicted segments in the background |

mod eviction;
mod flush;
mod group;
mod losses;
mod plan;
mod removal;
mod rescue;
mod upkeep;
mod writer;

pub(crate) use group::WriteGroup;
pub(crate) use writer::Writer;
