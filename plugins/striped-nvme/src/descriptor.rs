//! The descriptor: a record beside each shard, with the object's id, geometry and exact size.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tutti_drives::File;
use tutti_drives::stripe::{Geometry, Record};
use tutti_sdk::{Code, Error, Result};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Descriptor {
    /// The same in all of an object's descriptors, and kept by a rename.
    pub(crate) id: String,
    pub(crate) shard: usize,
    pub(crate) shards: usize,
    pub(crate) unit: u64,
    pub(crate) rotation: u64,
    pub(crate) size: u64,
    /// Set only in shard 0's descriptor, during a resize. The other descriptors' sizes are then stale.
    pub(crate) resizing: bool,
}

impl Record for Descriptor {
    const KIND: &'static str = "tutti-stripe";
}

impl Descriptor {
    pub(crate) fn read(file: &Arc<File>) -> Result<Self> {
        let found = Self::load(file)?.filter(|found| found.rotation < found.shards as u64);
        found.ok_or_else(|| damaged(format!("{} is damaged", file.path())))
    }

    pub(crate) fn geometry(&self) -> Geometry {
        Geometry { unit_bytes: self.unit, shards: self.shards as u64, rotation: self.rotation }
    }

    pub(crate) fn for_shard(&self, shard: usize) -> Self {
        Self { shard, ..self.clone() }
    }

    /// The extended attribute that ties the shard file, which has no header, to this descriptor.
    pub(crate) fn label(&self) -> String {
        format!("1 {} {}", self.id, self.shard)
    }

    /// Fails unless this descriptor, read from `file`, is for shard `shard` of `shards`.
    pub(crate) fn expect_position(&self, file: &File, shard: usize, shards: usize) -> Result<()> {
        if (self.shard, self.shards) == (shard, shards) {
            return Ok(());
        }
        Err(Code::InvalidArgument.error(format!(
            "{} is for shard {} of {}, but this is drive {shard} of {shards}; grant the drives \
             that the object was made on, in the same order",
            file.path(),
            self.shard,
            self.shards
        )))
    }

    /// Fails unless this descriptor, read from `file`, agrees with shard 0's, which is `first`.
    pub(crate) fn expect_same_object(&self, file: &File, first: &Self) -> Result<()> {
        let difference = if self.id != first.id {
            format!("object id {}, not {}", self.id, first.id)
        } else if self.unit != first.unit {
            format!("unit {}, not {}", self.unit, first.unit)
        } else if self.rotation != first.rotation {
            format!("rotation {}, not {}", self.rotation, first.rotation)
        } else if self.size != first.size && !first.resizing {
            format!("size {}, not {}", self.size, first.size)
        } else {
            return Ok(());
        };
        Err(damaged(format!("{} has {difference} as on drive 0", file.path())))
    }
}

pub(crate) fn damaged(cause: String) -> Error {
    Code::DataLoss.error(format!("{cause}; restore that file, or remove the object"))
}
