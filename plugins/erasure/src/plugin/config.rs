//! The `erasure-nvme` contract and its settings.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};
use tutti_drives::DRIVES_MAX;
use tutti_ec::{Codec, Matrix};
use tutti_sdk::config::{ByteSize, Check};
use tutti_sdk::{Contract, Result};

use crate::geometry::{Geometry, SECTOR_BYTES};

const STRIPE_UNIT_MAX: u64 = 1 << 20;

#[derive(Serialize, Deserialize)]
pub(super) struct Config {
    data_shards: u16,
    parity_shards: u16,
    #[serde(default = "default_stripe_unit")]
    stripe_unit: ByteSize,
    #[serde(default)]
    matrix: MatrixName,
}

fn default_stripe_unit() -> ByteSize {
    ByteSize(64 << 10)
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum MatrixName {
    #[default]
    Cauchy,
    Vandermonde,
}

impl Config {
    pub(super) fn geometry(&self) -> Geometry {
        Geometry::new(self.data_shards.into(), self.parity_shards.into(), self.stripe_unit.0)
    }

    pub(super) fn codec(&self) -> tutti_ec::Result<Codec> {
        let matrix = match self.matrix {
            MatrixName::Cauchy => Matrix::Cauchy,
            MatrixName::Vandermonde => Matrix::Vandermonde,
        };
        Codec::new(self.data_shards.into(), self.parity_shards.into(), matrix)
    }
}

pub(super) struct ErasureContract;

impl Contract for ErasureContract {
    const NAME: &'static str = "erasure-nvme";
    const RESOURCE: &'static str = "nvme";
    const SLICES: RangeInclusive<u32> = 3..=DRIVES_MAX;
    const RESOLVER: &'static str = "erasure-file";
    const SCHEME: &'static str = "ec";
    const DATAPATH: &'static str = "erasure-nvme";
    const TOLERATES_MISSING: bool = true;
    type Config = Config;

    fn check(config: &mut Config, check: &mut Check) -> Result<()> {
        let (data, parity) = (u32::from(config.data_shards), u32::from(config.parity_shards));
        if parity == 0 {
            let problem =
                "is 0, which survives no loss; write 1 or more, or use `striped-local-nvme`";
            return Err(check.invalid("parity_shards", problem));
        }
        if data <= parity {
            let problem = format!(
                "is {data}, so two separate groups of drives could each take writes; make it more \
                 than `parity_shards`, which is {parity}"
            );
            return Err(check.invalid("data_shards", problem));
        }
        if data + parity != check.slices() {
            let problem = format!(
                "{data} data and {parity} parity shards need {} drives, but the resource has {}; \
                 make them agree",
                data + parity,
                check.slices()
            );
            return Err(check.invalid("data_shards", problem));
        }
        let unit = config.stripe_unit.0;
        if !(1..=STRIPE_UNIT_MAX).contains(&unit) || !unit.is_multiple_of(SECTOR_BYTES as u64) {
            let problem = format!("is {unit}; write a multiple of 4KiB, from 4KiB to 1MiB");
            return Err(check.invalid("stripe_unit", problem));
        }
        config.codec().map(drop).map_err(|error| check.invalid("matrix", error))
    }
}
