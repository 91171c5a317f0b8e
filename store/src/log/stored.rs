//! Reading values into memory of the log's own, to copy them or to verify them.

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::sync::Arc;

use tutti::{MemoryKind, Result};

use super::state::Log;
use crate::backend::SegmentFile;
use crate::format::{BLOCK_BYTES, KeyHash};
use crate::index::{Extent, Record, Segment, ValueId};
use crate::read::{Fetch, Hit};
use crate::report::Verification;
use crate::value::{Span, Value};

/// The most that is read at once, unless it is one value.
pub(super) const CHUNK_BYTES: u64 = 16 << 20;

/// A value's key, with its prefix, and its bytes.
pub(super) type ValueCopy = (Vec<u8>, Value);

/// One value, as the index had it at some moment.
pub(super) struct Stored {
    pub(super) hash: KeyHash,
    pub(super) id: ValueId,
    pub(super) extent: Extent,
    pub(super) bytes: u64,
}

impl Stored {
    pub(super) fn new(segment: &Segment, record: &Record) -> Self {
        let extent = segment.extent(record);
        Self { hash: record.hash, id: segment.id(record), bytes: extent.shape.bytes(), extent }
    }
}

/// Takes as many of the first `values` as make a chunk.
pub(super) fn take_chunk<T>(values: &mut VecDeque<T>, bytes: impl Fn(&T) -> u64) -> Vec<T> {
    let mut sum = 0;
    let fitting = values.iter().take_while(|value| {
        sum += bytes(value) + BLOCK_BYTES;
        sum <= CHUNK_BYTES
    });
    values.drain(..fitting.count().max(1)).collect()
}

impl Log {
    /// Reads and checks values of one segment.
    pub(super) fn read_values<'a>(
        &self,
        file: &Arc<SegmentFile>,
        values: impl Iterator<Item = &'a Stored> + Clone,
    ) -> Result<Vec<Result<ValueCopy>>> {
        let runtime = &self.backend.runtime;
        let blocks = |stored: &Stored| stored.bytes.max(1).next_multiple_of(BLOCK_BYTES) as usize;
        let memory =
            Arc::new(runtime.allocate(values.clone().map(blocks).sum(), MemoryKind::Host)?);
        let (mut start, mut copies, mut hits) = (0, Vec::new(), Vec::new());
        for stored in values {
            let (mut value, mut at) = (Value::new(), start);
            for size in stored.extent.shape.sizes() {
                value = value.part([Span::new(&memory, at..at + size as usize)]);
                at += size as usize;
            }
            let extent = stored.extent.clone();
            hits.push(Hit::new(stored.hash, file.clone(), extent, value.clone(), (0, None))?);
            copies.push(value);
            start += blocks(stored);
        }
        let fetch = Fetch::new(runtime, hits)?;
        let outcome = self.backend.run(&fetch.requests(), start)?;
        let keys = fetch.finish(self.common.id, &outcome).into_iter().zip(copies);
        Ok(keys.map(|(key, value)| Ok((key?, value))).collect())
    }

    /// Reads every value, and drops those that are damaged. `add` is given the counts of each chunk.
    pub(crate) fn verify(&self, add: &dyn Fn(&Verification) -> ControlFlow<()>) -> Result<()> {
        for number in self.segment_numbers() {
            let state = self.state();
            state.check_open()?;
            let Some(slot) = state.index.slot_of(number) else { continue };
            let segment = &state.index.segments[slot];
            let mut values: VecDeque<_> =
                segment.live().map(|it| Stored::new(segment, it)).collect();
            drop(state);
            while !values.is_empty() {
                let chunk = take_chunk(&mut values, |stored| stored.bytes);
                let Some(counts) = self.verify_chunk(number, &chunk) else { break };
                if add(&counts).is_break() {
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    /// Returns `None` if the segment has been evicted.
    fn verify_chunk(&self, number: u64, chunk: &[Stored]) -> Option<Verification> {
        let state = self.state();
        let file = state.index.segments[state.index.slot_of(number)?].file.clone();
        drop(state);
        // A value that is larger than a chunk is left to `drop_if_damaged`, which reads it in pieces.
        let read = (chunk[0].bytes <= CHUNK_BYTES).then(|| self.read_values(&file, chunk.iter()));
        let read = read.and_then(Result::ok).unwrap_or_default();
        self.release(file);
        let mut counts = Verification::default();
        for (position, stored) in chunk.iter().enumerate() {
            counts.keys += 1;
            counts.bytes_done += stored.bytes;
            if !read.get(position).is_some_and(Result::is_ok) {
                match self.drop_if_damaged(stored.hash) {
                    Ok(is_damaged) => counts.damaged += u64::from(is_damaged),
                    Err(_) => counts.unreadable += 1,
                }
            }
        }
        Some(counts)
    }

    /// Oldest first.
    pub(crate) fn segment_numbers(&self) -> Vec<u64> {
        let index = &self.state().index;
        index.order.iter().map(|&slot| index.segments[slot].file.number).collect()
    }
}
