//! Gets of paged blocks. A lookup finds the values, and each drive's journal entries are read once. Their pages
//! are then read and verified ([`Lookup::read`]) one *step*, or run of layers, at a time.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use rustix_futex_sync::Mutex;
use tutti::{Copier, CopyRange, Error, Request, Result, Staging};

use super::context::{Context, checksum};
use super::transfer::{TransferState, cancelled};
use crate::backend::SegmentFile;
use crate::client::locate::{Found, Place};
use crate::client::traffic::Counted;
use crate::client::{Patience, or_miss};
use crate::format::entry::Entry;
use crate::format::{BLOCK_BYTES, KeyHash, Prefix};
use crate::index::Extent;
use crate::read::entries::{self, Entries, EntryReads};

/// How many keys one lookup has. Pages start to move as soon as the first lookup ends.
const LOOKUP_KEYS: usize = 256;
const BLOCK: usize = BLOCK_BYTES as usize;

/// A task's priority. Lower goes first, comparing the fields in order, and no two tasks of one drive
/// share one.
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

impl Order {
    /// A lookup goes before the reads of the previous lookup's keys, so that the reads never run out.
    fn of_lookup(self, first_key: usize) -> Self {
        Self { first_key: first_key.saturating_sub(LOOKUP_KEYS), stage: first_key.min(1), ..self }
    }
}

pub(super) enum Task {
    Lookup {
        transfer: Arc<TransferState>,
        keys: Range<usize>,
        order: Order,
        by_layer: bool,
    },
    /// Reads the journal entries of the values that are on one drive.
    Entries {
        located: Arc<Located>,
        drive: usize,
        places: Vec<(usize, Place)>,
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

/// What a lookup has found. Its segments stay readable until it is dropped.
pub(super) struct Located {
    transfer: Arc<TransferState>,
    keys: Range<usize>,
    /// Those of them that the drives lack, in order.
    absent: Vec<usize>,
    hashes: Vec<KeyHash>,
    found: Found,
    /// The first error of each drive that has given one.
    errors: Mutex<Vec<(usize, Error)>>,
    _reading: Option<Counted>,
}

/// One drive's values of a lookup.
pub(super) struct Lookup {
    /// Declared first, so that the segments are closed before the owner is told to release them.
    values: Vec<StoredBlock>,
    drive: usize,
    located: Arc<Located>,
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
            let task = Self::Lookup { transfer: transfer.clone(), keys, order, by_layer };
            (order.of_lookup(start), task)
        };
        (0..count).step_by(LOOKUP_KEYS).map(lookup).collect()
    }

    pub(super) fn transfer(&self) -> &Arc<TransferState> {
        match self {
            Self::Lookup { transfer, .. } => transfer,
            Self::Entries { located, .. } => &located.transfer,
            Self::Read { lookup, .. } => &lookup.located.transfer,
        }
    }

    /// The drive that it reads, if any.
    pub(super) fn drive(&self) -> Option<usize> {
        match self {
            Self::Lookup { .. } => None,
            Self::Entries { drive, .. } => Some(*drive),
            Self::Read { lookup, .. } => Some(lookup.drive),
        }
    }

