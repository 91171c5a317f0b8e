//! Noticing that an operator or a cleaner has removed the store's files, and carrying on without them.
//!
//! An open file keeps working after it is removed, so the writer looks the names up: before each new
//! segment, at each flush, after a suspicious error, and every few seconds.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tutti::{Code, Result};

use super::rescue::Rescued;
use super::writer::{Scope, Writer};
use crate::backend::label_file::LabelState;
use crate::format::KeyHash;
use crate::index::Segment;
use crate::recover;

const QUICK_LISTING: Duration = Duration::from_millis(2);

impl Writer {
    /// Fails, and marks the drive as failed, if it is in a set and has left its path. Nothing is then
    /// made again at that path, which may be a bare mount point.
    pub(super) fn check_in_place(&self) -> Result<()> {
        let checked = self.log.backend.check_in_place();
        if let Err(error) = &checked
            && self.log.state().problem.replace(error.clone()).is_none()
        {
            tracing::warn!("the store goes on without a drive: {error}");
        }
        checked
    }

    /// Renews the lock and checks the label. Returns whether the label had been lost.
    ///
    /// If another writer has opened the store, this one closes for good, as its index is out of date.
    pub(super) fn check_ownership(&mut self) -> Result<bool> {
        self.fenced_by.clone().map_or_else(|| self.check_in_place(), Err)?;
        // A removed directory cannot be locked until restoring the label has created it again, hence
        // the second look.
        let has_rival = |this: &Self| {
            let _watch = this.log.backend.monitor.watch(0);
            this.log.lock.lock().renew().is_err_and(|error| error.code() == Code::Busy)
        };
        match if has_rival(self) { LabelState::Foreign } else { self.check_label()? } {
            LabelState::Intact => return Ok(false),
            LabelState::Restored if !has_rival(self) => return Ok(true),
            _ => {}
        }
        let error = Code::NotReady.error(format!(
            "{}: another process has taken the store's place, so it is closed here; open it again",
            self.log.backend.uri_prefix
        ));
        tracing::warn!("{}", error.message());
        self.log.stop();
        Err(self.fenced_by.insert(error).clone())
    }

    /// Checks the label. Without one every value is lost, so on a full disk this evicts to make room
    /// for it.
    fn check_label(&mut self) -> Result<LabelState> {
        loop {
            match self.label.check(&self.log.backend) {
                Err(error) if error.is_out_of_space() && self.evict()? => self.removal.finish()?,
                checked => return checked,
            }
        }
    }

    /// A flush looks for every file, unless listing them would take over a tenth of the caller's time.
    pub(super) fn scope_of_flush(&self) -> Scope {
        let since = self.timers.listing.done_at.map_or(Duration::MAX, |at| at.elapsed());
        let is_cheap = self.listing_time < QUICK_LISTING.max(since / 10);
        if is_cheap || self.log.state().is_closing { Scope::All } else { Scope::Unflushed }
    }

    /// Drops the segments whose files are gone.
    pub(super) fn check_files(&mut self, scope: Scope) -> Result<()> {
        let start = Instant::now();
        if scope == Scope::All {
            self.timers.listing.done_at = Some(start);
        }
        let is_suspicious = std::mem::take(&mut self.log.state().suspects_loss);
        let is_suspicious = self.check_ownership()? || is_suspicious;
        let backend = &self.log.backend;
        let sizes = (scope == Scope::All).then(|| backend.segments()).transpose()?;
        if scope == Scope::All {
            self.listing_time = start.elapsed();
        }
        let mut state = self.log.state();
        let head = state.index.head().map(|head| (head.file.number, head.data_end));
        let is_suspect = |segment: &Segment| {
            let (number, bytes) = (segment.file.number, segment.file.bytes);
            is_suspicious
                || head.is_some_and(|head| head.0 == number)
                || scope == Scope::Unflushed && segment.needs_flush
                || sizes.as_ref().is_some_and(|sizes| sizes.get(&number) != Some(&bytes))
        };
        let suspects = state.index.select(is_suspect).into_iter();
        let files: Vec<_> =
            suspects.map(|slot| (slot, state.index.segments[slot].file.clone())).collect();
        drop(state);
        let lost = files.into_iter().filter(|(_, file)| backend.is_lost(file));
        let lost: Vec<_> = lost.map(|(slot, _)| slot).collect();
        if lost.is_empty() {
            self.seen_head = head.unwrap_or_default();
            return Ok(());
        }
        self.drop_segments(lost)
    }

