//! Opening a [`Store`] from the arguments that Python passes.

use std::sync::Arc;

use pyo3::prelude::*;
use tutti_store::{Location, Options};

use super::Store;
use crate::convert::{self, Object, byte_size};
use crate::gil::{DropWithoutGil, GilQueue};
use crate::interrupt::interruptible;
use crate::location::{parse_remote, raw_paths};
use crate::runtime::Runtime;

/// Whether a directory that is missing is made. A config says that for itself.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum MissingDirectory {
    Create,
    Leave,
}

pub(super) fn options(
    name: &str,
    scheme: Option<&str>,
    capacity: Option<&Object<'_>>,
    write_queue: Option<&Object<'_>>,
    ttl: Option<&Object<'_>>,
) -> PyResult<Options> {
    let capacity = capacity.map(|size| byte_size("capacity", size)).transpose()?;
    let write_queue = write_queue.map(|size| byte_size("write_queue", size)).transpose()?;
    let ttl = ttl.map(|ttl| convert::ttl("`ttl`", ttl)).transpose()?;
    let options = capacity.map_or_else(Options::existing, Options::new).name(name);
    let options = scheme.into_iter().fold(options, Options::scheme);
    let options = write_queue.into_iter().fold(options, Options::write_queue_bytes);
    Ok(ttl.into_iter().fold(options, Options::ttl))
}

pub(super) fn with_remote(
    options: Options,
    remote: Option<&Object<'_>>,
    remote_ttl: Option<&Object<'_>>,
) -> PyResult<Options> {
    let ttl = remote_ttl.map(|ttl| convert::ttl("`remote_ttl`", ttl)).transpose()?;
    let options = remote
        .map(|url| parse_remote("`remote`", url))
        .transpose()?
        .into_iter()
        .fold(options, Options::remote);
    Ok(ttl.into_iter().fold(options, Options::remote_ttl))
}

pub(super) fn open(
    location: &Object<'_>,
    options: Options,
    missing: MissingDirectory,
) -> PyResult<Py<Store>> {
    let py = location.py();
    let open = match location.cast::<Runtime>() {
        Ok(shared) => {
            let runtime = Arc::clone(&shared.get().0);
            interruptible(py, move || tutti_store::Store::open(runtime, &options))?
        }
        Err(_) => {
            let raw = raw_paths(location)?;
            GilQueue::open(py)?;
            interruptible(py, move || {
                let location = Location::parse(&raw)?;
                let creates =
                    missing == MissingDirectory::Create || matches!(location, Location::Config(_));
                tutti_store::Store::open_at(&location, &options.create_directories(creates))
            })?
        }
    };
    let store = Py::new(py, Store(DropWithoutGil::new(Arc::new(open))))?;
    py.import("tutti_storage._process")?.call_method1("flush_at_exit", (&store,))?;
    Ok(store)
}
