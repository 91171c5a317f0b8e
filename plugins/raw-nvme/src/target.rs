//! An open raw target: where its bytes are on the drives, and its discard and flush.

use std::collections::BTreeMap;
use std::sync::Arc;

use tutti_drives::stripe::Geometry;
use tutti_drives::{Device, Extent, File, Layout, for_each_drive};
use tutti_sdk::{Capability, ParcelType, Result, Target};

use crate::label::{Label, RESERVED_BYTES};

/// The drives that form one target.
#[derive(Clone)]
pub(crate) struct DriveSet {
    number: usize,
    pub(crate) geometry: Geometry,
    pub(crate) shard_bytes: u64,
    /// For each shard, the index of its drive in the config.
    pub(crate) drives: Vec<usize>,
}

impl DriveSet {
    /// Groups drives into targets, given each drive's label.
    pub(crate) fn group(labels: &[Label]) -> Vec<Self> {
        let mut sets = BTreeMap::new();
        for (drive, label) in labels.iter().enumerate() {
            let Label { number, shard, shards, unit, bytes, .. } = *label;
            let unit_bytes = if unit == 0 { bytes } else { unit };
            let geometry = Geometry { unit_bytes, shards: shards as u64, rotation: 0 };
            let set = Self { number, geometry, shard_bytes: bytes, drives: vec![0; shards] };
            sets.entry(number).or_insert(set).drives[shard] = drive;
        }
        sets.into_values().collect()
    }
}

#[derive(Clone)]
pub(crate) struct RawTarget {
    pub(crate) set: DriveSet,
    /// All of the backend's drives, in the order of the config. `files` has their files.
    pub(crate) devices: Arc<[Device]>,
    pub(crate) files: Arc<[Arc<File>]>,
}

impl RawTarget {
    pub(crate) fn name(&self) -> String {
        self.set.number.to_string()
    }

    fn for_each_shard(&self, work: impl Fn(usize, &Device) -> Result<()> + Sync) -> Result<()> {
        for_each_drive(self.devices.len(), &|drive| {
            let shard = self.set.drives.iter().position(|&member| member == drive);
            shard.map_or(Ok(()), |shard| work(shard, &self.devices[drive]))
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
        let on_device =
            |shard, bytes| RESERVED_BYTES + self.set.geometry.bytes_in_shard(shard, bytes);
        self.for_each_shard(|shard, device| {
            device.zero(on_device(shard, offset)..on_device(shard, offset + length))
        })
    }

    fn flush(&self) -> Result<()> {
        self.for_each_shard(|_, device| device.file().flush())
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
        &self.files
    }

    fn locate(&self, offset: u64) -> Extent {
        let Extent { drive: shard, offset, length } = self.set.geometry.locate(offset);
        Extent { drive: self.set.drives[shard], offset: RESERVED_BYTES + offset, length }
    }

    fn known_size(&self) -> u64 {
        self.set.shard_bytes * self.set.geometry.shards
    }
}
