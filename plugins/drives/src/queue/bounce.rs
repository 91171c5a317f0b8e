//! Aligned buffers for transfers that the caller's memory cannot serve directly.

use std::io;

use memmap2::{Advice, MmapMut};

use super::plan::BOUNCE_BYTES_MAX;

const BUFFERS: usize = 32;
const HUGE_PAGE_BYTES: usize = 2 << 20;

/// One queue's buffers. Only those that are used take up memory.
pub(super) struct BouncePool {
    _pages: MmapMut,
    /// Addresses. The last is taken first, as its pages are likeliest to be in a cache.
    free: Vec<usize>,
}

impl BouncePool {
    pub(super) fn new() -> io::Result<Self> {
        let mut pages = MmapMut::map_anon(BUFFERS * BOUNCE_BYTES_MAX + HUGE_PAGE_BYTES)?;
        // This only helps speed: a buffer is then one segment to the drive.
        let _ = pages.advise(Advice::HugePage);
        let first = (pages.as_mut_ptr() as usize).next_multiple_of(HUGE_PAGE_BYTES);
        let free = (0..BUFFERS).map(|index| first + index * BOUNCE_BYTES_MAX).collect();
        Ok(Self { _pages: pages, free })
    }

    pub(super) fn is_exhausted(&self) -> bool {
        self.free.is_empty()
    }

    /// The address of [`BOUNCE_BYTES_MAX`] bytes, which are the caller's until given back.
    pub(super) fn take(&mut self) -> usize {
        self.free.pop().expect("commands start only while a buffer is free")
    }

    pub(super) fn give_back(&mut self, address: usize) {
        self.free.push(address);
    }
}
