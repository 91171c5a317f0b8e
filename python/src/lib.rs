//! The native part of `tutti_storage`. `_native.pyi` has its types, and `docs/python.md` is its
//! manual.
//!
//! No thread of the runtime ever takes the GIL. What they have for Python goes by [`mailbox`].

mod autograd;
mod blocking;
mod buffer;
mod checkpoint;
mod convert;
mod detached;
mod event;
mod exit;
mod lending;
mod location;
mod mailbox;
mod paged;
mod pending;
mod region;
mod runtime;
mod sharing;
mod store;
mod target;
mod transfers;
mod unfinished;

use pyo3::prelude::*;

tutti_sdk::link_plugin!(tutti_memfs::plugin);
tutti_sdk::link_plugin!(tutti_local_nvme::plugin);
tutti_sdk::link_plugin!(tutti_striped_nvme::plugin);
tutti_sdk::link_plugin!(tutti_erasure::plugin);

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{
        checkpoint::parse_safetensors_header,
        convert::byte_size,
        event::EventFd,
        location::{parse_location, parse_path},
        mailbox::{close_mailbox, deliver, wait_for_mail},
        paged::{PagedCache, Transfer},
        pending::{Batch, Pending},
        region::Region,
        runtime::Runtime,
        sharing::{Lookups, Pin, SharedStore},
        store::Store,
        target::Target,
    };

    #[pymodule_export]
    #[allow(non_upper_case_globals, reason = "Python names it")]
    const __version__: &str = env!("CARGO_PKG_VERSION");
}
