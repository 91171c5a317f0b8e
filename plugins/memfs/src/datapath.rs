//! The `memfs` datapath: plain copies, on the SDK's default queue.

use std::num::NonZero;

use tutti_sdk::config::Empty;
use tutti_sdk::{
    BackendContext, Capability, DataPath, DataPathFactory, Diagnostics, Limits, Parcel, Result,
};

use crate::object::MemfsObject;

pub(crate) struct MemfsDataPath;

impl DataPathFactory for MemfsDataPath {
    const TYPE: &'static str = "memfs";
    type Config = Empty;

    fn build(_: Empty, _: Parcel, _: &BackendContext) -> Result<Self> {
        Ok(Self)
    }
}

impl DataPath for MemfsDataPath {
    type Target = MemfsObject;

    fn capabilities(&self) -> &[Capability] {
        use Capability as C;
        &[C::READ, C::WRITE, C::RESIZE, C::DISCARD, C::MAPPED]
    }

    fn limits(&self) -> Limits {
        let mut limits = Limits::default();
        // Copies never wait, so more threads than cores gain nothing.
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        limits.queues_per_batch = limits.queues.min(cores as u32);
        limits
    }

    fn open(&self, payload: Parcel) -> Result<MemfsObject> {
        payload.take()
    }

    fn diagnostics(&self) -> Diagnostics {
        let mut diagnostics = Diagnostics::default();
        diagnostics.engine = "memcpy".into();
        diagnostics
    }
}
