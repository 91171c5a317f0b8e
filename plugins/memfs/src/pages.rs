//! Anonymous memory that many threads copy in and out of at once.
#![allow(unsafe_code)]

use std::io;
use std::sync::Arc;

use memmap2::{Advice, MmapMut, MmapRaw, RemapOptions, UncheckedAdvice};
use tutti_sdk::{Destination, Source};

/// A multiple of every page size that Linux uses.
const GRANULE_BYTES: usize = 64 << 10;

/// Zero-initialised bytes. No reference to them is ever made. Methods panic on a range that does
/// not fit.
pub(crate) struct Pages {
    /// At least one byte long, and all zeros past `length`.
    map: Arc<MmapRaw>,
    length: usize,
}

impl Pages {
    pub(crate) fn new(length: usize) -> io::Result<Self> {
        let map = MmapRaw::from(MmapMut::map_anon(length.max(1))?);
        // Both only help speed: fewer page faults, and no copy-on-write after a fork.
        let _ = map.advise(Advice::HugePage);
        let _ = map.advise(Advice::DontFork);
        Ok(Self { map: Arc::new(map), length })
    }

    /// Shares the pages with the host, for a GPU to use. The mapping keeps them and `guard` alive.
    pub(crate) fn share(&self, guard: impl Send + Sync + 'static) -> tutti_sdk::Mapping {
        let owner = (self.map.clone(), guard);
        // SAFETY: `owner` keeps the pages mapped. While it exists, `zero` frees none of them and
        // `resize` fails.
        unsafe { tutti_sdk::Mapping::new(self.pointer(0, self.length), self.length, owner) }
    }

    pub(crate) fn len(&self) -> usize {
        self.length
    }

    fn pointer(&self, offset: usize, length: usize) -> *mut u8 {
        assert!(offset <= self.length && length <= self.length - offset);
        self.map.as_mut_ptr().wrapping_add(offset)
    }

    pub(crate) fn read(&self, offset: usize, mut into: Destination<'_>) {
        // SAFETY: `pointer` checks the range, and `&self` keeps it mapped.
        unsafe { into.copy_from_raw(0, self.pointer(offset, into.len()), into.len()) }
    }

    pub(crate) fn write(&self, offset: usize, from: &Source<'_>) {
        // SAFETY: `pointer` checks the range, `&self` keeps it mapped, and nothing refers to it.
        unsafe { from.copy_to_raw(0, self.pointer(offset, from.len()), from.len()) }
    }

    /// Zeroes a range, giving its whole pages back to the kernel unless they are shared.
    pub(crate) fn zero(&mut self, offset: usize, length: usize) {
        let end = offset + length;
        let inner_start = offset.next_multiple_of(GRANULE_BYTES).min(end);
        let inner_length = (end - inner_start) / GRANULE_BYTES * GRANULE_BYTES;
        self.pointer(offset, length);
        // An empty range is skipped, since the call would widen it to a whole page.
        let can_free = inner_length > 0 && Arc::get_mut(&mut self.map).is_some();
        let advice = UncheckedAdvice::DontNeed;
        // SAFETY: `pointer` checked the range, it is whole pages, `&mut self` excludes every other use,
        // and private anonymous pages read as zeros after this advice.
        let freed = can_free
            && unsafe { self.map.unchecked_advise_range(advice, inner_start, inner_length) }
                .is_ok();
        let inner_end = inner_start + if freed { inner_length } else { 0 };
        for (start, end) in [(offset, inner_start), (inner_end, end)] {
            // SAFETY: `pointer` checks the range, and `&mut self` excludes every other thread.
            unsafe { self.pointer(start, end - start).write_bytes(0, end - start) };
        }
    }

    pub(crate) fn resize(&mut self, length: usize) -> io::Result<()> {
        let map = Arc::get_mut(&mut self.map).ok_or(io::ErrorKind::ResourceBusy)?;
        // SAFETY: the mapping is anonymous, and unshared, so no pointer into it is live.
        unsafe { map.remap(length.max(1), RemapOptions::new().may_move(true)) }?;
        // A shrink leaves old bytes in the last page, which a later growth would expose.
        let page = rustix::param::page_size();
        let kept = self.length.min(length.max(1).next_multiple_of(page)).saturating_sub(length);
        // SAFETY: the kernel maps whole pages, so these bytes are mapped; no other use exists.
        unsafe { self.map.as_mut_ptr().add(length).write_bytes(0, kept) };
        self.length = length;
        Ok(())
    }
}
