//! A whole datapath, for any layout.

use std::marker::PhantomData;

use tutti_sdk::config::Check;
use tutti_sdk::{
    BackendContext, Capability, DataPath, DataPathFactory, DeviceBatch, Diagnostics, Enqueued,
    Limits, Parcel, ParcelType, Queue, Result,
};

use crate::{DataPathConfig, Io, Layout, cufile};

/// The datapath of type [`Layout::DATAPATH`], whose resolver sends each `L` in a private parcel.
pub struct FileDataPath<L> {
    io: Io,
    cufile: Option<&'static cufile::Library>,
    capabilities: Vec<Capability>,
    layout: PhantomData<fn() -> L>,
}

impl<L: Layout + ParcelType> DataPathFactory for FileDataPath<L> {
    const TYPE: &'static str = L::DATAPATH;
    type Config = DataPathConfig;

    fn check(config: &mut DataPathConfig, check: &mut Check) -> Result<()> {
        config.check(check)
    }

    fn build(config: DataPathConfig, view: Parcel, _: &BackendContext) -> Result<Self> {
        let cufile = config.uses_cufile().then(cufile::Library::get).transpose()?;
        let mut capabilities = L::CAPABILITIES.to_vec();
        capabilities.extend(cufile.map(|_| Capability::DEVICE_MEMORY));
        Ok(Self { io: Io::new(&config, &view)?, cufile, capabilities, layout: PhantomData })
    }
}

impl<L: Layout + ParcelType> DataPath for FileDataPath<L> {
    type Target = L;

    fn capabilities(&self) -> &[Capability] {
        &self.capabilities
    }

    fn limits(&self) -> Limits {
        self.io.limits()
    }

    fn open(&self, payload: Parcel) -> Result<L> {
        self.io.open(payload.take()?)
    }

    fn queue(&self) -> Result<Box<dyn Queue<L>>> {
        self.io.queue()
    }

    fn enqueue(&self, batch: DeviceBatch<'_, L>) -> Result<Box<dyn Enqueued>> {
        Ok(cufile::enqueue(cufile::Library::get()?, &batch))
    }

    fn forget_region(&self, id: u64) {
        self.io.forget_region(id);
    }

    fn diagnostics(&self) -> Diagnostics {
        let mut diagnostics = self.io.diagnostics();
        if self.cufile.is_some() {
            diagnostics.engine.insert_str(0, "cufile and ");
        }
        diagnostics
    }
}
