//! Copying values forward from a segment that is about to go.

use std::collections::VecDeque;
use std::sync::Arc;

use tutti::{MemoryKind, Result};

use super::{GROUP_BYTES, Group, Item, Origin, Put, Writer, budget};
use crate::format::page::PAIR_BYTES;
use crate::format::{BLOCK_BYTES, KeyHash};
use crate::index::{Record, Segment, ValueId};
use crate::read::Fetch;
use crate::{Pending, Span, Value, pending};

pub(super) struct Rescued {
    hash: KeyHash,
    id: ValueId,
    sizes: Vec<u32>,
    bytes: u64,
    entry_bytes: usize,
}

/// The key and the bytes of each value, if it is still intact.
type Copies = Vec<Option<(Vec<u8>, Value)>>;

impl Rescued {
    pub(super) fn new(segment: &Segment, record: &Record) -> Self {
        let (sizes, entry_bytes) = (segment.part_sizes(record), record.entry_bytes.into());
        let bytes = sizes.iter().copied().map(u64::from).sum();
        Self { hash: record.hash, id: segment.id(record), sizes, bytes, entry_bytes }
    }
}

/// How much of a segment the values take, with their entries.
fn room(values: &VecDeque<Rescued>) -> u64 {
    let end = values.iter().fold(0, |end: u64, value| {
        end.next_multiple_of(Item::alignment(value.bytes, Origin::Rescue)) + value.bytes
    });
    // Each further batch of writes starts a block, and may start a page.
    let batches = (end + values.len() as u64 * BLOCK_BYTES) / (GROUP_BYTES / 2);
    let padding = batches.min(values.len() as u64 - 1) * (BLOCK_BYTES + PAIR_BYTES);
    budget::room(end, values.iter().map(|value| value.entry_bytes).sum()) + padding
}

impl Writer {
    /// A segment's values that were hit, as far as puts have paid for copying them.
    pub(super) fn hot_values(&mut self, key: usize) -> VecDeque<Rescued> {
        let segment = &self.shared.state().index.segments[key];
        let hit = segment.live().filter(|record| record.was_hit);
        let is_paid = |value: &Rescued| {
            // Empty values pay too, or a reader could keep the writer copying them for ever.
            let left = self.rescue_bytes.checked_sub(value.bytes.max(1));
            left.inspect(|&left| self.rescue_bytes = left).is_some()
        };
        hit.map(|record| Rescued::new(segment, record)).filter(is_paid).collect()
    }

    /// Copies values of the segment `from` to the head, as far as the capacity has room.
    ///
    /// If they need a new segment, it has `wanted_bytes` when they take at most `shared_bytes` of
    /// that. Otherwise it is just large enough, as the value that comes next would not fit the rest.
    pub(super) fn rescue(
        &mut self,
        from: usize,
        values: VecDeque<Rescued>,
        shared_bytes: u64,
        wanted_bytes: u64,
    ) {
        if values.is_empty() {
            return;
        }
        let (room, mut state) = (room(&values), self.shared.state());
        let is_head = state.index.order.back() == Some(&from);
        let fits = !is_head && state.index.head().is_some_and(|head| room <= head.free_bytes());
        drop(state);
        let free_bytes = self.shared.site.space.affordable(self.free_cost().unwrap_or(0));
        let bytes = match room <= shared_bytes && wanted_bytes <= free_bytes {
            true => wanted_bytes,
            false => self.budget.fitted_bytes(room).min(free_bytes),
        };
        let least = budget::room(values[0].bytes, values[0].entry_bytes);
        let has_new_head = !fits && least <= bytes && self.add_segment(bytes, bytes, false).is_ok();
        if has_new_head || !is_head {
            self.copy_to_head(values);
        }
    }

    fn copy_to_head(&mut self, mut hot: VecDeque<Rescued>) {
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
                Ok(values) => writing = Some(self.rewrite(&chunk, values)),
                Err(error) => self.report("cannot keep values that were hit", Some(&error)),
            }
        }
        if let Some(writing) = writing {
            drop(writing.wait());
            // A kill must not lose what was only moved. A failure shows at the next flush.
            let _ = self.write_journals();
            let _ = self.unflushed_since.map(|_| self.flush_journals());
        }
    }

    fn read_for_rescue(&self, chunk: &[Rescued]) -> Result<Copies> {
        let runtime = &self.shared.site.runtime;
        let blocks = |hot: &Rescued| hot.bytes.max(1).next_multiple_of(BLOCK_BYTES) as usize;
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

    fn rewrite(&self, chunk: &[Rescued], read: Copies) -> Pending<()> {
        let mut items = VecDeque::new();
        let mut state = self.shared.state();
        for (hot, read) in chunk.iter().zip(read) {
            // Any later change to the key has taken it out of the index, or will cancel the claim.
            if let Some((key, value)) = read
                && state.index.holds(hot.hash, hot.id)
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
