//! The yardstick: a cache that always evicts the block which was used least recently.

use std::collections::BTreeMap;

use super::Counts;
use super::trace::Trace;

pub(super) fn replay(trace: &Trace, capacity_blocks: u64) -> Counts {
    // The time at which each present block was last used, and those blocks by that time.
    let (mut last_use, mut by_time) = (vec![None; trace.unique_blocks as usize], BTreeMap::new());
    let (mut counts, mut now) = (Counts::default(), 0u64);
    for blocks in &trace.requests {
        counts.hits += blocks.iter().take_while(|&&block| last_use[block].is_some()).count() as u64;
        for &block in blocks {
            now += 1;
            match last_use[block].replace(now) {
                Some(time) => _ = by_time.remove(&time),
                None => counts.offered += 1,
            }
            by_time.insert(now, block);
        }
        while by_time.len() as u64 > capacity_blocks
            && let Some((_, block)) = by_time.pop_first()
        {
            last_use[block] = None;
        }
    }
    Counts { written: counts.offered, ..counts }
}
