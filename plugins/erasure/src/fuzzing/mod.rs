//! The entry point of `tests/fuzz/targets/erasure.rs`. It runs the real protocol on simulated
//! drives whose records `forge.rs` has given arbitrary contents and valid checksums.

mod forge;
#[cfg(test)]
mod tests;

use std::sync::LazyLock;

use fastrand::Rng;
use tutti_sdk::{Progress, Result};

use crate::geometry::Geometry;
use crate::set::Set;
use crate::sim::storage::{Medium, SECTOR_BYTES, SimStorage};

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
static INTACT: LazyLock<Vec<Medium>> = LazyLock::new(|| {
    let storage = SimStorage::new(Rng::with_seed(1), vec![Medium::default(); GEOMETRY.width()]);
    let set = Set::start(storage.array(GEOMETRY)).unwrap();
    let object = set.create(NAMES[0], OBJECT_BYTES).unwrap();
    let write = |workspace: &mut _| {
        object.write_all(workspace, 0, &[1; 2000])?;
        object.write_all(workspace, 9000, &[2; 1000])?;
        object.committer(workspace).flush()?;
        object.write_all(workspace, 100, &[3; 300])?;
        object.committer(workspace).flush()
    };
    set.array.with_workspace(write).unwrap();
    storage.world().media.clone()
});

/// Applies `edits` to an intact set, and uses it in every way. Each edit is a kind, two choices of
/// what it applies to, and a value.
pub fn run(edits: impl Iterator<Item = (u8, u8, u8, u64)>) {
    let storage = SimStorage::new(Rng::with_seed(2), INTACT.clone());
    let forger = forge::Forger::new(storage.array(GEOMETRY));
    edits.for_each(|edit| _ = forger.apply(edit));
    let Ok(set) = Set::start(storage.array(GEOMETRY)) else { return };
    let _ = (set.list(""), set.health(), set.catalog.replace_drives(&[0]));
    maintain(&set, false);
    NAMES.into_iter().for_each(|name| drop(use_object(&set, name)));
    maintain(&set, true);
    let _ = (set.create("new", 1), set.rename("new", NAMES[1]), set.remove(NAMES[0]));
}

fn maintain(set: &Set<SimStorage>, is_scrub: bool) {
    let mut progress = Progress::default();
    let is_over = |_| set.maintain(is_scrub, 4, &mut progress).is_err() || progress.finished;
    assert!((0..STEPS_MAX).any(is_over), "maintenance never ends");
}

fn use_object(set: &Set<SimStorage>, name: &str) -> Result<()> {
    let object = set.open(name)?;
    let size = object.size();
    set.array.with_workspace(|workspace| {
        for offset in [0, size.saturating_sub(600)] {
            let _ = object.read_to_vec(workspace, offset..offset + 600);
            if object.write_all(workspace, offset, &[4; 600]).is_ok()
                && let Ok(read) = object.read_to_vec(workspace, offset..offset + 600)
            {
                assert!(read == [4; 600], "a write reads back wrong");
            }
        }
        let mut committer = object.committer(workspace);
        let _ = (committer.flush(), committer.discard(size / 4..size / 2));
        committer.resize(size / 2)?;
        committer.resize(OBJECT_BYTES)
    })
}
