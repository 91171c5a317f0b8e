//! A put's way through a log: it begins, it is given space a [`Reservation`] at a time, and each
//! reservation is committed once its values have been written.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use tutti::{Code, Result};

use super::state::{Log, State};
use crate::backend::SegmentFile;
use crate::expiry::Expiry;
use crate::format::entry::{self, Entry, Mark, Part};
use crate::format::{BLOCK_BYTES, KeyHash, page};
use crate::index::WriteId;
use crate::sizing::SPARE_PAGES;
use crate::stepping::{Bug, is_planted};

/// Odd sizes below this are packed, as a block of their own would waste over 3% on average.
const PACKED_BYTES_MAX: u64 = 64 << 10;
/// What packed values are aligned to, so that the GPU can copy them in vectors.
const PACKED_ALIGNMENT: u64 = 16;
const WEIGHT_MIN: u64 = 256;
/// A [`Mark::Reserved`] reaches one reservation ahead, but no more than this, so that the next
/// reservation seldom waits for a mark of its own. A new owner leaves that space unused.
const MARK_AHEAD_BYTES_MAX: u64 = 32 << 20;

/// What a value counts for in limits on bytes. Tiny values count for more, so that they are bounded too.
pub(crate) fn weight(value_bytes: u64) -> u64 {
    value_bytes.max(WEIGHT_MIN)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    /// The values of a reservation are written together, so small ones may share a block.
    Put,
    /// They are written one by one, so no two may share a block.
    Paged,
    /// Eviction is copying them forward.
    Rescue,
}

impl Origin {
    pub(super) fn alignment(self, bytes: u64) -> u64 {
        let is_packed =
            bytes < PACKED_BYTES_MAX && !bytes.is_multiple_of(BLOCK_BYTES) && self != Self::Paged;
        if is_packed || bytes == 0 { PACKED_ALIGNMENT } else { BLOCK_BYTES }
    }
}

/// One key of a put.
pub(crate) struct Item {
    /// The key, after its namespace's prefix.
    pub(crate) key: Vec<u8>,
    pub(crate) hash: KeyHash,
    /// The [`entry::namespace_record`] of its namespace, if that has a known name.
    pub(crate) namespace: Option<Arc<[u8]>>,
    pub(crate) expiry: Expiry,
    pub(crate) bytes: u64,
    pub(crate) parts: usize,
}

impl Item {
    pub(crate) fn entry_bytes(&self) -> usize {
        entry::encoded_bytes(self.key.len(), self.parts, self.expiry)
    }
}

/// The keys of a put that have no space yet. Dropping it fails them.
pub(crate) struct Put {
    pub(crate) log: Arc<Log>,
    pub(super) items: VecDeque<(Item, WriteId)>,
    origin: Origin,
    /// Whether another process writes the values. It may outlive this one, so what it is told must
    /// be in the journal first.
    pub(super) is_remote: bool,
}

/// What [`Put::reserve`] has done with a put's first items.
pub(crate) struct Allocation {
    /// `None` is for an item that needs no space, as a later change to its key has overtaken it.
    pub(crate) offsets: Vec<Option<u64>>,
    /// `None` if no item has space.
    pub(crate) reservation: Option<Reservation>,
}

/// Space in one segment. Dropping it fails the values that have not been committed.
pub(crate) struct Reservation {
    pub(crate) log: Arc<Log>,
    pub(super) slot: usize,
    /// `None` only during the drop.
    file: Option<Arc<SegmentFile>>,
    /// Whole blocks, all of which are to be written.
    pub(crate) extent: Range<u64>,
    reserved_pages: u32,
    values: Vec<Placed>,
    origin: Origin,
    is_remote: bool,
}

struct Placed {
    item: Item,
    write_id: WriteId,
    offset: u64,
    sequence: u32,
    /// Its entry and the entry's position, once it has been committed.
    logged: Option<(Vec<u8>, usize)>,
}

impl Put {
    pub(crate) fn new(log: &Arc<Log>, origin: Origin, is_remote: bool) -> Self {
        Self { log: log.clone(), items: VecDeque::new(), origin, is_remote }
    }

