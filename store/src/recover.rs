//! Opening a store: the label, and then the index from the journals. No value is read.

use tutti::{Code, Error, Request, Result, Target};

use crate::format::entry::Entry;
use crate::format::label::{LABEL_BYTES, Label, SLOT_BYTES};
use crate::format::page::{Address, PAIR_BYTES, PAYLOAD_BYTES};
use crate::format::{BLOCK_BYTES, StoreId};
use crate::index::{Index, Segment};
use crate::journal::{self, Journal, Pairs};
use crate::scratch::Scratch;
use crate::site::{Object, Site};

/// A journal is read in windows that double up to this many pages.
const WINDOW_PAGES_MAX: u32 = 512;

/// Whether an error is about the stored bytes, so that trying later would not help.
fn is_damage(error: &Error) -> bool {
    matches!(error.code(), Code::DataLoss | Code::NotFound)
}

fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|error| {
        Code::Unsupported.error(format!("cannot get random bytes: {error}; allow `getrandom`"))
    })?;
    Ok(bytes)
}

/// Reads the label, or writes a new one if there is none.
pub(crate) fn label(site: &Site) -> Result<(Target, Label)> {
    let (runtime, uri) = (&site.runtime, site.label_uri());
    match runtime.open(&uri) {
        Ok(target) => match read_label(site, &target).map_err(|error| error.context(&uri))? {
            Some(label) => return Ok((target, label)),
            None => runtime.remove(&uri)?,
        },
        Err(error) if error.code() == Code::NotFound => {}
        Err(error) => return Err(error),
    }
    if !site.segments()?.is_empty() {
        tracing::warn!("{uri} is missing or blank, so the store's values are dropped");
    }
    let id = StoreId(random()?);
    let target = runtime.create(&uri, LABEL_BYTES)?;
    let mut label = Label { generation: 0, id, marks: Vec::new() };
    // One slot at a time, so that a crash leaves one that is intact or one that is blank.
    write_label(site, &target, &label)?;
    label.generation += 1;
    write_label(site, &target, &label)?;
    Ok((target, label))
}

fn read_label(site: &Site, target: &Target) -> Result<Option<Label>> {
    let length = target.size()?.min(LABEL_BYTES) as usize;
    let span = Scratch::zeroed(&site.runtime, length)?;
    let slots = (0..length).step_by(SLOT_BYTES).map(|at| {
        Request::read(target, at as u64, &span.memory, span.cut(at, SLOT_BYTES.min(length - at)))
    });
    let status = site.runtime.run(&slots.collect::<Vec<_>>())?.status();
    match Label::decode(&span.memory.bytes()?[span.range.clone()]) {
        Ok(Some(label)) if length as u64 == LABEL_BYTES => Ok(Some(label)),
        // It was cut short. Marks could not be written to it.
        Ok(Some(label)) => target.resize(LABEL_BYTES).map(|()| Some(label)),
        other => status.and(other),
    }
}

pub(crate) fn write_label(site: &Site, target: &Target, label: &Label) -> Result<()> {
    let mut slot = Scratch::with_capacity(SLOT_BYTES);
    slot.push_zeros(SLOT_BYTES).copy_from_slice(&label.encode());
    site.write(target, label.offset(), &slot.register(&site.runtime)?)?;
    target.flush()
}

