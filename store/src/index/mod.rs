//! The index in memory, from a key's hash to where its value is. A key costs a 32-byte [`Record`] and
//! a 17-byte hash bucket.

mod segment;

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;

pub(crate) use segment::{Extent, Record, Segment, Shape, ValueId};
use slab::Slab;

use crate::backend::SegmentFile;
use crate::expiry::Expiry;
use crate::format::entry::{self, Entry};
use crate::format::{KeyHash, Prefix};
use crate::stepping::{Bug, is_planted};

#[derive(Default)]
pub(crate) struct Index {
    by_hash: HashMap<KeyHash, RecordId>,
    /// For each key that is being written, the latest write, which alone may publish it.
    pending_writes: HashMap<KeyHash, (WriteId, Prefix)>,
    last_write_id: u64,
    /// The values that lookups have promised to later gets, which find them even if they are evicted
    /// or expire meanwhile.
    pinned: HashMap<KeyHash, Pinned>,
    /// The keys of the segment that is being removed. A kill would still bring their values back.
    pub(crate) evicted: HashSet<KeyHash>,
    /// Keys whose values have had their first hit, and have no mark in a journal yet.
    pub(crate) new_hits: Vec<KeyHash>,
    pub(crate) segments: Slab<Segment>,
    /// The slots of `segments`, oldest first. The last is the *head*, to which new values are
    /// appended.
    pub(crate) order: VecDeque<usize>,
}

struct Pinned {
    pins: usize,
    namespace: Prefix,
    /// `None` once the key has been replaced or deleted.
    value: Option<(Arc<SegmentFile>, Extent)>,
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

    /// Finds a key's value for a get, and marks it as hit. A pinned value is found too.
    pub(crate) fn locate(&mut self, hash: KeyHash) -> Option<(&Arc<SegmentFile>, Extent)> {
        let Some(id) = self.find(hash) else {
            let (file, extent) = self.pinned.get(&hash)?.value.as_ref()?;
            return Some((file, extent.clone()));
        };
        self.note_hit(id);
        let (segment, record) = self.at(id);
        Some((&segment.file, segment.extent(record)))
    }

    pub(crate) fn pin(&mut self, id: RecordId) {
        let (segment, record) = self.at(id);
        let value = Some((segment.file.clone(), segment.extent(record)));
        let (hash, namespace) = (record.hash, segment.attributes(record).namespace);
        let pins = self.pinned.get(&hash).map_or(0, |pinned| pinned.pins) + 1;
        self.pinned.insert(hash, Pinned { pins, namespace, value });
    }

    pub(crate) fn unpin(&mut self, hash: KeyHash) {
        let Some(pinned) = self.pinned.get_mut(&hash) else { return };
        pinned.pins -= 1;
        if pinned.pins == 0 {
            self.pinned.remove(&hash);
        }
    }

    /// Every key that has a value, even one that has expired.
    pub(crate) fn hashes(&self) -> impl Iterator<Item = KeyHash> {
        self.by_hash.keys().copied()
    }

    pub(crate) fn contains(&self, hash: KeyHash) -> bool {
        self.find(hash).is_some()
    }

    /// Whether a put of this key would have anything to replace, even a value that has expired.
    pub(crate) fn would_replace(&self, hash: KeyHash) -> bool {
        self.by_hash.contains_key(&hash) || self.pending_writes.contains_key(&hash)
    }

    /// The slot of the segment with this number.
    pub(crate) fn slot_of(&self, number: u64) -> Option<usize> {
        let at = self.order.binary_search_by_key(&number, |&slot| self.segments[slot].file.number);
        at.ok().map(|at| self.order[at])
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

    /// The keys that are present, pinned or being written, in one namespace or in all.
    pub(crate) fn in_namespace(&self, prefix: Option<&Prefix>) -> Vec<KeyHash> {
        let is_in = |namespace: &Prefix| prefix.is_none_or(|prefix| prefix == namespace);
        let mut hashes = Vec::new();
        for (_, segment) in &self.segments {
            let live = segment.live().filter(|&it| is_in(&segment.attributes(it).namespace));
            hashes.extend(live.map(|record| record.hash));
        }
        let pending = self.pending_writes.iter().filter(|(_, (_, namespace))| is_in(namespace));
        hashes.extend(pending.map(|(&hash, _)| hash));
        let pinned = self.pinned.iter().filter(|(_, pinned)| is_in(&pinned.namespace));
        hashes.extend(pinned.map(|(&hash, _)| hash));
        hashes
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

    /// Removes the values that have expired, and returns their keys. Pins keep theirs readable.
    pub(crate) fn remove_expired(&mut self) -> Vec<KeyHash> {
        let mut expired = Vec::new();
        let is_due = |segment: &Segment| segment.earliest_expiry.has_passed();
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
        expired.iter().for_each(|&hash| _ = self.remove_value(hash));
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

    /// Makes a key absent, and keeps any write in flight from publishing it. Returns whether the drive
    /// has or may get a value for it, which the journal must now supersede.
    pub(crate) fn remove_key(&mut self, hash: KeyHash) -> bool {
        self.pinned.get_mut(&hash).into_iter().for_each(|pinned| pinned.value = None);
        self.remove_value(hash)
            | (self.evicted.remove(&hash) && !is_planted(Bug::ForgetsEvictedKeys))
    }

    fn remove_value(&mut self, hash: KeyHash) -> bool {
        let removed = self.by_hash.remove(&hash).inspect(|&id| self.mark_dead(id));
        removed.is_some() | self.pending_writes.remove(&hash).is_some()
    }

    pub(crate) fn begin_write(&mut self, hash: KeyHash, key: &[u8]) -> WriteId {
        self.last_write_id += 1;
        self.pending_writes.insert(hash, (WriteId(self.last_write_id), entry::prefix_of(key)));
        WriteId(self.last_write_id)
    }

    /// Whether no later change to the key has overtaken this write.
    pub(crate) fn is_latest(&self, hash: KeyHash, write_id: WriteId) -> bool {
        self.pending_writes.get(&hash).is_some_and(|latest| latest.0 == write_id)
    }

    /// Ends a write. Returns false if a later change to the key has overtaken it.
    pub(crate) fn end_write(&mut self, hash: KeyHash, write_id: WriteId) -> bool {
        self.is_latest(hash, write_id) && self.pending_writes.remove(&hash).is_some()
    }
}

#[cfg(test)]
mod tests;
