//! The ways to store values.

use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};

use tutti::{ByteSize, Code, Result, Stream};

use super::{Store, check_values};
use crate::shared::State;
use crate::write::{Group, Item, Job, Origin, Put};
use crate::{Pending, Value, pending, value};

impl Store {
    /// Stores values from host memory and waits, first for room in the write queue if need be.
    ///
    /// A key that is present is replaced: it is absent from now until its put ends, and stays
    /// absent if that fails. A value has 1 to 4096 parts, each below 4 GiB.
    pub fn put(&self, keys: &[impl AsRef<[u8]>], values: Vec<Value>) -> Result<Vec<Result<()>>> {
        Ok(self.enqueue_put(keys, values, None, true)?.wait())
    }

    /// Starts a [`put`](Self::put), and never blocks: a full write queue gives [`Code::Busy`].
    pub fn submit_put(&self, keys: &[impl AsRef<[u8]>], values: Vec<Value>) -> Result<Pending<()>> {
        self.enqueue_put(keys, values, None, false)
    }

    /// Starts a [`put`](Self::put) from any kind of memory, ordered on a GPU stream: it stores what
    /// earlier work there produces, and later work waits for it.
    ///
    /// It blocks until the values have a place on the drives, which may take an eviction, but does
    /// not wait for the stream to reach them.
    pub fn submit_put_on(
        &self,
        stream: &Stream,
        keys: &[impl AsRef<[u8]>],
        values: Vec<Value>,
    ) -> Result<Pending<()>> {
        let (launcher, groups) = channel();
        let pending = self.enqueue_put(keys, values, Some(launcher), true)?;
        groups.into_iter().for_each(|group| group.launch(Some(stream)));
        Ok(pending)
    }

    fn enqueue_put(
        &self,
        keys: &[impl AsRef<[u8]>],
        values: Vec<Value>,
        launcher: Option<Sender<Group>>,
        waits: bool,
    ) -> Result<Pending<()>> {
        let hashes = self.hashes(keys)?;
        self.shared.check_writable()?;
        let keys: Vec<_> = keys.iter().map(|key| [&self.prefix, key.as_ref()].concat()).collect();
        let storable = |index: usize| self.check_storable(&keys[index], &values[index]);
        check_values(&self.shared.site.runtime, keys.len(), &values, launcher.is_some(), storable)?;
        let weight: u64 = values.iter().map(|value| Item::weight(value.bytes())).sum();
        let limit = self.options.write_queue_bytes;
        let has_room = |state: &State| {
            state.counts.queued_bytes == 0 || state.counts.queued_bytes + weight <= limit
        };
        let mut state =
            self.shared.wait_until(|state| !waits || state.is_closing || has_room(state));
        state.check_open()?;
        if !has_room(&state) {
            return Err(Code::Busy.error(format!(
                "the write queue of {} is full; wait for earlier puts, or raise its limit",
                ByteSize(limit)
            )));
        }
        state.counts.queued_bytes += weight;
        let items = keys.into_iter().zip(hashes).zip(values).enumerate();
        let items = items.map(|(index, ((key, hash), value))| {
            let (replaces, ticket) = (state.index.forget(hash), state.index.claim(hash, &key));
            let (origin, bytes, parts) = (Origin::Put, value.bytes(), value.parts().len());
            Item { index, key, hash, ticket, replaces, origin, value, bytes, parts }
        });
        let (promise, pending) = pending::pair(items.len());
        let put = Put { items: items.collect(), launcher, promise: Arc::new(promise) };
        self.shared.enqueue(&mut state, Job::Put(put));
        Ok(pending)
    }

    fn check_storable(&self, key: &[u8], value: &Value) -> Result<()> {
        self.budget.check_storable(key.len(), value.parts().map(value::bytes))
    }
}