    pub(super) fn bytes(&self) -> usize {
        let Self::Read { lookup, values, step } = self else { return 0 };
        let spec = &lookup.located.transfer.spec;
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
                match Located::start(context, &transfer, keys.clone(), order, by_layer) {
                    Ok(tasks) => queue(tasks),
                    Err(error) => {
                        tracing::warn!("cannot fetch blocks: {error}");
                        transfer.finish_keys(keys.map(|key| (key, Err(error.clone()))));
                    }
                }
            }
            Self::Entries { located, drive, places, order, by_layer } => {
                match Lookup::new(context, &located, drive, &places) {
                    Ok(lookup) => queue(Arc::new(lookup).reads(context, order, by_layer)),
                    Err(error) => {
                        let error = located.note_error(drive, error);
                        located
                            .transfer
                            .finish_keys(places.iter().map(|it| (it.0, Err(error.clone()))));
                    }
                }
            }
            Self::Read { lookup, values, step } => {
                let (values, mut pages) = (&lookup.values[values], Vec::new());
                let results = lookup.read(context, staging, values, step, &mut pages);
                let results = results.unwrap_or_else(|error| vec![Err(error); values.len()]);
                let key_result = |(value, result): (&StoredBlock, Result<()>)| {
                    let failed = |error| lookup.located.classify(lookup.drive, value.key, error);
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
        &self.lookup.located.transfer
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

impl Located {
    /// Looks keys up, and returns a task for each drive that has some. The others go to the remote level.
    fn start(
        context: &Context,
        transfer: &Arc<TransferState>,
        keys: Range<usize>,
        order: Order,
        by_layer: bool,
    ) -> Result<Vec<(Order, Task)>> {
        let (spec, client) = (&transfer.spec, &context.client);
        let located = client.with_link(Patience::Handover, |link| {
            let hashes = link.hashes(&spec.namespace, &spec.keys[keys.clone()])?;
            Ok(Some((Found::locate(link, hashes.clone(), client.drives.len())?, hashes)))
        });
        let Some(((found, places), hashes)) = or_miss(located, || None)? else {
            transfer.finish_keys(keys.map(|key| (key, Ok(false))));
            return Ok(Vec::new());
        };
        let (mut by_drive, mut absent) = (HashMap::<_, Vec<_>>::new(), Vec::new());
        for (key, place) in keys.clone().zip(places) {
            match place {
                Some(place) => {
                    by_drive.entry(found.drive(place.segment)).or_default().push((key, place))
                }
                None => absent.push(key),
            }
        }
        super::remote::fill(context, transfer, absent.clone());
        let (order, _reading) = (order.of_lookup(keys.start), client.traffic.start_read().ok());
        let (transfer, errors) = (transfer.clone(), Mutex::default());
        let located = Arc::new(Self { transfer, keys, absent, hashes, found, errors, _reading });
        let task = |(drive, places)| Task::Entries {
            located: located.clone(),
            drive,
            places,
            order,
            by_layer,
        };
        Ok(by_drive.into_iter().map(|one| (order, task(one))).collect())
    }

    /// Turns an error into a key's result. Damage is a miss, and the owner is asked to check the value.
    fn classify(&self, drive: usize, key: usize, error: Error) -> Result<bool> {
        let mut suspects = Vec::new();
        let result = Found::classify(error, self.hashes[key - self.keys.start], &mut suspects);
        self.found.recheck(suspects);
        result.map_err(|error| self.note_error(drive, error))
    }

    fn note_error(&self, drive: usize, error: Error) -> Error {
        let mut errors = self.errors.lock();
        if error != cancelled() && errors.iter().all(|(other, _)| *other != drive) {
            tracing::warn!("cannot fetch blocks: {error}");
            errors.push((drive, error.clone()));
        }
        error
    }
}

impl Lookup {
    /// Reads the entries of one drive's values. Keys that miss or fail here get their results at once.
    fn new(
        context: &Context,
        located: &Arc<Located>,
        drive: usize,
        places: &[(usize, Place)],
    ) -> Result<Self> {
        let (backend, transfer, mut files) =
            (context.client.working_backend(drive)?, &located.transfer, HashMap::new());
        for &(_, Place { segment, .. }) in places {
            files
                .entry(segment)
                .or_insert_with(|| located.found.open(&context.client.drives, segment));
        }
        let sources = places
            .iter()
            .filter_map(|(_, at)| Some((files[&at.segment].as_ref().ok()?, &at.extent.entry)));
        let reads = EntryReads::new(&backend.runtime, sources)?;
        let (outcome, id) = (backend.run(&reads.requests(), 0)?, located.found.hold.link.id());
        let entries = reads.verify(id, &Vec::from_iter(outcome.results()));
        let (prefix, mut finished, mut values) =
            (id.prefix(&transfer.spec.namespace), Vec::new(), Vec::new());
        for &(key, Place { segment, ref extent }) in places {
            let file = files[&segment].clone();
            let read = file.and_then(|file| {
                Ok((checksums(transfer, key, &prefix, &file, extent, &entries)?, file))
            });
            match read {
                Ok((Ok(Some(checksums)), file)) => {
                    values.push(StoredBlock { key, file, offset: extent.offset, checksums })
                }
                Ok((other, _)) => finished.push((key, other.map(|_| false))),
                Err(error) => finished.push((key, located.classify(drive, key, error))),
            }
        }
        transfer.finish_keys(finished.into_iter());
        Ok(Self { values, drive, located: located.clone() })
    }

    fn reads(
        self: Arc<Self>,
        context: &Context,
        order: Order,
        by_layer: bool,
    ) -> Vec<(Order, Task)> {
        let (spec, mut tasks) = (&self.located.transfer.spec, Vec::new());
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
        let (spec, staging) = (&self.located.transfer.spec, staging.memory());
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
        let backend = context.client.working_backend(self.drive)?;
        let mut results: Vec<_> = match backend.run(&requests, filled) {
            Ok(outcome) => outcome.results().map(|result| result.map_err(Error::clone)).collect(),
            // One read past the end of a segment that has been cut short refuses the whole batch.
            Err(_) => {
                requests.iter().map(|&request| backend.run(&[request], 0)?.status()).collect()
            }
        };
        let staged = staging.bytes()?;
        self.located.transfer.wait_for_stream()?;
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
}

impl Drop for Located {
    fn drop(&mut self) {
        let bytes = self.transfer.spec.layout.value_bytes() as u64;
        for (key, result) in self.keys.clone().zip(self.transfer.results(self.keys.clone())) {
            let result = if self.absent.binary_search(&key).is_ok() { Ok(false) } else { result };
            self.found.count(&result, None, bytes);
        }
        let errors = self.errors.get_mut().drain(..);
        self.found.hold.counts.errors =
            errors.map(|(drive, error)| (drive as u8, error.into())).collect();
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

/// The checksums in a key's journal entry. They are `None` if the entry is that of another key with the
/// same hash. The inner error is the caller's, and the outer one the drive's.
fn checksums(
    transfer: &TransferState,
    key: usize,
    prefix: &Prefix,
    file: &Arc<SegmentFile>,
    extent: &Extent,
    entries: &Entries<'_>,
) -> Result<Result<Option<Vec<u32>>>> {
    let bytes = entries.bytes(file, &extent.entry)?;
    let entry = Entry::decode(&bytes).filter(|entry| entry.offset == extent.offset);
    let (entry, layout) = (entry.ok_or_else(entries::mismatch)?, &transfer.spec.layout);
    if entry.key.strip_prefix(prefix) != Some(&transfer.spec.keys[key]) {
        return Ok(Ok(None));
    }
    let checksums = || Some(entry.parts().map(|part| part.crc).collect());
    Ok(layout.check_parts(entry.parts().map(|part| part.bytes)).map(|()| checksums()))
}
