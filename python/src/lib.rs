//! The native part of `tutti_storage`. `_native.pyi` has its types, and `docs/reference/python.md` is
//! its manual. The doc comments of `#[pyclass]` types and their methods are the docstrings users read.
//!
//! Begin with `store/`. A call there registers its buffers (`call_buffers.rs`), submits the I/O,
//! and either waits for it (`interrupt.rs`) or returns a handle (`pending.rs`). No thread of the
//! runtime ever takes the GIL: `gil.rs` queues what needs it.

mod autograd;
mod bucket;
mod buffer;
mod call_buffers;
mod convert;
mod exit;
mod gil;
mod interrupt;
mod location;
mod lookups;
mod maintenance;
mod paged;
mod pending;
mod region;
mod requests;
mod runtime;
mod safetensors_header;
mod store;
mod target;

use pyo3::prelude::*;

tutti_sdk::link_plugin!(tutti_memfs::plugin);
tutti_sdk::link_plugin!(tutti_local_nvme::plugin);
tutti_sdk::link_plugin!(tutti_striped_nvme::plugin);
tutti_sdk::link_plugin!(tutti_erasure::plugin);
tutti_sdk::link_plugin!(tutti_s3::plugin);

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{
        convert::{byte_size, parse_ttl},
        gil::{close_gil_queue, drain_gil_queue, wait_for_gil_queue},
        location::{parse_location, parse_path, parse_remote},
        lookups::{Lookups, Pin},
        paged::{PagedCache, Transfer},
        pending::{Batch, EventFd, Pending},
        region::Region,
        runtime::Runtime,
        safetensors_header::parse_safetensors_header,
        store::{Store, listing::KeyListing},
        target::Target,
    };

    #[pymodule_export]
    #[allow(non_upper_case_globals, reason = "Python names it")]
    const __version__: &str = env!("CARGO_PKG_VERSION");
}
