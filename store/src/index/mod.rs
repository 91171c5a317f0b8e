//! The index in memory, from a key's hash to where its value is. A key costs a 32-byte [`Record`] and
//! a 17-byte hash bucket.

mod segment;

use std::collections::{HashMap, VecDeque};

pub(crate) use segment::{Record, Segment, ValueId};
use slab::Slab;

use crate::expiry::Expiry;
use crate::format::entry::{self, Entry};
use crate::format::{KeyHash, Prefix};

#[derive(Default)]
pub(crate) struct Index {
    by_hash: HashMap<KeyHash, RecordId>,
    /// For each key that is being written, the latest write, which alone may publish it.
    pending_writes: HashMap<KeyHash, (WriteId, Prefix)>,
    last_write_id: u64,
    /// Keys whose values have had their first hit, and have no mark in a journal yet.
    pub(crate) new_hits: Vec<KeyHash>,
    pub(crate) segments: Slab<Segment>,
    /// The slots of `segments`, oldest first. The last is the *head*, to which new values are
    /// appended.
    pub(crate) order: VecDeque<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct WriteId(u64);

/// Where a record is. Removing any key may renumber records, so use it only under the lock that found
/// it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct RecordId {
    /// A slot of [`Index::segments`].
    pub(crate) segment: u32,
    record: u32,
}

impl Index {
    pub(crate) fn len(&self) -> usize {
        self.by_hash.len()
    }

    /// Finds a key's value, unless it has expired.
    pub(crate) fn find(&self, hash: KeyHash) -> Option<RecordId> {
        let is_current = |&id: &RecordId| {
            let (segment, record) = self.at(id);
            !segment.has_expired(record)
        };
        self.by_hash.get(&hash).copied().filter(is_current)
    }

    /// As [`find`](Self::find), but a value in a pinned segment is found even if it has expired, as
    /// the lookup that pinned it has promised it to a get.
    pub(crate) fn find_promised(&self, hash: KeyHash) -> Option<RecordId> {
        let pinned = self.by_hash.get(&hash).filter(|&&id| self.at(id).0.pins > 0);
        pinned.copied().or_else(|| self.find(hash))
    }

    pub(crate) fn contains(&self, hash: KeyHash) -> bool {
        self.find(hash).is_some()
    }

    /// Whether a put of this key would have anything to replace, even a value that has expired.
    pub(crate) fn would_replace(&self, hash: KeyHash) -> bool {
        self.by_hash.contains_key(&hash) || self.pending_writes.contains_key(&hash)
    }

    /// The slots of the `wanted` segments, oldest first. Only the writer removes segments, so for it
    /// they stay valid.
    pub(crate) fn select(&self, wanted: impl Fn(&Segment) -> bool) -> Vec<usize> {
        self.order.iter().copied().filter(|&slot| wanted(&self.segments[slot])).collect()
    }

    pub(crate) fn at(&self, id: RecordId) -> (&Segment, &Record) {
        let segment = &self.segments[id.segment as usize];
        (segment, &segment.records[id.record as usize])
    }

    /// Whether a key still has this value.
    pub(crate) fn has_value(&self, hash: KeyHash, value: ValueId) -> bool {
        let found = self.find(hash).map(|id| self.at(id));
        found.is_some_and(|(segment, record)| segment.id(record) == value)
    }

    /// Whether a key is present or being written.
    pub(crate) fn is_present_or_pending(&self, hash: KeyHash) -> bool {
        self.contains(hash) || self.pending_writes.contains_key(&hash)
    }

    /// The keys of a namespace that are present or being written.
    pub(crate) fn in_namespace(&self, prefix: &Prefix) -> Vec<KeyHash> {
        let is_in = |id: &RecordId| {
            let (segment, record) = self.at(*id);
            segment.attributes(record).namespace == *prefix
        };
        let present = self.by_hash.iter().filter(|(_, id)| is_in(id)).map(|(&hash, _)| hash);
        let pending = self.pending_writes.iter().filter(|(_, (_, pending))| pending == prefix);
        present.chain(pending.map(|(&hash, _)| hash)).collect()
    }

    /// If a key is present, treats its entry as one that supersedes an older value, and returns true.
    pub(crate) fn mark_as_replacement(&mut self, hash: KeyHash) -> bool {
        let Some(id) = self.find(hash) else { return false };
        let entry_end = self.at(id).1.entry_range().end;
        self.segments[id.segment as usize].note_superseding(entry_end);
        true
    }

