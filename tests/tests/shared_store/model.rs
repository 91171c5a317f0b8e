//! What each key may hold, in a file that every process maps. It outlives their kills.
#![allow(unsafe_code)]

use std::fs::File;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use memmap2::MmapRaw;

use crate::handle::{self, SIZES};

pub(crate) const PROCESSES: usize = 4;
pub(crate) const KEYS_OF_EACH_SIZE: u64 = 96;
/// The keys with numbers below this are changed by any process at any time, so only their bytes are
/// checked. Each other key is changed by one process at a time, so its versions are in order.
pub(crate) const RACED_KEYS: u64 = 4;

/// A number that all processes see.
#[derive(Debug)]
#[repr(transparent)]
pub(crate) struct Shared(AtomicU64);

impl Shared {
    pub(crate) fn get(&self) -> u64 {
        self.0.load(SeqCst)
    }

    pub(crate) fn set(&self, value: u64) {
        self.0.store(value, SeqCst);
    }

    /// Returns the sum.
    pub(crate) fn add(&self, more: u64) -> u64 {
        self.0.fetch_add(more, SeqCst) + more
    }

    pub(crate) fn raise(&self, least: u64) {
        self.0.fetch_max(least, SeqCst);
    }

    pub(crate) fn replace_if(&self, old: u64, new: u64) -> bool {
        self.0.compare_exchange(old, new, SeqCst, SeqCst).is_ok()
    }
}

/// Each put and each delete of a key has the next version.
#[derive(Debug)]
#[repr(C)]
pub(crate) struct KeyState {
    /// The id of the process that is changing it, or 0.
    pub(crate) writer: Shared,
    /// The last change that has begun.
    pub(crate) begun: Shared,
    /// The last change that has succeeded or been seen. Any earlier value is stale.
    pub(crate) settled: Shared,
    /// For messages: the kills before the last change that succeeded, and 1 if the owner made it.
    pub(crate) changed_after_kills: Shared,
    pub(crate) changed_by_owner: Shared,
    /// The last put that no kill may lose.
    pub(crate) kept: Shared,
}

#[repr(C)]
pub(crate) struct Model {
    keys: [[KeyState; KEYS_OF_EACH_SIZE as usize]; SIZES.len()],
    /// For each worker's slot, the id of the last process there that has opened the store.
    pub(crate) opened: [Shared; PROCESSES],
    /// The kills so far. It rises once the process has ended.
    pub(crate) kills: Shared,
    /// The most that `kills` was at the start of a change that then succeeded.
    pub(crate) kills_outlived: Shared,
    /// The most space that the changes so far should have taken.
    pub(crate) charged_bytes: Shared,
    pub(crate) checks: Shared,
    /// Gets that missed a value which was there at the next try.
    pub(crate) passing_misses: Shared,
    pub(crate) is_ending: Shared,
}

impl Model {
    /// Maps the file, which starts as zeros if it is new.
    pub(crate) fn map(path: &Path) -> &'static Self {
        let file = File::options().read(true).append(true).create(true).open(path).unwrap();
        file.set_len(size_of::<Self>() as u64).unwrap();
        let map = Box::leak(Box::new(MmapRaw::map_raw(&file).unwrap()));
        // SAFETY: the mapping is aligned, long enough and never unmapped, and every field is an atomic
        // integer.
        unsafe { &*map.as_ptr().cast() }
    }

    pub(crate) fn key(&self, key: u64) -> &KeyState {
        &self.keys[(key >> 32) as usize][key as u32 as usize]
    }

    /// The keys of one size whose versions are in order.
    pub(crate) fn ordered_keys(size: usize) -> Vec<u64> {
        (RACED_KEYS..KEYS_OF_EACH_SIZE).map(|number| handle::key(size, number)).collect()
    }

    /// Lets others change the keys that a killed process was changing.
    pub(crate) fn release_keys_of(&self, pid: u32) {
        self.keys.iter().flatten().for_each(|key| _ = key.writer.replace_if(pid.into(), 0));
    }
}

pub(crate) fn is_raced(key: u64) -> bool {
    u64::from(key as u32) < RACED_KEYS
}
