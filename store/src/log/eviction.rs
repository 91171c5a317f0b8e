//! Eviction: which values go when the store is full. [`Writer::make_room`] decides.
//!
//! The store is a log of segments, and the oldest segment is evicted first. Its values that were hit
//! since they were written are first *rescued*, or copied to the head (`rescue.rs`), at most one byte
//! for each byte put. The rest are dropped. That is FIFO with reinsertion, which comes close to LRU.
//! The order also makes a tombstone outlive every value that it deletes.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use tutti::{ByteSize, Code, Result};

use super::rescue::Rescued;
use super::writer::Writer;
use crate::backend::SegmentFile;
use crate::backend::space::Filesystems;
use crate::format::{BLOCK_BYTES, page};
use crate::index::Segment;
use crate::journal::Journal;
use crate::sizing::{self, SPARE_PAGES};

/// How long puts fail on a full disk before the store takes that as its capacity.
const FULL_DISK_GRACE: Duration = Duration::from_secs(5);
/// How long eviction waits for the reads of a segment, before it goes on and removes that later.
const READER_GRACE: Duration = Duration::from_millis(20);

impl Writer {
    /// Whether the head has room for a value.
    fn head_fits(&self, value_bytes: u64, entry_bytes: usize) -> bool {
        let (blocks, pages) = (value_bytes.next_multiple_of(BLOCK_BYTES), page::count(entry_bytes));
        let fits = |head: &mut Segment| head.fits(head.data_end + blocks, pages + SPARE_PAGES);
        self.log.state().index.head().is_some_and(fits)
    }

    /// Returns once the head has room for a value, evicting as many segments as a new head needs.
    pub(super) fn make_room(&mut self, value_bytes: u64, entry_bytes: usize) -> Result<()> {
        let made = self.replace_head(value_bytes, entry_bytes);
        // Start the removal only now. On some backends it syncs, and creating a segment would wait for
        // that.
        self.removal.start();
        made
    }

    fn replace_head(&mut self, value_bytes: u64, entry_bytes: usize) -> Result<()> {
        let room = sizing::room(value_bytes, entry_bytes);
        while !self.head_fits(value_bytes, entry_bytes) {
            self.removal.remove_deferred(|| false)?;
            let wanted =
                self.log.sizing().segment_bytes(room, self.slack_bytes(), self.first_room_bytes);
            let oldest = self.log.state().index.order.front().copied();
            let footprint =
                self.footprint(wanted).saturating_add(self.footprint(self.spare_bytes()));
            if let Some(oldest) = oldest.filter(|_| !self.has_room_for(footprint)) {
                self.check_drives_can_take(room, footprint)?;
                let hot = self.hot_values(oldest);
                self.rescue(oldest, hot, wanted.saturating_sub(room), wanted);
                self.evict()?;
            } else {
                self.add_segment(wanted, room, true)?;
                self.first_room_bytes = room;
            }
        }
        Ok(())
    }

    /// The values of a segment that were hit, as far as the writer has credit for copying them.
    fn hot_values(&mut self, slot: usize) -> VecDeque<Rescued> {
        let segment = &self.log.state().index.segments[slot];
        let hit = segment.live().filter(|record| record.was_hit);
        let is_paid = |value: &Rescued| {
            // Empty values cost a byte, or a reader could keep the writer copying them for ever.
            let left = self.rescue_credit_bytes.checked_sub(value.stored.bytes.max(1));
            left.inspect(|&left| self.rescue_credit_bytes = left).is_some()
        };
        hit.map(|record| Rescued::new(segment, record)).filter(is_paid).collect()
    }

    /// Fails if the drives would still lack `room` for a large value after `footprint` of the capacity
    /// was freed. Otherwise one such put would evict the whole store in vain.
    fn check_drives_can_take(&self, room: u64, footprint: u64) -> Result<()> {
        let drives = (room > self.log.sizing().default_segment_bytes)
            .then_some(&self.log.backend.directories);
        let Some(drives) = drives.and_then(|drives| Filesystems::of(drives)) else { return Ok(()) };
        let freed = footprint.saturating_sub(self.free_footprint().unwrap_or(0));
        let freed = freed.saturating_add(self.removal.footprint());
        if self.footprint(room) <= drives.free_bytes.saturating_add(freed) {
            return Ok(());
        }
        Err(Code::ResourceExhausted.error(format!(
            "the drives have {} free, which is too little for a value of about {}; free some space, \
             or lower the capacity to what they hold",
            ByteSize(drives.free_bytes),
            ByteSize(room)
        )))
    }

    /// How much of the capacity stays free, so that hit values have somewhere to go when their
    /// segment is evicted, and a removal can go on beside the writes to a new one.
    pub(super) fn spare_bytes(&self) -> u64 {
        let state = self.log.state();
        let (index, quarter) = (&state.index, state.sizing.segment_bytes_max / 4);
        let (mut ahead_bytes, mut spare_bytes) = (0, state.sizing.default_segment_bytes);
        for segment in index.order.iter().map(|&slot| &index.segments[slot]) {
            let bytes = segment.file.bytes;
            if ahead_bytes < quarter && bytes <= quarter && segment.has_hits {
                spare_bytes = spare_bytes.max(bytes);
            }
            ahead_bytes += bytes;
        }
        spare_bytes
    }

