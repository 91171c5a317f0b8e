//! Making room. Segments go oldest first, so a tombstone outlives every value that it cancels.

use std::time::{Duration, Instant};

use tutti::{ByteSize, Code, Result};

use super::Writer;
use super::budget::{self, SPARE_PAGES};
use crate::format::{BLOCK_BYTES, page};
use crate::index::Segment;
use crate::journal::Journal;
use crate::site::Object;
use crate::space::Filesystems;

/// How long puts fail on a full disk before the store takes that as its capacity.
const FULL_DISK_PATIENCE: Duration = Duration::from_secs(5);

impl Writer {
    /// Whether the head has room for a value.
    pub(super) fn head_fits(&self, value_bytes: u64, entry_bytes: usize) -> bool {
        let (blocks, pages) = (value_bytes.next_multiple_of(BLOCK_BYTES), page::count(entry_bytes));
        let fits = |head: &mut Segment| head.fits(head.data_end + blocks, pages + SPARE_PAGES);
        self.shared.state().index.head().is_some_and(fits)
    }

    /// Returns once the head has room for a value.
    pub(super) fn make_room(&mut self, value_bytes: u64, entry_bytes: usize) -> Result<()> {
        let made = self.replace_head(value_bytes, entry_bytes);
        // A removal syncs the directory, so a segment that was created during one would wait for it.
        self.removal.start();
        made
    }

