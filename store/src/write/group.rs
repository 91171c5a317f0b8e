//! Values that lie together in a segment and are written by one batch.

use std::ops::Range;
use std::sync::Arc;

use tutti::{Code, Result, Stream};

use super::Put;
use super::budget::SPARE_PAGES;
use super::transfers::Transfers;
use crate::format::entry::{self, Entry, Part};
use crate::format::{BLOCK_BYTES, KeyHash, page};
use crate::index::Ticket;
use crate::pending::Promise;
use crate::shared::Shared;
use crate::site::Object;
use crate::{Statistics, Value};

/// Odd sizes below this are packed, as a block of their own would waste over 3% on average.
const PACKED_BYTES_MAX: u64 = 64 << 10;
/// What packed values are aligned to, so that the GPU can copy them in vectors.
const PACKED_ALIGNMENT: u64 = 16;
/// What a value counts for at least, in bounds on bytes.
const ITEM_WEIGHT_MIN: u64 = 256;

/// Who moves a value's bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    /// The store, from the caller's memory.
    Put,
    /// Eviction, which is copying it forward.
    Rescue,
    /// Whoever reserved its place, perhaps in another process.
    Reservation,
}

/// One key of a put.
pub(crate) struct Item {
    /// Its number in its put.
    pub(crate) index: usize,
    /// With its prefix.
    pub(crate) key: Vec<u8>,
    pub(crate) hash: KeyHash,
    pub(crate) ticket: Ticket,
    /// The key may have an older value on the drives.
    pub(crate) replaces: bool,
    pub(crate) origin: Origin,
    /// Empty for a reservation.
    pub(crate) value: Value,
    pub(crate) bytes: u64,
    pub(crate) parts: usize,
}

impl Item {
    pub(super) fn rescued(
        index: usize,
        key: Vec<u8>,
        hash: KeyHash,
        ticket: Ticket,
        value: Value,
    ) -> Self {
        let (origin, bytes, parts) = (Origin::Rescue, value.bytes(), value.parts().len());
        Self { index, key, hash, ticket, replaces: false, origin, value, bytes, parts }
    }

    pub(crate) fn weight(value_bytes: u64) -> u64 {
        value_bytes.max(ITEM_WEIGHT_MIN)
    }

    pub(super) fn entry_bytes(&self) -> usize {
        entry::encoded_bytes(self.key.len(), self.parts)
    }

    pub(super) fn alignment(bytes: u64, origin: Origin) -> u64 {
        // Reserved values are written one by one, so no two may share a block.
        let is_packed = bytes < PACKED_BYTES_MAX
            && !bytes.is_multiple_of(BLOCK_BYTES)
            && origin != Origin::Reservation;
        if is_packed || bytes == 0 { PACKED_ALIGNMENT } else { BLOCK_BYTES }
    }

    pub(super) fn count(&self, counts: &mut Statistics, is_stored: bool) {
        if self.origin == Origin::Rescue {
            counts.rescues += u64::from(is_stored);
            return;
        }
        counts.queued_bytes -= Self::weight(self.bytes);
        if is_stored {
            counts.puts += 1;
            counts.written_bytes += self.bytes;
        } else {
            counts.failed_puts += 1;
        }
    }
}

pub(super) struct Placed {
    pub(super) item: Item,
    pub(super) offset: u64,
    turn: u32,
}

/// However it is dropped, each of its turns gets an entry and each of its keys a result.
pub(crate) struct Group {
    shared: Arc<Shared>,
    segment: usize,
    /// `None` only while being dropped.
    object: Option<Arc<Object>>,
    /// Whole blocks, all of which are written.
    extent: Range<u64>,
    promised_pages: u32,
    /// Its share of the bound on writes in flight.
    window_bytes: u64,
    placed: Vec<Placed>,
    /// For each value, once the batch has ended.
    results: Vec<Result<Vec<Part>>>,
    promise: Arc<Promise<()>>,
}

