//! Reading values, and verifying their checksums ([`Hit::verify`]).
//!
//! The index knows where a value is, and the value's journal entry has its key and checksums. Both are
//! read in one batch, in which the runtime computes the CRC32C of the bytes as they arrive, and they
//! are compared afterwards.

mod damage;
pub(crate) mod entries;

use std::ops::Range;
use std::sync::Arc;

use entries::{Entries, EntryReads};
use rustix_futex_sync::MutexGuard;
use tutti::{Code, Outcome, Request, Result};

use crate::backend::SegmentFile;
use crate::format::KeyHash;
use crate::format::entry::{Entry, Part};
use crate::index::Index;
use crate::journal::EntrySource;
use crate::state::{State, StoreCore};
use crate::value::{Span, Value};

/// The stored key, with its prefix, of a value whose verified bytes are now in the caller's memory.
/// `None` is a miss. The caller must compare keys, as two can share a hash.
pub(crate) type StoredKey = Result<Option<Vec<u8>>>;

/// One batch of reads. Until it is dropped, the segments that it reads are not removed.
pub(crate) struct Fetch {
    core: Arc<StoreCore>,
    /// For each key, in order.
    found: Vec<Result<Option<Hit>>>,
    entries: EntryReads,
}

struct Hit {
    hash: KeyHash,
    file: Arc<SegmentFile>,
    /// Where the first wanted part starts in the segment.
    offset: u64,
    first_part: usize,
    sizes: Vec<u32>,
    entry: EntrySource,
    value: Value,
}

/// The first wanted part, and the part after the last one. `None` means up to the end.
pub(crate) type Parts = (usize, Option<usize>);

impl Fetch {
    pub(crate) fn new(
        core: &Arc<StoreCore>,
        mut state: MutexGuard<'_, State>,
        wanted: &mut [(KeyHash, Value)],
        parts: Parts,
    ) -> Result<Self> {
        state.reads += 1;
        let found =
            wanted.iter_mut().map(|(hash, value)| find(&mut state.index, *hash, value, parts));
        let found = found.collect();
        drop(state);
        let mut fetch = Self { core: core.clone(), found, entries: EntryReads::default() };
        let sources = fetch.found.iter().flatten().flatten().map(|one| (&one.file, &one.entry));
        fetch.entries = EntryReads::new(&core.backend.runtime, sources)?;
        Ok(fetch)
    }

    /// The reads of the journal pages, and then those of each value's ranges.
    pub(crate) fn requests(&self) -> Vec<Request<'_>> {
        let mut requests = self.entries.requests();
        for hit in self.found.iter().flatten().flatten() {
            let mut offset = hit.offset;
            for (_, span, range) in hit.ranges() {
                let next = offset + range.len() as u64;
                let request = Request::read(&hit.file.target, offset, &span.memory, range);
                requests.push(request.with_checksum());
                offset = next;
            }
        }
        requests
    }

    /// Verifies what [`Self::requests`] read, and drops damaged values from the store. Each key's
    /// result comes with the number of bytes that were read for it.
    pub(crate) fn finish(self, outcome: &Outcome) -> Vec<(StoredKey, u64)> {
        let results = outcome.results().collect::<Vec<_>>();
        let entries = self.entries.verify(self.core.id, &results);
        let mut next_request = self.entries.request_count();
        let mut verify_one = |hit: &Hit| {
            let mut parts: Vec<_> = hit.sizes.iter().map(|&bytes| Part { bytes, crc: 0 }).collect();
            let mut failure = None;
            for (part, _, range) in hit.ranges() {
                failure = failure.or(results[next_request].err());
                let crc = outcome.checksum(next_request).unwrap_or(0);
                parts[part].crc = tutti::join_checksums(parts[part].crc, crc, range.len());
                next_request += 1;
            }
            match failure.cloned().map_or_else(|| hit.verify(&entries, &parts), Err) {
                Ok(key) => (Ok(Some(key)), hit.value.bytes()),
                Err(error) if entries::is_damage(&error) => {
                    self.core.drop_if_damaged(hit.hash);
                    (Ok(None), 0)
                }
                // The arguments were checked earlier, so this error is the drive's. A plugin built
                // with SDK 1.0 gives this code for a missing permission too.
                Err(error) if error.code() == Code::InvalidArgument => {
                    (Err(Code::DeviceError.error(error.message())), 0)
                }
                Err(error) => {
                    self.core.suspect_loss(&mut self.core.state(), &error);
                    (Err(error), 0)
                }
            }
        };
        let results_by_key = self.found.iter().map(|found| match found {
            Ok(Some(hit)) => verify_one(hit),
            Ok(None) => (Ok(None), 0),
            Err(error) => (Err(error.clone()), 0),
        });
        results_by_key.collect()
    }
}

