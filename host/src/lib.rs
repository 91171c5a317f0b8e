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
//!
//! To read the source, start with `runtime/submit.rs`, and follow a request into `io` or `gpu`.

mod assembly;
mod checksum;
mod cuda;
mod event_fd;
mod gate;
mod gpu;
mod io;
mod latch;
mod memory;
mod op;
mod plugins;
mod runtime;
mod shared;
mod spec;
mod sync;
mod threads;

pub use cuda::driver::{Accelerator, accelerators};
pub use cuda::stream::Stream;
pub use event_fd::EventFd;
pub use gpu::{list::ListEntry, prepared::Prepared};
pub use io::batch::{Batch, Outcome};
pub use io::queue::{Completion, Queue};
pub use io::{backend::BackendInfo, request::Request, target::Target};
pub use memory::{Memory, View, region::MemoryKind};
pub use plugins::{PluginInfo, PluginReport, RefusedPlugin};
pub use runtime::{State, StorageRuntime};
pub use runtime::{backends::Statistics, objects::ObjectInfo, submit::Submission};
pub use spec::{CpuList, EffectiveSpec, Profile, Spec, SpecEntry};
pub use tutti_sdk::config::ByteSize;
pub use tutti_sdk::{
    Capability, Code, Direction, DriveCounts, DriveHealth, Error, Findings, Health, Maintenance,
    Progress, Result,
};

// For the store, the Python package and the tests. These are not part of the stable API.
#[doc(hidden)]
pub use {
    assembly::ResourceInfo,
    checksum::join_checksums,
    cuda::stream::Event as StreamMark,
    latch::Latch,
    runtime::copier::{BorrowedMemory, Copier, CopyRange, Staging},
    tutti_sdk::abi::copy_shared,
};
