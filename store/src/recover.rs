//! Rebuilding the index from the journals when a store opens. No value is read, and nothing is
//! changed.

use tutti::{Code, Error, Result};

use crate::backend::aligned::AlignedBuffer;
use crate::backend::{SegmentFile, StoreBackend};
use crate::format::entry::{Entry, Mark};
use crate::format::label::Label;
use crate::format::page::{Address, PAIR_BYTES, PAYLOAD_BYTES};
use crate::format::{BLOCK_BYTES, StoreId};
use crate::index::{Index, Segment};
use crate::journal::{self, Journal, Pairs};

/// A journal is read in windows that double up to this many pages.
const WINDOW_PAGES_MAX: u32 = 512;

pub(crate) struct Recovered {
    pub(crate) index: Index,
    pub(crate) next_segment: u64,
    /// The segments that are not in the index, oldest first.
    pub(crate) stale_segments: Vec<u64>,
    pub(crate) salt: u32,
}

/// Replays every segment's journal, and chooses the salt of the pages that this open will append.
pub(crate) fn index(backend: &StoreBackend, label: &Label) -> Result<Recovered> {
    let salt = tutti_os::random()? as u32 | 1;
    let numbers: Vec<_> = backend.segments()?.into_keys().collect();
    let (mut index, mut stale_segments) = (Index::default(), Vec::new());
    for &number in &numbers {
        let is_ours = number >= label.next_segment || label.listing(number).is_some();
        // Opening without a segment would lose its values, or bring back those deleted meanwhile.
        let refused = |error: Error| {
            let uri = backend.segment_uri(number);
            error.context(format!("cannot open the store until {uri} is readable or removed"))
        };
        if !is_ours || !replay(backend, label, number, salt, &mut index).map_err(refused)? {
            stale_segments.push(number);
        }
    }
    let pages = |number| {
        let mut segments = index.segments.iter().map(|(_, segment)| segment);
        segments.find(|s| s.file.number == number).map_or(0, |s| s.journal.pages_written)
    };
    if let Some(lost) = label.listings.iter().rfind(|one| pages(one.segment) < one.required_pages) {
        let mut keys = 0;
        while let Some(&oldest) = index.order.front()
            && index.segments[oldest].file.number <= lost.segment
        {
            let segment = index.remove_segment(oldest);
            stale_segments.push(segment.file.number);
            keys += segment.keys();
        }
        if keys > 0 {
            let uri = backend.segment_uri(lost.segment);
            tracing::warn!(
                "dropped {keys} values, as {uri} lost changes that may have replaced them"
            );
        }
    }
    stale_segments.sort_unstable();
    let last = numbers.last().max(label.listings.last().map(|listing| &listing.segment));
    let next_segment = last.map_or(1, |number| number.saturating_add(1)).max(label.next_segment);
    // A process that was attached to the last owner may still write to the space that it had reserved.
    if let Some(head) = index.head() {
        head.data_end = head.data_end.max(head.marked_end.min(head.file.bytes));
    }
    Ok(Recovered { index, next_segment, stale_segments, salt })
}

