//! Puts: reserving places, gathering pages and writing them there, and committing their checksums.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use tutti::{Direction, Error, Request, Result, Staging};

use super::pool::Pool;
use super::transfer::cancelled;
use super::{Job, checksum};
use crate::format::BLOCK_BYTES;
use crate::protocol::{self, Channel, Keys, Reply, Reserved};
use crate::shared::lock;
use crate::site::Object;

/// The values of a reservation appear together, once the last of them has been written.
const RESERVATION_BYTES_MAX: usize = 256 << 20;
const RESERVATION_KEYS_MAX: usize = 4096;

/// One step of as many values as fit a buffer.
pub(super) struct Task {
    reservation: Arc<Reservation>,
    values: Range<usize>,
    step: usize,
}

/// Places in one segment. Dropping it commits the values that have been written whole.
struct Reservation {
    job: Arc<Job>,
    stem: String,
    /// `None` only while being dropped.
    object: Option<Arc<Object>>,
    /// The key and the offset of each value.
    places: Vec<(usize, u64)>,
    written: Mutex<Vec<Written>>,
    channel: Channel,
}

#[derive(Clone)]
struct Written {
    checksums: Vec<u32>,
    steps_left: usize,
    failure: Option<Error>,
}

/// Gets places for all of a job's keys, and queues their writes.
pub(super) fn place(pool: &Pool, job: &Arc<Job>, replace: bool) {
    let (count, mut next) = (job.work.keys.len(), 0);
    let mut placed = job.wait_for_stream();
    while placed.is_ok() && next < count && !job.is_cancelled() {
        placed = reserve(pool, job, next, replace).map(|taken| next += taken);
    }
    if let Err(error) = placed {
        job.settle((next..count).map(|key| (key, Err(error.clone()))));
    }
}

/// Gives how many keys from `first` it has dealt with.
fn reserve(pool: &Pool, job: &Arc<Job>, first: usize, replace: bool) -> Result<usize> {
    let work = &job.work;
    let most = (RESERVATION_BYTES_MAX / work.layout.value_bytes()).clamp(1, RESERVATION_KEYS_MAX);
    let wanted = &work.keys[first..work.keys.len().min(first + most)];
    let (keys, part_bytes) =
        (Keys::new(&work.namespace, wanted), work.layout.part_bytes().collect());
    let (channel, reply) =
        pool.link.start(protocol::Request::Reserve { keys, part_bytes, replace })?;
    let Reserved { segment, offsets } = match reply {
        Reply::Reserved(reserved) if (1..=wanted.len()).contains(&reserved.offsets.len()) => {
            reserved
        }
        other => return Err(other.unexpected()),
    };
    let keys = (first..).zip(offsets.iter().copied());
    let places: Vec<_> = keys.clone().filter_map(|(key, offset)| Some((key, offset?))).collect();
    let object = places.first().map(|_| channel.segment(&pool.site, segment)).transpose()?;
    job.settle(keys.filter(|(_, offset)| offset.is_none()).map(|(key, _)| (key, Ok(true))));
    if object.is_some() {
        let (checksums, steps_left) = (vec![0; work.layout.layers.len()], work.steps.len());
        let written = vec![Written { checksums, steps_left, failure: None }; places.len()].into();
        let (job, stem) = (job.clone(), pool.site.stem.clone());
        pool.add_writes(Reservation { job, stem, object, places, written, channel }.tasks(pool));
    }
    Ok(offsets.len())
}

impl Reservation {
    fn tasks(self, pool: &Pool) -> Vec<Task> {
        let (count, steps) = (self.places.len(), self.job.work.steps.len());
        let padded = self.job.work.layout.value_bytes().next_multiple_of(BLOCK_BYTES as usize);
        let together = if steps == 1 { pool.staging_bytes / padded } else { 1 };
        let reservation = Arc::new(self);
        let tasks = (0..count).step_by(together).flat_map(|start| {
            let (reservation, values) = (&reservation, start..count.min(start + together));
            (0..steps).map(move |step| Task {
                reservation: reservation.clone(),
                values: values.clone(),
                step,
            })
        });
        tasks.collect()
    }

    fn object(&self) -> &Object {
        self.object.as_ref().expect("only `drop` takes the object")
    }
}