    /// Begins the write of a key, which overtakes any earlier one. `state` is that of its log.
    pub(crate) fn begin(&mut self, state: &mut State, item: Item) {
        state.queued_bytes += weight(item.bytes);
        let write_id = state.index.begin_write(item.hash, &item.key);
        self.items.push_back((item, write_id));
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    /// If its log's tombstones need a new segment, makes one that suits this put too. A failure is left
    /// for whatever comes next to report.
    pub(crate) fn make_room_for_tombstones(&self) {
        let _ = self.log.as_writer(|writer| {
            let all_fit = self.log.append_tombstones(&mut self.log.state());
            if all_fit { Ok(()) } else { writer.make_room_for(self, true) }
        });
    }

    /// Makes room for the first item, and reserves space for as many as then fit one segment and
    /// `limit_bytes`.
    pub(crate) fn reserve(&mut self, limit_bytes: u64) -> Result<Allocation> {
        let log = self.log.clone();
        let allocation = log.as_writer(|writer| writer.allocate(self, limit_bytes))?;
        if self.is_remote && allocation.reservation.is_some() {
            log.write_journals().inspect_err(|error| log.suspect(error))?;
        }
        Ok(allocation)
    }

    /// The journal pages that a reservation must leave free. A remote one may need one for its mark.
    pub(super) fn spare_pages(&self) -> u32 {
        if self.origin == Origin::Rescue { 0 } else { SPARE_PAGES + u32::from(self.is_remote) }
    }

    /// Ends the first items, for as long as they have been overtaken. Each counts as stored.
    pub(super) fn skip_overtaken(&mut self, state: &mut State, offsets: &mut Vec<Option<u64>>) {
        while let Some((item, _)) =
            self.items.pop_front_if(|(item, write_id)| !state.index.is_latest(item.hash, *write_id))
        {
            state.queued_bytes -= weight(item.bytes);
            self.log.counts().puts += u64::from(self.origin != Origin::Rescue);
            offsets.push(None);
        }
    }

    /// Takes space in the head for the first items, and adds their offsets to `offsets`. Only the
    /// writer may call it.
    pub(super) fn take_space(
        &mut self,
        state: &mut State,
        limit_bytes: u64,
        offsets: &mut Vec<Option<u64>>,
    ) -> Option<Reservation> {
        self.skip_overtaken(state, offsets);
        // If enough is left to make the padding worthwhile, the extent covers whole write units.
        let unit = self.log.backend.space.write_unit_bytes;
        let mut left_bytes = 0;
        let is_long = self.origin != Origin::Rescue
            && unit > BLOCK_BYTES
            && self.items.iter().any(|(item, _)| {
                left_bytes += item.bytes;
                left_bytes >= 4 * unit
            });
        let alignment = if is_long { unit } else { BLOCK_BYTES };
        let (slot, spare) = (*state.index.order.back()?, self.spare_pages());
        let (head, (first, _)) = (&state.index.segments[slot], self.items.front()?);
        let blocks = |end: u64| end.next_multiple_of(BLOCK_BYTES);
        let mut start = head.data_end.next_multiple_of(alignment);
        if !head.fits(blocks(start + first.bytes), page::count(first.entry_bytes()) + spare) {
            start = head.data_end;
        }
        let (mut values, mut end, mut entry_bytes, mut taken) = (Vec::new(), start, 0, 0);
        while let Some((item, _)) = self.items.front() {
            let head = &mut state.index.segments[slot];
            let offset = end.next_multiple_of(self.origin.alignment(item.bytes));
            let pages = page::count(entry_bytes + item.entry_bytes());
            if taken >= limit_bytes.max(1) || !head.fits(blocks(offset + item.bytes), pages + spare)
            {
                break;
            }
            (end, entry_bytes) = (offset + item.bytes, entry_bytes + item.entry_bytes());
            taken += weight(item.bytes);
            let ((item, write_id), sequence) = (self.items.pop_front()?, head.next_sequence());
            values.push(Placed { item, write_id, offset, sequence, logged: None });
            offsets.push(Some(offset));
            self.skip_overtaken(state, offsets);
        }
        values.first()?;
        let (head, reserved_pages) = (&mut state.index.segments[slot], page::count(entry_bytes));
        let padded = end.next_multiple_of(alignment);
        head.data_end =
            if head.fits(padded, reserved_pages + spare) { padded } else { blocks(end) };
        head.reserved_pages += reserved_pages;
        head.reservations += 1;
        let (file, extent) = (Some(head.file.clone()), start..head.data_end);
        if self.is_remote && head.marked_end < extent.end && !is_planted(Bug::NoReservationMark) {
            head.try_mark(mark_ahead(extent.end, &extent), 0);
        }
        let (log, origin, is_remote) = (self.log.clone(), self.origin, self.is_remote);
        Some(Reservation { log, slot, file, extent, reserved_pages, values, origin, is_remote })
    }
}

fn mark_ahead(data_end: u64, last: &Range<u64>) -> Mark<'static> {
    Mark::Reserved(data_end + (last.end - last.start).min(MARK_AHEAD_BYTES_MAX))
}

