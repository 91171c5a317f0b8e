//! Host memory straight from the kernel.

use memmap2::{Advice, MmapOptions, MmapRaw};

use crate::{Error, Result};

const HUGE_PAGE_BITS: u8 = 21;
const HUGE_PAGE_BYTES: usize = 1 << HUGE_PAGE_BITS;

/// Zeroed, page-aligned memory.
///
/// Huge pages save more than TLB entries: the kernel pins and describes a transfer once for each
/// contiguous range. Reserved huge pages are used if there are enough, otherwise transparent ones.
pub(crate) struct Pages {
    mapping: MmapRaw,
    alignment: usize,
}

impl Pages {
    pub(crate) fn new(length: usize) -> Result<Self> {
        let map = |options: &mut MmapOptions| options.map_anon().map(MmapRaw::from);
        let huge = length.next_multiple_of(HUGE_PAGE_BYTES);
        let (mapping, alignment) = if length < HUGE_PAGE_BYTES {
            (map(MmapOptions::new().len(length)), 1)
        } else {
            let reserved = map(MmapOptions::new().len(huge).huge(Some(HUGE_PAGE_BITS)));
            let padded = huge.saturating_add(HUGE_PAGE_BYTES);
            (reserved.or_else(|_| map(MmapOptions::new().len(padded))), HUGE_PAGE_BYTES)
        };
        let mapping = mapping
            .map_err(|error| Error::io(format_args!("cannot allocate {length} bytes"), &error))?;
        let pages = Self { mapping, alignment };
        // A short tail stays on small pages, as the kernel would zero a whole huge page for it.
        let in_huge_pages = (length + HUGE_PAGE_BYTES / 2) / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES;
        if length >= HUGE_PAGE_BYTES {
            let start = pages.address() - pages.mapping.as_ptr() as usize;
            let _ = pages.mapping.advise_range(Advice::HugePage, start, in_huge_pages);
        }
        // Without this, a fork would copy every pinned page.
        let _ = pages.mapping.advise(Advice::DontFork);
        Ok(pages)
    }

    pub(crate) fn address(&self) -> usize {
        (self.mapping.as_mut_ptr() as usize).next_multiple_of(self.alignment)
    }
}
