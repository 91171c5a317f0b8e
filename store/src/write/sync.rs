//! Getting entries to the drives: tombstones, journal pages, and flushes.

use std::sync::Arc;
use std::time::Instant;

use tutti::Result;

use super::Writer;
use crate::format::entry::{self, TOMBSTONE_BYTES};
use crate::format::label::{Label, Listing};
use crate::index::Segment;
use crate::shared::State;

impl Writer {
    /// Logs the tombstones that are owed.
    pub(super) fn settle(&mut self) -> Result<()> {
        while !self.owed.is_empty() {
            let mut state = self.shared.state();
            let Some(head) = state.index.head() else {
                // No value is left for them to cancel.
                self.owed.clear();
                break;
            };
            let pages = |head: &Segment| {
                head.journal.pages_with(TOMBSTONE_BYTES) - head.journal.pages_with(0)
            };
            while let Some(hash) = self.owed.pop_if(|_| head.fits(head.data_end, pages(head))) {
                let entry = entry::tombstone(head.next_turn(), hash);
                head.log(&entry, true);
            }
            self.shared.note_unjournalled(&mut state);
            drop(state);
            if !self.owed.is_empty() {
                self.make_room_for_tombstones()?;
            }
        }
        Ok(())
    }

    fn make_room_for_tombstones(&mut self) -> Result<()> {
        self.check_ownership()?;
        match self.make_room(0, TOMBSTONE_BYTES) {
            // A delete must work on a full disk, even at the price of the oldest values.
            Err(error) if error.is_out_of_space() => self.evict().map(drop),
            result => result,
        }
    }

    /// Runs `step`, and evicts for as long as a full disk keeps it from recording a delete. On some
    /// backends and filesystems, even a write inside a reserved segment needs space.
    pub(super) fn despite_full_disk(&mut self, step: fn(&mut Self) -> Result<()>) -> Result<()> {
        loop {
            match step(self) {
                Err(error) if error.is_out_of_space() && self.has_unmarked_cancels() => {
                    self.evict().and_then(|_| self.removal.finish())?;
                }
                result => return result,
            }
        }
    }

    fn has_unmarked_cancels(&self) -> bool {
        let label = &self.label.label;
        let is_unmarked = |s: &Segment| s.cancelling_pages > label.marked_pages(s.object.number);
        !select(&self.shared.state(), is_unmarked).is_empty()
    }

    /// Writes the unwritten end of every journal. What fails is tried again by the next call.
    pub(super) fn write_journals(&mut self) -> Result<()> {
        let mut state = self.shared.state();
        state.unjournalled_since = None;
        let keys = select(&state, |segment| segment.journal.has_tail());
        drop(state);
        if keys.is_empty() {
            return Ok(());
        }
        // With no directory to lock, only the label shows a writer in another container.
        if self.shared.site.directories.is_empty() || self.displaced.is_some() {
            self.check_ownership()?;
        }
        // New pages have this open's salt, and count only if the label has it too.
        self.label.ensure_stored(&self.shared.site)?;
        let (shared, mut result) = (&self.shared, Ok(()));
        for key in keys {
            let mut state = shared.state();
            let segment = &mut state.index.segments[key];
            let object = segment.object.clone();
            let (commit, pages) = segment.journal.seal(shared.id, &object);
            segment.needs_flush = true;
            if shared.site.holds_writes {
                self.unflushed_since.get_or_insert_with(Instant::now);
            }
            drop(state);
            let pages = pages.register(&shared.site.runtime);
            match pages.and_then(|pages| shared.site.write(&object.target, commit.offset, &pages)) {
                Ok(()) => shared.state().index.segments[key].journal.committed(&commit),
                Err(error) => result = result.and(Err(error)),
            }
        }
        result
    }

    /// Makes every change so far durable.
    pub(super) fn flush(&mut self) -> Result<()> {
        self.wait_for_writes();
        let checked = self.check_files(self.scope_of_flush());
        self.displaced.clone().map_or_else(|| checked.and(self.persist()), Err)
    }

    pub(super) fn wait_for_writes(&self) {
        let is_writing = |segment: &Segment| segment.promised_pages > 0;
        drop(self.shared.wait_until(|state| select(state, is_writing).is_empty()));
    }

    /// The flush itself, when no write is in flight.
    pub(super) fn persist(&mut self) -> Result<()> {
        // Run every step even if one fails. Wait for the removal too: until that segment is gone, a
        // key deleted after its eviction has no tombstone and would return after a crash.
        let steps = [
            self.settle(),
            self.despite_full_disk(Self::write_journals),
            self.removal.finish(),
            self.despite_full_disk(Self::flush_journals),
        ];
        steps.into_iter().collect::<Result<()>>()?;
        self.despite_full_disk(Self::write_marks)
    }

    /// Makes what the journals have durable. It waits for no put, as one on a stream may take for ever.
    pub(super) fn flush_journals(&mut self) -> Result<()> {
        self.unflushed_since = None;
        let keys = select(&self.shared.state(), |segment| segment.needs_flush);
        let flush = |key: usize| {
            let object = Arc::clone(&self.shared.state().index.segments[key].object);
            object.target.flush()?;
            self.shared.state().index.segments[key].needs_flush = false;
            Ok(())
        };
        keys.into_iter().map(flush).fold(Ok(()), Result::and)
    }

    /// Only what is durable may be marked, so this follows the flush.
    fn write_marks(&mut self) -> Result<()> {
        let label = self.list_segments(|segment| segment.cancelling_pages);
        let is_new = |one: &Listing| one.marked_pages != self.label.label.marked_pages(one.segment);
        if self.has_lost_segments || label.listings.iter().any(is_new) {
            self.label.update(&self.shared.site, label)?;
            self.has_lost_segments = false;
        }
        Ok(())
    }

    /// The label, with the segments that the index has now.
    pub(super) fn list_segments(&self, marked_pages: impl Fn(&Segment) -> u32) -> Label {
        let index = &self.shared.state().index;
        let listings = index.order.iter().map(|&key| &index.segments[key]).map(|segment| Listing {
            segment: segment.object.number,
            pages_at_open: segment.journal.pages_at_open,
            marked_pages: marked_pages(segment),
        });
        let (listings, next_segment) = (listings.collect(), self.next_segment);
        Label { listings, next_segment, ..self.label.label.clone() }
    }
}

/// The keys of some segments, oldest first. Only the writer removes any, so they stay valid.
pub(super) fn select(state: &State, wanted: impl Fn(&Segment) -> bool) -> Vec<usize> {
    let index = &state.index;
    index.order.iter().copied().filter(|&key| wanted(&index.segments[key])).collect()
}