/// Maps the entry of each value in a segment's journal. Returns `None` if fewer than `pages` of the
/// journal can be read.
pub(crate) fn stored_values<T>(
    backend: &StoreBackend,
    id: StoreId,
    file: &SegmentFile,
    pages: u32,
    map: impl Fn(&Entry<'_>) -> T,
) -> Option<Vec<T>> {
    let read = RecoveredJournal::read(backend, id, file, None);
    let read = read.ok().filter(|read| read.count() >= pages)?;
    let values = read.entries().into_iter().filter(|(entry, _)| entry.has_value());
    Some(values.map(|(entry, _)| map(&entry)).collect())
}

/// Adds a segment to the index. Returns false if it is lost or its journal is empty.
fn replay(
    backend: &StoreBackend,
    label: &Label,
    number: u64,
    salt: u32,
    index: &mut Index,
) -> Result<bool> {
    let uri = backend.segment_uri(number);
    let Some(target) = backend.open_unless_lost(&uri)? else {
        tracing::warn!("dropping {uri}, of which some part is missing");
        return Ok(false);
    };
    let file = SegmentFile { number, bytes: target.size()?, target };
    let end = label.listing(number).and_then(|listing| listing.pages_at_open);
    let pages =
        RecoveredJournal::read(backend, label.id, &file, end.map(|page| (page, label.salt)))?;
    if pages.count() == 0 {
        return Ok(false);
    }
    let mut entries = pages.entries();
    entries.sort_by_key(|(entry, _)| entry.sequence);
    let mut segment = Segment::new(file, Journal::resume(pages.count(), pages.chain, salt));
    segment.reserve_records(entries.iter().filter(|(entry, _)| entry.has_value()).count());
    let slot = index.push_segment(segment);
    for (entry, position) in entries {
        // A value that lies outside its segment is lost, but it still supersedes an older one.
        let end = entry.value_end(index.segments[slot].file.bytes);
        let mut supersedes = false;
        match (entry.mark(), end) {
            (Some(Mark::Hit(hash)), _) => index.restore_hit(hash),
            (Some(Mark::Reserved(end)), _) => index.segments[slot].marked_end = end,
            (Some(Mark::Namespace(record)), _) => index.segments[slot].add_namespace(record),
            (_, None) => supersedes = index.remove_key(entry.hash),
            (_, Some(_)) => supersedes = index.publish(slot, &entry, position),
        }
        let segment = &mut index.segments[slot];
        let end = end.unwrap_or(0).next_multiple_of(BLOCK_BYTES);
        (segment.last_sequence, segment.data_end) = (entry.sequence, segment.data_end.max(end));
        if supersedes {
            segment.note_superseding(position + entry.encoded_bytes());
        }
    }
    Ok(true)
}

/// A journal, up to the first page of which neither copy is intact.
#[derive(Default)]
struct RecoveredJournal {
    payload: Vec<u8>,
    /// The positions of the pages that start with an entry.
    starts: Vec<usize>,
    chain: u32,
}

impl RecoveredJournal {
    fn count(&self) -> u32 {
        (self.payload.len() / PAYLOAD_BYTES) as u32
    }

    /// Reads a journal. `resumed` has the number of the first page appended since the last open, and
    /// the salt that this page must have.
    fn read(
        backend: &StoreBackend,
        store: StoreId,
        file: &SegmentFile,
        resumed: Option<(u32, u32)>,
    ) -> Result<Self> {
        let pages_max = u32::try_from(file.bytes / PAIR_BYTES).unwrap_or(u32::MAX);
        // `retried` is the page that seemed to end the journal. It is read once more, in case it was
        // misread.
        let (mut pages, mut retried) = (Self::default(), None);
        'windows: while pages.count() < pages_max {
            let first = pages.count();
            let length = if retried == Some(first) { 1 } else { first.clamp(16, WINDOW_PAGES_MAX) };
            let window = first..pages_max.min(first + length);
            let memory =
                &AlignedBuffer::zeroed(&backend.runtime, window.len() * PAIR_BYTES as usize)?;
            let pairs = window.enumerate();
            let read = |(pair, page)| journal::read_pair(file, page, memory, pair);
            let outcome =
                backend.run(&Vec::from_iter(pairs.clone().flat_map(read)), memory.len())?;
            let (bytes, results) =
                (&memory.memory.bytes()?, &outcome.results().collect::<Vec<_>>());
            for (pair, number) in pairs {
                let at = Address { store, segment: file.number, page: number };
                let salt = resumed.filter(|&(page, _)| page == number).map(|(_, salt)| salt);
                let found = Pairs { memory, bytes, results }.page(pair, at, |page| {
                    page.previous == pages.chain && salt.is_none_or(|salt| page.starts == salt)
                });
                let (page, crc) = match found {
                    Ok(found) => found,
                    Err(_) if retried.replace(number) != Some(number) => continue 'windows,
                    Err(error)
                        if error.code() == Code::DataLoss
                            && (outcome.status().is_ok() || backend.has_every_drive()) =>
                    {
                        return Ok(pages);
                    }
                    Err(error) => return Err(error),
                };
                pages.starts.extend((page.starts != 0).then_some(pages.payload.len()));
                pages.payload.extend(page.payload);
                pages.chain = crc;
            }
        }
        Ok(pages)
    }

    /// Each whole entry, with its position.
    fn entries(&self) -> Vec<(Entry<'_>, usize)> {
        let mut entries = Vec::new();
        let ends = self.starts.iter().copied().skip(1).chain([self.payload.len()]);
        for (mut position, end) in self.starts.iter().copied().zip(ends) {
            while let Some(entry) = Entry::decode(&self.payload[position..end]) {
                entries.push((entry, position));
                position += entry.encoded_bytes();
            }
        }
        entries
    }
}
