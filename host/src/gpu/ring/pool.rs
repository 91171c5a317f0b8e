//! Pinned memory for boards.
//!
//! Pinning and unpinning are slow and can wait for running kernels, so memory is pinned in arenas
//! that double, and goes back to the driver only with the pool.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64};

use rustix_futex_sync::Mutex;

use crate::Result;

const FIRST_ARENA_BYTES: usize = 4 << 20;
const BLOCK_BYTES_MIN: usize = 1 << 10;

/// A range as the processor and the GPU address it.
#[derive(Clone, Copy, Default)]
struct Place {
    host: usize,
    device: usize,
}

pub(crate) struct Arena {
    start: Place,
    _owner: Box<dyn Send>,
}

impl Arena {
    /// # Safety
    ///
    /// While `owner` lives, the length that was asked for must be mapped, initialised and
    /// page-aligned at both addresses, and used by nothing else.
    pub(crate) unsafe fn new(host: usize, device: usize, owner: Box<dyn Send>) -> Self {
        Self { start: Place { host, device }, _owner: owner }
    }
}

pub(crate) struct Boards {
    pin: Box<dyn Fn(usize) -> Result<Arena> + Send + Sync>,
    stock: Mutex<Stock>,
}

#[derive(Default)]
struct Stock {
    arenas: Vec<Arena>,
    total_bytes: usize,
    /// The unused end of the newest arena.
    next: Place,
    bytes_left: usize,
    /// Blocks that were given back, by the logarithm of their size.
    free: Vec<Vec<Place>>,
}

/// Memory of the pool, with whatever its last user left in it.
pub(crate) struct Block {
    pool: Arc<Boards>,
    place: Place,
    bytes: usize,
}

impl Boards {
    pub(crate) fn new(
        pin: impl Fn(usize) -> Result<Arena> + Send + Sync + 'static,
    ) -> Result<Arc<Self>> {
        let mut stock = Stock { free: vec![Vec::new(); usize::BITS as usize], ..Stock::default() };
        stock.add(pin(FIRST_ARENA_BYTES)?, FIRST_ARENA_BYTES);
        Ok(Arc::new(Self { pin: Box::new(pin), stock: Mutex::new(stock) }))
    }

    pub(crate) fn take(self: &Arc<Self>, bytes: usize) -> Result<Block> {
        let bytes = bytes.next_power_of_two().max(BLOCK_BYTES_MIN);
        loop {
            let mut stock = self.stock.lock();
            if let Some(place) = stock.take(bytes) {
                return Ok(Block { pool: self.clone(), place, bytes });
            }
            let arena_bytes = stock.total_bytes.max(bytes);
            // The poller takes this lock to give blocks back, so no CUDA call may hold it.
            drop(stock);
            let arena = (self.pin)(arena_bytes)?;
            self.stock.lock().add(arena, arena_bytes);
        }
    }
}

impl Stock {
    fn add(&mut self, arena: Arena, bytes: usize) {
        (self.next, self.bytes_left) = (arena.start, bytes);
        self.total_bytes += bytes;
        self.arenas.push(arena);
    }

    fn take(&mut self, bytes: usize) -> Option<Place> {
        self.free[bytes.ilog2() as usize].pop().or_else(|| {
            self.bytes_left = self.bytes_left.checked_sub(bytes)?;
            let after = Place { host: self.next.host + bytes, device: self.next.device + bytes };
            Some(std::mem::replace(&mut self.next, after))
        })
    }
}

impl Block {
    pub(crate) fn words(&self, range: Range<usize>) -> &[AtomicU64] {
        // SAFETY: the pool keeps this aligned, initialised range mapped, and lends it to `self`
        // alone. The only other user is the kernel, and every access on our side is atomic.
        unsafe {
            &std::slice::from_raw_parts(self.place.host as *const AtomicU64, self.bytes / 8)[range]
        }
    }

    /// For bytes that are never used as `words`.
    pub(super) fn half_words(&self, range: Range<usize>) -> &[AtomicU32] {
        // SAFETY: as for `words`.
        unsafe {
            &std::slice::from_raw_parts(self.place.host as *const AtomicU32, self.bytes / 4)[range]
        }
    }

    pub(crate) fn device_address(&self) -> usize {
        self.place.device
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        self.pool.stock.lock().free[self.bytes.ilog2() as usize].push(self.place);
    }
}
