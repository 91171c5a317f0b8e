//! The puts of a [`Store`]. They check their arguments and queue the values for the writer thread.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};

use tutti::{ByteSize, Code, Result, Stream};
use tutti_os::thread::catch_panic;

use super::Store;
use crate::expiry::Expiry;
use crate::pending::{self, Pending};
use crate::queue::{Allocation, Origin, Put, PutItem, WriterJob};
use crate::state::State;
use crate::value::{self, Value, check_values};
use crate::write::WriteGroup;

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
        let (core, (stream_caller, allocations)) = (self.core()?, channel());
        let pending = self.enqueue_put(keys, values, Some(stream_caller), true)?;
        // Every allocation must become a group, even after a panic, or its segment stays reserved.
        for allocation in allocations {
            catch_panic(|| WriteGroup::new(core, allocation).submit(Some(stream)));
        }
        Ok(pending)
    }

    fn enqueue_put(
        &self,
        keys: &[impl AsRef<[u8]>],
        values: Vec<Value>,
        stream_caller: Option<Sender<Allocation>>,
        waits: bool,
    ) -> Result<Pending<()>> {
        let (core, hashes) = (self.core()?, self.hashes(keys)?);
        core.check_writable()?;
        let keys: Vec<_> = keys.iter().map(|key| [&self.prefix, key.as_ref()].concat()).collect();
        let policy = self.options.put_policy;
        let expiry = Expiry::after(policy.ttl_ms);
        let storable = |index: usize| {
            core.sizing.check_storable(
                keys[index].len(),
                expiry,
                values[index].parts().map(value::bytes),
            )
        };
        let has_stream = stream_caller.is_some();
        check_values(&core.backend.runtime, keys.len(), &values, has_stream, storable)?;
        let weight: u64 = values.iter().map(|value| PutItem::weight(value.bytes())).sum();
        let limit = self.options.write_queue_bytes;
        let has_room = |state: &State| {
            state.counts.queued_bytes == 0 || state.counts.queued_bytes + weight <= limit
        };
        let mut state = core.wait_until(|state| !waits || state.is_closing || has_room(state));
        state.check_open()?;
        if !has_room(&state) {
            return Err(Code::Busy.error(format!(
                "the write queue of {} is full; wait for earlier puts, or raise its limit",
                ByteSize(limit)
            )));
        }
        let (promise, pending) = pending::pair(keys.len());
        let admitted = policy.is_gated.then(|| state.admit(&hashes));
        let (mut items, mut refused) = (VecDeque::with_capacity(keys.len()), Vec::new());
        for (position, (key, value)) in hashes.into_iter().zip(keys).zip(values).enumerate() {
            if admitted.as_ref().is_none_or(|admitted| admitted[position]) {
                state.counts.queued_bytes += PutItem::weight(value.bytes());
                let index = &mut state.index;
                items.push_back(PutItem::begin(index, position, key, Origin::Put, expiry, value));
            } else {
                promise.set(position, Ok(()));
                refused.push(value);
            }
        }
        let put = Put { items, stream_caller, promise: Arc::new(promise) };
        core.enqueue(&mut state, WriterJob::Put(put));
        // Freeing the caller's memory may block, so the lock goes first.
        drop(state);
        drop(refused);
        Ok(pending)
    }
}
