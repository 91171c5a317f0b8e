//! The `local-nvme` datapath, and its objects.

use std::sync::Arc;

use tutti_drives::{DataPathConfig, Extent, File, Io, Layout, OpeningSize};
use tutti_sdk::config::Check;
use tutti_sdk::{
    BackendContext, Capability, DataPath, DataPathFactory, Diagnostics, Limits, Parcel, ParcelType,
    Queue, Result, Target,
};

/// An object that is one whole file.
pub(crate) struct Object {
    file: Arc<File>,
    opening_size: OpeningSize,
}

impl Object {
    pub(crate) fn new(file: Arc<File>) -> Self {
        Self { opening_size: OpeningSize::new(file.known_size()), file }
    }
}

impl ParcelType for Object {
    const TYPE_ID: &'static str = "ext4-local-nvme-payload";
    const VERSION: u32 = 1;
}

impl Target for Object {
    fn size(&self) -> Result<u64> {
        self.opening_size.take().map_or_else(|| self.file.size(), Ok)
    }

    fn resize(&self, size: u64) -> Result<()> {
        self.file.resize(size)
    }

    fn discard(&self, offset: u64, length: u64) -> Result<()> {
        self.file.discard(offset..offset + length)
    }

    fn flush(&self) -> Result<()> {
        self.file.flush()
    }
}

impl Layout for Object {
    fn files(&self) -> &[Arc<File>] {
        std::slice::from_ref(&self.file)
    }

    fn locate(&self, offset: u64) -> Extent {
        Extent { drive: 0, offset, length: u64::MAX }
    }

    fn known_size(&self) -> u64 {
        self.file.known_size()
    }
}

pub(crate) struct LocalNvme(Io);

impl DataPathFactory for LocalNvme {
    const TYPE: &'static str = "local-nvme";
    type Config = DataPathConfig;

    fn check(config: &mut DataPathConfig, check: &mut Check) -> Result<()> {
        config.check(check)
    }

    fn build(config: DataPathConfig, view: Parcel, _: &BackendContext) -> Result<Self> {
        Io::new(&config, &view).map(Self)
    }
}

impl DataPath for LocalNvme {
    type Target = Object;

    fn capabilities(&self) -> &[Capability] {
        Io::CAPABILITIES
    }

    fn limits(&self) -> Limits {
        self.0.limits()
    }

    fn open(&self, payload: Parcel) -> Result<Object> {
        Ok(self.0.open(payload.take()?))
    }

    fn queue(&self) -> Result<Box<dyn Queue<Object>>> {
        self.0.queue()
    }

    fn forget_region(&self, id: u64) {
        self.0.forget_region(id);
    }

    fn diagnostics(&self) -> Diagnostics {
        self.0.diagnostics()
    }
}
