//! Memory from CUDA that cuFile needs. None of it is freed, as freeing waits for every kernel.
#![allow(unsafe_code)]

use std::ptr::null_mut;
use std::sync::atomic::AtomicIsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use cudarc::driver::sys;
use rustix_futex_sync::Mutex;
use tutti_sdk::{Code, Result};

const COUNTS_AT_ONCE: usize = 8192;

static SPARE: Mutex<Vec<&'static AtomicIsize>> = Mutex::new(Vec::new());

/// Where cuFile says how many bytes it moved. For a write, NVIDIA asks that this be pinned.
pub(super) struct Count(&'static AtomicIsize);

impl Count {
    /// # Safety
    ///
    /// The current context must last as long as the process.
    pub(super) unsafe fn new() -> Result<Self> {
        let mut spare = SPARE.lock();
        loop {
            if let Some(count) = spare.pop() {
                count.store(0, Relaxed);
                return Ok(Self(count));
            }
            let (mut start, bytes) = (null_mut(), COUNTS_AT_ONCE * size_of::<AtomicIsize>());
            let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
            // SAFETY: `start` is a valid place.
            unsafe { sys::cuMemHostAlloc(&mut start, bytes, flags) }.result().map_err(|error| {
                Code::ResourceExhausted.error(format!(
                    "cannot pin {bytes} bytes for cuFile: {:?}; free some memory, or set \
                     `io_engine` to `auto`",
                    error.0
                ))
            })?;
            // SAFETY: the allocation is aligned to a page, is zeroed here, and goes only with the
            // context.
            spare.extend(unsafe {
                start.cast::<u8>().write_bytes(0, bytes);
                std::slice::from_raw_parts(start.cast::<AtomicIsize>(), COUNTS_AT_ONCE)
            });
        }
    }

    pub(super) fn as_ptr(&self) -> *mut isize {
        self.0.as_ptr()
    }

    pub(super) fn get(&self) -> isize {
        self.0.load(Acquire)
    }
}

impl Drop for Count {
    fn drop(&mut self) {
        SPARE.lock().push(self.0);
    }
}

/// The address of new device memory, if the GPU has room.
pub(super) fn scratch(length: usize) -> Option<usize> {
    let mut address = 0;
    // SAFETY: `address` is a valid place.
    unsafe { sys::cuMemAlloc_v2(&mut address, length) }.result().ok().map(|()| address as usize)
}
