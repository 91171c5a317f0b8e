//! Reading values, and verifying their checksums ([`Hit::verify`]).
//!
//! The index knows where a value is, and the value's journal entry has its key and checksums. Both are
//! read in one batch, in which the runtime computes the CRC32C of the bytes as they arrive, and they
//! are compared afterwards.

pub(crate) mod entries;

use std::ops::Range;
use std::sync::Arc;

use entries::{Entries, EntryReads};
use tutti::{Code, Outcome, Request, Result, StorageRuntime};

use crate::backend::SegmentFile;
use crate::format::entry::{Entry, Part};
use crate::format::{KeyHash, StoreId};
use crate::index::Extent;
use crate::journal::EntrySource;
use crate::stepping::{Bug, is_planted};
use crate::value::{Span, Value};

/// One batch of reads.
pub(crate) struct Fetch {
    hits: Vec<Hit>,
    entries: EntryReads,
}

/// A value that is to be read, and the memory for it.
pub(crate) struct Hit {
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

/// Returns the bytes before the wanted parts, and their sizes, if `value` has room for just those.
pub(crate) fn select_parts(
    mut sizes: Vec<u32>,
    parts: Parts,
    value: &Value,
) -> Result<(u64, Vec<u32>)> {
    let (stored, start, end) = (sizes.len(), parts.0, parts.1.unwrap_or(sizes.len()));
    if start >= end || end > stored {
        return Err(Code::OutOfRange.error(format!(
            "the value has {stored} parts, so {start}..{end} cannot be fetched; fix the range"
        )));
    }
    sizes.truncate(end);
    let skipped_bytes = sizes.drain(..start).map(u64::from).sum::<u64>();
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
    Ok((skipped_bytes, sizes))
}

impl Fetch {
    pub(crate) fn new(runtime: &StorageRuntime, hits: Vec<Hit>) -> Result<Self> {
        let entries = EntryReads::new(runtime, hits.iter().map(|hit| (&hit.file, &hit.entry)))?;
        Ok(Self { hits, entries })
    }

    /// The reads of the journal pages, and then those of each value's ranges.
    pub(crate) fn requests(&self) -> Vec<Request<'_>> {
        let mut requests = self.entries.requests();
        for hit in &self.hits {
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

    /// Verifies what [`Self::requests`] read, and returns each value's stored key, with its prefix. The
    /// caller must compare keys, as two can share a hash.
    pub(crate) fn finish(self, id: StoreId, outcome: &Outcome) -> Vec<Result<Vec<u8>>> {
        let results = outcome.results().collect::<Vec<_>>();
        let entries = self.entries.verify(id, &results);
        let mut next_request = self.entries.request_count();
        let verify_one = |hit: &Hit| {
            let mut parts: Vec<_> = hit.sizes.iter().map(|&bytes| Part { bytes, crc: 0 }).collect();
            let mut failure = None;
            for (part, _, range) in hit.ranges() {
                failure = failure.or(results[next_request].err());
                let crc = outcome.checksum(next_request).unwrap_or(0);
                parts[part].crc = tutti::join_checksums(parts[part].crc, crc, range.len());
                next_request += 1;
            }
            failure.cloned().map_or_else(|| hit.verify(&entries, &parts), Err)
        };
        self.hits.iter().map(verify_one).collect()
    }
}

impl Hit {
    /// Checks that `value` has the size of the wanted parts.
    pub(crate) fn new(
        hash: KeyHash,
        file: Arc<SegmentFile>,
        Extent { offset, shape, entry }: Extent,
        value: Value,
        parts: Parts,
    ) -> Result<Self> {
        let (skipped_bytes, sizes) = select_parts(shape.sizes(), parts, &value)?;
        let (offset, first_part) = (offset + skipped_bytes, parts.0);
        Ok(Self { hash, file, offset, first_part, sizes, entry, value })
    }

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
        let bytes = entries.bytes(&self.file, &self.entry)?;
        let agrees = |entry: &Entry<'_>| {
            let stored = entry.parts().skip(self.first_part).take(parts.len());
            entry.hash == self.hash
                && (stored.eq(parts.iter().copied()) || is_planted(Bug::NoChecksum))
        };
        let entry = Entry::decode(&bytes).filter(agrees).ok_or_else(entries::mismatch)?;
        Ok(entry.key.to_vec())
    }
}
