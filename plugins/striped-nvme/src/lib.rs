//! Each object is striped over 2 to 256 drives, in the shard files of Tutti C++ v0.1.1.
//! `docs/striped-nvme.md` has the URIs, the layout and the stored formats. The same striping
//! also serves raw drives.

mod descriptor;
mod geometry;
mod intent;
mod membership;
mod name;
mod object;
mod raw;
mod record;
mod resolver;
mod shards;
mod site;
mod unlabelled;

use std::ops::RangeInclusive;

#[cfg(any(test, fuzzing))]
pub use raw::fuzzing;
use serde::{Deserialize, Serialize};
use tutti_drives::{DRIVES_MAX, FileDataPath};
use tutti_sdk::config::{ByteSize, Check};
use tutti_sdk::{Contract, Plugin, Result};

const UNIT_STEP_BYTES: u64 = 4096;
const UNIT_DEFAULT: ByteSize = ByteSize(512 << 10);

#[derive(Serialize, Deserialize)]
#[serde(default)]
struct Config {
    stripe_unit: ByteSize,
}

impl Default for Config {
    fn default() -> Self {
        Self { stripe_unit: UNIT_DEFAULT }
    }
}

struct StripedLocalNvme;

impl Contract for StripedLocalNvme {
    const NAME: &'static str = "striped-local-nvme";
    const RESOURCE: &'static str = "nvme";
    const SLICES: RangeInclusive<u32> = 2..=DRIVES_MAX;
    const RESOLVER: &'static str = "striped-file";
    const SCHEME: &'static str = "striped";
    const DATAPATH: &'static str = "striped-local-nvme";
    type Config = Config;

    fn check(config: &mut Config, check: &mut Check) -> Result<()> {
        check_unit(config.stripe_unit, check)
    }
}

fn check_unit(unit: ByteSize, check: &Check) -> Result<()> {
    match unit.0 {
        unit @ 1.. if unit.is_multiple_of(UNIT_STEP_BYTES) => Ok(()),
        unit => Err(check.invalid(
            "stripe_unit",
            format!("is {unit}; write a multiple of {UNIT_STEP_BYTES} above 0, such as 512KiB"),
        )),
    }
}

/// The plugin's factories and contract.
pub fn plugin() -> Plugin {
    Plugin::new("striped-nvme", env!("CARGO_PKG_VERSION"))
        .resolver::<resolver::StripedFiles>()
        .datapath::<FileDataPath<object::Object>>()
        .contract::<StripedLocalNvme>()
        .resolver::<raw::RawBlocks>()
        .datapath::<FileDataPath<raw::RawTarget>>()
        .contract::<raw::RawNvme>()
}
