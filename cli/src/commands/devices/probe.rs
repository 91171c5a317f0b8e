//! Tests a leased drive by writing a scratch file through a runtime and reading it back.

use std::path::Path;
use std::time::Duration;

use tutti::{Code, MemoryKind, Request, Result, StorageRuntime};
use tutti_daemon_protocol::wire::NvmeSlice;

use crate::runtime::directory_spec;
use crate::temporary::{self, TemporaryObject};

const SCRATCH_BYTES: usize = 1 << 20;

/// Starts a runtime on the slice, which opens it and creates a queue. Does I/O only if `transfer`.
pub(super) fn run(slice: &NvmeSlice, transfer: bool) -> Result<()> {
    let queues = Some(slice.granted_queues as usize);
    let spec = directory_spec(&[Path::new(&slice.view_path)], queues, None);
    let runtime = StorageRuntime::new(&spec)?;
    if transfer {
        round_trip(&runtime)?;
    }
    runtime.shutdown(Duration::MAX)
}

fn round_trip(runtime: &StorageRuntime) -> Result<()> {
    temporary::remove_stale_objects(runtime, "file");
    let (_name, file) = TemporaryObject::create(runtime, "file", "probe", SCRATCH_BYTES as u64)?;
    let allocate = || runtime.allocate(SCRATCH_BYTES, MemoryKind::Host);
    let (mut written, read) = (allocate()?, allocate()?);
    fastrand::fill(&mut written.bytes_mut()?[..]);
    runtime.run(&[Request::write(&file, 0, &written, ..)])?.status()?;
    file.flush()?;
    runtime.run(&[Request::read(&file, 0, &read, ..)])?.status()?;
    if *read.bytes()? == *written.bytes()? {
        return Ok(());
    }
    Err(Code::DataLoss.error("a scratch file read back with other bytes; replace the drive"))
}
