//! [`Store`]: its life cycle and index here, and puts and gets in the modules below.

mod get;
mod open;
mod put;

use std::fmt;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

pub(crate) use open::Mode;
use tutti::{Code, Result, StorageRuntime};

use crate::format::entry::KEY_BYTES_MAX;
use crate::format::{KeyHash, Prefix};
use crate::lock::Lock;
use crate::paged::Pools;
use crate::protocol::Owner;
use crate::shared::{Shared, check_process, lock};
use crate::site::Site;
use crate::write::Budget;
use crate::{Layer, Options, PagedCache, Statistics, Value};

/// Values by key, within a capacity. Keys are 1 to 1024 bytes.
///
/// Calls take batches. A fault in the arguments refuses the whole batch, and anything else is a
/// result for its key alone. Changes to one key apply in the order of their submission.
///
/// Every method may be called from any thread. In a forked child they fail, and the drop does
/// nothing. Dropping closes it; call [`close`](Self::close) to see errors.
pub struct Store {
    shared: Arc<Shared>,
    options: Options,
    prefix: Prefix,
    budget: Budget,
    pools: Pools,
    process: u32,
    /// `None` once it is closed.
    running: Mutex<Option<Running>>,
}

struct Running {
    /// `None` if the store is read-only.
    writer: Option<JoinHandle<Result<()>>>,
    finisher: JoinHandle<()>,
    _lock: Arc<Mutex<Lock>>,
}

impl Store {
    /// Opens a store, or creates it. [`Code::Busy`] names the process that has it open.
    ///
    /// The memory of its values must come from `runtime`.
    pub fn open(runtime: Arc<StorageRuntime>, options: &Options) -> Result<Self> {
        Self::open_at(Site::new(runtime, options)?, options, Mode::Alone)
    }

    /// Describes a paged cache, so that its blocks can be moved by their numbers.
    pub fn register_pages(&self, layers: Vec<Layer>) -> Result<PagedCache> {
        check_process(self.process)?;
        self.pools.register(layers, &self.options.namespace)
    }

    pub(crate) fn owner(&self) -> Owner {
        Owner { shared: self.shared.clone(), budget: self.budget.clone() }
    }

    /// Whether each key is present. It does no I/O, so a get may still find the value damaged.
    pub fn contains(&self, keys: &[impl AsRef<[u8]>]) -> Result<Vec<bool>> {
        let hashes = self.hashes(keys)?;
        let state = self.shared.open_state()?;
        Ok(hashes.into_iter().map(|hash| state.index.find(hash).is_some()).collect())
    }

    /// For each key that is present, the size in bytes of each of its parts. It does no I/O.
    pub fn part_sizes(&self, keys: &[impl AsRef<[u8]>]) -> Result<Vec<Option<Vec<u64>>>> {
        let hashes = self.hashes(keys)?;
        let index = &self.shared.open_state()?.index;
        let sizes = |hash| {
            let (segment, record) = index.at(index.find(hash)?);
            Some(segment.part_sizes(record).into_iter().map(u64::from).collect())
        };
        Ok(hashes.into_iter().map(sizes).collect())
    }

    /// Makes keys absent, and says whether each was present. It does no I/O.
    pub fn delete(&self, keys: &[impl AsRef<[u8]>]) -> Result<Vec<bool>> {
        let hashes = self.hashes(keys)?;
        Ok(self.shared.delete_for_caller(&mut *self.shared.writable_state()?, &hashes))
    }

    /// Waits for the puts submitted so far, and makes them and all deletes survive a power cut.
    pub fn flush(&self) -> Result<()> {
        check_process(self.process)?;
        self.pools.wait_for_puts();
        self.shared.flush()?.wait().remove(0)
    }

    /// Its state and counts now.
    pub fn statistics(&self) -> Result<Statistics> {
        check_process(self.process)?;
        self.shared.statistics()
    }

    /// [`statistics`](Self::statistics) in Prometheus's text format, labelled with the store's name
    /// and namespace.
    pub fn prometheus(&self) -> Result<String> {
        let Options { name, namespace, .. } = &self.options;
        Ok(self.statistics()?.prometheus(&[("store", name), ("namespace", namespace)]))
    }

    /// Refuses new work, waits for the rest, flushes, and lets others open the store. Even if it
    /// fails the store is closed, and later calls to it do nothing.
    pub fn close(&self) -> Result<()> {
        check_process(self.process)?;
        let mut running = lock(&self.running);
        let Some(Running { writer, finisher, _lock }) = running.take() else { return Ok(()) };
        self.pools.close();
        self.shared.state().is_closing = true;
        self.shared.work.notify_one();
        self.shared.progress.notify_all();
        let flushed = writer.map_or(Ok(Ok(())), JoinHandle::join);
        // Any I/O that is left is of a read-only store, or of a writer that panicked.
        let mut state = self.shared.wait_until(|state| {
            state.reads == 0 && state.index.segments.iter().all(|(_, s)| s.promised_pages == 0)
        });
        state.index = Default::default();
        drop(state);
        self.shared.finisher.stop();
        let panicked = || Err(Code::Internal.error("a thread of the store panicked"));
        finisher.join().and(flushed).unwrap_or_else(|_| panicked())
    }

    fn hashes(&self, keys: &[impl AsRef<[u8]>]) -> Result<Vec<KeyHash>> {
        check_process(self.process)?;
        check_keys(keys)?;
        Ok(keys.iter().map(|key| self.shared.id.hash(&self.prefix, key.as_ref())).collect())
    }
}

pub(crate) fn check_keys(keys: &[impl AsRef<[u8]>]) -> Result<()> {
    let mut lengths = keys.iter().map(|key| key.as_ref().len()).enumerate();
    match lengths.find(|(_, bytes)| !(1..=KEY_BYTES_MAX).contains(bytes)) {
        None => Ok(()),
        Some((index, bytes)) => Err(Code::InvalidArgument.error(format!(
            "key {index} has {bytes} bytes; use 1 to {KEY_BYTES_MAX}, such as a hash"
        ))),
    }
}

/// Checks that there is a value for each key, and each value's spans, and whatever `more` does.
fn check_values(
    runtime: &StorageRuntime,
    keys: usize,
    values: &[Value],
    has_stream: bool,
    more: impl Fn(usize) -> Result<()>,
) -> Result<()> {
    if keys != values.len() {
        return Err(Code::InvalidArgument.error(format!(
            "there are {keys} keys and {} values; pass one value for each key",
            values.len()
        )));
    }
    values.iter().enumerate().try_for_each(|(index, value)| {
        let checked = value.check(runtime, has_stream).and_then(|()| more(index));
        checked.map_err(|error| error.context(format_args!("key {index}")))
    })
}

impl Drop for Store {
    fn drop(&mut self) {
        if check_process(self.process).is_err() {
            // The threads are the parent's, and the state may be in the middle of a change.
            let running = self.running.get_mut().ok().and_then(Option::take);
            std::mem::forget((running, self.shared.clone()));
        } else if let Err(error) = self.close() {
            tracing::warn!("while closing {}: {error}", self.shared.site.stem);
        }
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Store").field(&self.shared.site.stem).finish()
    }
}
