//! The gets of a [`Store`]: blocking, submitted, and on a GPU stream. [`Fetch`] does their reads and
//! checks.

use std::ops::{Bound, RangeBounds};
use std::sync::Arc;
use std::time::Duration;

use tutti::{Batch, Outcome, Result, StorageRuntime, Stream};

use super::Store;
use crate::pending::{self, Pending, Promise};
use crate::read::Fetch;
use crate::state::StoreCore;
use crate::value::{self, Value, check_values};

/// A fetch, and the keys that were asked for, each with its namespace's prefix.
struct Get {
    core: Arc<StoreCore>,
    fetch: Fetch,
    keys: Vec<Vec<u8>>,
}

impl Store {
    /// Fills host memory with `parts` of each key's value (`..` for all) and waits. `true` is a hit,
    /// whose bytes have been verified.
    ///
    /// Each value's memory must have the total size of those parts, and no two may overlap. The memory
    /// of an absent key is left alone. After damage or an error, its bytes are unspecified.
    pub fn get(
        &self,
        keys: &[impl AsRef<[u8]>],
        values: Vec<Value>,
        parts: impl RangeBounds<usize>,
    ) -> Result<Vec<Result<bool>>> {
        let get = self.prepare(keys, values, parts, false)?;
        let outcome = get.runtime().run(&get.fetch.requests())?;
        Ok(get.finish(&outcome))
    }

    /// Starts a [`get`](Self::get), and never blocks.
    pub fn submit_get(
        &self,
        keys: &[impl AsRef<[u8]>],
        values: Vec<Value>,
        parts: impl RangeBounds<usize>,
    ) -> Result<Pending<bool>> {
        let get = self.prepare(keys, values, parts, false)?;
        let batch = get.runtime().submit(&get.fetch.requests())?;
        Ok(get.finish_later(batch))
    }

    /// Starts a [`get`](Self::get). A small one runs on this thread for up to `timeout` first.
    #[doc(hidden)]
    pub fn submit_get_inline(
        &self,
        keys: &[impl AsRef<[u8]>],
        values: Vec<Value>,
        parts: impl RangeBounds<usize>,
        timeout: Duration,
    ) -> Result<Pending<bool>> {
        let get = self.prepare(keys, values, parts, false)?;
        let batch = get.runtime().submit_inline(&get.fetch.requests(), timeout)?;
        let Some(outcome) = batch.try_wait() else { return Ok(get.finish_later(batch)) };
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
        let batch = get.runtime().submit_on(stream, &get.fetch.requests())?;
        Ok(get.finish_later(batch))
    }

    fn prepare(
        &self,
        keys: &[impl AsRef<[u8]>],
        values: Vec<Value>,
        parts: impl RangeBounds<usize>,
        has_stream: bool,
    ) -> Result<Get> {
        let (core, hashes) = (self.core()?, self.hashes(keys)?);
        check_values(&core.backend.runtime, keys.len(), &values, has_stream, |_| Ok(()))?;
        value::check_disjoint(&values)?;
        let past = |bound: Bound<&usize>, included: usize| match bound {
            Bound::Included(part) => Some(part.saturating_add(included)),
            Bound::Excluded(part) => Some(part.saturating_add(1 - included)),
            Bound::Unbounded => None,
        };
        let parts = (past(parts.start_bound(), 0).unwrap_or(0), past(parts.end_bound(), 1));
        let mut wanted: Vec<_> = hashes.into_iter().zip(values).collect();
        let fetch = Fetch::new(core, core.open_state()?, &mut wanted, parts)?;
        let keys = keys.iter().map(|key| [&self.prefix, key.as_ref()].concat()).collect();
        Ok(Get { core: core.clone(), fetch, keys })
    }
}

impl Get {
    fn runtime(&self) -> &StorageRuntime {
        &self.core.backend.runtime
    }

    fn finish_later(self, batch: Batch) -> Pending<bool> {
        let (promise, mut pending) = pending::pair(self.keys.len());
        pending.canceller = Some(Box::new(batch.canceller()));
        self.core.clone().when_ended(batch, move |outcome| self.answer(outcome, promise));
        pending
    }

    fn answer(self, outcome: &Outcome, promise: Promise<bool>) {
        let results = self.finish(outcome).into_iter().enumerate();
        results.for_each(|(index, result)| promise.set(index, result));
    }

    fn finish(self, outcome: &Outcome) -> Vec<Result<bool>> {
        let stored_keys = self.fetch.finish(outcome).into_iter().zip(self.keys);
        let mut state = self.core.state();
        let counts = &mut state.counts;
        let results = stored_keys.map(|((stored_key, bytes), key)| {
            let result = stored_key.map(|stored| stored == Some(key));
            match result {
                Ok(true) => {
                    counts.hits += 1;
                    counts.read_bytes += bytes;
                }
                Ok(false) => counts.misses += 1,
                Err(_) => counts.failed_gets += 1,
            }
            result
        });
        let results: Vec<_> = results.collect();
        drop(state);
        if let Some(error) = results.iter().find_map(|result| result.as_ref().err()) {
            tracing::warn!("{}: cannot fetch values: {error}", self.core.backend.uri_prefix);
        }
        results
    }
}
