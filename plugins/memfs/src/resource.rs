//! The `memory` resource, and the accounting of its capacity.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use serde::{Deserialize, Serialize};
use tutti_sdk::config::{ByteSize, Check};
use tutti_sdk::{
    Code, Consumer, Parcel, ParcelType, Resource, ResourceContext, ResourceFactory, Result,
};

#[derive(Serialize, Deserialize)]
pub(crate) struct Config {
    config: Memory,
}

/// The resource, which is also its own config and its view for both consumers.
#[derive(Serialize, Deserialize)]
pub(crate) struct Memory {
    capacity_bytes: ByteSize,
}

impl ParcelType for Memory {
    const TYPE_ID: &'static str = "memory-view";
    const VERSION: u32 = 1;
}

impl Resource for Memory {
    fn view(&self, _: Consumer) -> Result<Parcel> {
        Parcel::portable(self)
    }
}

impl ResourceFactory for Memory {
    const TYPE: &'static str = "memory";
    type Config = Config;

    fn check(config: &mut Config, check: &mut Check) -> Result<()> {
        if config.config.capacity_bytes.0 == 0 {
            let remedy = "must be above 0; write a size such as `64MiB`";
            return Err(check.invalid("config.capacity_bytes", remedy));
        }
        Ok(())
    }

    fn build(config: Config, _: &ResourceContext) -> Result<Self> {
        Ok(config.config)
    }
}

/// Keeps the total size of all live objects, named or not, within the capacity.
pub(crate) struct Budget {
    capacity: u64,
    used: AtomicU64,
}

impl Budget {
    pub(crate) fn new(memory: &Memory) -> Self {
        Self { capacity: memory.capacity_bytes.0, used: AtomicU64::new(0) }
    }

    pub(crate) fn charge(&self, bytes: u64) -> Result<()> {
        let fits = |used: u64| used.checked_add(bytes).filter(|&total| total <= self.capacity);
        self.used.fetch_update(Relaxed, Relaxed, fits).map(drop).map_err(|used| {
            Code::ResourceExhausted.error(format!(
                "{bytes} more bytes do not fit: {used} of {} are in use; remove objects or raise \
                 `capacity_bytes`",
                self.capacity
            ))
        })
    }

    pub(crate) fn refund(&self, bytes: u64) {
        self.used.fetch_sub(bytes, Relaxed);
    }
}
