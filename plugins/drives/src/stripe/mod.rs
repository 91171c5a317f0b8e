//! What the striped and raw backends share: the `stripe_unit` setting, the [`Geometry`] that maps an
//! object's bytes to shards, and the checksummed [`Record`] in which both store their metadata.

mod geometry;
mod record;

pub use geometry::Geometry;
pub use record::{RECORD_ALIGN_BYTES, Record, new_id};
use tutti_sdk::Result;
use tutti_sdk::config::{ByteSize, Check};

/// The `stripe_unit` of a backend whose config has none.
pub const UNIT_DEFAULT: ByteSize = ByteSize(512 << 10);
const UNIT_ALIGN_BYTES: u64 = 4096;

/// Validates a backend's `stripe_unit`.
pub fn check_unit(ByteSize(unit): ByteSize, check: &Check) -> Result<()> {
    if unit > 0 && unit.is_multiple_of(UNIT_ALIGN_BYTES) {
        return Ok(());
    }
    let fault =
        format!("is {unit}; write a multiple of {UNIT_ALIGN_BYTES} above 0, such as 512KiB");
    Err(check.invalid("stripe_unit", fault))
}
