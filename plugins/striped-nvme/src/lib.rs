//! Each object is striped over 2 to 256 drives, in the shard files of Tutti C++ v0.1.1.
//! `docs/striped-nvme.md` has the URIs, the layout and the stored formats.

mod descriptor;
mod intent;
mod membership;
mod name;
mod object;
mod resolver;
mod shards;
mod site;
mod unlabelled;

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};
use tutti_drives::{DRIVES_MAX, FileDataPath, stripe};
use tutti_sdk::config::{ByteSize, Check};
use tutti_sdk::{Contract, Plugin, Result};

#[derive(Serialize, Deserialize)]
#[serde(default)]
struct Config {
    stripe_unit: ByteSize,
}

impl Default for Config {
    fn default() -> Self {
        Self { stripe_unit: stripe::UNIT_DEFAULT }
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
        stripe::check_unit(config.stripe_unit, check)
    }
}

/// The plugin's factories and contract.
pub fn plugin() -> Plugin {
    let plugin = Plugin::new("striped-nvme", env!("CARGO_PKG_VERSION"))
        .resolver::<resolver::StripedFiles>()
        .datapath::<FileDataPath<object::Object>>()
        .contract::<StripedLocalNvme>();
    // Released versions of `libtutti_plugin_striped_nvme.so` provide the raw backend too, and
    // configs that load only that file rely on it.
    tutti_raw_nvme::add_to(plugin)
}
