//! The entry point for `tests/fuzz/targets/raw.rs`, which has no block devices to give the resolver.

use tutti_drives::stripe::Record;

use crate::label::{LABEL_BYTES, Label, RESERVED_BYTES};
use crate::plan::plan_labels;
use crate::probe::{Contents, Probe};
use crate::target::DriveSet;

const DRIVE_BYTES: u64 = 10 << 20;

/// Assembles drives that start with `heads`, and panics unless the targets are safe to use.
pub fn assemble(heads: &[Vec<u8>], unit_bytes: Option<u64>) {
    let probe = |(drive, head): (usize, &Vec<u8>)| {
        let label = Label::decode(&head[..head.len().min(LABEL_BYTES)], &drive).ok().flatten();
        let contents = label.map_or(Contents::Blank, Contents::Labelled);
        Probe { path: drive.to_string(), size: DRIVE_BYTES, contents, token: String::new() }
    };
    let probes: Vec<_> = heads.iter().enumerate().map(probe).collect();
    let Ok(labels) = plan_labels(&probes, unit_bytes, &[]) else { return };
    for label in &labels {
        assert_eq!(label.encode().len(), LABEL_BYTES, "a label outgrows its place");
    }
    let sets = DriveSet::group(&labels);
    let mut drives: Vec<_> = sets.iter().flat_map(|set| set.drives.clone()).collect();
    drives.sort_unstable();
    assert!(drives.into_iter().eq(0..heads.len()), "a drive is in no target, or in two");
    for set in sets {
        let size = set.shard_bytes * set.geometry.shards;
        assert!(set.geometry.locate(size - 1).drive < set.drives.len());
        for shard in 0..set.drives.len() {
            let end = set.geometry.bytes_in_shard(shard, size);
            assert!(end <= set.shard_bytes, "a target reaches past its part of a drive");
            assert!(end <= DRIVE_BYTES - 2 * RESERVED_BYTES);
        }
    }
}
