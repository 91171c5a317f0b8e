//! Gets into the caller's memory. Each drive's values are read in a batch of their own, so that one
//! drive that hangs makes no other seem to. A GPU stream runs its batches in turn, and so gets one.

use std::sync::Arc;

use rustix_futex_sync::Mutex;
use tutti::{Batch, Outcome, Request, Result, StorageRuntime};

use super::link::Link;
use super::locate::{Found, Place};
use super::traffic::Counted;
use super::{Client, when_ended};
use crate::backend::monitor::Watch;
use crate::drives::ListedDrive;
use crate::format::KeyHash;
use crate::pending::{self, Pending, Promise};
use crate::read::{Fetch, Hit, Parts};
use crate::value::Value;

/// A get whose values have been located. The fields drop in order, so the segments are closed before
/// the owner releases them.
pub(crate) struct Get {
    reads: Vec<Reads>,
    /// Each key's result so far, and the drive that it is on.
    results: Vec<(Result<bool>, Option<usize>)>,
    suspects: Vec<KeyHash>,
    /// The memory of the keys that the drives lack, with their indices.
    pub(crate) absent: Vec<(usize, Value)>,
    /// `None` if no owner answered.
    found: Option<Found>,
}

/// One batch.
struct Reads {
    fetch: Fetch,
    /// One for each of the fetch's values.
    wanted: Vec<Wanted>,
    watch: Option<Watch>,
}

struct Wanted {
    position: usize,
    hash: KeyHash,
    /// The key, after its namespace's prefix.
    key: Vec<u8>,
    bytes: u64,
}

/// What [`Get::locate`] has learned.
pub(crate) struct Located(Found, Vec<KeyHash>, Vec<Option<Place>>);

impl Get {
    pub(crate) fn locate(
        link: &Arc<Link>,
        drives: usize,
        namespace: &str,
        keys: &[impl AsRef<[u8]>],
    ) -> Result<Located> {
        let hashes = link.hashes(namespace, keys)?;
        Found::locate(link, hashes.clone(), drives)
            .map(|(found, places)| Located(found, hashes, places))
    }

    /// With nothing `located`, every key misses.
    pub(crate) fn new(
        (runtime, drives): (&StorageRuntime, &[ListedDrive]),
        located: Option<Located>,
        (namespace, keys): (&str, &[impl AsRef<[u8]>]),
        values: Vec<Value>,
        parts: Parts,
        has_stream: bool,
    ) -> Result<Self> {
        let (mut results, mut suspects) = (vec![(Ok(false), None); keys.len()], Vec::new());
        let mut absent = Vec::new();
        let mut batches: Vec<_> = drives.iter().map(|_| (Vec::new(), Vec::new())).collect();
        let found = located.map(|Located(found, hashes, places)| {
            let (prefix, mut last) = (found.hold.link.id().prefix(namespace), None);
            for (position, (place, value)) in places.into_iter().zip(values).enumerate() {
                let Some(Place { segment, extent }) = place else {
                    absent.push((position, value));
                    continue;
                };
                let (hash, bytes, drive) = (hashes[position], value.bytes(), found.drive(segment));
                last.take_if(|(known, _)| *known != segment);
                let (_, file) = last.get_or_insert_with(|| (segment, found.open(drives, segment)));
                results[position] =
                    match file.clone().map(|file| Hit::new(hash, file, extent, value, parts)) {
                        Ok(Ok(hit)) => {
                            let key = [&prefix, keys[position].as_ref()].concat();
                            let (hits, wanted) = &mut batches[if has_stream { 0 } else { drive }];
                            hits.push(hit);
                            wanted.push(Wanted { position, hash, key, bytes });
                            (Ok(false), Some(drive))
                        }
                        Ok(Err(wrong_size)) => (Err(wrong_size), None),
                        Err(error) => (Found::classify(error, hash, &mut suspects), Some(drive)),
                    };
            }
            found
        });
        let mut reads = Vec::new();
        for ((hits, wanted), drive) in batches.into_iter().zip(drives) {
            if !hits.is_empty() {
                // A stream may take any time to reach the reads, so a delay says nothing of the drives.
                let backend = drive.backend.as_ref().ok().filter(|_| !has_stream);
                let bytes = wanted.iter().map(|one: &Wanted| one.bytes).sum();
                let watch = backend.map(|backend| backend.monitor.watch(bytes));
                reads.push(Reads { fetch: Fetch::new(runtime, hits)?, wanted, watch });
            }
        }
        Ok(Self { reads, results, suspects, absent, found })
    }

