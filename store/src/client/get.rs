//! Gets into the caller's memory. One batch reads every drive's values.

use std::sync::Arc;

use tutti::{Batch, Outcome, Request, Result, StorageRuntime};

use super::link::Link;
use super::locate::{Found, Place};
use super::traffic::Counted;
use super::{Client, when_ended};
use crate::backend::monitor::Watch;
use crate::drives::ListedDrive;
use crate::format::KeyHash;
use crate::pending::{self, Pending};
use crate::read::{Fetch, Hit, Parts};
use crate::value::Value;

/// A get whose values have been located. The fields drop in order, so the segments are closed before
/// the owner releases them.
pub(crate) struct Get {
    fetch: Fetch,
    /// One for each of the fetch's values.
    wanted: Vec<Wanted>,
    /// Each key's result so far, and the drive that it is on.
    results: Vec<(Result<bool>, Option<usize>)>,
    suspects: Vec<KeyHash>,
    watches: Vec<Watch>,
    /// `None` if no owner answered.
    found: Option<Found>,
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
    ) -> Result<Self> {
        let (mut results, mut suspects) = (vec![(Ok(false), None); keys.len()], Vec::new());
        let (mut hits, mut wanted, mut drive_bytes) =
            (Vec::new(), Vec::new(), vec![0; drives.len()]);
        let found = located.map(|Located(found, hashes, places)| {
            let (prefix, mut last) = (found.hold.link.id().prefix(namespace), None);
            for (position, (place, value)) in places.into_iter().zip(values).enumerate() {
                let Some(Place { segment, extent }) = place else { continue };
                let (hash, bytes, drive) = (hashes[position], value.bytes(), found.drive(segment));
                last.take_if(|(known, _)| *known != segment);
                let (_, file) = last.get_or_insert_with(|| (segment, found.open(drives, segment)));
                results[position] =
                    match file.clone().map(|file| Hit::new(hash, file, extent, value, parts)) {
                        Ok(Ok(hit)) => {
                            let key = [&prefix, keys[position].as_ref()].concat();
                            hits.push(hit);
                            wanted.push(Wanted { position, hash, key, bytes });
                            drive_bytes[drive] += bytes;
                            (Ok(false), Some(drive))
                        }
                        Ok(Err(wrong_size)) => (Err(wrong_size), None),
                        Err(error) => (Found::classify(error, hash, &mut suspects), Some(drive)),
                    };
            }
            found
        });
        let used = drives.iter().zip(drive_bytes).filter(|(_, bytes)| *bytes > 0);
        let watches = used
            .filter_map(|(drive, bytes)| Some(drive.backend.as_ref().ok()?.monitor.watch(bytes)));
        Ok(Self {
            fetch: Fetch::new(runtime, hits)?,
            wanted,
            results,
            suspects,
            watches: watches.collect(),
            found,
        })
    }

    /// A stream may take any time to reach the reads, so a delay says nothing of the drives.
    pub(crate) fn expect_delay(&mut self) {
        self.watches.clear();
    }

    pub(crate) fn requests(&self) -> Vec<Request<'_>> {
        self.fetch.requests()
    }

    /// Verifies what [`Self::requests`] read, and has the owner drop damaged values.
    pub(crate) fn finish(self, outcome: &Outcome) -> Vec<Result<bool>> {
        let Self { fetch, wanted, mut results, mut suspects, watches, found } = self;
        drop(watches);
        let Some(mut found) = found else { return results.into_iter().map(|it| it.0).collect() };
        let mut bytes = vec![0; results.len()];
        for (stored, wanted) in fetch.finish(found.hold.link.id(), outcome).into_iter().zip(wanted)
        {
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

impl Client {
    /// Finishes a get once its batch has ended. `reading` counts it until then.
    pub(crate) fn finish_get(&self, get: Get, batch: Batch, reading: Counted) -> Pending<bool> {
        let (promise, mut pending) = pending::pair(get.results.len());
        let answer = move |outcome: &Outcome| {
            get.finish(outcome)
                .into_iter()
                .enumerate()
                .for_each(|(key, result)| promise.set(key, result));
            drop((promise, reading));
        };
        match (batch.try_wait(), &self.completions) {
            (None, Some(thread)) => {
                pending.canceller = Some(Box::new(batch.canceller()));
                when_ended(thread, batch, answer);
            }
            _ => answer(&batch.wait()),
        }
        pending
    }
}
