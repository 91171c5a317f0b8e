//! Making room. Segments go oldest first, so a tombstone outlives every value that it cancels.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tutti::{Code, MemoryKind, Result};

use super::budget::{self, SPARE_PAGES};
use super::{GROUP_BYTES, Group, Item, Put, Writer};
use crate::format::page;
use crate::format::{BLOCK_BYTES, KeyHash};
use crate::index::{Place, Segment};
use crate::journal::Journal;
use crate::read::Fetch;
use crate::site::Object;
use crate::{Pending, Span, Value, pending};

/// How long puts fail on a full disk before the store takes that as its capacity.
const FULL_DISK_PATIENCE: Duration = Duration::from_secs(5);

/// A value that was hit, in the segment that goes next.
struct Hot {
    hash: KeyHash,
    place: Place,
    sizes: Vec<u32>,
    bytes: u64,
}

/// The key and the bytes of each value, if it is still intact.
type Copies = Vec<Option<(Vec<u8>, Value)>>;

impl Writer {
    /// Returns once the head has room for a value.
    pub(super) fn make_room(&mut self, value_bytes: u64, entry_bytes: usize) -> Result<()> {
        let (blocks, pages) = (value_bytes.next_multiple_of(BLOCK_BYTES), page::count(entry_bytes));
        let fits = |head: &mut Segment| head.fits(head.data_end + blocks, pages + SPARE_PAGES);
        while !self.shared.state().index.head().is_some_and(fits) {
            let wanted = self.budget.segment_bytes(value_bytes, entry_bytes);
            // If the oldest segment is about to go, all of it may have to fit the new one.
            let is_last =
                |bytes| !self.has_room_for(self.cost(wanted).saturating_add(self.cost(bytes)));
            let oldest =
                self.oldest_bytes().filter(|&bytes| is_last(bytes) && self.oldest_was_hit());
            let oldest = oldest.filter(|&bytes| self.has_room_for(self.cost(bytes)));
            let bytes = wanted.max(oldest.unwrap_or(0));
            self.evict_for(self.cost(bytes))?;
            self.add_segment(bytes, budget::room(value_bytes, entry_bytes))?;
            // Room for the next segment is made now, while hit values have somewhere to go.
            let next = wanted.min(self.budget.whole_bytes / 4);
            while self.shared.state().index.order.len() > 1
                && !self.has_room_for(self.cost(next.max(self.oldest_bytes().unwrap_or(0))))
            {
                self.rescue();
                self.evict()?;
            }
        }
        Ok(())
    }

    fn cost(&self, bytes: u64) -> u64 {
        self.shared.site.space.cost(bytes)
    }

    /// Once the removal under way has ended.
    fn has_room_for(&self, cost: u64) -> bool {
        let staying = self.shared.state().counts.used_bytes.saturating_sub(self.removal.cost());
        staying.saturating_add(cost) <= self.budget.capacity_bytes
    }

    fn oldest_bytes(&self) -> Option<u64> {
        let index = &self.shared.state().index;
        index.order.front().map(|&oldest| index.segments[oldest].object.bytes)
    }

    fn oldest_was_hit(&self) -> bool {
        let index = &self.shared.state().index;
        let was_hit =
            |&key: &usize| index.segments[key].records.iter().any(|record| record.was_hit);
        index.order.front().is_some_and(was_hit)
    }

    /// Evicts, rescuing nothing, until the capacity has `cost` to spare.
    pub(super) fn evict_for(&mut self, cost: u64) -> Result<()> {
        while !self.has_room_for(cost) && self.evict()? {}
        self.removal.finish()
    }

