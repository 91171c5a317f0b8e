//! Gets of paged blocks. A lookup finds the values and reads their journal entries once. Their pages
//! are then read and verified ([`Lookup::read`]) one *step*, or run of layers, at a time.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tutti::{Code, Copier, CopyRange, Error, Request, Result, Staging};

use super::context::{Context, checksum};
use super::transfer::TransferState;
use crate::backend::SegmentFile;
use crate::format::entry::Entry;
use crate::format::{BLOCK_BYTES, Prefix};
use crate::protocol::client::ClientSession;
use crate::protocol::message::{self, Keys, Located, Location, Reply};
use crate::read::entries::{self, Entries, EntryReads};

/// How many keys one lookup has. Pages start to move as soon as the first lookup ends.
const LOOKUP_KEYS: usize = 256;
const BLOCK: usize = BLOCK_BYTES as usize;

/// A task's priority. Lower goes first, comparing the fields in order, and no two tasks share one.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Order {
    /// Lets a short get overtake a long one.
    pub(super) rank: u64,
    /// Counts the pool's gets.
    pub(super) get: u64,
    /// In a get by layer, the step, so that every block's first layers come first. Otherwise 0.
    pub(super) layer_step: usize,
    pub(super) first_key: usize,
    /// 0 for a get's first lookup, 1 for a later lookup, and 2 plus the step for a read.
    pub(super) stage: usize,
}

pub(super) enum Task {
    Lookup {
        transfer: Arc<TransferState>,
        keys: Range<usize>,
        order: Order,
        by_layer: bool,
    },
    /// Reads one step of as many values as fit a buffer.
    Read {
        lookup: Arc<Lookup>,
        values: Range<usize>,
        step: usize,
    },
}

/// The values that a lookup found. Their segments stay readable until it is dropped.
pub(super) struct Lookup {
    transfer: Arc<TransferState>,
    keys: Range<usize>,
    /// Declared before the session, so that the segments are closed before the owner is told to
    /// release them.
    values: Vec<StoredBlock>,
    session: ClientSession,
    has_warned: AtomicBool,
}

/// One step of some values, read and checked, and waiting to be scattered.
pub(super) struct VerifiedBuffer {
    lookup: Arc<Lookup>,
    step: usize,
    results: Vec<(usize, Result<bool>)>,
    /// The copies for the values that passed their checks.
    pages: Vec<CopyRange>,
}

struct StoredBlock {
    key: usize,
    file: Arc<SegmentFile>,
    offset: u64,
    /// The stored checksum of each layer's page.
    checksums: Vec<u32>,
}

impl Task {
    pub(super) fn first(
        transfer: &Arc<TransferState>,
        order: Order,
        by_layer: bool,
    ) -> Vec<(Order, Self)> {
        let count = transfer.spec.keys.len();
        let lookup = |start: usize| {
            let keys = start..count.min(start + LOOKUP_KEYS);
            // A lookup goes before the reads of the previous lookup's keys, so that the reads never
            // run out.
            let (first_key, stage) = (start.saturating_sub(LOOKUP_KEYS), start.min(1));
            let task = Self::Lookup { transfer: transfer.clone(), keys, order, by_layer };
            (Order { first_key, stage, ..order }, task)
        };
        (0..count).step_by(LOOKUP_KEYS).map(lookup).collect()
    }

    pub(super) fn transfer(&self) -> &Arc<TransferState> {
        match self {
            Self::Lookup { transfer, .. } => transfer,
            Self::Read { lookup, .. } => &lookup.transfer,
        }
    }

    pub(super) fn bytes(&self) -> usize {
        let Self::Read { lookup, values, step } = self else { return 0 };
        let spec = &lookup.transfer.spec;
        values.len() * spec.layout.extent(&spec.steps[*step]).len()
    }

    /// Runs the task. A lookup passes its reads to `queue`, and a read returns what is in `staging`.
    pub(super) fn run(
        self,
        context: &Context,
        staging: &Staging,
        queue: impl FnOnce(Vec<(Order, Self)>),
    ) -> Option<VerifiedBuffer> {
        match self {
            _ if self.transfer().is_cancelled() => {}
            Self::Lookup { transfer, keys, order, by_layer } => {
                match Lookup::new(context, &transfer, keys.clone()) {
                    Ok(lookup) => queue(Arc::new(lookup).reads(context, order, by_layer)),
                    Err(error) => {
                        let store = &context.backend.uri_prefix;
                        tracing::warn!("{store}: cannot fetch blocks: {error}");
                        transfer.finish_keys(keys.map(|key| (key, Err(error.clone()))));
                    }
                }
            }
            Self::Read { lookup, values, step } => {
                let (values, mut pages) = (&lookup.values[values], Vec::new());
                let results = lookup.read(context, staging, values, step, &mut pages);
                let results = results.unwrap_or_else(|error| vec![Err(error); values.len()]);
                let key_result = |(value, result): (&StoredBlock, Result<()>)| {
                    let failed = |error| lookup.classify_failure(context, value.key, error);
                    (value.key, result.map_or_else(failed, |()| Ok(true)))
                };
                let results = values.iter().zip(results).map(key_result).collect();
                return Some(VerifiedBuffer { lookup, step, results, pages });
            }
        }
        None
    }
}

