//! Gets: finding values and reading their entries once, and then their pages step by step.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tutti::{Code, Copier, Error, Request, Result, Run, Staging};

use super::pool::{Order, Pool};
use super::{Job, checksum};
use crate::entries::{self, Entries, EntryReads};
use crate::format::entry::Entry;
use crate::format::{BLOCK_BYTES, Prefix};
use crate::journal;
use crate::protocol::{self, Channel, Keys, Located, Location, Reply};
use crate::site::Object;

/// How many keys are looked up together. Pages start to move once the first of them have been.
const LOOKUP_KEYS: usize = 256;
const BLOCK: usize = BLOCK_BYTES as usize;

pub(super) enum Task {
    Find {
        job: Arc<Job>,
        keys: Range<usize>,
        rank: (u64, u64),
        by_layer: bool,
    },
    /// One step of as many values as fit a buffer.
    Read {
        found: Arc<Found>,
        values: Range<usize>,
        step: usize,
    },
}

/// The values of some of a job's keys. Their segments stay readable until it is dropped.
pub(super) struct Found {
    job: Arc<Job>,
    keys: Range<usize>,
    /// Before the channel, which holds their segments.
    values: Vec<Value>,
    channel: Channel,
    has_warned: AtomicBool,
}

/// One step of some values, read and checked, and waiting to be scattered.
pub(super) struct Checked {
    found: Arc<Found>,
    step: usize,
    results: Vec<(usize, Result<bool>)>,
    /// Of the values that passed.
    runs: Vec<Run>,
}

struct Value {
    key: usize,
    object: Arc<Object>,
    offset: u64,
    /// Of each layer's page.
    checksums: Vec<u32>,
}

impl Task {
    pub(super) fn first(job: &Arc<Job>, rank: (u64, u64), by_layer: bool) -> Vec<(Order, Self)> {
        let count = job.work.keys.len();
        let find = |start: usize| {
            let keys = start..count.min(start + LOOKUP_KEYS);
            // A lookup goes before the reads of the keys that precede its own, so none waits for it.
            (
                (rank.0, rank.1, (0, start.saturating_sub(LOOKUP_KEYS), start.min(1))),
                Self::Find { job: job.clone(), keys, rank, by_layer },
            )
        };
        (0..count).step_by(LOOKUP_KEYS).map(find).collect()
    }

    pub(super) fn job(&self) -> &Arc<Job> {
        match self {
            Self::Find { job, .. } => job,
            Self::Read { found, .. } => &found.job,
        }
    }

    pub(super) fn bytes(&self) -> usize {
        let Self::Read { found, values, step } = self else { return 0 };
        let work = &found.job.work;
        values.len() * work.layout.extent(&work.steps[*step]).len()
    }

    /// Gives what it has left in the buffer, if anything.
    pub(super) fn run(self, pool: &Pool, staging: &Staging) -> Option<Checked> {
        match self {
            _ if self.job().is_cancelled() => {}
            Self::Find { job, keys, rank, by_layer } => {
                match Found::new(pool, &job, keys.clone()) {
                    Ok(found) => pool.add_reads(Arc::new(found).reads(pool, rank, by_layer)),
                    Err(error) => {
                        tracing::warn!("{}: cannot fetch blocks: {error}", pool.site.stem);
                        job.settle(keys.map(|key| (key, Err(error.clone()))));
                    }
                }
            }
            Self::Read { found, values, step } => {
                let (values, mut runs) = (&found.values[values], Vec::new());
                let results = found.read(pool, staging, values, step, &mut runs);
                let results = results.unwrap_or_else(|error| vec![Err(error); values.len()]);
                let judge = |(value, result): (&Value, Result<()>)| {
                    let failed = |error| found.judge(pool, value.key, error);
                    (value.key, result.map_or_else(failed, |()| Ok(true)))
                };
                let results = values.iter().zip(results).map(judge).collect();
                return Some(Checked { found, step, results, runs });
            }
        }
        None
    }
}

impl Checked {
    pub(super) fn job(&self) -> &Arc<Job> {
        &self.found.job
    }

    /// Scatters buffers of one job in one go.
    pub(super) fn scatter(copier: &mut Copier, batch: &mut [(Self, Staging)]) {
        let job = batch[0].0.job().clone();
        let copies = batch.iter_mut().map(|(checked, staging)| (staging, &checked.runs[..]));
        let copied = job.copy(copier, copies);
        for (Self { step, results, runs, .. }, _) in batch {
            let bytes = runs.iter().filter(|_| copied.is_ok()).map(|run| run.bytes).sum();
            let results = results.drain(..).map(|(key, result)| (key, copied.clone().and(result)));
            job.record(*step..*step + 1, bytes, results);
        }
    }
}

