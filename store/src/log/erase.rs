//! Erasing the bytes of deleted values, which otherwise stay until their segment is evicted.

use std::collections::HashSet;
use std::ops::Range;

use tutti::{Code, Result};

use super::state::Log;
use super::writer::Writer;
use crate::format::entry::{Entry, prefix_of};
use crate::format::page::PAIR_BYTES;
use crate::format::{BLOCK_BYTES, Prefix};
use crate::recover;

impl Log {
    /// Erases the values of one namespace or of all, except those that are live. It takes the writer
    /// for one segment at a time, so puts go on.
    pub(crate) fn erase(&self, namespace: Option<Prefix>) -> Result<()> {
        self.as_writer(|writer| {
            drop(self.wait_for_writes(None));
            while writer.oldest_is_empty() && writer.evict()? {}
            writer.removal.remove_deferred(|| true)?;
            writer.flush()
        })?;
        let erase = |number| self.as_writer(|writer| writer.erase_segment(number, namespace));
        self.segment_numbers().into_iter().try_for_each(erase)
    }
}

impl Writer {
    fn erase_segment(&mut self, number: u64, namespace: Option<Prefix>) -> Result<()> {
        let (log, backend) = (self.log.clone(), self.log.backend.clone());
        let Some(slot) = log.state().index.slot_of(number) else { return Ok(()) };
        drop(log.wait_for_writes(Some(slot)));
        self.write_journals()?;
        let state = log.state();
        let segment = &state.index.segments[slot];
        let (file, pages) = (segment.file.clone(), segment.journal.pages_with(0));
        let live = segment.live().map(|it| it.offset..it.offset + segment.shape(it).bytes());
        let mut live: Vec<_> = live.filter(|range| !range.is_empty()).collect();
        drop(state);
        live.sort_unstable_by_key(|range| range.start);

        // Whole blocks between the live values cover what failed or unjournalled puts have left too.
        let journal_start = file.bytes.saturating_sub(u64::from(pages) * PAIR_BYTES);
        let starts = [0].into_iter().chain(live.iter().map(|range| range.end));
        let ends = live.iter().map(|range| range.start).chain([journal_start]);
        let gaps = starts.zip(ends).map(|(start, end)| whole_blocks(start..end));
        let gaps: Vec<_> = gaps.filter(|gap| !gap.is_empty()).collect();

        // Dead values that share a block with live ones are found in the journal.
        let live_starts: HashSet<_> = live.iter().map(|range| range.start).collect();
        let dead_range = |entry: &Entry<'_>| {
            let is_wanted = namespace.is_none_or(|prefix| prefix == prefix_of(entry.key));
            let end = entry.value_end(journal_start).filter(|_| is_wanted)?;
            (!live_starts.contains(&entry.offset)).then_some(entry.offset..end)
        };
        let dead = recover::stored_values(&backend, log.common.id, &file, pages, dead_range);
        let dead = dead.ok_or_else(|| {
            let uri = backend.segment_uri(number);
            Code::DataLoss.error(format!("cannot read the journal of {uri}; clear the whole store"))
        })?;
        let is_in_gap = |range: &Range<u64>| {
            let after = gaps.partition_point(|gap| gap.start <= range.start);
            gaps[..after].last().is_some_and(|gap| range.end <= gap.end)
        };
        let rest =
            dead.into_iter().flatten().filter(|range| !range.is_empty() && !is_in_gap(range));
        gaps.iter().cloned().chain(rest).try_for_each(|range| backend.erase(&file, range))?;
        backend.flush(&file.target)
    }
}

fn whole_blocks(range: Range<u64>) -> Range<u64> {
    range.start.next_multiple_of(BLOCK_BYTES)..range.end / BLOCK_BYTES * BLOCK_BYTES
}
