//! A group: values that lie together in a segment and are written by one batch. When it ends, they are
//! journalled and published.

use std::sync::Arc;

use tutti::{Code, Result, Stream};

use super::plan::WritePlan;
use crate::backend::SegmentFile;
use crate::format::entry::{self, Entry, Part};
use crate::format::{BLOCK_BYTES, page};
use crate::queue::{AllocatedItem, Allocation, Origin, Put, PutItem};
use crate::sizing::SPARE_PAGES;
use crate::state::StoreCore;

/// A group whose writes may be in flight. However it is dropped, each of its values gets a journal
/// entry (a tombstone if the write failed) and each key gets a result.
pub(crate) struct WriteGroup {
    core: Arc<StoreCore>,
    allocation: Allocation,
    /// The parts of each value, or why it was not stored, once the batch has ended.
    results: Vec<Result<Vec<Part>>>,
}

/// Allocates space in the head to the first items of `put`, as far as they fit it and
/// `limit_bytes`.
///
/// If the put's `left_bytes` make the padding worthwhile, the group covers whole write units.
pub(super) fn allocate(
    core: &StoreCore,
    put: &mut Put,
    limit_bytes: u64,
    left_bytes: u64,
) -> Option<Allocation> {
    let unit = core.backend.space.write_unit_bytes;
    let alignment = if left_bytes >= 4 * unit { unit } else { BLOCK_BYTES };
    let mut state = core.state();
    let segment = *state.index.order.back()?;
    let head = &mut state.index.segments[segment];
    let first = put.items.front()?;
    let spare = if first.origin == Origin::Rescue { 0 } else { SPARE_PAGES };
    let blocks = |end: u64| end.next_multiple_of(BLOCK_BYTES);
    let mut start = head.data_end.next_multiple_of(alignment);
    if !head.fits(blocks(start + first.bytes), page::count(first.entry_bytes()) + spare) {
        start = head.data_end;
    }
    let (mut allocated, mut end, mut entry_bytes, mut weight) = (Vec::new(), start, 0, 0);
    while let Some(item) = put.items.front() {
        let offset = end.next_multiple_of(PutItem::alignment(item.bytes, item.origin));
        let pages = page::count(entry_bytes + item.entry_bytes());
        if weight >= limit_bytes || !head.fits(blocks(offset + item.bytes), pages + spare) {
            break;
        }
        (end, entry_bytes) = (offset + item.bytes, entry_bytes + item.entry_bytes());
        weight += PutItem::weight(item.bytes);
        let (item, sequence) = (put.items.pop_front()?, head.next_sequence());
        allocated.push(AllocatedItem { item, offset, sequence });
    }
    allocated.first()?;
    let reserved_pages = page::count(entry_bytes);
    let padded = end.next_multiple_of(alignment);
    head.data_end = if head.fits(padded, reserved_pages + spare) { padded } else { blocks(end) };
    head.reserved_pages += reserved_pages;
    let (file, extent) = (Some(head.file.clone()), start..head.data_end);
    // A stream or another process may take any time to write, so its bytes do not count against the
    // limit on bytes in flight.
    let is_written_by_caller =
        put.stream_caller.is_some() || allocated[0].item.origin == Origin::Reservation;
    let window_bytes = if is_written_by_caller { 0 } else { weight };
    state.writing_bytes += window_bytes;
    let promise = put.promise.clone();
    Some(Allocation { segment, file, extent, reserved_pages, window_bytes, allocated, promise })
}

impl WriteGroup {
    pub(crate) fn new(core: &Arc<StoreCore>, allocation: Allocation) -> Self {
        Self { core: core.clone(), allocation, results: Vec::new() }
    }

    pub(crate) fn file(&self) -> &Arc<SegmentFile> {
        self.allocation.file.as_ref().expect("only `drop` takes the file")
    }

    /// The index in its put and the offset in the segment of each value.
    pub(crate) fn offsets(&self) -> impl Iterator<Item = (usize, u64)> {
        self.allocation
            .allocated
            .iter()
            .map(|allocated| (allocated.item.position, allocated.offset))
    }

    /// Ends a reservation. `written` has the parts of each value that was written, and the others
    /// fail.
    pub(crate) fn commit(mut self, mut written: impl Iterator<Item = Option<Vec<Part>>>) {
        let unwritten = || Code::NotReady.error("the reserved value was not written");
        let result = |_| written.next().flatten().ok_or_else(unwritten);
        self.results = self.allocation.allocated.iter().map(result).collect();
    }

    /// Submits the writes. The completion thread drops the group when they have ended.
    pub(crate) fn submit(mut self, stream: Option<&Stream>) {
        let (core, file) = (self.core.clone(), self.file());
        let (runtime, Allocation { allocated, extent, .. }) =
            (&core.backend.runtime, &self.allocation);
        let started = WritePlan::new(runtime, allocated, extent, stream.is_none());
        let started = started.and_then(|plan| {
            let requests = plan.requests(&file.target);
            let batch = match stream {
                Some(stream) => runtime.submit_on(stream, &requests),
                None => runtime.submit(&requests),
            };
            batch.map(|batch| (batch, plan.into_checksums()))
        });
        match started {
            Ok((batch, checksums)) => core.when_ended(batch, move |outcome| {
                self.results = checksums.finish(outcome, &self.allocation.allocated);
                drop(self);
            }),
            Err(error) => self.results = vec![Err(error); allocated.len()],
        }
    }
}

impl Drop for WriteGroup {
    fn drop(&mut self) {
        let Allocation { segment, file, reserved_pages, window_bytes, allocated, promise, .. } =
            &mut self.allocation;
        self.results.resize_with(allocated.len(), || {
            Err(Code::Internal.error("the put was abandoned by a panic; submit it again"))
        });
        *file = None;
        let mut state = self.core.state();
        for (AllocatedItem { item, offset, sequence }, result) in
            allocated.iter().zip(&self.results)
        {
            // Log a value even if a later change has overtaken it, as a flush may come before that
            // change is logged.
            let bytes = match result {
                Ok(parts) => {
                    entry::encode(*sequence, item.hash, *offset, item.expiry, &item.key, parts)
                }
                Err(_) => entry::tombstone(*sequence, item.hash),
            };
            let position = state.index.segments[*segment].log(&bytes, item.replaces);
            if state.index.end_write(item.hash, item.write_id)
                && let Some(entry) = Entry::decode(&bytes).filter(|entry| entry.has_value())
            {
                state.index.publish(*segment, &entry, position);
            }
            item.count(&mut state.counts, result.is_ok());
            result.as_ref().err().inspect(|error| self.core.suspect_loss(&mut state, error));
            promise.set(item.position, result.as_ref().map(drop).map_err(Clone::clone));
        }
        state.index.segments[*segment].reserved_pages -= *reserved_pages;
        state.writing_bytes -= *window_bytes;
        self.core.note_unjournalled(&mut state);
        drop(state);
        self.core.progress.notify_all();
        // The client of a reservation reports its own failures.
        if allocated[0].item.origin != Origin::Reservation
            && let Some(error) = self.results.iter().find_map(|result| result.as_ref().err())
        {
            tracing::warn!("{}: cannot store values: {error}", self.core.backend.uri_prefix);
        }
    }
}