impl Drop for Put {
    fn drop(&mut self) {
        if self.items.is_empty() {
            return;
        }
        let mut state = self.log.state();
        for (item, write_id) in &self.items {
            state.index.end_write(item.hash, *write_id);
            state.queued_bytes -= weight(item.bytes);
        }
        if self.origin != Origin::Rescue {
            self.log.counts().failed_puts += self.items.len() as u64;
        }
    }
}

impl Reservation {
    pub(crate) fn file(&self) -> &Arc<SegmentFile> {
        self.file.as_ref().expect("only `drop` takes the file")
    }

    pub(super) fn value_bytes(&self) -> u64 {
        self.values.iter().map(|placed| placed.item.bytes).sum()
    }

    /// Journals and publishes the values. `written` has the parts of each one, or `None` if its write
    /// failed.
    pub(crate) fn commit(mut self, written: Vec<Option<Vec<Part>>>) -> Result<()> {
        let is_as_reserved = |(placed, parts): (&Placed, &Option<Vec<Part>>)| {
            parts.as_ref().is_none_or(|parts| {
                let bytes = parts.iter().map(|part| u64::from(part.bytes)).sum();
                (parts.len(), bytes) == (placed.item.parts, placed.item.bytes)
            })
        };
        if !self.values.iter().zip(&written).all(is_as_reserved) {
            return Err(Code::Internal.error("a value differs from its reservation; put it again"));
        }
        self.log_entries(written)?;
        if self.is_remote
            && !is_planted(Bug::NoJournalBeforeCommit)
            && let Err(error) = self.log.write_journals()
        {
            // A later write of the journal may succeed, so the entries must be cancelled.
            let mut state = self.log.state();
            for placed in self.values.iter_mut().filter(|placed| placed.logged.is_some()) {
                if state.index.is_latest(placed.item.hash, placed.write_id) {
                    self.log.delete(&mut state, placed.item.hash);
                }
                placed.logged = None;
            }
            drop(state);
            self.log.suspect(&error);
            return Err(error);
        }
        Ok(())
    }

    fn log_entries(&mut self, written: Vec<Option<Vec<Part>>>) -> Result<()> {
        let mut state = self.log.state();
        // The last flush of a closing log may have passed already.
        if self.origin != Origin::Rescue {
            state.check_open()?;
        }
        let segment = &mut state.index.segments[self.slot];
        segment.reserved_pages -= std::mem::take(&mut self.reserved_pages);
        for (Placed { item, offset, sequence, logged, .. }, parts) in
            self.values.iter_mut().zip(written)
        {
            let Some(parts) = parts else { continue };
            let bytes =
                entry::encode(*sequence, item.hash, *offset, item.expiry, &item.key, &parts);
            let position = segment.journal.append(&bytes);
            *logged = Some((bytes, position));
        }
        for record in self.values.iter().filter_map(|placed| placed.item.namespace.as_ref()) {
            if !segment.namespaces.contains_key(&entry::prefix_of(record)) {
                segment.try_mark(Mark::Namespace(record), SPARE_PAGES);
            }
        }
        if self.is_remote && !is_planted(Bug::NoReservationMark) {
            let ahead = mark_ahead(segment.data_end, &self.extent);
            if matches!(ahead, Mark::Reserved(end) if end > segment.marked_end) {
                segment.try_mark(ahead, SPARE_PAGES);
            }
        }
        self.log.note_unjournalled(&mut state);
        Ok(())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.file = None;
        let mut state = self.log.state();
        // A closed log has no index.
        if state.index.segments.contains(self.slot) {
            for Placed { item, write_id, logged, .. } in &self.values {
                state.queued_bytes -= weight(item.bytes);
                if state.index.end_write(item.hash, *write_id)
                    && let Some((bytes, position)) = logged
                    && let Some(entry) = Entry::decode(bytes)
                {
                    state.index.publish(self.slot, &entry, *position);
                }
            }
            let segment = &mut state.index.segments[self.slot];
            segment.reserved_pages -= self.reserved_pages;
            segment.reservations -= 1;
        }
        let mut counts = self.log.counts();
        for Placed { item, logged, .. } in &self.values {
            match (self.origin, logged) {
                (Origin::Rescue, _) => counts.rescues += u64::from(logged.is_some()),
                (_, None) => counts.failed_puts += 1,
                (_, Some(_)) => {
                    counts.puts += 1;
                    counts.written_bytes += item.bytes;
                }
            }
        }
        drop((counts, state));
        self.log.progress.notify_all();
    }
}
