//! Gets. The index gives enough to read a value and its entry at once, and they are compared after.

use std::ops::Range;
use std::sync::Arc;

use tutti::{Code, Outcome, Request, Result};

use crate::entries::{self, Entries, EntryReads, EntrySource};
use crate::format::KeyHash;
use crate::format::entry::{Entry, Part};
use crate::index::Index;
use crate::shared::{Shared, State};
use crate::site::Object;
use crate::{Span, Value, journal};

/// The key, with its prefix, whose verified bytes are now in the value's memory. `None` is a miss.
pub(crate) type Verdict = Result<Option<Vec<u8>>>;

/// One batch of reads. Until it is dropped, the segments that it reads are not removed.
pub(crate) struct Fetch {
    shared: Arc<Shared>,
    /// For each key, in order.
    found: Vec<Result<Option<Found>>>,
    entries: EntryReads,
}

struct Found {
    hash: KeyHash,
    object: Arc<Object>,
    /// Of the first part that is wanted.
    offset: u64,
    first_part: usize,
    sizes: Vec<u32>,
    entry: EntrySource,
    value: Value,
}

/// The wanted parts: from the first, up to the second or to the end.
pub(crate) type Parts = (usize, Option<usize>);

impl Fetch {
    pub(crate) fn new(
        shared: &Arc<Shared>,
        mut state: std::sync::MutexGuard<'_, State>,
        wanted: &mut [(KeyHash, Value)],
        parts: Parts,
    ) -> Result<Self> {
        state.reads += 1;
        let found =
            wanted.iter_mut().map(|(hash, value)| find(&mut state.index, *hash, value, parts));
        let found = found.collect();
        drop(state);
        let mut fetch = Self { shared: shared.clone(), found, entries: EntryReads::default() };
        let sources = fetch.found.iter().flatten().flatten().map(|one| (&one.object, &one.entry));
        fetch.entries = EntryReads::new(&shared.site.runtime, sources)?;
        Ok(fetch)
    }

    /// The pages, and then the pieces of each value.
    pub(crate) fn requests(&self) -> Vec<Request<'_>> {
        let mut requests = self.entries.requests();
        for found in self.found.iter().flatten().flatten() {
            let mut offset = found.offset;
            for (_, span, range) in found.pieces() {
                let next = offset + range.len() as u64;
                let request = Request::read(&found.object.target, offset, &span.memory, range);
                requests.push(request.with_checksum());
                offset = next;
            }
        }
        requests
    }

    /// Verifies what [`Self::requests`] brought, and drops the values that are damaged. Each
    /// verdict comes with the number of bytes that were read for it.
    pub(crate) fn conclude(self, outcome: &Outcome) -> Vec<(Verdict, u64)> {
        let results = journal::results(outcome);
        let entries = self.entries.conclude(self.shared.id, &results);
        let mut next_request = self.entries.request_count();
        let mut verdict = |found: &Found| {
            let mut parts: Vec<_> =
                found.sizes.iter().map(|&bytes| Part { bytes, crc: 0 }).collect();
            let mut failure = None;
            for (part, _, range) in found.pieces() {
                failure = failure.or(results[next_request].err());
                let piece = outcome.checksum(next_request).unwrap_or(0);
                parts[part].crc = tutti::join_checksums(parts[part].crc, piece, range.len());
                next_request += 1;
            }
            match failure.cloned().map_or_else(|| found.verify(&entries, &parts), Err) {
                Ok(key) => (Ok(Some(key)), found.value.bytes()),
                Err(error) if entries::is_damage(&error) => {
                    self.shared.drop_if_damaged(found.hash);
                    (Ok(None), 0)
                }
                // The arguments have been checked, so this is the drive's fault. A plugin from SDK 1.0
                // gives this code for a missing permission too.
                Err(error) if error.code() == Code::InvalidArgument => {
                    (Err(Code::DeviceError.error(error.message())), 0)
                }
                Err(error) => {
                    self.shared.suspect_loss(&mut self.shared.state(), &error);
                    (Err(error), 0)
                }
            }
        };
        let verdicts = self.found.iter().map(|found| match found {
            Ok(Some(found)) => verdict(found),
            Ok(None) => (Ok(None), 0),
            Err(error) => (Err(error.clone()), 0),
        });
        verdicts.collect()
    }
}

impl Drop for Fetch {
    fn drop(&mut self) {
        self.found.clear();
        self.entries = EntryReads::default();
        self.shared.state().reads -= 1;
        self.shared.progress.notify_all();
    }
}

/// Takes `value` only for a key that will be read, as freeing memory under the lock could block.
fn find(
    index: &mut Index,
    hash: KeyHash,
    value: &mut Value,
    parts: Parts,
) -> Result<Option<Found>> {
    let Some(place) = index.find(hash) else { return Ok(None) };
    let (segment, record) = index.at(place);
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
    let (object, value) = (segment.object.clone(), std::mem::take(value));
    index.note_hit(place);
    Ok(Some(Found { hash, object, offset, first_part: start, sizes, entry, value }))
}

impl Found {
    /// The value's memory, cut wherever a span or a part ends, each piece with its part and span.
    fn pieces(&self) -> impl Iterator<Item = (usize, &Span, Range<usize>)> {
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

    /// Gives the stored key, if the entry agrees with the `parts` that were read.
    fn verify(&self, entries: &Entries<'_>, parts: &[Part]) -> Result<Vec<u8>> {
        let bytes = entries.bytes(self.object.number, &self.entry)?;
        let agrees = |entry: &Entry<'_>| {
            let stored = entry.parts().skip(self.first_part).take(parts.len());
            entry.hash == self.hash && stored.eq(parts.iter().copied())
        };
        let entry = Entry::decode(&bytes).filter(agrees).ok_or_else(entries::mismatch)?;
        Ok(entry.key.to_vec())
    }
}
