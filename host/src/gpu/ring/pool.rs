//! An allocator of pinned memory, for control blocks, segment tables and lists.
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
const BUFFER_BYTES_MIN: usize = 1 << 10;

/// One location, as the processor and as the GPU address it.
#[derive(Clone, Copy, Default)]
struct Addresses {
    host: usize,
    device: usize,
}

pub(crate) struct Arena {
    start: Addresses,
    _owner: Box<dyn Send>,
}

impl Arena {
    /// # Safety
    ///
    /// While `owner` lives, the length that was asked for must be mapped, initialised and
    /// page-aligned at both addresses, and used by nothing else.
    pub(crate) unsafe fn new(host: usize, device: usize, owner: Box<dyn Send>) -> Self {
        Self { start: Addresses { host, device }, _owner: owner }
    }
}

pub(crate) struct PinnedPool {
    pin: Box<dyn Fn(usize) -> Result<Arena> + Send + Sync>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    arenas: Vec<Arena>,
    total_bytes: usize,
    /// The unused end of the newest arena.
    next: Addresses,
    bytes_left: usize,
    /// Buffers that were returned, indexed by the logarithm of their size.
    free: Vec<Vec<Addresses>>,
}

/// Memory of the pool, with whatever its last user left in it.
pub(crate) struct PinnedBuffer {
    pool: Arc<PinnedPool>,
    start: Addresses,
    bytes: usize,
}

impl PinnedPool {
    pub(crate) fn new(
        pin: impl Fn(usize) -> Result<Arena> + Send + Sync + 'static,
    ) -> Result<Arc<Self>> {
        let mut state = State { free: vec![Vec::new(); usize::BITS as usize], ..State::default() };
        state.add(pin(FIRST_ARENA_BYTES)?, FIRST_ARENA_BYTES);
        Ok(Arc::new(Self { pin: Box::new(pin), state: Mutex::new(state) }))
    }

    pub(crate) fn take(self: &Arc<Self>, bytes: usize) -> Result<PinnedBuffer> {
        let bytes = bytes.next_power_of_two().max(BUFFER_BYTES_MIN);
        loop {
            let mut state = self.state.lock();
            if let Some(start) = state.take(bytes) {
                return Ok(PinnedBuffer { pool: self.clone(), start, bytes });
            }
            let arena_bytes = state.total_bytes.max(bytes);
            // The poller takes this lock to return buffers, so never hold it across a CUDA call.
            drop(state);
            let arena = (self.pin)(arena_bytes)?;
            self.state.lock().add(arena, arena_bytes);
        }
    }
}

impl State {
    fn add(&mut self, arena: Arena, bytes: usize) {
        (self.next, self.bytes_left) = (arena.start, bytes);
        self.total_bytes += bytes;
        self.arenas.push(arena);
    }

    fn take(&mut self, bytes: usize) -> Option<Addresses> {
        self.free[bytes.ilog2() as usize].pop().or_else(|| {
            self.bytes_left = self.bytes_left.checked_sub(bytes)?;
            let after =
                Addresses { host: self.next.host + bytes, device: self.next.device + bytes };
            Some(std::mem::replace(&mut self.next, after))
        })
    }
}

impl PinnedBuffer {
    pub(crate) fn words(&self, range: Range<usize>) -> &[AtomicU64] {
        // SAFETY: the pool keeps this aligned, initialised range mapped, and lends it to `self`
        // alone. The only other user is the kernel, and every access on our side is atomic.
        unsafe {
            &std::slice::from_raw_parts(self.start.host as *const AtomicU64, self.bytes / 8)[range]
        }
    }

    /// 32-bit words. Never access the same bytes through `words`.
    pub(super) fn half_words(&self, range: Range<usize>) -> &[AtomicU32] {
        // SAFETY: as for `words`.
        unsafe {
            &std::slice::from_raw_parts(self.start.host as *const AtomicU32, self.bytes / 4)[range]
        }
    }

    pub(crate) fn device_address(&self) -> usize {
        self.start.device
    }
}

impl Drop for PinnedBuffer {
    fn drop(&mut self) {
        self.pool.state.lock().free[self.bytes.ilog2() as usize].push(self.start);
    }
}
