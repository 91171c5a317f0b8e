//! Getting entries to the drives: tombstones, journal pages, and flushes.

use std::sync::Arc;
use std::time::Instant;

use tutti::Result;

use super::writer::{Scope, Writer};
use crate::format::entry::{self, MARK_BYTES};
use crate::format::label::{Label, Listing};
use crate::index::Segment;

impl Writer {
    /// Appends the pending tombstones to the head's journal, making room if it is full.
    pub(super) fn log_tombstones(&mut self) -> Result<()> {
        while !self.pending_tombstones.is_empty() {
            let mut state = self.core.state();
            let Some(head) = state.index.head() else {
                // With no segment, there is no value left for them to delete.
                self.pending_tombstones.clear();
                break;
            };
            while let Some(hash) = self
                .pending_tombstones
                .pop_if(|_| head.fits(head.data_end, head.pages_for(MARK_BYTES)))
            {
                let entry = entry::tombstone(head.next_sequence(), hash);
                head.log(&entry, true);
            }
            self.core.note_unjournalled(&mut state);
            drop(state);
            if !self.pending_tombstones.is_empty() {
                self.make_room_for_tombstones()?;
            }
        }
        Ok(())
    }

    fn make_room_for_tombstones(&mut self) -> Result<()> {
        self.check_files(Scope::Head)?;
        match self.make_room(0, MARK_BYTES) {
            // A delete must work on a full disk, even at the price of the oldest values.
            Err(error) if error.is_out_of_space() => self.evict().map(drop),
            result => result,
        }
    }

    /// Runs `step`, and evicts for as long as a full disk keeps it from recording a delete. On some
    /// backends and filesystems, even a write inside a reserved segment needs space.
    pub(super) fn evicting_if_full(&mut self, step: fn(&mut Self) -> Result<()>) -> Result<()> {
        loop {
            match step(self) {
                Err(error) if error.is_out_of_space() && self.has_unflushed_supersedes() => {
                    self.evict().and_then(|_| self.removal.finish())?;
                }
                result => return result,
            }
        }
    }

    fn has_unflushed_supersedes(&self) -> bool {
        let label = &self.label.label;
        let is_unflushed = |s: &Segment| s.superseding_pages > label.required_pages(s.file.number);
        !self.core.state().index.select(is_unflushed).is_empty()
    }

    /// Writes the unwritten end of every journal. What fails is tried again by the next call.
    pub(super) fn write_journals(&mut self) -> Result<()> {
        let mut state = self.core.state();
        state.unjournalled_since = None;
        let slots = state.index.select(|segment| segment.journal.has_tail());
        drop(state);
        if slots.is_empty() {
            return Ok(());
        }
        // With no directory to lock, only the label can show that a writer in another container has
        // taken over.
        if self.core.backend.directories.is_empty() || self.fenced_by.is_some() {
            self.check_ownership()?;
        }
        // New pages have this open's salt, and the next open accepts them only if the label has it
        // too.
        self.label.ensure_stored(&self.core.backend)?;
        let (core, mut result) = (&self.core, Ok(()));
        for slot in slots {
            let mut state = core.state();
            let segment = &mut state.index.segments[slot];
            let file = segment.file.clone();
            let (commit, pages) = segment.journal.seal(core.id, &file);
            segment.needs_flush = true;
            if core.backend.buffers_writes {
                self.unflushed_since.get_or_insert_with(Instant::now);
            }
            drop(state);
            let pages = pages.register(&core.backend.runtime);
            match pages.and_then(|pages| core.backend.write(&file.target, commit.offset, &pages)) {
                Ok(()) => core.state().index.segments[slot].journal.committed(&commit),
                Err(error) => result = result.and(Err(error)),
            }
        }
        result
    }

    /// Makes every change so far durable.
    pub(super) fn flush(&mut self) -> Result<()> {
        self.wait_for_writes();
        let checked = self.check_files(self.scope_of_flush());
        self.fenced_by.clone().map_or_else(|| checked.and(self.persist()), Err)
    }

    pub(super) fn wait_for_writes(&self) {
        let is_writing = |segment: &Segment| segment.reserved_pages > 0;
        drop(self.core.wait_until(|state| state.index.select(is_writing).is_empty()));
    }

    /// Makes the journals and the label durable. No write may be in flight.
    pub(super) fn persist(&mut self) -> Result<()> {
        // Run every step even if one fails.
        let steps = [
            self.log_tombstones(),
            self.evicting_if_full(Self::write_journals),
            self.removal.finish().and_then(|()| self.removal.remove_deferred(|| false)),
            self.evicting_if_full(Self::flush_journals),
        ];
        steps.into_iter().collect::<Result<()>>()?;
        self.evicting_if_full(Self::write_required_pages)
    }

    /// Flushes the segments whose journals have been written to. It waits for no put, as one on a
    /// stream may take for ever.
    pub(super) fn flush_journals(&mut self) -> Result<()> {
        self.unflushed_since = None;
        let slots = self.core.state().index.select(|segment| segment.needs_flush);
        let flush = |slot: usize| {
            let file = Arc::clone(&self.core.state().index.segments[slot].file);
            file.target.flush()?;
            self.core.state().index.segments[slot].needs_flush = false;
            Ok(())
        };
        slots.into_iter().map(flush).fold(Ok(()), Result::and)
    }

    /// Records in the label which segments the store has, and how many pages of each journal are
    /// required. It must follow the flush, as those pages must be durable.
    ///
    /// Until the label disowns an evicted segment, a power cut could bring that back, and with it a
    /// key that was deleted after its eviction and so has no tombstone.
    fn write_required_pages(&mut self) -> Result<()> {
        let label = self.list_segments(|segment| segment.superseding_pages);
        let is_new =
            |one: &Listing| one.required_pages != self.label.label.required_pages(one.segment);
        if self.is_label_stale || label.listings.iter().any(is_new) {
            self.label.update(&self.core.backend, label)?;
            self.is_label_stale = false;
        }
        Ok(())
    }

    /// Records in the label that a segment and all older ones are no longer part of the store.
    pub(super) fn disown_up_to(&mut self, number: u64) -> Result<()> {
        let mut label = self.label.label.clone();
        label.listings.retain(|listing| listing.segment > number);
        label.next_segment = label.next_segment.max(number.saturating_add(1));
        self.label.update(&self.core.backend, label)
    }

    /// The label, with the segments that the index has now.
    pub(super) fn list_segments(&self, required_pages: impl Fn(&Segment) -> u32) -> Label {
        let index = &self.core.state().index;
        let listings =
            index.order.iter().map(|&slot| &index.segments[slot]).map(|segment| Listing {
                segment: segment.file.number,
                pages_at_open: segment.journal.pages_at_open,
                required_pages: required_pages(segment),
            });
        let (listings, next_segment) = (listings.collect(), self.next_segment);
        Label { listings, next_segment, ..self.label.label.clone() }
    }
}
