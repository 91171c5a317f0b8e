//! The ways to fetch values.

use std::ops::{Bound, RangeBounds};
use std::sync::Arc;
use std::time::Duration;

use tutti::{Batch, Outcome, Request, Result, Stream};

use super::{Store, check_values};
use crate::pending::Promise;
use crate::read::Fetch;
use crate::shared::Shared;
use crate::{Pending, Value, pending, value};

/// A fetch, and the keys that it is for, with their prefixes.
struct Get {
    shared: Arc<Shared>,
    fetch: Fetch,
    keys: Vec<Vec<u8>>,
}

impl Store {
    /// Fills host memory with `parts` of each key's value (`..` for all) and waits. `true` is a hit,
    /// whose bytes have been verified.
    ///
    /// Each value's memory must have the size of those parts together, and no two may overlap. That
    /// of an absent key is left alone; after damage or an error its bytes are unspecified.
    pub fn get(
        &self,
        keys: &[impl AsRef<[u8]>],
        values: Vec<Value>,
        parts: impl RangeBounds<usize>,
    ) -> Result<Vec<Result<bool>>> {
        let get = self.prepare(keys, values, parts, false)?;
        let outcome = self.shared.site.runtime.run(&get.fetch.requests())?;
        Ok(get.conclude(&outcome))
    }

    /// Starts a [`get`](Self::get), and never blocks.
    pub fn submit_get(
        &self,
        keys: &[impl AsRef<[u8]>],
        values: Vec<Value>,
        parts: impl RangeBounds<usize>,
    ) -> Result<Pending<bool>> {
        let get = self.prepare(keys, values, parts, false)?;
        self.start(get, |requests| self.shared.site.runtime.submit(requests))
    }

    /// Starts a [`get`](Self::get). A small one runs on this thread for up to `patience` first.
    #[doc(hidden)]
    pub fn submit_get_inline(
        &self,
        keys: &[impl AsRef<[u8]>],
        values: Vec<Value>,
        parts: impl RangeBounds<usize>,
        patience: Duration,
    ) -> Result<Pending<bool>> {
        let get = self.prepare(keys, values, parts, false)?;
        let batch = self.shared.site.runtime.submit_inline(&get.fetch.requests(), patience)?;
        let Some(outcome) = batch.try_wait() else { return Ok(self.finish_later(get, batch)) };
        let (promise, pending) = pending::pair(get.keys.len());
        get.answer(&outcome, promise);
        Ok(pending)
    }

    /// Starts a [`get`](Self::get) into any kind of memory, ordered on a GPU stream.
    ///
    /// Later work on the stream waits for the bytes, but runs whether or not they pass their checks.
    /// Use what it computes only if the results are hits.
    pub fn submit_get_on(
        &self,
        stream: &Stream,
        keys: &[impl AsRef<[u8]>],
        values: Vec<Value>,
        parts: impl RangeBounds<usize>,
    ) -> Result<Pending<bool>> {
        let get = self.prepare(keys, values, parts, true)?;
        self.start(get, |requests| self.shared.site.runtime.submit_on(stream, requests))
    }

    fn prepare(
        &self,
        keys: &[impl AsRef<[u8]>],
        values: Vec<Value>,
        parts: impl RangeBounds<usize>,
        has_stream: bool,
    ) -> Result<Get> {
        let hashes = self.hashes(keys)?;
        check_values(&self.shared.site.runtime, keys.len(), &values, has_stream, |_| Ok(()))?;
        value::check_disjoint(&values)?;
        let past = |bound: Bound<&usize>, included: usize| match bound {
            Bound::Included(part) => Some(part.saturating_add(included)),
            Bound::Excluded(part) => Some(part.saturating_add(1 - included)),
            Bound::Unbounded => None,
        };
        let parts = (past(parts.start_bound(), 0).unwrap_or(0), past(parts.end_bound(), 1));
        let mut wanted: Vec<_> = hashes.into_iter().zip(values).collect();
        let fetch = Fetch::new(&self.shared, self.shared.open_state()?, &mut wanted, parts)?;
        let keys = keys.iter().map(|key| [&self.prefix, key.as_ref()].concat()).collect();
        Ok(Get { shared: self.shared.clone(), fetch, keys })
    }

    fn start(
        &self,
        get: Get,
        submit: impl FnOnce(&[Request<'_>]) -> Result<Batch>,
    ) -> Result<Pending<bool>> {
        let batch = submit(&get.fetch.requests())?;
        Ok(self.finish_later(get, batch))
    }

    fn finish_later(&self, get: Get, batch: Batch) -> Pending<bool> {
        let (promise, mut pending) = pending::pair(get.keys.len());
        pending.canceller = Some(Box::new(batch.canceller()));
        self.shared.finisher.after(batch, move |outcome| get.answer(outcome, promise));
        pending
    }
}

impl Get {
    fn answer(self, outcome: &Outcome, promise: Promise<bool>) {
        let results = self.conclude(outcome).into_iter().enumerate();
        results.for_each(|(index, result)| promise.set(index, result));
    }

    fn conclude(self, outcome: &Outcome) -> Vec<Result<bool>> {
        let verdicts = self.fetch.conclude(outcome).into_iter().zip(self.keys);
        let mut state = self.shared.state();
        let counts = &mut state.counts;
        let results = verdicts.map(|((verdict, bytes), key)| {
            let result = verdict.map(|stored| stored == Some(key));
            match result {
                Ok(true) => {
                    (counts.hits, counts.read_bytes) = (counts.hits + 1, counts.read_bytes + bytes)
                }
                Ok(false) => counts.misses += 1,
                Err(_) => counts.failed_gets += 1,
            }
            result
        });
        let results: Vec<_> = results.collect();
        drop(state);
        if let Some(error) = results.iter().find_map(|result| result.as_ref().err()) {
            tracing::warn!("{}: cannot fetch values: {error}", self.shared.site.stem);
        }
        results
    }
}
