//! The engine in plain Rust, which also finishes what is too short for a vector.

use std::ops::Range;

use super::job::{Job, Mode};
use crate::{SECTOR_BYTES, crc32c, field};

pub(super) fn run(job: &mut Job, mut mode: Mode) {
    // A sector at a time, so that the sources are still in cache for the next row.
    for start in (0..job.length).step_by(SECTOR_BYTES) {
        let range = start..job.length.min(start + SECTOR_BYTES);
        match &mut mode {
            Mode::Set => set(job, range),
            Mode::SetWithCrc(crcs) => {
                set(job, range.clone());
                checksum(job, range, crcs);
            }
            Mode::Update => update(job, range),
        }
    }
}

fn set(job: &mut Job, range: Range<usize>) {
    for (row, target) in job.targets.iter_mut().enumerate() {
        let target = &mut target[range.clone()];
        target.fill(0);
        for source in job.sources {
            let factor = job.tables.factors[source.column * job.tables.rows() + row];
            field::add_multiple(target, factor, &source.bytes[range.clone()]);
        }
    }
}

pub(super) fn update(job: &mut Job, range: Range<usize>) {
    for (row, target) in job.targets.iter_mut().enumerate() {
        for source in job.sources {
            let factor = job.tables.factors[source.column * job.tables.rows() + row];
            let multiples = field::multiples(factor);
            let pairs = source.old[range.clone()].iter().zip(&source.bytes[range.clone()]);
            for (to, (old, new)) in target[range.clone()].iter_mut().zip(pairs) {
                *to ^= multiples[usize::from(old ^ new)];
            }
        }
    }
}

/// Stores the checksum of the sector at `range` of every block.
pub(super) fn checksum(job: &Job, range: Range<usize>, crcs: &mut [u32]) {
    let sources = job.sources.iter().map(|source| source.bytes);
    let blocks = sources.chain(job.targets.iter().map(|target| &**target));
    for (block, crcs) in blocks.zip(crcs.chunks_mut(job.length.div_ceil(SECTOR_BYTES))) {
        crcs[range.start / SECTOR_BYTES] = crc32c(&block[range.clone()]);
    }
}
