//! The arithmetic of striping: which shard holds each byte of an object, and at what offset.

use std::ops::Range;

use crate::layout::Extent;

/// An object is cut into units, which go to the shards round-robin. A *stripe* is one unit from each
/// shard.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Geometry {
    /// The length of a unit.
    pub unit_bytes: u64,
    /// How many shards there are.
    pub shards: u64,
    /// The shard that holds the first unit. It is less than `shards`.
    pub rotation: u64,
}

impl Geometry {
    /// Where the object's byte `offset` is, and how many bytes of its unit start there.
    pub fn locate(&self, offset: u64) -> Extent {
        let (unit, within) = (offset / self.unit_bytes, offset % self.unit_bytes);
        Extent {
            drive: ((unit + self.rotation) % self.shards) as usize,
            offset: unit / self.shards * self.unit_bytes + within,
            length: self.unit_bytes - within,
        }
    }

    /// How many of the object's first `bytes` are in `shard`.
    pub fn bytes_in_shard(&self, shard: usize, bytes: u64) -> u64 {
        let (units, within) = (bytes / self.unit_bytes, bytes % self.unit_bytes);
        let position = (shard as u64 + self.shards - self.rotation) % self.shards;
        let in_last_stripe = match position.cmp(&(units % self.shards)) {
            std::cmp::Ordering::Less => self.unit_bytes,
            std::cmp::Ordering::Equal => within,
            std::cmp::Ordering::Greater => 0,
        };
        units / self.shards * self.unit_bytes + in_last_stripe
    }

    /// The length of every shard of an object of `size` bytes.
    pub fn shard_bytes(&self, size: u64) -> u64 {
        size.div_ceil(self.unit_bytes).div_ceil(self.shards).saturating_mul(self.unit_bytes)
    }

    /// The bytes of `shard` that only fill up the last stripe of an object of `size` bytes.
    pub fn padding(&self, shard: usize, size: u64) -> Range<u64> {
        self.bytes_in_shard(shard, size)..self.shard_bytes(size)
    }

    /// The size of the largest object of whole stripes that fits in shards of `shard_bytes`.
    pub fn size_of_whole_stripes(&self, shard_bytes: u64) -> u64 {
        (shard_bytes / self.unit_bytes * self.unit_bytes).saturating_mul(self.shards)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rotated_second_stripe() {
        let geometry = Geometry { unit_bytes: 4096, shards: 2, rotation: 1 };
        assert_eq!(geometry.locate(8292), Extent { drive: 1, offset: 4196, length: 3996 });
    }

    #[test]
    fn shares_and_lengths_agree_with_placing_each_byte() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let shards = random.u64(2..8);
            let geometry =
                Geometry { unit_bytes: random.u64(1..6), shards, rotation: random.u64(..shards) };
            let mut filled = vec![0; shards as usize];
            for size in 0..100 {
                let shares: Vec<_> =
                    (0..filled.len()).map(|n| geometry.bytes_in_shard(n, size)).collect();
                assert_eq!(shares, filled, "{geometry:?}, {size} bytes");
                let longest = filled.iter().max().unwrap().next_multiple_of(geometry.unit_bytes);
                assert_eq!(geometry.shard_bytes(size), longest);
                let Extent { drive, offset, .. } = geometry.locate(size);
                assert_eq!(offset, filled[drive]);
                filled[drive] += 1;
            }
        }
    }

    #[test]
    fn the_largest_values_do_not_overflow() {
        for unit_bytes in [4096, u64::MAX - 4095] {
            let geometry = Geometry { unit_bytes, shards: 256, rotation: 255 };
            let shares = (0..256).map(|shard| geometry.bytes_in_shard(shard, u64::MAX));
            assert_eq!(shares.sum::<u64>(), u64::MAX);
            assert!(geometry.locate(u64::MAX - 1).offset < geometry.shard_bytes(u64::MAX));
        }
    }
}
