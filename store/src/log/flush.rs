//! Getting entries to the drives: tombstones, journal pages, and flushes.

use std::sync::Arc;
use std::time::Instant;

use tutti::Result;

use super::state::Log;
use super::writer::{Scope, Writer};
use crate::format::entry::MARK_BYTES;
use crate::format::label::{Label, Listing};
use crate::index::Segment;
use crate::stepping::{Bug, is_planted};

impl Log {
    /// Writes the unwritten end of every journal. What fails is tried again by the next call. The label
    /// must have been stored, as the next open accepts new pages only with the label's salt.
    pub(super) fn write_journals(&self) -> Result<()> {
        let (_journals, mut result) = (self.journals.lock(), Ok(()));
        let mut state = self.state();
        state.unjournalled_since = None;
        let slots = state.index.select(|segment| segment.journal.has_tail());
        let mut commits = Vec::new();
        for slot in slots {
            let segment = &mut state.index.segments[slot];
            let file = segment.file.clone();
            commits.push((segment.journal.seal(self.common.id, &file), file));
        }
        drop(state);
        for ((commit, pages), file) in commits {
            let pages = pages.register(&self.backend.runtime);
            let written =
                pages.and_then(|pages| self.backend.write(&file.target, commit.offset, &pages));
            let (number, mut state) = (file.number, self.state());
            if self.backend.buffers_writes {
                state.unflushed_since.get_or_insert_with(Instant::now);
            }
            // The segment may have been evicted meanwhile, and its removal then waits for `file`.
            let Some(slot) = state.index.slot_of(number) else {
                drop(state);
                self.release(file);
                continue;
            };
            let segment = &mut state.index.segments[slot];
            segment.needs_flush = true;
            result = result.and(written.map(|()| segment.journal.committed(&commit)));
            drop(file);
        }
        result
    }
}

impl Writer {
    /// Appends the pending tombstones to the head's journal, making room if it is full.
    pub(super) fn log_tombstones(&mut self) -> Result<()> {
        while !self.log.append_tombstones(&mut self.log.state()) {
            if self.log.state().index.order.is_empty() {
                // Once no segment is left, there is no value for them to delete.
                self.removal.finish()?;
                self.log.state().pending_tombstones.clear();
            } else {
                self.make_room_for_tombstones()?;
            }
        }
        Ok(())
    }

    /// Makes every delete and replace so far survive a kill.
    pub(crate) fn settle_tombstones(&mut self) -> Result<()> {
        let tombstones = self.log.state().tombstones;
        self.log_tombstones()?;
        self.evicting_if_full(Self::write_journals)?;
        // An evicted segment takes its unwritten tombstones with it, so it must be gone.
        self.removal.finish()?;
        self.log.state().settled_tombstones = tombstones;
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
        !self.log.state().index.select(is_unflushed).is_empty()
    }

    /// As [`Log::write_journals`], once the label allows it.
    pub(super) fn write_journals(&mut self) -> Result<()> {
        let mut state = self.log.state();
        state.unjournalled_since = None;
        if state.index.segments.iter().all(|(_, segment)| !segment.journal.has_tail()) {
            return Ok(());
        }
        drop(state);
        // With no directory to lock, only the label can show that a writer in another container has
        // taken over.
        if self.log.backend.directories.is_empty() || self.fenced_by.is_some() {
            self.check_ownership()?;
        }
        self.label.ensure_stored(&self.log.backend)?;
        self.log.write_journals()
    }

    /// Makes every delete and every committed put durable.
    pub(crate) fn flush(&mut self) -> Result<()> {
        let checked = self.check_files(self.scope_of_flush());
        self.fenced_by.clone().map_or_else(|| checked.and(self.persist()), Err)
    }

    pub(super) fn flush_at_close(&mut self) -> Result<()> {
        // Losing hit marks costs no value, so it does not fail the close.
        let _ = self.sweep(true);
        self.flush()
    }

    /// Makes the journals and the label durable.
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

    /// Flushes the segments whose journals have been written to.
    pub(super) fn flush_journals(&mut self) -> Result<()> {
        self.log.state().unflushed_since = None;
        let slots = self.log.state().index.select(|segment| segment.needs_flush);
        let flush = |slot: usize| {
            // Pages that another thread writes during the flush set the flag again.
            let set = |needs_flush| self.log.state().index.segments[slot].needs_flush = needs_flush;
            let file = Arc::clone(&self.log.state().index.segments[slot].file);
            set(false);
            if is_planted(Bug::NoSync) {
                return Ok(());
            }
            self.log.backend.flush(&file.target).inspect_err(|_| set(true))
        };
        slots.into_iter().map(flush).fold(Ok(()), Result::and)
    }

    /// Records in the label which segments the store has, and how many pages of each journal are
    /// required. It must follow the flush, as those pages must be durable.
    ///
    /// Until the label disowns an evicted segment, a power cut could bring that back, and with it a
    /// key that was deleted after its eviction and so has no tombstone.
    fn write_required_pages(&mut self) -> Result<()> {
        self.label.ensure_stored(&self.log.backend)?;
        let label = self.list_segments(|segment| segment.superseding_pages);
        let is_new =
            |one: &Listing| one.required_pages != self.label.label.required_pages(one.segment);
        if self.is_label_stale || label.listings.iter().any(is_new) {
            self.label.update(&self.log.backend, label)?;
            self.is_label_stale = false;
        }
        Ok(())
    }

    /// Records in the label that a segment and all older ones are no longer part of the store.
    pub(super) fn disown_up_to(&mut self, number: u64) -> Result<()> {
        let mut label = self.label.label.clone();
        label.listings.retain(|listing| listing.segment > number);
        label.next_segment = label.next_segment.max(number.saturating_add(1));
        self.label.update(&self.log.backend, label)
    }

    /// The label, with the segments that the index has now.
    pub(super) fn list_segments(&self, required_pages: impl Fn(&Segment) -> u32) -> Label {
        let index = &self.log.state().index;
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