    /// How much larger than its first value a new segment may be, if the head ends as it is now.
    ///
    /// That slack is wasted if the next value does not fit it. Each byte stored earns a sixteenth of a
    /// byte of slack, and waste uses it up, so no mix of sizes leaves much of the capacity empty.
    fn slack_bytes(&self) -> u64 {
        let mut state = self.log.state();
        let most = state.sizing.default_segment_bytes;
        let Some(head) = state.index.head() else { return self.slack_bytes };
        let earned = self.slack_bytes + (head.file.bytes - head.free_bytes()) / 16;
        earned.saturating_sub(head.free_bytes()).min(most)
    }

    pub(super) fn footprint(&self, bytes: u64) -> u64 {
        self.log.backend.space.footprint(bytes)
    }

    /// What will be left of the capacity when the segment now being removed is gone.
    pub(super) fn free_footprint(&self) -> Option<u64> {
        let state = self.log.state();
        state.allowed_bytes().checked_sub(state.used_bytes.saturating_sub(self.removal.footprint()))
    }

    pub(super) fn has_room_for(&self, footprint: u64) -> bool {
        self.free_footprint().is_some_and(|free| footprint <= free)
    }

    /// Evicts, rescuing nothing, until the store is within its capacity.
    pub(crate) fn evict_excess(&mut self) -> Result<()> {
        while !self.has_room_for(0) && self.evict()? {}
        self.removal.finish()
    }

    /// Creates a new head of `bytes`. If the drives are nearly full it may be as small as `least`, and
    /// with `may_evict` older segments may go to make space. The capacity must have room for it once
    /// the segment now being removed is gone.
    pub(super) fn add_segment(
        &mut self,
        mut bytes: u64,
        least: u64,
        mut may_evict: bool,
    ) -> Result<()> {
        let (log, number) = (self.log.clone(), self.next_segment);
        let next = log.backend.successor(number, "segment number")?;
        let footprint = self.footprint(bytes);
        let would_overflow = || {
            let state = log.state();
            state.used_bytes.saturating_add(footprint) > state.allowed_bytes()
        };
        if would_overflow() {
            self.removal.finish()?;
            self.removal.remove_deferred(would_overflow)?;
        }
        let backend = &log.backend;
        let (least, mut was_full) = (backend.space.round_up(least), false);
        let target = loop {
            let error = match backend.create(&backend.segment_uri(number), bytes) {
                Err(error) if error.is_out_of_space() => error,
                created => break created?,
            };
            was_full = true;
            if self.removal.footprint() > 0 {
                self.removal.finish()?;
            } else if may_evict && self.evicts_for_full_disk() {
                let live_keys = log.state().index.len();
                self.evict().and_then(|_| self.removal.finish())?;
                // Stop once live values have gone. If another program takes the freed space, one put
                // must not empty the store.
                may_evict = log.state().index.len() == live_keys;
            } else if bytes > least {
                bytes = backend.space.round_up(bytes / 4).max(least);
            } else {
                return Err(error);
            }
        };
        self.full_since.take_if(|_| !was_full);
        (self.next_segment, self.slack_bytes) = (next, self.slack_bytes());
        let mut state = self.log.state();
        state.used_bytes = state.used_bytes.saturating_add(self.footprint(bytes));
        let file = SegmentFile { number, bytes, target };
        state.index.push_segment(Segment::new(file, Journal::default()));
        Ok(())
    }

    /// Whether to evict because the disk is full: the oldest segment has no keys, or the disk has
    /// stayed full for a while.
    fn evicts_for_full_disk(&mut self) -> bool {
        let is_lasting =
            self.full_since.get_or_insert_with(Instant::now).elapsed() >= FULL_DISK_GRACE;
        self.oldest_is_empty() || is_lasting && !self.log.state().index.order.is_empty()
    }

    /// Whether there is an oldest segment, and evicting it would lose nothing.
    pub(super) fn oldest_is_empty(&self) -> bool {
        let index = &self.log.state().index;
        let oldest = index.order.front().map(|&slot| &index.segments[slot]);
        oldest.is_some_and(|segment| segment.reservations == 0 && segment.keys() == 0)
    }

    /// Evicts the oldest segment, rescuing nothing. Returns false if there was none.
    pub(super) fn evict(&mut self) -> Result<bool> {
        let Some(oldest) = self.log.state().index.order.front().copied() else {
            return self.removal.finish().map(|()| false);
        };
        let segment = self.take_segment(oldest)?;
        self.log.counts().evictions += segment.keys() as u64;
        if segment.keys() > 0 {
            let keys = self.log.state().index.len() + segment.keys();
            self.log
                .common
                .gate
                .lock()
                .note_eviction(keys, segment.live().map(|record| record.hash));
        }
        let file = segment.file;
        // A get on a GPU stream may take any time. If newer segments went first, a kill could leave
        // this one without their tombstones, so the label must disown it.
        if !self.removal.wait_for_readers(&file, READER_GRACE)
            && self.removal.can_defer(&file)
            && self.disown_up_to(file.number).is_ok()
        {
            self.log.state().index.evicted.clear();
            self.removal.defer(file);
        } else {
            self.removal.schedule(file);
        }
        Ok(true)
    }

    /// Takes a segment out of the index, once the previous removal and its own writes have ended.
    pub(super) fn take_segment(&mut self, slot: usize) -> Result<Segment> {
        self.removal.finish()?;
        let mut state = self.log.wait_for_writes(Some(slot));
        self.is_label_stale = true;
        let segment = state.index.remove_segment(slot);
        if self.log.backend.is_shareable {
            state.index.evicted.extend(segment.live().map(|record| record.hash));
        }
        Ok(segment)
    }
}
