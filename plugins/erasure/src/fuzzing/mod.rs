//! The way in for `tests/fuzz/targets/erasure.rs`: the real protocol, on simulated drives whose records
//! say anything under valid checksums.

#[cfg(not(test))]
#[expect(dead_code, reason = "crashes and faults are for the simulation")]
#[path = "../sim/disk.rs"]
mod disk;
mod forge;
#[cfg(test)]
mod tests;

use std::sync::{Arc, LazyLock, Mutex};

use disk::{Platter, SECTOR_BYTES, SimDisk, World};
use tutti_ec::{Codec, Matrix};
use tutti_sdk::{Progress, Result};

use crate::array::Array;
use crate::geometry::Geometry;
use crate::set::Set;
#[cfg(test)]
use crate::sim::disk;

/// So small that an object of a few KiB has all three tiers of the map.
const GEOMETRY: Geometry = Geometry {
    data: 2,
    parity: 1,
    sector: SECTOR_BYTES,
    unit_rows: 2,
    fanout: 7,
    tier_slots: 1,
    log_rows: 8,
    band_bytes_min: 4 * SECTOR_BYTES as u64,
    cached_pages_max: 16,
};
const OBJECT_BYTES: u64 = 10_000;
const NAMES: [&str; 3] = ["a", "b", "c"];
/// Far more than the largest objects need.
const STEPS_MAX: usize = 1000;

/// Drives with one object, whose writer died with rows in its log.
static SOUND: LazyLock<Vec<Platter>> = LazyLock::new(|| {
    let disk = disk_with(vec![Platter::default(); GEOMETRY.width()], 1);
    let set = Set::start(array(&disk)).unwrap();
    let object = set.create(NAMES[0], OBJECT_BYTES).unwrap();
    let write = |space: &mut _| {
        object.write_all(space, 0, &[1; 2000])?;
        object.write_all(space, 9000, &[2; 1000])?;
        object.flush(space)?;
        object.write_all(space, 100, &[3; 300])?;
        object.flush(space)
    };
    set.array.work(write).unwrap();
    disk.world().platters.clone()
});

/// Applies `edits` to a sound set, and uses it in every way. Each edit is a kind, two choices of
/// what it applies to, and a value.
pub fn run(edits: impl Iterator<Item = (u8, u8, u8, u64)>) {
    let disk = disk_with(SOUND.clone(), 2);
    let forger = forge::Forger::new(array(&disk));
    edits.for_each(|edit| _ = forger.apply(edit));
    let Ok(set) = Set::start(array(&disk)) else { return };
    let _ = (set.list(""), set.health(), set.replace(&[0]));
    maintain(&set, false);
    NAMES.into_iter().for_each(|name| drop(use_object(&set, name)));
    maintain(&set, true);
    let _ = (set.create("new", 1), set.rename("new", NAMES[1]), set.remove(NAMES[0]));
}

fn disk_with(platters: Vec<Platter>, seed: u64) -> SimDisk {
    let mut world = World::new(fastrand::Rng::with_seed(seed), platters.len());
    world.platters = platters;
    SimDisk(Arc::new(Mutex::new(world)))
}

fn array(disk: &SimDisk) -> Array<SimDisk> {
    let codec = Codec::new(GEOMETRY.data, GEOMETRY.parity, Matrix::Cauchy).unwrap();
    Array::new(disk.clone(), GEOMETRY, codec)
}

fn maintain(set: &Arc<Set<SimDisk>>, is_scrub: bool) {
    let mut progress = Progress::default();
    let is_over = |_| set.maintain(is_scrub, 4, &mut progress).is_err() || progress.finished;
    assert!((0..STEPS_MAX).any(is_over), "maintenance never ends");
}

fn use_object(set: &Arc<Set<SimDisk>>, name: &str) -> Result<()> {
    let object = set.open(name)?;
    let size = object.size();
    set.array.work(|space| {
        for offset in [0, size.saturating_sub(600)] {
            let _ = object.read_to_vec(space, offset..offset + 600);
            if object.write_all(space, offset, &[4; 600]).is_ok()
                && let Ok(read) = object.read_to_vec(space, offset..offset + 600)
            {
                assert!(read == [4; 600], "a write reads back wrong");
            }
        }
        let _ = (object.flush(space), object.discard(space, size / 4..size / 2));
        object.resize(space, size / 2)?;
        object.resize(space, OBJECT_BYTES)
    })
}
