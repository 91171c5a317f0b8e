//! A whole datapath, for any layout.

use std::marker::PhantomData;

use tutti_sdk::config::Check;
use tutti_sdk::{
    BackendContext, Capability, DataPath, DataPathFactory, Diagnostics, Limits, Parcel, ParcelType,
    Queue, Result,
};

use crate::{DataPathConfig, Io, Layout};

/// The datapath of type [`Layout::DATAPATH`], whose resolver sends each `L` in a private parcel.
pub struct FileDataPath<L>(Io, PhantomData<fn() -> L>);

impl<L: Layout + ParcelType> DataPathFactory for FileDataPath<L> {
    const TYPE: &'static str = L::DATAPATH;
    type Config = DataPathConfig;

    fn check(config: &mut DataPathConfig, check: &mut Check) -> Result<()> {
        config.check(check)
    }

    fn build(config: DataPathConfig, view: Parcel, _: &BackendContext) -> Result<Self> {
        Ok(Self(Io::new(&config, &view)?, PhantomData))
    }
}

impl<L: Layout + ParcelType> DataPath for FileDataPath<L> {
    type Target = L;

    fn capabilities(&self) -> &[Capability] {
        Io::CAPABILITIES
    }

    fn limits(&self) -> Limits {
        self.0.limits()
    }

    fn open(&self, payload: Parcel) -> Result<L> {
        Ok(self.0.open(payload.take()?))
    }

    fn queue(&self) -> Result<Box<dyn Queue<L>>> {
        self.0.queue()
    }

    fn forget_region(&self, id: u64) {
        self.0.forget_region(id);
    }

    fn diagnostics(&self) -> Diagnostics {
        self.0.diagnostics()
    }
}