    pub(crate) fn note_hit(&mut self, id: RecordId) {
        if !self.set_hit(id) {
            self.new_hits.push(self.at(id).1.hash);
        }
    }

    /// Applies a hit mark from a journal.
    pub(crate) fn restore_hit(&mut self, hash: KeyHash) {
        if let Some(id) = self.find(hash) {
            self.set_hit(id);
        }
    }

    /// Returns whether the value had been hit before.
    fn set_hit(&mut self, id: RecordId) -> bool {
        let segment = &mut self.segments[id.segment as usize];
        segment.has_hits = true;
        std::mem::replace(&mut segment.records[id.record as usize].was_hit, true)
    }

    /// Takes the new hits, less those whose values have since been replaced, rescued or dropped.
    pub(crate) fn take_new_hits(&mut self) -> Vec<KeyHash> {
        let mut hashes = std::mem::take(&mut self.new_hits);
        hashes.retain(|&hash| self.find(hash).is_some_and(|id| self.at(id).1.was_hit));
        hashes
    }

    /// Removes the keys whose values have expired, and returns them.
    pub(crate) fn remove_expired(&mut self) -> Vec<KeyHash> {
        let mut expired = Vec::new();
        let is_due = |segment: &Segment| segment.pins == 0 && segment.earliest_expiry.has_passed();
        for (_, segment) in self.segments.iter_mut().filter(|(_, segment)| is_due(segment)) {
            let mut earliest = Expiry::NEVER;
            for record in segment.live() {
                match segment.attributes(record).expiry {
                    expiry if expiry.has_passed() => expired.push(record.hash),
                    expiry => earliest = earliest.min(expiry),
                }
            }
            segment.earliest_expiry = earliest;
        }
        expired.iter().for_each(|&hash| _ = self.remove_key(hash));
        expired
    }

    pub(crate) fn head(&mut self) -> Option<&mut Segment> {
        self.order.back().map(|&slot| &mut self.segments[slot])
    }

    pub(crate) fn push_segment(&mut self, segment: Segment) -> usize {
        if let Some(head) = self.head() {
            head.records.shrink_to_fit();
        }
        let slot = self.segments.insert(segment);
        self.order.push_back(slot);
        slot
    }

    /// Removes a segment from the index, and makes its keys absent.
    pub(crate) fn remove_segment(&mut self, slot: usize) -> Segment {
        let was_head = self.order.back() == Some(&slot);
        self.order.retain(|&other| other != slot);
        if let Some(head) = self.head().filter(|_| was_head) {
            // Seal the new head: a segment that has had a successor never takes values again.
            head.data_end = head.file.bytes;
        }
        let segment = self.segments.remove(slot);
        segment.live().for_each(|record| _ = self.by_hash.remove(&record.hash));
        segment
    }

    /// Makes a value visible to gets. Returns whether it replaced another.
    pub(crate) fn publish(&mut self, segment: usize, entry: &Entry<'_>, position: usize) -> bool {
        let record = self.segments[segment].record(entry, position);
        let replaced =
            self.by_hash.insert(entry.hash, RecordId { segment: segment as u32, record });
        replaced.inspect(|&id| self.mark_dead(id)).is_some()
    }

    fn mark_dead(&mut self, id: RecordId) {
        let segment = &mut self.segments[id.segment as usize];
        if segment.mark_dead(id.record) {
            for (record, live) in (0..).zip(&segment.records) {
                self.by_hash.insert(live.hash, RecordId { record, ..id });
            }
        }
    }

    /// Makes a key absent, and keeps any write in flight from publishing it. Returns whether it had a
    /// value, visible or being written, which the journal must now supersede.
    pub(crate) fn remove_key(&mut self, hash: KeyHash) -> bool {
        let removed = self.by_hash.remove(&hash).inspect(|&id| self.mark_dead(id));
        removed.is_some() | self.pending_writes.remove(&hash).is_some()
    }

    pub(crate) fn begin_write(&mut self, hash: KeyHash, key: &[u8]) -> WriteId {
        self.last_write_id += 1;
        self.pending_writes.insert(hash, (WriteId(self.last_write_id), entry::prefix_of(key)));
        WriteId(self.last_write_id)
    }

    /// Ends a write. Returns false if a later change to the key has overtaken it.
    pub(crate) fn end_write(&mut self, hash: KeyHash, write_id: WriteId) -> bool {
        let is_latest = self.pending_writes.get(&hash).is_some_and(|latest| latest.0 == write_id);
        is_latest && self.pending_writes.remove(&hash).is_some()
    }
}

#[cfg(test)]
mod tests;
