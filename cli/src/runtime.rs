//! Helpers for the commands that start a `StorageRuntime`.

use std::path::Path;

use tutti::{
    BackendInfo, Capability, Code, Memory, MemoryKind, Profile, Result, Spec, SpecEntry,
    StorageRuntime, Target,
};

use crate::failure::{CommandResult, Failure};

/// The most that `put` and `get` move in one batch. Each keeps two such chunks in memory.
const CHUNK_BYTES: u64 = 16 << 20;
/// The same for a bucket, which is fast only with many ranges in flight.
const BUCKET_CHUNK_BYTES: u64 = 128 << 20;

/// Allocates a buffer for one chunk of a transfer. `size` is the whole transfer's, if it is known.
pub(crate) fn transfer_buffer(
    runtime: &StorageRuntime,
    target: &Target,
    size: Option<u64>,
) -> Result<Memory> {
    let is_bucket = backend_of(runtime, target.uri())?.supports(Capability::WHOLE_OBJECTS);
    let most = if is_bucket { BUCKET_CHUNK_BYTES } else { CHUNK_BYTES };
    runtime.allocate(size.unwrap_or(most).clamp(1, most) as usize, MemoryKind::Host)
}

pub(crate) fn backend_of<'a>(runtime: &'a StorageRuntime, uri: &str) -> Result<&'a BackendInfo> {
    let scheme = uri.split_once("://").unwrap_or_default().0;
    let found = runtime.backends().find(|backend| backend.scheme.eq_ignore_ascii_case(scheme));
    let unknown = || Code::NotFound.error(format!("{uri}: unknown scheme; check the config"));
    // Prefer the error from `open`, which suggests the closest scheme.
    found.ok_or_else(|| runtime.open(uri).err().unwrap_or_else(unknown))
}

/// A spec with one backend, `scratch`: local for one directory, and striped for several.
pub(crate) fn directory_spec(
    paths: &[&Path],
    queues: Option<usize>,
    stripe_unit: Option<usize>,
) -> Spec {
    let striped = paths.len() > 1;
    let (resolver, scheme, datapath, contract) = match striped {
        false => ("local-file", "file", "local-nvme", "ext4-local-nvme"),
        true => ("striped-file", "striped", "striped-local-nvme", "striped-local-nvme"),
    };
    let mut resource = SpecEntry::new("drives", "nvme")
        .set("provider.type", "directory")
        .set("provider.paths", paths);
    if let Some(queues) = queues {
        resource = resource.set("allocation.queues_per_controller", queues);
    }
    let mut backend = SpecEntry::new("scratch", contract)
        .set("resource", "drives")
        .set("resolver", "names")
        .set("datapath", "io");
    if let Some(unit) = stripe_unit.filter(|_| striped) {
        backend = backend.set("config.stripe_unit", unit);
    }
    Spec::new()
        .resource(resource)
        .resolver(SpecEntry::new("names", resolver).set("scheme", scheme))
        .datapath(SpecEntry::new("io", datapath))
        .backend(backend)
}

/// Makes `spec` use the `requested` GPU, or else the one that it names, or else GPU 0. If that GPU
/// is missing, the command is skipped.
pub(crate) fn require_gpu(spec: Spec, requested: Option<u16>) -> CommandResult<Spec> {
    let configured = spec.validate()?.accel_id();
    let id = requested.map_or(configured.max(0), i32::from);
    let cause = match tutti::accelerators()?.len() {
        0 => "none was found; run it on a machine with an NVIDIA GPU and driver".into(),
        present if id as usize >= present => format!("{present} were found; pass a lower --gpu"),
        _ => return Ok(spec.profile(Profile::Cuda).accel_id(id)),
    };
    Err(Failure::Skipped(format!("this needs GPU {id}: {cause}")))
}