    fn replace_head(&mut self, value_bytes: u64, entry_bytes: usize) -> Result<()> {
        let room = budget::room(value_bytes, entry_bytes);
        while !self.head_fits(value_bytes, entry_bytes) {
            let wanted = self.budget.segment_bytes(room, self.slack_bytes(), self.first_room_bytes);
            let oldest = self.shared.state().index.order.front().copied();
            let cost = self.cost(wanted).saturating_add(self.cost(self.spare_bytes()));
            if let Some(oldest) = oldest.filter(|_| !self.has_room_for(cost)) {
                self.check_drives_can_take(room, cost)?;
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

    /// Fails if the drives would still lack room for a large value once `cost` of the capacity was
    /// free, so that nothing is evicted in vain.
    fn check_drives_can_take(&self, room: u64, cost: u64) -> Result<()> {
        let drives = (room > self.budget.usual_bytes).then_some(&self.shared.site.directories);
        let Some(drives) = drives.and_then(|drives| Filesystems::of(drives)) else { return Ok(()) };
        let freed = cost.saturating_sub(self.free_cost().unwrap_or(0));
        let freed = freed.saturating_add(self.removal.cost());
        if self.cost(room) <= drives.free_bytes.saturating_add(freed) {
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
    fn spare_bytes(&self) -> u64 {
        let (index, quarter) = (&self.shared.state().index, self.budget.whole_bytes / 4);
        let (mut ahead_bytes, mut spare_bytes) = (0, self.budget.usual_bytes);
        for segment in index.order.iter().map(|&key| &index.segments[key]) {
            let bytes = segment.object.bytes;
            if ahead_bytes < quarter && bytes <= quarter && segment.has_hits {
                spare_bytes = spare_bytes.max(bytes);
            }
            ahead_bytes += bytes;
        }
        spare_bytes
    }

    /// How much larger than its first value a new segment may be, if the head ends as it is now.
    ///
    /// That room is wasted if the next value does not fit it. Each byte stored earns a sixteenth of
    /// a byte, and waste uses it up, so no mix of sizes leaves much of the capacity empty.
    fn slack_bytes(&self) -> u64 {
        let mut state = self.shared.state();
        let Some(head) = state.index.head() else { return self.slack_bytes };
        let earned = self.slack_bytes + (head.object.bytes - head.free_bytes()) / 16;
        earned.saturating_sub(head.free_bytes()).min(self.budget.usual_bytes)
    }

    pub(super) fn cost(&self, bytes: u64) -> u64 {
        self.shared.site.space.cost(bytes)
    }

    /// What will be left of the capacity when the segment now being removed is gone.
    pub(super) fn free_cost(&self) -> Option<u64> {
        let staying = self.shared.state().counts.used_bytes.saturating_sub(self.removal.cost());
        self.budget.capacity_bytes.checked_sub(staying)
    }

    fn has_room_for(&self, cost: u64) -> bool {
        self.free_cost().is_some_and(|free| cost <= free)
    }

    /// Evicts, rescuing nothing, until the store is within its capacity.
    pub(super) fn evict_excess(&mut self) -> Result<()> {
        while !self.has_room_for(0) && self.evict()? {}
        self.removal.finish()
    }

    /// Starts a new head of `bytes` or, if the drives are nearly full, of at least `least`, for
    /// which it `may_evict`. The capacity must have room once the segment now being removed is gone.
    pub(super) fn add_segment(
        &mut self,
        mut bytes: u64,
        least: u64,
        mut may_evict: bool,
    ) -> Result<()> {
        let (shared, number) = (self.shared.clone(), self.next_segment);
        let next = shared.site.successor(number, "segment number")?;
        let used_bytes = shared.state().counts.used_bytes;
        if used_bytes.saturating_add(self.cost(bytes)) > self.budget.capacity_bytes {
            self.removal.finish()?;
        }
        let site = &shared.site;
        let (least, mut was_full) = (site.space.round_up(least), false);
        let target = loop {
            let error = match site.create(&site.segment_uri(number), bytes) {
                Err(error) if error.is_out_of_space() => error,
                created => break created?,
            };
            was_full = true;
            if self.removal.cost() > 0 {
                self.removal.finish()?;
            } else if may_evict && self.yields_to_full_disk() {
                let live_keys = shared.state().index.len();
                self.evict().and_then(|_| self.removal.finish())?;
                // If something else takes the space, one put must not empty the store.
                may_evict = shared.state().index.len() == live_keys;
            } else if bytes > least {
                bytes = site.space.round_up(bytes / 4).max(least);
            } else {
                return Err(error);
            }
        };
        self.full_since.take_if(|_| !was_full);
        (self.next_segment, self.slack_bytes) = (next, self.slack_bytes());
        let mut state = self.shared.state();
        state.counts.used_bytes = state.counts.used_bytes.saturating_add(self.cost(bytes));
        state
            .index
            .push_segment(Segment::new(Object { number, bytes, target }, Journal::default()));
        Ok(())
    }

    /// Whether the oldest segment should go: it has no keys, or the disk has stayed full.
    fn yields_to_full_disk(&mut self) -> bool {
        let is_lasting =
            self.full_since.get_or_insert_with(Instant::now).elapsed() >= FULL_DISK_PATIENCE;
        let index = &self.shared.state().index;
        let is_empty = |segment: &Segment| segment.promised_pages == 0 && segment.keys() == 0;
        index.order.front().is_some_and(|&oldest| is_lasting || is_empty(&index.segments[oldest]))
    }

    /// Dooms the oldest segment, and says whether there was one.
    pub(super) fn evict(&mut self) -> Result<bool> {
        let Some(oldest) = self.shared.state().index.order.front().copied() else {
            return self.removal.finish().map(|()| false);
        };
        let keys = self.remove_segment(oldest)?;
        self.shared.state().counts.evictions += keys;
        Ok(true)
    }

    /// Takes a segment out of the index and dooms it. Gives the number of keys that went with it.
    pub(super) fn remove_segment(&mut self, key: usize) -> Result<u64> {
        self.removal.finish()?;
        let mut state = self.shared.wait_until(|state| {
            let segment = &state.index.segments[key];
            segment.promised_pages == 0 && segment.pins == 0
        });
        let segment = state.index.remove_segment(key);
        drop(state);
        let keys = segment.keys() as u64;
        self.removal.doom(segment.object);
        Ok(keys)
    }
}