impl Task {
    pub(super) fn job(&self) -> &Arc<Job> {
        &self.reservation.job
    }

    pub(super) fn segment(&self) -> u64 {
        self.reservation.object().number
    }

    pub(super) fn bytes(&self) -> usize {
        let work = &self.job().work;
        self.values.len() * work.layout.extent(&work.steps[self.step]).len()
    }

    pub(super) fn run(self, pool: &Pool, staging: &mut Staging) {
        let layers = self.job().work.steps[self.step].clone();
        let results = self.write(pool, staging);
        let results = results.unwrap_or_else(|error| vec![Err(error); self.values.len()]);
        let all = &mut lock(&self.reservation.written)[self.values.clone()];
        for (written, result) in all.iter_mut().zip(results) {
            match result {
                Ok(checksums) => {
                    written.checksums[layers.clone()].copy_from_slice(&checksums);
                    written.steps_left -= 1;
                }
                Err(error) => written.failure = Some(error),
            }
        }
    }

    /// Gives the checksums of each value's pages.
    fn write(&self, pool: &Pool, staging: &mut Staging) -> Result<Vec<Result<Vec<u32>>>> {
        let (job, block) = (self.job(), BLOCK_BYTES as usize);
        let (work, places) = (&job.work, &self.reservation.places[self.values.clone()]);
        let layers = &work.steps[self.step];
        let extent = work.layout.extent(layers);
        // A drive takes the bytes directly if they are as far into a block here as they will be there.
        let (within, is_last) = (extent.start % block, layers.end == work.layout.layers.len());
        let each = (within + extent.len()).next_multiple_of(block);
        let pages = places.iter().enumerate().flat_map(|(number, &(key, _))| {
            work.layout.runs(work.blocks[key], layers.clone(), number * each + within)
        });
        let pages: Vec<_> = pages.collect();
        job.copy(&mut lock(&pool.gatherer), [(&mut *staging, &pages[..])].into_iter())?;
        let staged = staging.bytes_mut()?;
        // The padding would otherwise store what the buffer held before.
        staged
            .chunks_mut(each)
            .take(places.len())
            .for_each(|one| one[within + extent.len()..].fill(0));
        let checksums = pages.chunks(layers.len());
        let checksums: Vec<Vec<_>> = checksums
            .map(|pages| pages.iter().map(|&page| checksum(staged, page)).collect())
            .collect();
        let target = &self.reservation.object().target;
        let end = if is_last { each } else { within + extent.len() };
        let run = |direction| {
            let request = |(number, &(_, offset)): (usize, &(usize, u64))| {
                let range = number * each + within..number * each + end;
                Request::new(
                    direction,
                    target,
                    offset + extent.start as u64,
                    staging.memory(),
                    range,
                )
            };
            pool.site.runtime.run(&places.iter().enumerate().map(request).collect::<Vec<_>>())
        };
        let outcome = run(Direction::Write)?;
        if pool.site.is_on_tmpfs {
            // A page's first read moves it between the kernel's lists, under one lock. Left to a get,
            // whose threads all do that at once, it would cut the get's rate to a third.
            drop(run(Direction::Read));
        }
        let results = outcome.results().zip(checksums);
        Ok(results
            .map(|(result, checksums)| result.map(|()| checksums).map_err(Error::clone))
            .collect())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.object = None;
        let written = std::mem::take(&mut *lock(&self.written));
        let whole = |value: &Written| (value.steps_left == 0).then(|| value.checksums.clone());
        let committed =
            self.channel.call(protocol::Request::Commit(written.iter().map(whole).collect()));
        let result = |value: Written| match value.steps_left {
            0 => committed.as_ref().map(|_| true).map_err(Error::clone),
            _ => Err(value.failure.unwrap_or_else(cancelled)),
        };
        let results: Vec<_> = written.into_iter().map(result).collect();
        let mut failures = results.iter().filter_map(|result| result.as_ref().err());
        if let Some(error) = failures.find(|&error| *error != cancelled()) {
            tracing::warn!("{}: cannot store blocks: {error}", self.stem);
        }
        let work = &self.job.work;
        let bytes = results.iter().flatten().count() * work.layout.value_bytes();
        let keys = self.places.iter().map(|&(key, _)| key);
        self.job.record(0..work.steps.len(), bytes, keys.zip(results));
    }
}
