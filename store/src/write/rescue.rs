//! Rescue: copying values to the head from a segment that is about to be evicted.

use std::collections::VecDeque;
use std::sync::Arc;

use tutti::{MemoryKind, Result};

use super::group::{self, WriteGroup};
use super::writer::{GROUP_BYTES, Writer};
use crate::expiry::Expiry;
use crate::format::page::PAIR_BYTES;
use crate::format::{BLOCK_BYTES, KeyHash};
use crate::index::{Record, Segment, ValueId};
use crate::pending::{self, Pending};
use crate::queue::{Origin, Put, PutItem};
use crate::read::Fetch;
use crate::sizing;
use crate::value::{Span, Value};

pub(super) struct Rescued {
    hash: KeyHash,
    id: ValueId,
    sizes: Vec<u32>,
    pub(super) bytes: u64,
    entry_bytes: usize,
    expiry: Expiry,
}

/// The key and the bytes of each value, if it is still intact.
type Copies = Vec<Option<(Vec<u8>, Value)>>;

impl Rescued {
    pub(super) fn new(segment: &Segment, record: &Record) -> Self {
        let (sizes, entry_bytes) = (segment.part_sizes(record), record.entry_bytes.into());
        let bytes = sizes.iter().copied().map(u64::from).sum();
        let expiry = segment.attributes(record).expiry;
        Self { hash: record.hash, id: segment.id(record), sizes, bytes, entry_bytes, expiry }
    }
}

/// The size of a segment that holds the values and their entries.
fn room(values: &VecDeque<Rescued>) -> u64 {
    let end = values.iter().fold(0, |end: u64, value| {
        end.next_multiple_of(PutItem::alignment(value.bytes, Origin::Rescue)) + value.bytes
    });
    // Each batch of writes after the first starts a new block, and may start a new journal page.
    let batches = (end + values.len() as u64 * BLOCK_BYTES) / (GROUP_BYTES / 2);
    let padding = batches.min(values.len() as u64 - 1) * (BLOCK_BYTES + PAIR_BYTES);
    sizing::room(end, values.iter().map(|value| value.entry_bytes).sum()) + padding
}

impl Writer {
    /// Copies values of the segment `from` to the head, as far as the capacity has room.
    ///
    /// If they need a new segment and take at most `shared_bytes`, it gets `wanted_bytes`, so that the
    /// put which is waiting fits too. Otherwise it is just large enough for them.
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
        let (room, mut state) = (room(&values), self.core.state());
        let is_head = state.index.order.back() == Some(&from);
        let fits = !is_head && state.index.head().is_some_and(|head| room <= head.free_bytes());
        drop(state);
        let free_bytes = self.core.backend.space.largest_within(self.free_footprint().unwrap_or(0));
        let bytes = match room <= shared_bytes && wanted_bytes <= free_bytes {
            true => wanted_bytes,
            false => self.core.sizing.fitted_bytes(room).min(free_bytes),
        };
        let least = sizing::room(values[0].bytes, values[0].entry_bytes);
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
            // Read the next chunk while the previous one is being written.
            let read = self.read_for_rescue(&chunk);
            writing.take().iter().for_each(|writing| drop(writing.wait()));
            match read {
                Ok(values) => writing = Some(self.rewrite(&chunk, values)),
                Err(error) => self.report("cannot keep values that were hit", Some(&error)),
            }
        }
        if let Some(writing) = writing {
            drop(writing.wait());
            // Journal the copies now, as a kill must not lose values that were only moved. The next
            // flush reports a failure.
            let _ = self.write_journals();
            let _ = self.unflushed_since.map(|_| self.flush_journals());
        }
    }

    fn read_for_rescue(&self, chunk: &[Rescued]) -> Result<Copies> {
        let runtime = &self.core.backend.runtime;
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
        let fetch = Fetch::new(&self.core, self.core.state(), &mut wanted.clone(), (0, None))?;
        let outcome = runtime.run(&fetch.requests())?;
        let stored_keys = fetch.finish(&outcome).into_iter().zip(wanted);
        Ok(stored_keys.map(|((key, _), (_, value))| Some((key.ok()??, value))).collect())
    }

    fn rewrite(&self, chunk: &[Rescued], read: Copies) -> Pending<()> {
        let mut items = VecDeque::new();
        let mut state = self.core.state();
        for (hot, read) in chunk.iter().zip(read) {
            // Skip a key that has changed since it was read. A change from now on overtakes this
            // write.
            if let Some((key, value)) = read
                && state.index.has_value(hot.hash, hot.id)
            {
                let (index, key) = (&mut state.index, (hot.hash, key));
                items.push_back(PutItem::begin(
                    index,
                    items.len(),
                    key,
                    Origin::Rescue,
                    hot.expiry,
                    value,
                ));
            }
        }
        drop(state);
        let (promise, pending) = pending::pair(items.len());
        let mut put = Put { items, stream_caller: None, promise: Arc::new(promise) };
        if let Some(allocation) = group::allocate(&self.core, &mut put, u64::MAX, 0) {
            WriteGroup::new(&self.core, allocation).submit(None);
        }
        let mut state = self.core.state();
        put.items.iter().for_each(|item| _ = state.index.end_write(item.hash, item.write_id));
        pending
    }
}