    /// The requests of each of its batches.
    pub(crate) fn batches(&self) -> impl ExactSizeIterator<Item = Vec<Request<'_>>> {
        self.reads.iter().map(|reads| reads.fetch.requests())
    }

    /// Verifies what [`Self::batches`] read, and has the owner drop damaged values.
    pub(crate) fn finish(self, outcomes: &[Outcome]) -> Vec<Result<bool>> {
        let Self { reads, mut results, mut suspects, found, .. } = self;
        let reads: Vec<_> = reads.into_iter().map(|it| (it.fetch, it.wanted)).collect();
        let Some(mut found) = found else { return results.into_iter().map(|it| it.0).collect() };
        let mut bytes = vec![0; results.len()];
        let id = found.hold.link.id();
        let verify = |((fetch, wanted), outcome): ((Fetch, Vec<_>), _)| {
            fetch.finish(id, outcome).into_iter().zip(wanted)
        };
        for (stored, wanted) in reads.into_iter().zip(outcomes).flat_map(verify) {
            let result = stored.map(|stored| stored == wanted.key);
            results[wanted.position].0 =
                result.or_else(|error| Found::classify(error, wanted.hash, &mut suspects));
            bytes[wanted.position] = wanted.bytes;
        }
        found.recheck(suspects);
        results
            .iter()
            .zip(bytes)
            .for_each(|((result, drive), bytes)| found.count(result, *drive, bytes));
        if let Some(error) = results.iter().find_map(|(result, _)| result.as_ref().err()) {
            tracing::warn!("cannot fetch values: {error}");
        }
        results.into_iter().map(|(result, _)| result).collect()
    }
}

/// A get whose batches are in flight. Each has a share of it, and the last to end finishes the get.
struct InFlight {
    get: Option<Get>,
    outcomes: Vec<Option<Outcome>>,
    promise: Arc<Promise<bool>>,
    _reading: Counted,
}

impl Drop for InFlight {
    fn drop(&mut self) {
        let outcomes: Option<Vec<_>> = self.outcomes.drain(..).collect();
        let results = self.get.take().zip(outcomes).map(|(get, outcomes)| get.finish(&outcomes));
        // A miss is each key's result already, and the remote level may have replaced it.
        let results = results.into_iter().flatten().enumerate().filter(|(_, it)| *it != Ok(false));
        results.for_each(|(key, result)| self.promise.set(key, result));
    }
}

impl Client {
    /// Submits a get's batches, and finishes it once they have ended. `reading` counts it until then.
    /// The get lasts until the promise that it returns is dropped too.
    pub(crate) fn start_get(
        &self,
        (mut get, reading): (Get, Counted),
        submit: impl Fn(&[Request<'_>]) -> Result<Batch>,
    ) -> Result<(Arc<Promise<bool>>, Pending<bool>)> {
        let mut batches = Vec::<Batch>::new();
        for requests in get.batches() {
            // After an error, nothing may still write to the caller's memory.
            let wait = |_: &_| batches.iter().for_each(|batch| drop(batch.wait()));
            batches.push(submit(&requests).inspect_err(wait)?);
        }
        let (promise, mut pending) = pending::pair_with(get.results.len(), false);
        let promise = Arc::new(promise);
        let watches: Vec<_> = get.reads.iter_mut().map(|reads| reads.watch.take()).collect();
        let outcomes = batches.iter().map(|_| None).collect();
        let in_flight =
            InFlight { get: Some(get), outcomes, promise: promise.clone(), _reading: reading };
        let in_flight = Arc::new(Mutex::new(in_flight));
        for (index, (batch, watch)) in batches.into_iter().zip(watches).enumerate() {
            let in_flight = in_flight.clone();
            let keep = move |outcome| in_flight.lock().outcomes[index] = Some(outcome);
            match (batch.try_wait(), &self.completions) {
                (None, Some(thread)) => {
                    pending.cancellers.push(Box::new(batch.canceller()));
                    when_ended(thread, batch, watch, keep);
                }
                _ => keep(batch.wait()),
            }
        }
        Ok((promise, pending))
    }
}
