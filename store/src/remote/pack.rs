//! Reading values from the drives into objects. It counts as no hit.

use std::sync::Arc;

use tutti::{Memory, MemoryKind, Result};

use super::Remote;
use super::budget::{Budget, Permit};
use crate::client::Patience;
use crate::client::locate::{Found, Place};
use crate::expiry::Expiry;
use crate::format::entry::Part;
use crate::format::object::{IndexedValue, ObjectIndex};
use crate::format::{BLOCK_BYTES, KeyHash, Stamp};
use crate::read::{Fetch, Hit};
use crate::value::{Span, Value};

/// What an object takes besides its values: its index, the padding of its pages, and its job.
const OVERHEAD_BYTES: u64 = 16 << 10;

/// An object that is ready to be written.
pub(super) struct Pack {
    pub(super) index: ObjectIndex,
    pub(super) hashes: Vec<KeyHash>,
    /// The object is the end of this, from `start`, so that its values are aligned for direct I/O.
    memory: Memory,
    start: usize,
    _permit: Permit,
}

impl Pack {
    pub(super) fn with_bytes<T>(&self, work: impl FnOnce(&[u8]) -> Result<T>) -> Result<T> {
        work(&self.memory.bytes()?[self.start..])
    }

    pub(super) fn value_bytes(&self) -> u64 {
        self.index.values.iter().map(IndexedValue::bytes).sum()
    }
}

/// Values on the drives, which stay readable until it is dropped.
struct Sources {
    stamp: Stamp,
    found: Found,
    values: Vec<(KeyHash, Place, Expiry)>,
}

impl Remote {
    /// Makes an object of the first `keys`, up to one that the drives lack. `None` if that is the first.
    pub(super) fn pack(
        &self,
        namespace: &str,
        keys: &[Vec<u8>],
        budget: &Budget,
    ) -> Result<Option<Pack>> {
        // No value is held while it waits for memory, as that would hold up evictions.
        let bytes = self.peek(namespace, keys)?.bytes();
        let _permit = budget.take(bytes + OVERHEAD_BYTES);
        let sources = self.peek(namespace, keys)?;
        if sources.values.is_empty() {
            return Ok(None);
        }
        let describe = |((_, place, expiry), key): (&(_, Place, Expiry), &Vec<u8>)| {
            let parts = place.extent.shape.sizes().into_iter().map(|bytes| Part { bytes, crc: 0 });
            IndexedValue { key: key.clone(), expiry: *expiry, parts: parts.collect() }
        };
        let values = sources.values.iter().zip(keys).map(describe).collect();
        let mut index = ObjectIndex { namespace: namespace.into(), stamp: sources.stamp, values };
        let head_bytes = index.encode().len();
        let values_at = head_bytes.next_multiple_of(BLOCK_BYTES as usize);
        let memory =
            self.runtime.allocate(values_at + sources.bytes() as usize, MemoryKind::Host)?;
        let hashes = sources.values.iter().map(|&(hash, ..)| hash).collect();
        let memory = Arc::new(memory);
        if !self.read_back(sources, &index, &memory, values_at)? {
            return Ok(None);
        }
        let mut memory = Arc::into_inner(memory).expect("the reads have ended");
        let (head, mut values) = memory.bytes_mut()?.split_at_mut(values_at);
        for value in &mut index.values {
            let checksums: Vec<_> = value.checksums(values).collect();
            value.parts.iter_mut().zip(checksums).for_each(|(part, crc)| part.crc = crc);
            values = &mut values[value.bytes() as usize..];
        }
        let start = values_at - head_bytes;
        head[start..].copy_from_slice(&index.encode());
        Ok(Some(Pack { index, hashes, memory, start, _permit }))
    }

    fn peek(&self, namespace: &str, keys: &[Vec<u8>]) -> Result<Sources> {
        Ok(self.client.with_link(Patience::Handover, |link| {
            // A change that comes after this moment gets a later cutoff.
            let (stamp, hashes) = (Stamp::now(), link.hashes(namespace, keys)?);
            let (found, places, expiries) = Found::peek(link, &hashes, self.client.drives.len())?;
            let values = hashes.into_iter().zip(places).zip(expiries);
            let values = values.map_while(|((hash, place), expiry)| Some((hash, place?, expiry)));
            Ok(Sources { stamp, found, values: values.collect() })
        })?)
    }

    /// Reads the values to `memory`, from `at`, and returns whether all are intact.
    fn read_back(
        &self,
        Sources { found, values, .. }: Sources,
        index: &ObjectIndex,
        memory: &Arc<Memory>,
        mut at: usize,
    ) -> Result<bool> {
        let (drives, id) = (&self.client.drives, found.hold.link.id());
        let mut by_drive: Vec<_> = drives.iter().map(|_| (Vec::new(), Vec::new())).collect();
        for ((hash, Place { segment, extent }, _), indexed) in values.into_iter().zip(&index.values)
        {
            let range = at..at + indexed.bytes() as usize;
            at = range.end;
            let (value, file) =
                (Value::from(Span::new(memory, range)), found.open(drives, segment)?);
            let (hits, wanted) = &mut by_drive[found.drive(segment)];
            hits.push(Hit::new(hash, file, extent, value, (0, None))?);
            wanted.push(indexed);
        }
        let (prefix, mut is_intact) = (id.prefix(&index.namespace), true);
        for (drive, (hits, wanted)) in by_drive.into_iter().enumerate() {
            if hits.is_empty() {
                continue;
            }
            let (fetch, backend) =
                (Fetch::new(&self.runtime, hits)?, self.client.working_backend(drive)?);
            let bytes: u64 = wanted.iter().map(|value| value.bytes()).sum();
            let outcome = backend.run(&fetch.requests(), bytes as usize)?;
            for (key, value) in fetch.finish(id, &outcome).into_iter().zip(wanted) {
                is_intact &= key.is_ok_and(|key| key.strip_prefix(&prefix) == Some(&value.key));
            }
        }
        Ok(is_intact)
    }
}

impl Sources {
    fn bytes(&self) -> u64 {
        self.values.iter().map(|(_, place, _)| place.extent.shape.bytes()).sum()
    }
}
