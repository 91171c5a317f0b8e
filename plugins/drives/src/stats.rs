//! A datapath's counters, and the fallbacks to slower I/O that it has had to take.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tutti_sdk::{Diagnostics, DriveCounts};

use crate::view::DataPathView;

#[derive(Clone, Copy)]
pub(crate) enum Counter {
    Commands,
    MergedRequests,
    RetriedCommands,
    BouncedBytes,
    BufferedBytes,
    EdgeWrites,
    EdgeLockWaits,
    RegisteredBufferCommands,
    DescriptorCacheHits,
    PolledCommands,
}

const NAMES: [&str; 10] = [
    "commands",
    "merged_requests",
    "retried_commands",
    "bounced_bytes",
    "buffered_bytes",
    "read_modify_write_blocks",
    "edge_lock_waits",
    "registered_buffer_commands",
    "descriptor_cache_hits",
    "polled_commands",
];

pub(crate) enum Fallback {
    Uring,
    Direct,
    Memlock,
    Polling,
}

#[derive(Default)]
pub(crate) struct Stats {
    counters: [AtomicU64; NAMES.len()],
    /// The message of each kind of [`Fallback`] that has been taken.
    fallbacks: [OnceLock<String>; 4],
    /// Each drive's path, commands and bytes.
    drives: Vec<(String, [AtomicU64; 2])>,
}

/// One queue's counts since it last published them, so that counting touches no shared memory.
#[derive(Default)]
pub(crate) struct LocalCounts {
    counters: [u64; NAMES.len()],
    /// Each drive's commands and bytes. It grows when a drive is first used.
    drives: Vec<[u64; 2]>,
}

impl LocalCounts {
    pub(crate) fn add(&mut self, counter: Counter, amount: usize) {
        self.counters[counter as usize] += amount as u64;
    }

    /// Counts a command that has ended.
    pub(crate) fn add_traffic(&mut self, drive: usize, bytes: usize) {
        if drive >= self.drives.len() {
            self.drives.resize(drive + 1, [0; 2]);
        }
        let [commands, moved] = &mut self.drives[drive];
        (*commands, *moved) = (*commands + 1, *moved + bytes as u64);
    }
}

impl Stats {
    pub(crate) fn new(view: &DataPathView) -> Self {
        let drives = view.slices.iter().map(|slice| slice.path.display().to_string());
        Self { drives: drives.map(|path| (path, Default::default())).collect(), ..Self::default() }
    }

    pub(crate) fn publish(&self, counts: &mut LocalCounts) {
        let totals = self.counters.iter().chain(self.drives.iter().flat_map(|(_, totals)| totals));
        let amounts = counts.counters.iter_mut().chain(counts.drives.as_flattened_mut());
        for (amount, total) in amounts.zip(totals) {
            if *amount != 0 {
                total.fetch_add(std::mem::take(amount), Relaxed);
            }
        }
    }

    /// Records and logs the first fallback of each kind.
    pub(crate) fn fall_back(&self, kind: Fallback, cause_and_remedy: impl FnOnce() -> String) {
        let slot = &self.fallbacks[kind as usize];
        if slot.get().is_none() && slot.set(cause_and_remedy()).is_ok() {
            tracing::warn!("{}", slot.wait());
        }
    }

    pub(crate) fn report(&self, into: &mut Diagnostics) {
        into.fallbacks.extend(self.fallbacks.iter().filter_map(OnceLock::get).cloned());
        into.drives.extend(self.drives.iter().map(|(path, [commands, bytes])| {
            DriveCounts::new(path.clone(), commands.load(Relaxed), bytes.load(Relaxed))
        }));
        let totals = self.counters.iter().map(|total| total.load(Relaxed));
        into.counters.extend(NAMES.into_iter().map(String::from).zip(totals));
    }
}