impl Drop for Fetch {
    fn drop(&mut self) {
        self.found.clear();
        self.entries = EntryReads::default();
        self.core.state().reads -= 1;
        self.core.progress.notify_all();
    }
}

/// Looks a key up, and marks it as hit. It takes `value` only if the key will be read: this runs under
/// the store's lock, where freeing the caller's memory could block.
fn find(index: &mut Index, hash: KeyHash, value: &mut Value, parts: Parts) -> Result<Option<Hit>> {
    let Some(id) = index.find(hash) else { return Ok(None) };
    let (segment, record) = index.at(id);
    let mut sizes = segment.part_sizes(record);
    let (stored, start, end) = (sizes.len(), parts.0, parts.1.unwrap_or(sizes.len()));
    if start >= end || end > stored {
        return Err(Code::OutOfRange.error(format!(
            "the value has {stored} parts, so {start}..{end} cannot be fetched; fix the range"
        )));
    }
    sizes.truncate(end);
    let offset = record.offset + sizes.drain(..start).map(u64::from).sum::<u64>();
    let (needed, given) = (sizes.iter().copied().map(u64::from).sum::<u64>(), value.bytes());
    if needed != given {
        let what = match sizes.len() == stored {
            true => "the value has".into(),
            false => format!("parts {start}..{end} of the value have"),
        };
        return Err(Code::InvalidArgument.error(format!(
            "{what} {needed} bytes and the buffer has {given}; pass a buffer of the stored size"
        )));
    }
    let entry = segment.entry_source(record);
    let (file, value) = (segment.file.clone(), std::mem::take(value));
    index.note_hit(id);
    Ok(Some(Hit { hash, file, offset, first_part: start, sizes, entry, value }))
}

impl Hit {
    /// The value's memory, cut wherever a span or a part ends. Each range comes with the index of its
    /// part, and its span.
    fn ranges(&self) -> impl Iterator<Item = (usize, &Span, Range<usize>)> {
        let (mut spans, mut sizes) = (self.value.spans.iter(), self.sizes.iter().enumerate());
        let (mut span, mut used, mut part, mut left) = (spans.next(), 0, 0, 0);
        std::iter::from_fn(move || {
            while left == 0 {
                (part, left) = sizes.next().map(|(part, &size)| (part, size as usize))?;
            }
            while used == span?.len() {
                (span, used) = (spans.next(), 0);
            }
            let bytes = left.min(span?.len() - used);
            (used, left) = (used + bytes, left - bytes);
            Some((part, span?, span?.cut(used - bytes, bytes)))
        })
    }

    /// Returns the stored key, if the sizes and checksums in the journal entry equal those of the
    /// `parts` that were read.
    fn verify(&self, entries: &Entries<'_>, parts: &[Part]) -> Result<Vec<u8>> {
        let bytes = entries.bytes(self.file.number, &self.entry)?;
        let agrees = |entry: &Entry<'_>| {
            let stored = entry.parts().skip(self.first_part).take(parts.len());
            entry.hash == self.hash && stored.eq(parts.iter().copied())
        };
        let entry = Entry::decode(&bytes).filter(agrees).ok_or_else(entries::mismatch)?;
        Ok(entry.key.to_vec())
    }
}
