//! Rescue: copying values to the head from a segment that is about to be evicted.

use std::collections::VecDeque;
use std::sync::Arc;

use tutti::{Batch, Result};

use super::reservation::{Item, Origin, Put, Reservation};
use super::stored::{CHUNK_BYTES, Stored, ValueCopy, take_chunk};
use super::writer::Writer;
use crate::backend::SegmentFile;
use crate::backend::monitor::Watch;
use crate::expiry::Expiry;
use crate::format::BLOCK_BYTES;
use crate::format::page::PAIR_BYTES;
use crate::index::{Record, Segment};
use crate::sizing;
use crate::value::Value;
use crate::write_plan::{ChecksumPlan, WritePlan};

pub(super) struct Rescued {
    pub(super) stored: Stored,
    entry_bytes: usize,
    namespace: Option<Arc<[u8]>>,
    expiry: Expiry,
}

/// Copies that are being written.
struct Rewrite {
    batch: Batch,
    checksums: ChecksumPlan,
    values: Vec<(u64, Value)>,
    reservation: Reservation,
    _watch: Watch,
}

impl Rescued {
    pub(super) fn new(segment: &Segment, record: &Record) -> Self {
        let attributes = segment.attributes(record);
        Self {
            stored: Stored::new(segment, record),
            entry_bytes: record.entry_bytes.into(),
            namespace: segment.namespaces.get(&attributes.namespace).cloned(),
            expiry: attributes.expiry,
        }
    }
}

/// The size of a segment that holds the values and their entries.
fn room(values: &VecDeque<Rescued>) -> u64 {
    let end = values.iter().fold(0, |end: u64, value| {
        end.next_multiple_of(Origin::Rescue.alignment(value.stored.bytes)) + value.stored.bytes
    });
    // Each batch of writes after the first starts a new block, and may start a new journal page.
    let batches = (end + values.len() as u64 * BLOCK_BYTES) / (CHUNK_BYTES / 2);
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
        let (room, mut state) = (room(&values), self.log.state());
        let file = state.index.segments[from].file.clone();
        let is_head = state.index.order.back() == Some(&from);
        let fits = !is_head && state.index.head().is_some_and(|head| room <= head.free_bytes());
        drop(state);
        let free_bytes = self.log.backend.space.largest_within(self.free_footprint().unwrap_or(0));
        let bytes = match room <= shared_bytes && wanted_bytes <= free_bytes {
            true => wanted_bytes,
            false => self.log.sizing().fitted_bytes(room).min(free_bytes),
        };
        let least = sizing::room(values[0].stored.bytes, values[0].entry_bytes);
        let has_new_head = !fits && least <= bytes && self.add_segment(bytes, bytes, false).is_ok();
        if has_new_head || !is_head {
            self.copy_to_head(&file, values);
        }
    }

    fn copy_to_head(&mut self, from: &Arc<SegmentFile>, mut hot: VecDeque<Rescued>) {
        let mut writing = None::<Rewrite>;
        while !hot.is_empty() {
            let chunk = take_chunk(&mut hot, |value| value.stored.bytes);
            // Read the next chunk while the previous one is being written.
            let read = self.log.read_values(from, chunk.iter().map(|value| &value.stored));
            writing.take().into_iter().for_each(Rewrite::finish);
            match read.and_then(|read| self.rewrite(chunk, read)) {
                Ok(started) => writing = started,
                Err(error) => self.report("cannot keep values that were hit", Some(&error)),
            }
        }
        writing.into_iter().for_each(Rewrite::finish);
        // Journal the copies now, as a kill must not lose values that were only moved. The next flush
        // reports a failure.
        let _ = self.write_journals();
        if self.log.backend.buffers_writes {
            let _ = self.flush_journals();
        }
    }

    fn rewrite(
        &self,
        chunk: Vec<Rescued>,
        read: Vec<Result<ValueCopy>>,
    ) -> Result<Option<Rewrite>> {
        let (mut put, mut copies) = (Put::new(&self.log, Origin::Rescue, false), Vec::new());
        let mut state = self.log.state();
        for (Rescued { stored, namespace, expiry, .. }, read) in chunk.into_iter().zip(&read) {
            // Skip a key that has changed since it was read. A change from now on overtakes this write.
            if let Ok((key, value)) = read
                && state.index.has_value(stored.hash, stored.id)
            {
                let (key, hash, bytes, parts) =
                    (key.clone(), stored.hash, stored.bytes, value.parts().len());
                put.begin(&mut state, Item { key, hash, namespace, expiry, bytes, parts });
                copies.push(value.clone());
            }
        }
        let mut offsets = Vec::new();
        let reservation = put.take_space(&mut state, u64::MAX, &mut offsets);
        drop(state);
        let Some(reservation) = reservation else { return Ok(None) };
        let values: Vec<_> = offsets.into_iter().flatten().zip(copies).collect();
        let backend = &self.log.backend;
        let plan = WritePlan::new(&backend.runtime, &values, &reservation.extent, true)?;
        let _watch = backend.monitor.watch(reservation.value_bytes());
        let batch = backend.runtime.submit(&plan.requests(&reservation.file().target))?;
        Ok(Some(Rewrite { batch, checksums: plan.into_checksums(), values, reservation, _watch }))
    }
}

impl Rewrite {
    /// A value whose copy fails is evicted with its segment.
    fn finish(self) {
        let written = self.checksums.finish(&self.batch.wait(), 0, &self.values);
        let _ = self.reservation.commit(written.into_iter().map(Result::ok).collect());
    }
}