impl Found {
    /// Looks keys up and reads their entries. Those that need no reading get their results.
    fn new(pool: &Pool, job: &Arc<Job>, keys: Range<usize>) -> Result<Self> {
        let wanted = Keys::new(&job.work.namespace, &job.work.keys[keys.clone()]);
        let (channel, Located { id, values }) =
            match pool.link.start(protocol::Request::Locate(wanted))? {
                (channel, Reply::Located(located)) if located.values.len() == keys.len() => {
                    (channel, located)
                }
                (_, other) => return Err(other.unexpected()),
            };
        let has_warned = AtomicBool::new(false);
        let mut found =
            Self { job: job.clone(), keys: keys.clone(), values: Vec::new(), channel, has_warned };
        let mut objects = HashMap::new();
        for Location { segment, .. } in values.iter().flatten() {
            objects.entry(*segment).or_insert_with(|| found.channel.segment(&pool.site, *segment));
        }
        let sources = values.iter().flatten();
        let sources =
            sources.filter_map(|at| Some((objects[&at.segment].as_ref().ok()?, &at.entry)));
        let reads = EntryReads::new(&pool.site.runtime, sources)?;
        let outcome = pool.site.runtime.run(&reads.requests())?;
        let entries = reads.conclude(id, &journal::results(&outcome));
        let (prefix, mut settled) = (id.prefix(&job.work.namespace), Vec::new());
        for (key, location) in keys.zip(&values) {
            let Some(location) = location else {
                settled.push((key, Ok(false)));
                continue;
            };
            let offset = location.offset;
            match objects[&location.segment].clone() {
                Err(error) => settled.push((key, Err(found.warn(pool, error)))),
                Ok(object) => match checksums(job, key, &prefix, location, &entries) {
                    Ok(Some(checksums)) => {
                        found.values.push(Value { key, object, offset, checksums })
                    }
                    Ok(None) => settled.push((key, Ok(false))),
                    Err(error) => settled.push((key, found.judge(pool, key, error))),
                },
            }
        }
        job.settle(settled.into_iter());
        Ok(found)
    }

    fn reads(self: Arc<Self>, pool: &Pool, rank: (u64, u64), by_layer: bool) -> Vec<(Order, Task)> {
        let (work, mut tasks) = (&self.job.work, Vec::new());
        for (step, layers) in work.steps.iter().enumerate() {
            let extent = work.layout.extent(layers);
            let (mut start, mut filled) = (0, 0);
            for end in 0..=self.values.len() {
                let next = self.values.get(end).map(|value| value.blocks(&extent).1);
                if end > start && next.is_none_or(|bytes| filled + bytes > pool.staging_bytes) {
                    let order = (if by_layer { step } else { 0 }, self.values[start].key, 2 + step);
                    let task = Task::Read { found: self.clone(), values: start..end, step };
                    tasks.push(((rank.0, rank.1, order), task));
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
        pool: &Pool,
        staging: &Staging,
        values: &[Value],
        step: usize,
        runs: &mut Vec<Run>,
    ) -> Result<Vec<Result<()>>> {
        let (work, staging) = (&self.job.work, staging.memory());
        let (layers, mut filled) = (&work.steps[step], 0);
        let extent = work.layout.extent(layers);
        let (mut requests, mut starts) = (Vec::with_capacity(values.len()), Vec::new());
        for value in values {
            let (offset, bytes) = value.blocks(&extent);
            requests.push(Request::read(
                &value.object.target,
                offset,
                staging,
                filled..filled + bytes,
            ));
            starts.push(filled + (value.offset + extent.start as u64 - offset) as usize);
            filled += bytes;
        }
        let runtime = &pool.site.runtime;
        let mut results: Vec<_> = match runtime.run(&requests) {
            Ok(outcome) => outcome.results().map(|result| result.map_err(Error::clone)).collect(),
            // One read past the end of a segment that has been cut short refuses the whole batch.
            Err(_) => requests.iter().map(|&request| runtime.run(&[request])?.status()).collect(),
        };
        let staged = staging.bytes()?;
        self.job.wait_for_stream()?;
        for ((value, start), result) in values.iter().zip(starts).zip(&mut results) {
            let pages = || work.layout.runs(work.blocks[value.key], layers.clone(), start);
            let is_intact = |run: Run| checksum(&staged, run) == value.checksums[run.memory];
            match result {
                Ok(()) if pages().all(is_intact) => runs.extend(pages()),
                Ok(()) => *result = Err(entries::mismatch()),
                Err(_) => {}
            }
        }
        Ok(results)
    }

    /// A value that fails its checks is a miss. Any other failure is the key's result.
    fn judge(&self, pool: &Pool, key: usize, error: Error) -> Result<bool> {
        if !entries::is_damage(&error) {
            return Err(self.warn(pool, error));
        }
        let keys = Keys::new(&self.job.work.namespace, &self.job.work.keys[key..=key]);
        // If the owner has gone, the next get finds the damage again.
        let _ = pool.link.tell(protocol::Request::Verify(keys));
        Ok(false)
    }

    fn warn(&self, pool: &Pool, error: Error) -> Error {
        if !self.job.is_cancelled() && !self.has_warned.swap(true, Relaxed) {
            tracing::warn!("{}: cannot fetch blocks: {error}", pool.site.stem);
        }
        error
    }
}

impl Drop for Found {
    fn drop(&mut self) {
        let counts = &mut self.channel.counts;
        for result in self.job.results(self.keys.clone()) {
            match result {
                Ok(true) => counts.hits += 1,
                Ok(false) => counts.misses += 1,
                Err(_) => counts.failures += 1,
            }
        }
        counts.read_bytes = counts.hits * self.job.work.layout.value_bytes() as u64;
    }
}

impl Value {
    /// The offset and the length of the whole blocks that hold `extent` of it.
    fn blocks(&self, extent: &Range<usize>) -> (u64, usize) {
        let start = self.offset + extent.start as u64;
        let within = (start % BLOCK_BYTES) as usize;
        (start - within as u64, (within + extent.len()).next_multiple_of(BLOCK))
    }
}

/// The checksums in a key's entry. `None` if that is another key's, which has the same hash.
fn checksums(
    job: &Job,
    key: usize,
    prefix: &Prefix,
    location: &Location,
    entries: &Entries<'_>,
) -> Result<Option<Vec<u32>>> {
    let bytes = entries.bytes(location.segment, &location.entry)?;
    let entry = Entry::decode(&bytes).filter(|entry| entry.offset == location.offset);
    let (entry, layout) = (entry.ok_or_else(entries::mismatch)?, &job.work.layout);
    if entry.key.strip_prefix(prefix) != Some(&job.work.keys[key]) {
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
