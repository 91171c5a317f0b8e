//! What the writer does every few seconds, whether or not anything is put: it drops expired values,
//! and journals which values were hit.

use tutti::Result;

use super::writer::{Scope, Writer};
use crate::format::entry::{self, MARK_BYTES};
use crate::index::Segment;
use crate::sizing::{self, SPARE_PAGES};

impl Writer {
    /// Deletes the values that have expired, and removes the oldest segments if that empties them.
    ///
    /// Lookups hide an expired value at once. It still gets a tombstone, so that setting the clock
    /// back cannot revive it after its key was put or deleted again.
    pub(super) fn drop_expired(&mut self) -> Result<()> {
        let mut state = self.core.state();
        let expired = state.index.remove_expired();
        state.counts.expired += expired.len() as u64;
        let has_any_expired = state.counts.expired > 0;
        drop(state);
        // A delete can empty a segment whose other values expired earlier.
        if expired.is_empty() && !(has_any_expired && self.oldest_is_empty()) {
            return Ok(());
        }
        self.pending_tombstones.extend(expired);
        self.check_files(Scope::Head)?;
        while self.oldest_is_empty() && self.evict()? {}
        self.log_tombstones().and(self.removal.finish())
    }

    /// Journals a mark for each value that has had its first hit, so that eviction still keeps it
    /// after a restart. Marks are only hints: they never evict, and wait if there is no room.
    pub(super) fn log_hits(&mut self) -> Result<()> {
        let marks = self.append_hit_marks();
        if marks == 0 {
            return Ok(());
        }
        let room = sizing::room(0, marks * MARK_BYTES);
        let bytes =
            self.core.sizing.fitted_bytes(room.max(self.core.sizing.default_segment_bytes / 16));
        self.check_files(Scope::Head)?;
        // Most of the spare capacity stays free, or eviction would have nowhere to copy hit values.
        if self.has_room_for(self.footprint(bytes).saturating_add(self.spare_bytes() / 4 * 3)) {
            self.add_segment(bytes, bytes, false)?;
            self.append_hit_marks();
        }
        Ok(())
    }

    /// Appends as many marks as fit the head, and returns how many are left.
    fn append_hit_marks(&mut self) -> usize {
        let mut state = self.core.state();
        let mut hashes = state.index.take_new_hits();
        let has_room =
            |head: &Segment| head.fits(head.data_end, head.pages_for(MARK_BYTES) + SPARE_PAGES);
        let offered = hashes.len();
        while let Some(head) = state.index.head()
            && let Some(hash) = hashes.pop_if(|_| has_room(head))
        {
            let mark = entry::hit_mark(head.next_sequence(), hash);
            head.log(&mark, false);
        }
        let left = hashes.len();
        state.index.new_hits = hashes;
        if left < offered {
            self.core.note_unjournalled(&mut state);
        }
        left
    }
}
