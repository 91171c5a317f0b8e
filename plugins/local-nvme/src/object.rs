//! An open object, which is one whole file.

use std::sync::Arc;

use tutti_drives::{Extent, File, Layout, OpeningSize};
use tutti_sdk::{ParcelType, Result, Target};

pub(crate) struct LocalObject {
    file: Arc<File>,
    opening_size: OpeningSize,
}

impl LocalObject {
    pub(crate) fn new(file: Arc<File>) -> Self {
        Self { opening_size: OpeningSize::new(file.known_size()), file }
    }
}

impl ParcelType for LocalObject {
    const TYPE_ID: &'static str = "ext4-local-nvme-payload";
    const VERSION: u32 = 1;
}

impl Target for LocalObject {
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

impl Layout for LocalObject {
    const DATAPATH: &'static str = "local-nvme";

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
