//! The gets of a [`Store`]: blocking, submitted, and on a GPU stream. [`Get`] does their reads and
//! checks.

use std::ops::{Bound, RangeBounds};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tutti::{Batch, Request, Result, Stream, StreamMark};

use super::Store;
use super::remote::to_owned;
use crate::client::get::Get;
use crate::client::traffic::Counted;
use crate::client::{Patience, or_miss};
use crate::format::entry::check_keys;
use crate::pending::Pending;
use crate::read::Parts;
use crate::remote::Remote;
use crate::remote::download::Search;
use crate::remote::sinks::Values;
use crate::value::{self, Value, check_values};

/// A get whose arguments have been checked, and whose keys have been looked up.
struct Call<'a> {
    get: Get,
    reading: Counted,
    misses: Option<Misses<'a>>,
}

/// The keys of a get that are to be looked for in the remote level.
struct Misses<'a> {
    remote: &'a Arc<Remote>,
    keys: Vec<Vec<u8>>,
    values: Vec<(usize, Value)>,
    parts: Parts,
    after: Option<StreamMark>,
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
        let call = self.prepare(keys, values, parts, None)?;
        if call.get.batches().len() > 1 || call.misses.is_some() {
            return Ok(self.start_get(call, |it| self.runtime.submit(it))?.wait());
        }
        let get = call.get;
        let outcomes = get.batches().map(|requests| self.runtime.run(&requests));
        let outcomes = outcomes.collect::<Result<Vec<_>>>()?;
        Ok(get.finish(&outcomes))
    }

    /// Starts a [`get`](Self::get), and waits for no I/O.
    pub fn submit_get(
        &self,
        keys: &[impl AsRef<[u8]>],
        values: Vec<Value>,
        parts: impl RangeBounds<usize>,
    ) -> Result<Pending<bool>> {
        self.start_get(self.prepare(keys, values, parts, None)?, |it| self.runtime.submit(it))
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
        let call = self.prepare(keys, values, parts, None)?;
        let is_alone = call.get.batches().len() == 1 && call.misses.is_none();
        self.start_get(call, |requests| match is_alone {
            true => self.runtime.submit_inline(requests, timeout),
            false => self.runtime.submit(requests),
        })
    }

    /// Starts a [`get`](Self::get) into any kind of memory, ordered on a GPU stream.
    ///
    /// Later work on the stream waits for the bytes, but runs whether or not they pass their checks.
    /// Use what it computes only if the results are hits. If some keys must come from the remote
    /// level, this blocks until the whole get has ended.
    pub fn submit_get_on(
        &self,
        stream: &Stream,
        keys: &[impl AsRef<[u8]>],
        values: Vec<Value>,
        parts: impl RangeBounds<usize>,
    ) -> Result<Pending<bool>> {
        let call = self.prepare(keys, values, parts, Some(stream))?;
        let is_remote = call.misses.is_some();
        let pending = self.start_get(call, |requests| self.runtime.submit_on(stream, requests))?;
        if is_remote {
            pending.wait();
        }
        Ok(pending)
    }

    fn start_get(
        &self,
        Call { get, reading, misses }: Call<'_>,
        submit: impl Fn(&[Request<'_>]) -> Result<Batch>,
    ) -> Result<Pending<bool>> {
        let (promise, mut pending) = self.client()?.start_get((get, reading), submit)?;
        if let Some(Misses { remote, keys, values, parts, after }) = misses {
            let keys = (self.options.namespace[..].into(), keys);
            let sink = Values { values, parts, after, is_cancelled: Arc::default(), promise };
            let is_cancelled = sink.is_cancelled.clone();
            pending.cancellers.push(Box::new(move || is_cancelled.store(true, Relaxed)));
            remote.download(keys, Search::Misses, sink);
        }
        Ok(pending)
    }

    fn prepare(
        &self,
        keys: &[impl AsRef<[u8]>],
        values: Vec<Value>,
        parts: impl RangeBounds<usize>,
        stream: Option<&Stream>,
    ) -> Result<Call<'_>> {
        let has_stream = stream.is_some();
        let (client, ()) = (self.client()?, check_keys(keys)?);
        self.options.check_moves_bytes()?;
        check_values(&self.runtime, keys.len(), &values, has_stream, |_| Ok(()))?;
        value::check_disjoint(&values)?;
        let past = |bound: Bound<&usize>, included: usize| match bound {
            Bound::Included(part) => Some(part.saturating_add(included)),
            Bound::Excluded(part) => Some(part.saturating_add(1 - included)),
            Bound::Unbounded => None,
        };
        let parts = (past(parts.start_bound(), 0).unwrap_or(0), past(parts.end_bound(), 1));
        let (reading, namespace) = (client.traffic.start_read()?, &self.options.namespace);
        let locate = |link: &_| Get::locate(link, client.drives.len(), namespace, keys).map(Some);
        let located = or_miss(client.with_link(Patience::Handover, locate), || None)?;
        let drives = (&*self.runtime, &client.drives[..]);
        let mut get = Get::new(drives, located, (namespace, keys), values, parts, has_stream)?;
        let values = std::mem::take(&mut get.absent);
        let Some(remote) = self.remote_unasked().filter(|_| !values.is_empty()) else {
            return Ok(Call { get, reading, misses: None });
        };
        let keys = to_owned(values.iter().map(|&(key, _)| &keys[key]));
        let after = stream.map(Stream::mark).transpose()?;
        Ok(Call { get, reading, misses: Some(Misses { remote, keys, values, parts, after }) })
    }
}
