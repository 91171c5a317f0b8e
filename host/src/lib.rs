//! A storage runtime that moves batches of blocks between drives and host or GPU memory.
//!
//! A [`Spec`], read from YAML or built in code, picks backends from plugins. A [`StorageRuntime`]
//! runs them: it opens [`Target`]s by URI, lends [`Memory`], and serves batches of [`Request`]s.
//!
//! ```no_run
//! use tutti::{MemoryKind, Request, StorageRuntime};
//!
//! # fn main() -> tutti::Result<()> {
//! let runtime = StorageRuntime::from_file("config/local.yaml")?;
//! let target = runtime.create("file://cache/layer0", 1 << 20)?;
//! let mut memory = runtime.allocate(8192, MemoryKind::Host)?;
//! memory.bytes_mut()?.fill(7);
//! let batch = runtime.submit(&[
//!     Request::write(&target, 0, &memory, 0..4096),
//!     Request::write(&target, 65536, &memory, 4096..8192),
//! ])?;
//! batch.wait().status()?;
//! target.flush()
//! # }
//! ```

mod assembly;
mod event_fd;
mod gpu;
mod io;
mod latch;
mod memory;
mod plugins;
mod runtime;
mod spec;
mod sync;
mod target;
mod threads;

#[doc(hidden)]
pub use assembly::ResourceInfo;
pub use event_fd::EventFd;
#[doc(hidden)]
pub use gpu::StreamMark;
pub use gpu::{Accelerator, ListEntry, Prepared, Stream, accelerators};
pub use io::{Batch, Completion, Outcome, Queue, Request, join_checksums};
#[doc(hidden)]
pub use latch::Latch;
pub use memory::{Memory, MemoryKind, View};
pub use plugins::{PluginInfo, PluginReport, RefusedPlugin};
pub use runtime::{BackendInfo, ObjectInfo, State, Statistics, StorageRuntime, Submission};
#[doc(hidden)]
pub use runtime::{Copier, LentMemory, Run, Staging};
pub use spec::{CpuList, EffectiveSpec, Profile, Spec, SpecEntry};
pub use target::Target;
#[doc(hidden)]
pub use tutti_sdk::abi::copy_shared;
pub use tutti_sdk::config::ByteSize;
pub use tutti_sdk::{
    Capability, Code, Direction, DriveCounts, DriveHealth, Error, Findings, Health, Maintenance,
    Progress, Result,
};
