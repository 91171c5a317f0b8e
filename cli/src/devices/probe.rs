//! A round trip through a scratch file in a slice's view, by the path that real I/O takes.

use std::time::Duration;

use tutti::{Code, MemoryKind, Request, Result, Spec, SpecEntry, StorageRuntime};
use tutti_daemon_protocol::wire::NvmeSlice;

use crate::temporary::{self, Temporary};

const SCRATCH_BYTES: usize = 1 << 20;

/// Starting a runtime opens the view and makes a queue, which is all that happens without `transfer`.
pub(super) fn run(slice: &NvmeSlice, transfer: bool) -> Result<()> {
    let drive = SpecEntry::new("drive", "nvme")
        .set("provider.type", "directory")
        .set("provider.paths", [&slice.view_path])
        .set("allocation.queues_per_controller", slice.granted_queues);
    let backend = SpecEntry::new("probe", "ext4-local-nvme")
        .set("resource", "drive")
        .set("resolver", "files")
        .set("datapath", "io");
    let spec = Spec::new()
        .resource(drive)
        .resolver(SpecEntry::new("files", "local-file").set("scheme", "file"))
        .datapath(SpecEntry::new("io", "local-nvme"))
        .backend(backend);
    let runtime = StorageRuntime::new(&spec)?;
    if transfer {
        round_trip(&runtime)?;
    }
    runtime.shutdown(Duration::MAX)
}

fn round_trip(runtime: &StorageRuntime) -> Result<()> {
    temporary::sweep_backend(runtime, "file");
    let (_name, file) = Temporary::create(runtime, "file", "probe", SCRATCH_BYTES as u64)?;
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
