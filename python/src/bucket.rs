//! The runtime that `Runtime("s3://")` starts, and reading an object whose size is not yet known.

use std::path::PathBuf;

use tutti::{Code, Result, Spec, SpecEntry, StorageRuntime};

const LOCATION: &str = "s3://";
/// An object up to this size takes one request. A larger one is read again, once its size is known.
const FIRST_READ_BYTES: u64 = 1 << 20;

/// The spec for the location `s3://`, or `None` if `location` is a path.
pub(crate) fn spec(location: &[PathBuf], read_only: bool) -> Result<Option<Spec>> {
    let [path] = location else { return Ok(None) };
    match path.to_string_lossy().to_ascii_lowercase().strip_prefix(LOCATION) {
        None => return Ok(None),
        Some("") => {}
        Some(_) => {
            let remedy = "pass just \"s3://\" as the location, and name the bucket in each URI";
            return Err(
                Code::InvalidArgument.error(format!("a runtime serves every bucket; {remedy}"))
            );
        }
    }
    let entry = || SpecEntry::new("s3", "s3");
    let spec = Spec::new()
        .resource(entry().set("read_only", read_only))
        .resolver(entry().set("scheme", "s3"))
        .datapath(entry())
        .backend(entry().set("resource", "s3").set("resolver", "s3").set("datapath", "s3"));
    Ok(Some(spec))
}

/// Up to `length` bytes from `offset`, all of one version of the object.
pub(crate) fn read(
    runtime: &StorageRuntime,
    uri: &str,
    offset: u64,
    length: u64,
) -> Result<Vec<u8>> {
    let (mut bytes, mut wanted) = (Vec::new(), length.min(FIRST_READ_BYTES) as usize);
    loop {
        bytes.clear();
        bytes.try_reserve_exact(wanted).map_err(|_| {
            Code::ResourceExhausted
                .error(format!("{uri}: {wanted} bytes do not fit in memory; read fewer"))
        })?;
        bytes.resize(wanted, 0);
        wanted = runtime.read_object(uri, offset, &mut bytes)?.saturating_sub(offset).min(length)
            as usize;
        if wanted <= bytes.len() {
            bytes.truncate(wanted);
            return Ok(bytes);
        }
    }
}