    /// Starts a new head of `bytes` or, if the drives are nearly full, of at least `least`.
    fn add_segment(&mut self, mut bytes: u64, least: u64) -> Result<()> {
        let (shared, number) = (self.shared.clone(), self.next_segment);
        let next = shared.site.successor(number, "segment number")?;
        let (site, mut may_evict) = (&shared.site, true);
        let (least, mut was_full) = (site.space.round_up(least), false);
        let target = loop {
            let error = match site.create_segment(number, bytes) {
                Err(error) if error.code() == Code::ResourceExhausted => error,
                created => break created?,
            };
            was_full = true;
            if may_evict && self.yields_to_full_disk() {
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
        self.next_segment = next;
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
        let is_empty = |key: usize| {
            index.segments[key].promised_pages == 0 && index.live(key).next().is_none()
        };
        index.order.front().is_some_and(|&oldest| is_lasting || is_empty(oldest))
    }

    /// Starts removing the oldest segment, and says whether there was one.
    pub(super) fn evict(&mut self) -> Result<bool> {
        self.removal.finish()?;
        let mut state = self.shared.wait_until(|state| {
            let oldest = state.index.order.front().map(|&oldest| &state.index.segments[oldest]);
            oldest.is_none_or(|oldest| oldest.promised_pages == 0 && oldest.pins == 0)
        });
        let Some((Segment { object, .. }, keys)) = state.index.pop_segment() else {
            return Ok(false);
        };
        state.counts.evictions += keys as u64;
        drop(state);
        self.removal.start(object);
        Ok(true)
    }

    /// Copies the oldest segment's hit values to the head, as far as they fit and puts have paid.
    fn rescue(&mut self) {
        let (number, mut hot) = self.hot_values();
        let mut writing = None::<Pending<()>>;
        while !hot.is_empty() {
            let mut bytes = 0;
            let count = hot.iter().take_while(|value| {
                bytes += value.bytes + BLOCK_BYTES;
                bytes <= GROUP_BYTES
            });
            let chunk: Vec<_> = hot.drain(..count.count().max(1)).collect();
            // One chunk is read while the last is written.
            let read = self.read_for_rescue(&chunk);
            writing.take().iter().for_each(|writing| drop(writing.wait()));
            match read {
                Ok(values) => writing = Some(self.rewrite(number, &chunk, values)),
                Err(error) => self.report("cannot keep values that were hit", Some(&error)),
            }
        }
        if let Some(writing) = writing {
            drop(writing.wait());
            // A kill must not lose what was only moved. A failure shows at the next flush.
            let _ = self.commit();
            let _ = self.unflushed_since.map(|_| self.flush_segments());
        }
    }

    fn hot_values(&mut self) -> (u64, VecDeque<Hot>) {
        let index = &self.shared.state().index;
        let (segment, mut hot) = (&index.segments[index.order[0]], VecDeque::new());
        for (place, record) in index.live(index.order[0]).filter(|(_, record)| record.was_hit) {
            let sizes = segment.part_sizes(record);
            let bytes = sizes.iter().copied().map(u64::from).sum::<u64>();
            // Empty values pay too, or a reader could keep the writer copying them for ever.
            let Some(left) = self.rescue_bytes.checked_sub(bytes.max(1)) else { continue };
            self.rescue_bytes = left;
            hot.push_back(Hot { hash: record.hash, place, sizes, bytes });
        }
        (segment.object.number, hot)
    }

    fn read_for_rescue(&self, chunk: &[Hot]) -> Result<Copies> {
        let runtime = &self.shared.site.runtime;
        let blocks = |hot: &Hot| hot.bytes.max(1).next_multiple_of(BLOCK_BYTES) as usize;
        let memory = Arc::new(runtime.allocate(chunk.iter().map(blocks).sum(), MemoryKind::Host)?);
        let (mut start, mut wanted) = (0, Vec::new());
        for hot in chunk {
            let (mut value, mut at) = (Value::new(), start);
            for &size in &hot.sizes {
                value = value.part([Span::new(&memory, at..at + size as usize)]);
                at += size as usize;
            }
            wanted.push((hot.hash, value));
            start += blocks(hot);
        }
        let fetch = Fetch::new(&self.shared, self.shared.state(), &mut wanted.clone(), (0, None))?;
        let outcome = runtime.run(&fetch.requests())?;
        let verdicts = fetch.conclude(&outcome).into_iter().zip(wanted);
        Ok(verdicts.map(|((key, _), (_, value))| Some((key.ok()??, value))).collect())
    }

    fn rewrite(&self, number: u64, chunk: &[Hot], read: Copies) -> Pending<()> {
        let mut items = VecDeque::new();
        let mut state = self.shared.state();
        for (hot, read) in chunk.iter().zip(read) {
            // Any later change to the key has taken it out of the index, or will cancel the claim.
            if let Some((key, value)) = read
                && state.index.holds(hot.hash, hot.place, number)
            {
                let ticket = state.index.claim(hot.hash, &key);
                items.push_back(Item::rescued(items.len(), key, hot.hash, ticket, value));
            }
        }
        drop(state);
        let (promise, pending) = pending::pair(items.len());
        let mut put = Put { items, launcher: None, promise: Arc::new(promise) };
        if let Some(group) = Group::place(&self.shared, &mut put, u64::MAX, 0) {
            group.launch(None);
        }
        let mut state = self.shared.state();
        put.items.iter().for_each(|item| _ = state.index.release(item.hash, item.ticket));
        pending
    }
}
