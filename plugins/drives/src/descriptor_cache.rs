//! Bounds the number of descriptors that one resolver keeps open, by closing idle ones.

use std::io;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use rustix_futex_sync::Mutex;
use slab::Slab;
use tutti_sdk::Diagnostics;

/// An open file that can close its descriptor, and reopen it by name later.
pub(crate) trait Evict: Send + Sync {
    /// Closes the descriptor if it is idle and can be reopened, and says whether it did.
    fn evict(&self) -> bool;
}

/// Counts open descriptors, and evicts by the clock algorithm when there are too many.
pub(crate) struct DescriptorCache {
    clock: Mutex<Clock>,
    capacity: AtomicUsize,
    descriptors: AtomicUsize,
    pub(crate) misses: AtomicU64,
    evictions: AtomicU64,
}

#[derive(Default)]
struct Clock {
    owners: Slab<Option<Weak<dyn Evict>>>,
    hand: usize,
}

impl Default for DescriptorCache {
    /// The capacity starts at half of the process's descriptor limit.
    fn default() -> Self {
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let (clock, descriptors, misses, evictions) = Default::default();
        Self {
            capacity: ((limit / 2).max(1) as usize).into(),
            clock,
            descriptors,
            misses,
            evictions,
        }
    }
}

impl DescriptorCache {
    /// Counts one descriptor until the slot is dropped. One with no `owner` is never evicted.
    pub(crate) fn insert(self: &Arc<Self>, owner: Option<Weak<dyn Evict>>) -> CacheSlot {
        self.descriptors.fetch_add(1, Relaxed);
        let key = self.clock.lock().owners.insert(owner);
        CacheSlot { cache: self.clone(), key, descriptors: AtomicUsize::new(1) }
    }

    pub(crate) fn set_capacity(&self, descriptors: usize) {
        self.capacity.store(descriptors, Relaxed);
        self.make_room(0);
    }

    /// Closes idle descriptors until `more` would fit, and says whether they do.
    pub(crate) fn make_room(&self, more: usize) -> bool {
        while self.descriptors.load(Relaxed) + more > self.capacity.load(Relaxed) {
            if !self.evict_one() {
                return false;
            }
        }
        true
    }

    /// Runs `open`, closing idle descriptors for as long as the process has none to spare.
    pub(crate) fn with_fd_retry<T>(
        &self,
        mut open: impl FnMut() -> io::Result<T>,
    ) -> io::Result<T> {
        loop {
            let result = open();
            let errno = result.as_ref().err().and_then(Errno::from_io_error);
            if !(matches!(errno, Some(Errno::MFILE | Errno::NFILE)) && self.evict_one()) {
                return result;
            }
        }
    }

    fn evict_one(&self) -> bool {
        // Go round twice, as the first pass may only clear the marks of recent use.
        let steps = 2 * self.clock.lock().owners.capacity();
        for _ in 0..steps {
            let mut clock = self.clock.lock();
            clock.hand = (clock.hand + 1) % clock.owners.capacity();
            let file = clock.owners.get(clock.hand).and_then(|owner| owner.as_ref()?.upgrade());
            drop(clock);
            if file.is_some_and(|file| file.evict()) {
                self.evictions.fetch_add(1, Relaxed);
                return true;
            }
        }
        false
    }

    pub(crate) fn report(caches: &[Arc<Self>], into: &mut Diagnostics) {
        let mut add = |name: &str, count: fn(&Self) -> u64| {
            into.counters.insert(name.into(), caches.iter().map(|cache| count(cache)).sum());
        };
        add("open_descriptors", |cache| cache.descriptors.load(Relaxed) as u64);
        add("descriptor_cache_misses", |cache| cache.misses.load(Relaxed));
        add("descriptor_cache_evictions", |cache| cache.evictions.load(Relaxed));
    }
}

/// The entry of one file's descriptors in the cache.
pub(crate) struct CacheSlot {
    pub(crate) cache: Arc<DescriptorCache>,
    key: usize,
    descriptors: AtomicUsize,
}

impl CacheSlot {
    pub(crate) fn count_another_descriptor(&self) {
        self.descriptors.fetch_add(1, Relaxed);
        self.cache.descriptors.fetch_add(1, Relaxed);
    }
}

impl Drop for CacheSlot {
    fn drop(&mut self) {
        self.cache.descriptors.fetch_sub(*self.descriptors.get_mut(), Relaxed);
        self.cache.clock.lock().owners.remove(self.key);
    }
}
