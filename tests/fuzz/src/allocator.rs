//! Ends a run at an allocation out of all proportion to its input. libFuzzer's own limit on one
//! allocation needs a sanitizer, and its limit on resident memory misses untouched pages.

use std::alloc::{GlobalAlloc, Layout, System};

const BYTES_MAX: usize = 16 << 20;

struct Bounded;

#[global_allocator]
static ALLOCATOR: Bounded = Bounded;

// SAFETY: every block comes from `System` and goes back to it, and null is a valid refusal.
unsafe impl GlobalAlloc for Bounded {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises about `layout` are those that `System` needs.
        if layout.size() <= BYTES_MAX {
            unsafe { System.alloc(layout) }
        } else {
            std::ptr::null_mut()
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: `alloc` got the block from `System` with this layout.
        unsafe { System.dealloc(block, layout) }
    }
}