impl VerifiedBuffer {
    pub(super) fn transfer(&self) -> &Arc<TransferState> {
        &self.lookup.transfer
    }

    /// Copies several buffers of one transfer into the cache, in one call.
    pub(super) fn scatter(copier: &mut Copier, batch: &mut [(Self, Staging)]) {
        let transfer = batch[0].0.transfer().clone();
        let copies = batch.iter_mut().map(|(verified, staging)| (staging, &verified.pages[..]));
        let copied = transfer.copy(copier, copies);
        for (Self { step, results, pages, .. }, _) in batch {
            let bytes = pages.iter().filter(|_| copied.is_ok()).map(|page| page.bytes).sum();
            let results = results.drain(..).map(|(key, result)| (key, copied.clone().and(result)));
            transfer.record(*step..*step + 1, bytes, results);
        }
    }
}

impl Lookup {
    /// Looks keys up and reads their entries. Keys that miss or fail here get their results at once.
    fn new(context: &Context, transfer: &Arc<TransferState>, keys: Range<usize>) -> Result<Self> {
        let wanted = Keys::new(&transfer.spec.namespace, &transfer.spec.keys[keys.clone()]);
        let (session, reply) = context.client.start(message::Request::Locate(wanted))?;
        let Located { id, values } = match reply {
            Reply::Located(located) if located.values.len() == keys.len() => located,
            other => return Err(other.unexpected()),
        };
        let mut lookup = Self {
            transfer: transfer.clone(),
            keys: keys.clone(),
            values: Vec::new(),
            session,
            has_warned: AtomicBool::new(false),
        };
        let mut files = HashMap::new();
        for &Location { segment, .. } in values.iter().flatten() {
            files
                .entry(segment)
                .or_insert_with(|| lookup.session.segment(&context.backend, segment));
        }
        let sources = values.iter().flatten();
        let sources = sources.filter_map(|at| Some((files[&at.segment].as_ref().ok()?, &at.entry)));
        let reads = EntryReads::new(&context.backend.runtime, sources)?;
        let outcome = context.backend.runtime.run(&reads.requests())?;
        let entries = reads.verify(id, &Vec::from_iter(outcome.results()));
        let (prefix, mut finished) = (id.prefix(&transfer.spec.namespace), Vec::new());
        for (key, location) in keys.zip(&values) {
            let Some(location) = location else {
                finished.push((key, Ok(false)));
                continue;
            };
            let offset = location.offset;
            match files[&location.segment].clone() {
                Err(error) => finished.push((key, Err(lookup.warn(context, error)))),
                Ok(file) => match checksums(transfer, key, &prefix, location, &entries) {
                    Ok(Some(checksums)) => {
                        lookup.values.push(StoredBlock { key, file, offset, checksums })
                    }
                    Ok(None) => finished.push((key, Ok(false))),
                    Err(error) => {
                        finished.push((key, lookup.classify_failure(context, key, error)))
                    }
                },
            }
        }
        transfer.finish_keys(finished.into_iter());
        Ok(lookup)
    }

    fn reads(
        self: Arc<Self>,
        context: &Context,
        order: Order,
        by_layer: bool,
    ) -> Vec<(Order, Task)> {
        let (spec, mut tasks) = (&self.transfer.spec, Vec::new());
        for (step, layers) in spec.steps.iter().enumerate() {
            let extent = spec.layout.extent(layers);
            let (mut start, mut filled) = (0, 0);
            for end in 0..=self.values.len() {
                let next = self.values.get(end).map(|value| value.blocks(&extent).1);
                if end > start && next.is_none_or(|bytes| filled + bytes > context.staging_bytes) {
                    let (layer_step, first_key) =
                        (if by_layer { step } else { 0 }, self.values[start].key);
                    let task = Task::Read { lookup: self.clone(), values: start..end, step };
                    tasks.push((Order { layer_step, first_key, stage: 2 + step, ..order }, task));
                    (start, filled) = (end, 0);
                }
                filled += next.unwrap_or(0);
            }
        }
        tasks
    }