    /// Drops lost segments from the index and the label. `lost` has their slots, oldest first.
    fn drop_segments(&mut self, mut lost: Vec<usize>) -> Result<()> {
        drop(self.log.wait_for_writes(None));
        let _ = self.write_journals();
        let state = self.log.state();
        let (order, segments) = (Vec::from(state.index.order.clone()), &state.index.segments);
        let first_uri = self.log.backend.segment_uri(segments[lost[0]].file.number);
        let supersedes =
            |slot: &usize| lost.contains(slot) && segments[*slot].superseding_pages > 0;
        let older = &order[..order.iter().rposition(supersedes).unwrap_or(0)];
        drop(state);
        // A lost segment's entries may be all that superseded some values in older segments. So every
        // dead value in those gets a new tombstone, and a segment whose values cannot be listed is
        // dropped too.
        let mut dead = HashSet::new();
        for &slot in older {
            if !lost.contains(&slot) && self.list_dead_values(slot, &mut dead).is_none() {
                lost.push(slot);
            }
        }
        let mut keys = 0;
        let removed = order.iter().filter(|slot| lost.contains(slot)).try_for_each(|slot| {
            if Some(slot) == order.last() {
                self.rescue_recent_values(*slot);
            }
            let segment = self.take_segment(*slot)?;
            keys += segment.keys() as u64;
            self.log.common.gate.lock().note_loss(segment.live().map(|record| record.hash));
            self.removal.schedule(segment.file);
            Ok(())
        });
        let mut state = self.log.state();
        self.log.counts().damaged += keys;
        for hash in dead {
            if !state.index.mark_as_replacement(hash) {
                self.log.queue_tombstone(&mut state, hash);
            }
        }
        drop(state);
        tracing::warn!(
            "{first_uri} was removed or cut short under the open store, which dropped {keys} values \
             in {} segments and goes on; keep cleaners away from its files",
            lost.len()
        );
        removed.and_then(|()| self.persist())
    }

    /// Adds to `dead` the keys whose value in this segment has been replaced or deleted. Returns
    /// `None` if its journal cannot be read.
    fn list_dead_values(&self, slot: usize, dead: &mut HashSet<KeyHash>) -> Option<()> {
        let state = self.log.state();
        let Segment { file, journal, .. } = &state.index.segments[slot];
        let (file, pages) = (Arc::clone(file), journal.pages_with(0));
        drop(state);
        let stored =
            recover::stored_values(&self.log.backend, self.log.common.id, &file, pages, |it| {
                it.hash
            })?;
        let index = &self.log.state().index;
        let is_dead =
            |&hash: &KeyHash| index.find(hash).is_none_or(|at| at.segment as usize != slot);
        dead.extend(stored.into_iter().filter(is_dead));
        Some(())
    }

    /// Copies forward the values that were put since the head's file was last seen. They may have been
    /// put after its removal, and their callers were told that they are stored.
    fn rescue_recent_values(&mut self, head: usize) {
        let state = self.log.state();
        let (segment, (number, seen_end)) = (&state.index.segments[head], self.seen_head);
        let start = if segment.file.number == number { seen_end } else { 0 };
        let recent = segment.live().filter(|record| record.offset >= start);
        let recent = recent.map(|record| Rescued::new(segment, record)).collect();
        drop(state);
        let bytes = self.log.sizing().default_segment_bytes;
        self.rescue(head, recent, bytes, bytes);
    }
}
