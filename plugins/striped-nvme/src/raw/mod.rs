//! Raw drives as targets of a fixed size: all striped as `raw://0`, or each alone as `raw://N`.
//! `docs/nvme.md` has the label's format.

mod contents;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod label;
mod set;

use std::ops::RangeInclusive;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use set::{RESERVED_BYTES, Set};
use tutti_drives::{DRIVES_MAX, Device, Extent, File, Files, Layout, ResolverView, SliceKind};
use tutti_drives::{for_each_drive, on_drive};
use tutti_sdk::config::{ByteSize, Check, Empty};
use tutti_sdk::{
    BackendContext, Capability, Code, Contract, Entry, Parcel, ParcelType, Resolved, Resolver,
    ResolverFactory, Result, Target,
};

#[derive(Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Config {
    striped: bool,
    stripe_unit: ByteSize,
}

impl Default for Config {
    fn default() -> Self {
        Self { striped: true, stripe_unit: crate::UNIT_DEFAULT }
    }
}

pub(crate) struct RawNvme;

impl Contract for RawNvme {
    const NAME: &'static str = "raw-nvme";
    const RESOURCE: &'static str = "nvme";
    const SLICES: RangeInclusive<u32> = 1..=DRIVES_MAX;
    const RESOLVER: &'static str = "raw-block";
    const SCHEME: &'static str = "raw";
    const DATAPATH: &'static str = "raw-nvme";
    type Config = Config;

    fn check(config: &mut Config, check: &mut Check) -> Result<()> {
        crate::check_unit(config.stripe_unit, check)
    }
}

/// The `raw-block` resolver.
pub(crate) struct RawBlocks(Vec<RawTarget>);

impl ResolverFactory for RawBlocks {
    const TYPE: &'static str = "raw-block";
    type Config = Empty;

    fn build(_: Empty, view: Parcel, backend: &BackendContext) -> Result<Self> {
        let (config, files) = (backend.config::<RawNvme>()?, Files::new());
        let slices = view.decode::<ResolverView>()?.slices;
        let mut devices = Vec::new();
        for (drive, slice) in slices.iter().enumerate() {
            if slice.kind != SliceKind::Block {
                return Err(Code::InvalidArgument.error(
                    "`raw-block` needs block devices; set the resource's `provider.type` to `block`",
                ));
            }
            devices.push(Device::claim(&slice.view_path, &files).map_err(on_drive(drive))?);
        }
        let unit_bytes = (config.striped && devices.len() > 1).then_some(config.stripe_unit.0);
        let claims = slices.first().map_or(&[][..], |slice| &slice.claims);
        let sets = set::assemble(&devices, unit_bytes, claims)?;
        let files = devices.iter().map(|device| device.file().clone()).collect();
        let drives = Arc::new(Drives { devices, files });
        Ok(Self(sets.into_iter().map(|set| RawTarget { set, drives: drives.clone() }).collect()))
    }
}

impl Resolver for RawBlocks {
    fn capabilities(&self) -> &[Capability] {
        &[Capability::LIST]
    }

    fn resolve(&self, name: &str) -> Result<Resolved> {
        let Some(target) = self.0.iter().find(|target| target.set.number.to_string() == name)
        else {
            let names: Vec<_> = self.0.iter().map(|target| target.set.number.to_string()).collect();
            let names = names.join(", ");
            return Err(
                Code::NotFound.error(format!("raw targets have numbers; use one of: {names}"))
            );
        };
        Ok(Resolved::new(Parcel::private(target.clone())))
    }

    fn list(&self, prefix: &str) -> Result<Vec<Entry>> {
        let all = self.0.iter().map(|one| Entry::new(one.set.number.to_string(), one.known_size()));
        Ok(all.filter(|entry| entry.name.starts_with(prefix)).collect())
    }
}

/// In the order of the config.
struct Drives {
    devices: Vec<Device>,
    files: Vec<Arc<File>>,
}

#[derive(Clone)]
pub(crate) struct RawTarget {
    set: Set,
    drives: Arc<Drives>,
}

impl RawTarget {
    fn for_each_drive(&self, work: impl Fn(usize, &Device) -> Result<()> + Sync) -> Result<()> {
        for_each_drive(self.drives.devices.len(), |drive| {
            let shard = self.set.drives.iter().position(|&member| member == drive);
            shard.map_or(Ok(()), |shard| work(shard, &self.drives.devices[drive]))
        })
    }
}

impl ParcelType for RawTarget {
    const TYPE_ID: &'static str = "raw-nvme-payload";
    const VERSION: u32 = 1;
}

impl Target for RawTarget {
    fn size(&self) -> Result<u64> {
        Ok(self.known_size())
    }

    fn discard(&self, offset: u64, length: u64) -> Result<()> {
        let place = |shard, bytes| RESERVED_BYTES + self.set.geometry.share(shard, bytes);
        self.for_each_drive(|shard, device| {
            device.zero(place(shard, offset)..place(shard, offset + length))
        })
    }

    fn flush(&self) -> Result<()> {
        self.for_each_drive(|_, device| device.flush())
    }
}

impl Layout for RawTarget {
    const DATAPATH: &'static str = "raw-nvme";
    const CAPABILITIES: &'static [Capability] = &[
        Capability::READ,
        Capability::WRITE,
        Capability::DISCARD,
        Capability::DURABLE,
        Capability::WRITE_THROUGH,
    ];

    fn files(&self) -> &[Arc<File>] {
        &self.drives.files
    }

    fn locate(&self, offset: u64) -> Extent {
        let Extent { drive: shard, offset, length } = self.set.geometry.locate(offset);
        Extent { drive: self.set.drives[shard], offset: RESERVED_BYTES + offset, length }
    }

    fn known_size(&self) -> u64 {
        self.set.shard_bytes * self.set.geometry.shards
    }
}
