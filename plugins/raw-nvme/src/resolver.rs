//! The `raw-nvme` contract and its `raw-block` resolver, whose names are the targets' numbers.

use std::ops::RangeInclusive;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tutti_drives::{
    DRIVES_MAX, Device, FileTable, Layout, ResolverView, SliceKind, on_drive, stripe,
};
use tutti_sdk::config::{ByteSize, Check, Empty};
use tutti_sdk::{
    BackendContext, Capability, Code, Contract, Entry, Parcel, Resolved, Resolver, ResolverFactory,
    Result,
};

use crate::format::write_labels;
use crate::plan::plan_labels;
use crate::probe::Probe;
use crate::target::{DriveSet, RawTarget};

#[derive(Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Config {
    striped: bool,
    stripe_unit: ByteSize,
}

impl Default for Config {
    fn default() -> Self {
        Self { striped: true, stripe_unit: stripe::UNIT_DEFAULT }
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
        stripe::check_unit(config.stripe_unit, check)
    }
}

pub(crate) struct RawResolver(Vec<RawTarget>);

impl ResolverFactory for RawResolver {
    const TYPE: &'static str = "raw-block";
    type Config = Empty;

    fn build(_: Empty, view: Parcel, backend: &BackendContext) -> Result<Self> {
        let (config, files) = (backend.config::<RawNvme>()?, FileTable::default());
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
        // Nothing is written until every drive has been accepted.
        let probe = |(drive, device)| Probe::read(device).map_err(on_drive(drive));
        let probes: Vec<_> = devices.iter().enumerate().map(probe).collect::<Result<_>>()?;
        let labels = plan_labels(&probes, unit_bytes, claims)?;
        write_labels(&devices, &probes, &labels)?;
        let files: Arc<[_]> = devices.iter().map(|device| device.file().clone()).collect();
        let devices: Arc<[_]> = devices.into();
        let target = |set| RawTarget { set, devices: devices.clone(), files: files.clone() };
        Ok(Self(DriveSet::group(&labels).into_iter().map(target).collect()))
    }
}

impl Resolver for RawResolver {
    fn capabilities(&self) -> &[Capability] {
        &[Capability::LIST]
    }

    fn resolve(&self, name: &str) -> Result<Resolved> {
        let target = self.0.iter().find(|target| target.name() == name).ok_or_else(|| {
            let names = self.0.iter().map(RawTarget::name).collect::<Vec<_>>().join(", ");
            Code::NotFound.error(format!("raw targets have numbers; use one of: {names}"))
        })?;
        Ok(Resolved::new(Parcel::private(target.clone())))
    }

    fn list(&self, prefix: &str) -> Result<Vec<Entry>> {
        let all = self.0.iter().map(|target| Entry::new(target.name(), target.known_size()));
        Ok(all.filter(|entry| entry.name.starts_with(prefix)).collect())
    }
}