/// Builds the index, removes the segments that are of no use, and gives the next one's number.
pub(crate) fn index(site: &Site, label: &Label) -> Result<(Index, u64)> {
    let (numbers, salt) = (site.segments()?, u32::from_le_bytes(random()?));
    let (mut index, mut useless) = (Index::default(), Vec::new());
    for &number in &numbers {
        match replay(site, label.id, number, salt, &mut index) {
            Ok(true) => continue,
            Ok(false) => {}
            Err(error) if is_damage(&error) => tracing::warn!("dropping a segment: {error}"),
            // Opening without it would lose its values, or bring back those deleted meanwhile.
            Err(error) => {
                let uri = site.segment_uri(number);
                return Err(error
                    .context(format!("cannot open the store until {uri} is readable or removed")));
            }
        }
        useless.push(number);
    }
    let pages = |number| {
        let mut segments = index.segments.iter().map(|(_, segment)| segment);
        segments.find(|s| s.object.number == number).map_or(0, |s| s.journal.pages_written)
    };
    if let Some(lost) = label.marks.iter().rfind(|mark| pages(mark.segment) < mark.pages) {
        let mut keys = 0;
        while let Some(&oldest) = index.order.front()
            && index.segments[oldest].object.number <= lost.segment
            && let Some((segment, dropped)) = index.pop_segment()
        {
            useless.push(segment.object.number);
            keys += dropped;
        }
        if keys > 0 {
            let uri = site.segment_uri(lost.segment);
            tracing::warn!(
                "dropped {keys} values, as {uri} lost changes that may have replaced them"
            );
        }
    }
    useless.sort_unstable();
    useless.into_iter().try_for_each(|number| site.remove_segment(number))?;
    let last = numbers.last().into_iter().chain(label.marks.last().map(|mark| &mark.segment)).max();
    Ok((index, last.map_or(1, |number| number.saturating_add(1))))
}

/// Adds a segment to the index, unless its journal is empty.
fn replay(site: &Site, id: StoreId, number: u64, salt: u32, index: &mut Index) -> Result<bool> {
    let object = site.open_segment(number)?;
    let pages = Pages::read(site, id, &object)?;
    if pages.count() == 0 {
        return Ok(false);
    }
    let mut entries = pages.entries();
    entries.sort_by_key(|(entry, _)| entry.turn);
    let mut segment = Segment::new(object, Journal::resume(pages.count(), pages.chain, salt));
    segment.records.reserve_exact(entries.len());
    let key = index.push_segment(segment);
    for (entry, position) in entries {
        // A value that cannot be in its segment is lost, but it still replaces an older one.
        let end = entry.value_end(index.segments[key].object.bytes);
        let cancels = match end {
            None => index.forget(entry.hash),
            Some(_) => index.publish(key, &entry, position),
        };
        let segment = &mut index.segments[key];
        let end = end.unwrap_or(0).next_multiple_of(BLOCK_BYTES);
        (segment.turns, segment.data_end) = (entry.turn, segment.data_end.max(end));
        if cancels {
            segment.note_cancel(position + entry.encoded_bytes());
        }
    }
    Ok(true)
}

/// A journal, up to the first page of which neither copy is intact.
#[derive(Default)]
struct Pages {
    payload: Vec<u8>,
    /// The positions of the pages that start with an entry.
    starts: Vec<usize>,
    chain: u32,
}

impl Pages {
    fn count(&self) -> u32 {
        (self.payload.len() / PAYLOAD_BYTES) as u32
    }

    fn read(site: &Site, store: StoreId, object: &Object) -> Result<Self> {
        let pages_max = u32::try_from(object.bytes / PAIR_BYTES).unwrap_or(u32::MAX);
        let mut pages = Self::default();
        while pages.count() < pages_max {
            let first = pages.count();
            let window = first..pages_max.min(first + first.clamp(16, WINDOW_PAGES_MAX));
            let memory = &Scratch::zeroed(&site.runtime, window.len() * PAIR_BYTES as usize)?;
            let pairs = window.enumerate();
            let read = |(pair, page)| journal::read_pair(object, page, memory, pair);
            let outcome = site.runtime.run(&pairs.clone().flat_map(read).collect::<Vec<_>>())?;
            let (bytes, results) = (&memory.memory.bytes()?, &journal::results(&outcome));
            for (pair, page) in pairs {
                let at = Address { store, segment: object.number, page };
                let read = Pairs { memory, bytes, results };
                let (page, crc) = match read.page(pair, at, |page| page.previous == pages.chain) {
                    Ok(found) => found,
                    Err(error) if is_damage(&error) => return Ok(pages),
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
