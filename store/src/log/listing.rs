//! What a log tells a [`KeyListing`](crate::KeyListing). None of it counts as a hit.

use std::sync::Arc;

use tutti::Result;

use super::state::Log;
use crate::backend::SegmentFile;
use crate::format::entry::Entry;
use crate::format::{KeyHash, Prefix};
use crate::index::{Record, Segment};
use crate::journal::EntrySource;
use crate::protocol::listing::{ListedValue, SegmentId, SegmentVersion};
use crate::read::entries::EntryReads;

impl Log {
    /// Oldest first.
    pub(crate) fn segment_versions(&self) -> Vec<(SegmentId, SegmentVersion)> {
        let index = &self.state().index;
        let describe = |segment: &Segment| {
            let Segment { last_sequence, reservations, .. } = *segment;
            let version = SegmentVersion { last_sequence, reservations, keys: segment.keys() };
            (SegmentId { member: self.member.0, number: segment.file.number }, version)
        };
        index.order.iter().map(|&slot| describe(&index.segments[slot])).collect()
    }

    /// The live values that a namespace has in one segment, oldest first. It reads no drive.
    pub(crate) fn listed_values(&self, number: u64, namespace: &Prefix) -> Vec<ListedValue> {
        let index = &self.state().index;
        let Some(slot) = index.slot_of(number) else { return Vec::new() };
        let segment = &index.segments[slot];
        let list = |it: &Record| ListedValue { hash: it.hash, bytes: segment.shape(it).bytes() };
        let values = segment.live().filter(|it| segment.attributes(it).namespace == *namespace);
        values.map(list).collect()
    }

    /// Reads keys from their journal entries. One that is absent or cannot be read is `None`.
    pub(crate) fn read_keys(&self, hashes: &[KeyHash]) -> Result<Vec<Option<Vec<u8>>>> {
        let state = self.state();
        let source = |&hash: &KeyHash| {
            let (segment, record) = state.index.at(state.index.find(hash)?);
            Some((segment.file.clone(), segment.extent(record).entry))
        };
        let sources: Vec<_> = hashes.iter().map(source).collect();
        drop(state);
        let keys = self.read_sources(hashes, &sources);
        drop(sources);
        // A removal that has seen one of the files in use is asleep once the lock is free.
        drop(self.state());
        self.progress.notify_all();
        keys
    }

    fn read_sources(
        &self,
        hashes: &[KeyHash],
        sources: &[Option<(Arc<SegmentFile>, EntrySource)>],
    ) -> Result<Vec<Option<Vec<u8>>>> {
        let present = sources.iter().flatten().map(|(file, source)| (file, source));
        let reads = EntryReads::new(&self.backend.runtime, present)?;
        let outcome = self.backend.run(&reads.requests(), 0)?;
        let entries = reads.verify(self.common.id, &Vec::from_iter(outcome.results()));
        let keys = hashes.iter().zip(sources).map(|(&hash, source)| {
            let (file, source) = source.as_ref()?;
            let bytes = entries.bytes(file, source).ok()?;
            let entry = Entry::decode(&bytes).filter(|entry| entry.hash == hash)?;
            Some(entry.key.get(size_of::<Prefix>()..)?.to_vec())
        });
        Ok(keys.collect())
    }
}