    /// Reads one step of some values, and adds to `runs` the pages of those that pass their checks.
    fn read(
        &self,
        context: &Context,
        staging: &Staging,
        values: &[StoredBlock],
        step: usize,
        pages: &mut Vec<CopyRange>,
    ) -> Result<Vec<Result<()>>> {
        let (spec, staging) = (&self.transfer.spec, staging.memory());
        let (layers, mut filled) = (&spec.steps[step], 0);
        let extent = spec.layout.extent(layers);
        let (mut requests, mut starts) = (Vec::with_capacity(values.len()), Vec::new());
        for value in values {
            let (offset, bytes) = value.blocks(&extent);
            let target = &value.file.target;
            requests.push(Request::read(target, offset, staging, filled..filled + bytes));
            starts.push(filled + (value.offset + extent.start as u64 - offset) as usize);
            filled += bytes;
        }
        let runtime = &context.backend.runtime;
        let mut results: Vec<_> = match runtime.run(&requests) {
            Ok(outcome) => outcome.results().map(|result| result.map_err(Error::clone)).collect(),
            // One read past the end of a segment that has been cut short refuses the whole batch.
            Err(_) => requests.iter().map(|&request| runtime.run(&[request])?.status()).collect(),
        };
        let staged = staging.bytes()?;
        self.transfer.wait_for_stream()?;
        for ((value, start), result) in values.iter().zip(starts).zip(&mut results) {
            let own = || spec.layout.copy_ranges(spec.blocks[value.key], layers.clone(), start);
            let is_intact =
                |page: CopyRange| checksum(&staged, page) == value.checksums[page.memory];
            match result {
                Ok(()) if own().all(is_intact) => pages.extend(own()),
                Ok(()) => *result = Err(entries::mismatch()),
                Err(_) => {}
            }
        }
        Ok(results)
    }

    /// Turns an error into a key's result. Damage is a miss, and the owner is asked to check the
    /// value. Any other error is returned.
    fn classify_failure(&self, context: &Context, key: usize, error: Error) -> Result<bool> {
        if !entries::is_damage(&error) {
            return Err(self.warn(context, error));
        }
        let keys = Keys::new(&self.transfer.spec.namespace, &self.transfer.spec.keys[key..=key]);
        // If the owner has gone, the next get finds the damage again.
        let _ = context.client.call_once(message::Request::Verify(keys));
        Ok(false)
    }

    fn warn(&self, context: &Context, error: Error) -> Error {
        if !self.transfer.is_cancelled() && !self.has_warned.swap(true, Relaxed) {
            tracing::warn!("{}: cannot fetch blocks: {error}", context.backend.uri_prefix);
        }
        error
    }
}

impl Drop for Lookup {
    fn drop(&mut self) {
        let counts = &mut self.session.counts;
        for result in self.transfer.results(self.keys.clone()) {
            match result {
                Ok(true) => counts.hits += 1,
                Ok(false) => counts.misses += 1,
                Err(_) => counts.failures += 1,
            }
        }
        counts.read_bytes = counts.hits * self.transfer.spec.layout.value_bytes() as u64;
    }
}

impl StoredBlock {
    /// The offset and the length of the whole blocks that hold `extent` of it.
    fn blocks(&self, extent: &Range<usize>) -> (u64, usize) {
        let start = self.offset + extent.start as u64;
        let within = (start % BLOCK_BYTES) as usize;
        (start - within as u64, (within + extent.len()).next_multiple_of(BLOCK))
    }
}

/// The checksums in a key's journal entry. Returns `None` if the entry is that of another key with the
/// same hash.
fn checksums(
    transfer: &TransferState,
    key: usize,
    prefix: &Prefix,
    location: &Location,
    entries: &Entries<'_>,
) -> Result<Option<Vec<u32>>> {
    let bytes = entries.bytes(location.segment, &location.entry)?;
    let entry = Entry::decode(&bytes).filter(|entry| entry.offset == location.offset);
    let (entry, layout) = (entry.ok_or_else(entries::mismatch)?, &transfer.spec.layout);
    if entry.key.strip_prefix(prefix) != Some(&transfer.spec.keys[key]) {
        return Ok(None);
    }
    if !entry.parts().map(|part| part.bytes).eq(layout.part_bytes()) {
        return Err(Code::InvalidArgument.error(format!(
            "the value has {} bytes in {} parts, and a block has {} in {} pages; give each layout a \
             namespace of its own",
            entry.value_bytes(),
            entry.parts().len(),
            layout.value_bytes(),
            layout.layers.len()
        )));
    }
    Ok(Some(entry.parts().map(|part| part.crc).collect()))
}
