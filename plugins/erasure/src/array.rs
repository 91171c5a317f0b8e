//! The state that all objects of a set share: drives, codec, map cache, counters and workspaces.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustix_futex_sync::Mutex;
use tutti_ec::Codec;
use tutti_sdk::{Code, Diagnostics, Error, Result};

use crate::format::Scheme;
use crate::geometry::Geometry;
use crate::map::PageCache;
use crate::storage::{Pages, Storage};

pub(crate) const IDLE_WORKSPACES_MAX: usize = 4;

#[derive(Clone, Copy)]
pub(crate) enum Counter {
    DecodedRows,
    DamagedSectors,
    RepairedBytes,
    UpdatedRows,
    LoggedRows,
    Commits,
    Checkpoints,
    EvictedShards,
}

const COUNTER_NAMES: [&str; 8] = [
    "decoded_rows",
    "damaged_sectors",
    "repaired_bytes",
    "updated_rows",
    "logged_rows",
    "commits",
    "checkpoints",
    "evicted_shards",
];

/// The queue and the buffers that one thread does I/O with.
pub(crate) struct Workspace<S: Storage> {
    pub(crate) queue: S::IoQueue,
    pub(crate) rows: Pages,
    /// For headers and map pages, which may be needed while `rows` is in use.
    pub(crate) meta: Pages,
}

impl<S: Storage> Workspace<S> {
    pub(crate) fn new(queue: S::IoQueue) -> Self {
        Self { queue, rows: Pages::default(), meta: Pages::default() }
    }
}

pub(crate) struct Array<S: Storage> {
    pub(crate) storage: S,
    pub(crate) geometry: Geometry,
    pub(crate) codec: Codec,
    pub(crate) page_cache: PageCache,
    counters: [AtomicU64; COUNTER_NAMES.len()],
    idle: Mutex<Vec<Workspace<S>>>,
}

impl<S: Storage> Array<S> {
    pub(crate) fn new(storage: S, geometry: Geometry, codec: Codec) -> Self {
        let (page_cache, counters, idle) = Default::default();
        Self { storage, geometry, codec, page_cache, counters, idle }
    }

    pub(crate) fn scheme(&self) -> Scheme {
        Scheme {
            data: self.geometry.data as u16,
            parity: self.geometry.parity as u16,
            stripe_unit: self.geometry.bytes(self.geometry.unit_rows) as u32,
            coefficients: self.codec.coefficients().to_vec(),
        }
    }

    /// Runs `job` with a workspace from the pool. Only the coding threads have their own.
    pub(crate) fn with_workspace<T>(
        &self,
        job: impl FnOnce(&mut Workspace<S>) -> Result<T>,
    ) -> Result<T> {
        let idle = self.idle.lock().pop();
        let mut workspace =
            idle.map_or_else(|| self.storage.new_queue().map(Workspace::new), Ok)?;
        let result = job(&mut workspace);
        let mut idle = self.idle.lock();
        if idle.len() < IDLE_WORKSPACES_MAX {
            idle.push(workspace);
        }
        result
    }

    pub(crate) fn add(&self, counter: Counter, amount: u64) {
        if amount != 0 {
            self.counters[counter as usize].fetch_add(amount, Relaxed);
        }
    }

    pub(crate) fn count(&self, counter: Counter) -> u64 {
        self.counters[counter as usize].load(Relaxed)
    }

    pub(crate) fn report(&self, into: &mut Diagnostics) {
        let counts = self.counters.iter().map(|count| count.load(Relaxed));
        into.counters.extend(COUNTER_NAMES.into_iter().map(String::from).zip(counts));
    }

    /// The `DATA_LOSS` error when more than K drives cannot supply `what`. It names those `drives`.
    pub(crate) fn loss_error(&self, what: &str, drives: impl IntoIterator<Item = usize>) -> Error {
        let names: Vec<_> =
            drives.into_iter().map(|index| self.storage.drive_name(index)).collect();
        Code::DataLoss.error(format!(
            "{what} is missing or damaged on {} drives ({}), and parity covers {}; bring drives \
             back, and open the object again",
            names.len(),
            names.join(", "),
            self.geometry.parity
        ))
    }
}