impl Group {
    /// Takes the first items of `put`, as far as they fit the head and `limit_bytes`.
    ///
    /// If `left_bytes` makes it worth the padding, it covers whole write units.
    pub(super) fn place(
        shared: &Arc<Shared>,
        put: &mut Put,
        limit_bytes: u64,
        left_bytes: u64,
    ) -> Option<Self> {
        let unit = shared.site.space.write_unit_bytes;
        let edge = if left_bytes >= 4 * unit { unit } else { BLOCK_BYTES };
        let mut state = shared.state();
        let segment = *state.index.order.back()?;
        let head = &mut state.index.segments[segment];
        let first = put.items.front()?;
        let spare = if first.origin == Origin::Rescue { 0 } else { SPARE_PAGES };
        let blocks = |end: u64| end.next_multiple_of(BLOCK_BYTES);
        let mut start = head.data_end.next_multiple_of(edge);
        if !head.fits(blocks(start + first.bytes), page::count(first.entry_bytes()) + spare) {
            start = head.data_end;
        }
        let (mut placed, mut end, mut entry_bytes, mut weight) = (Vec::new(), start, 0, 0);
        while let Some(item) = put.items.front() {
            let offset = end.next_multiple_of(Item::alignment(item.bytes, item.origin));
            let pages = page::count(entry_bytes + item.entry_bytes());
            if weight >= limit_bytes || !head.fits(blocks(offset + item.bytes), pages + spare) {
                break;
            }
            (end, entry_bytes) = (offset + item.bytes, entry_bytes + item.entry_bytes());
            weight += Item::weight(item.bytes);
            placed.push(Placed { item: put.items.pop_front()?, offset, turn: head.next_turn() });
        }
        placed.first()?;
        let promised_pages = page::count(entry_bytes);
        let padded = end.next_multiple_of(edge);
        head.data_end =
            if head.fits(padded, promised_pages + spare) { padded } else { blocks(end) };
        head.promised_pages += promised_pages;
        let (object, extent) = (Some(head.object.clone()), start..head.data_end);
        // A stream or another process may take a long time, and others must not wait for that.
        let is_unhurried = put.launcher.is_some() || placed[0].item.origin == Origin::Reservation;
        let window_bytes = if is_unhurried { 0 } else { weight };
        state.writing_bytes += window_bytes;
        let (shared, promise, results) = (shared.clone(), put.promise.clone(), Vec::new());
        Some(Self {
            shared,
            segment,
            object,
            extent,
            promised_pages,
            window_bytes,
            placed,
            results,
            promise,
        })
    }

    pub(super) fn value_bytes(&self) -> u64 {
        self.placed.iter().map(|placed| placed.item.bytes).sum()
    }

    pub(crate) fn object(&self) -> &Arc<Object> {
        self.object.as_ref().expect("only `drop` takes the object")
    }

    /// The number in its put and the offset of each value.
    pub(crate) fn offsets(&self) -> impl Iterator<Item = (usize, u64)> {
        self.placed.iter().map(|placed| (placed.item.index, placed.offset))
    }

    /// Ends a reservation with the parts of each value that was written. The others are dropped.
    pub(crate) fn commit(mut self, mut written: impl Iterator<Item = Option<Vec<Part>>>) {
        let unwritten = || Code::NotReady.error("the reserved value was not written");
        let result = |_| written.next().flatten().ok_or_else(unwritten);
        self.results = self.placed.iter().map(result).collect();
    }

    pub(crate) fn launch(mut self, stream: Option<&Stream>) {
        let (shared, Some(object)) = (self.shared.clone(), &self.object) else { return };
        let runtime = &shared.site.runtime;
        let started = Transfers::plan(runtime, &self.placed, &self.extent, stream.is_none());
        let started = started.and_then(|transfers| {
            let requests = transfers.requests(&object.target);
            let batch = match stream {
                Some(stream) => runtime.submit_on(stream, &requests),
                None => runtime.submit(&requests),
            };
            batch.map(|batch| (batch, transfers.into_sums()))
        });
        match started {
            Ok((batch, sums)) => shared.finisher.after(batch, move |outcome| {
                self.results = sums.conclude(outcome, &self.placed);
                drop(self);
            }),
            Err(error) => self.results = vec![Err(error); self.placed.len()],
        }
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.results.resize_with(self.placed.len(), || {
            Err(Code::Internal.error("the put was abandoned by a panic; submit it again"))
        });
        self.object = None;
        let mut state = self.shared.state();
        for (Placed { item, offset, turn }, result) in self.placed.iter().zip(&self.results) {
            // A value that a later change has overtaken is logged too: a flush may come between.
            let bytes = match result {
                Ok(parts) => entry::encode(*turn, item.hash, *offset, &item.key, parts),
                Err(_) => entry::tombstone(*turn, item.hash),
            };
            let position = state.index.segments[self.segment].log(&bytes, item.replaces);
            if state.index.release(item.hash, item.ticket)
                && let Some(entry) = Entry::decode(&bytes).filter(|entry| !entry.is_tombstone())
            {
                state.index.publish(self.segment, &entry, position);
            }
            item.count(&mut state.counts, result.is_ok());
            result.as_ref().err().inspect(|error| self.shared.suspect_loss(&mut state, error));
            self.promise.set(item.index, result.as_ref().map(drop).map_err(Clone::clone));
        }
        state.index.segments[self.segment].promised_pages -= self.promised_pages;
        state.writing_bytes -= self.window_bytes;
        self.shared.note_unjournalled(&mut state);
        drop(state);
        self.shared.progress.notify_all();
        // Whoever made a reservation knows why it failed.
        if self.placed[0].item.origin != Origin::Reservation
            && let Some(error) = self.results.iter().find_map(|result| result.as_ref().err())
        {
            tracing::warn!("{}: cannot store values: {error}", self.shared.site.stem);
        }
    }
}
