//! The gets of a [`Store`]: blocking, submitted, and on a GPU stream. [`Get`] does their reads and
//! checks.

use std::ops::{Bound, RangeBounds};
use std::time::Duration;

use tutti::{Result, Stream};

use super::Store;
use crate::client::get::Get;
use crate::client::traffic::Counted;
use crate::client::{Patience, or_miss};
use crate::format::entry::check_keys;
use crate::pending::Pending;
use crate::value::{self, Value, check_values};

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
        let (get, reading) = self.prepare(keys, values, parts, false)?;
        if get.batches().len() > 1 {
            return Ok(self
                .client()?
                .start_get((get, reading), |it| self.runtime.submit(it))?
                .wait());
        }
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
        let get = self.prepare(keys, values, parts, false)?;
        self.client()?.start_get(get, |requests| self.runtime.submit(requests))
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
        let (get, reading) = self.prepare(keys, values, parts, false)?;
        let is_alone = get.batches().len() == 1;
        self.client()?.start_get((get, reading), |requests| match is_alone {
            true => self.runtime.submit_inline(requests, timeout),
            false => self.runtime.submit(requests),
        })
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
        self.client()?.start_get(get, |requests| self.runtime.submit_on(stream, requests))
    }

    fn prepare(
        &self,
        keys: &[impl AsRef<[u8]>],
        values: Vec<Value>,
        parts: impl RangeBounds<usize>,
        has_stream: bool,
    ) -> Result<(Get, Counted)> {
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
        let (drives, keys) = ((&*self.runtime, &client.drives[..]), (&namespace[..], keys));
        Ok((Get::new(drives, located, keys, values, parts, has_stream)?, reading))
    }
}
