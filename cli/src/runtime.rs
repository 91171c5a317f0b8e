//! Helpers for the commands that start a `StorageRuntime`.

use tutti::{
    BackendInfo, Capability, Code, Memory, MemoryKind, Profile, Result, Spec, StorageRuntime,
    Target,
};
pub(crate) use tutti_cli_common::paths::directory_spec;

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
