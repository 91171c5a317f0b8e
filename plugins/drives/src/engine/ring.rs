//! A ring's tables of files and memory, which other threads clear when those go away.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use rustix_futex_sync::Mutex;
use slab::Slab;
use tutti_sdk::Region;
use tutti_sdk::config::ByteSize;

use super::kernel_ring::KernelRing;
use crate::monitor::{Fallback, Monitor};
use crate::queue::COMMAND_BYTES_MAX;

/// Registering a file costs more than a few plain commands do.
pub(super) const USES_BEFORE_REGISTERING: u8 = 4;
/// A plain command pins its own pages, and counts as at least this many bytes of them.
const COMMAND_WEIGHT_MIN: usize = 256 << 10;
/// Memory is pinned in windows, so that a huge region costs only what is used of it. Each reaches
/// one command further, so a command fits the window in which it starts.
pub(super) const WINDOW_BYTES: usize = 32 << 20;
const WINDOWS_MAX: usize = 2048;
const FILES_MAX: u64 = 4096;

/// A region's id, and a window's index in it.
pub(super) type WindowKey = (u64, usize);

#[derive(Clone, Copy)]
pub(super) enum Window {
    /// The bytes that plain commands have pinned in it.
    Counting(usize),
    Registered(u16),
    Refused,
}

#[derive(Default)]
struct Windows {
    by_key: BTreeMap<WindowKey, Window>,
    /// The bytes pinned in each slot of the kernel's table.
    slots: Slab<u64>,
}

pub(crate) struct Ring {
    pub(super) uring: KernelRing,
    /// A file's slot is its descriptor's number, so a slot changes only while no command uses it.
    pub(super) file_slots: usize,
    window_slots: usize,
    windows: Mutex<Windows>,
    budget: Arc<PinBudget>,
}

impl Ring {
    /// Before Linux 5.19 there are no sparse tables, and commands work without them.
    pub(super) fn new(uring: KernelRing, budget: Arc<PinBudget>) -> Self {
        let files = getrlimit(Resource::Nofile).current.unwrap_or(FILES_MAX).min(FILES_MAX);
        let submitter = uring.submitter();
        let file_slots =
            submitter.register_files_sparse(files as u32).map_or(0, |()| files as usize);
        let window_slots =
            submitter.register_buffers_sparse(WINDOWS_MAX as u32).map_or(0, |()| WINDOWS_MAX);
        Self { uring, file_slots, window_slots, windows: Mutex::default(), budget }
    }

    pub(super) fn register_file(&self, fd: BorrowedFd<'_>) -> io::Result<usize> {
        self.uring.submitter().register_files_update(fd.as_raw_fd() as u32, &[fd.as_raw_fd()])
    }

    pub(crate) fn forget_file(&self, fd: BorrowedFd<'_>) {
        if let Err(error) =
            self.uring.submitter().register_files_update(fd.as_raw_fd() as u32, &[-1])
        {
            tracing::warn!("a closed file stays open in a ring until the runtime ends: {error}");
        }
    }

    /// Counts a use of `bytes` of a window of `region`. The window is registered once plain commands
    /// have done twice that work, so memory that is used once, or seldom on each ring, never is.
    pub(super) fn use_window(&self, region: Region, index: usize, bytes: usize) -> Window {
        let weight = bytes.max(COMMAND_WEIGHT_MIN);
        let worth = 2 * region.length.clamp(2 * weight, WINDOW_BYTES);
        let Windows { by_key, slots } = &mut *self.windows.lock();
        let window = by_key.entry((region.id, index)).or_insert(Window::Counting(0));
        *window = match *window {
            Window::Counting(pinned) if pinned < worth => Window::Counting(pinned + weight),
            Window::Counting(_) => self.register(region, index, slots),
            settled => settled,
        };
        *window
    }

    fn register(&self, region: Region, index: usize, slots: &mut Slab<u64>) -> Window {
        let start = index * WINDOW_BYTES;
        let length = (region.length - start).min(WINDOW_BYTES + COMMAND_BYTES_MAX);
        let slot = slots.vacant_key();
        if slot >= self.window_slots || !self.budget.take(length as u64) {
            return Window::Refused;
        }
        let Err(error) = self.set_window(slot, region.address + start, length) else {
            return Window::Registered(slots.insert(length as u64) as u16);
        };
        self.budget.give_back(length as u64);
        // Other errors are for memory that cannot be pinned, such as a mapped file.
        if error.raw_os_error() == Some(libc::ENOMEM) {
            self.budget.report_shortage();
        }
        Window::Refused
    }

    fn set_window(&self, slot: usize, address: usize, length: usize) -> io::Result<()> {
        let window = libc::iovec { iov_base: address as *mut _, iov_len: length };
        // SAFETY: the kernel pins the pages itself, and touches them only for commands that name
        // the slot. Those are for requests in this region, which keep it mapped.
        unsafe { self.uring.submitter().register_buffers_update(slot as u32, &[window], None) }
    }

    pub(super) fn forget_region(&self, id: u64) {
        let Windows { by_key, slots } = &mut *self.windows.lock();
        for (_, window) in by_key.extract_if((id, 0)..=(id, usize::MAX), |_, _| true) {
            // If this fails the slot stays taken, and no command names it again.
            if let Window::Registered(slot) = window
                && self.set_window(slot.into(), 0, 0).is_ok()
            {
                self.budget.give_back(slots.remove(slot.into()));
            }
        }
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // Closing would release these only later, and not while a forked child has the descriptor.
        let _ = self.uring.submitter().unregister_files();
        let _ = self.uring.submitter().unregister_buffers();
        self.budget.give_back(self.windows.get_mut().slots.drain().sum());
    }
}

/// How much memory the rings of one datapath may pin together.
pub(super) struct PinBudget {
    memlock_bytes: u64,
    bytes_max: u64,
    pinned_bytes: AtomicU64,
    monitor: Arc<Monitor>,
}

impl PinBudget {
    pub(super) fn new(monitor: Arc<Monitor>) -> Self {
        let memlock_bytes = getrlimit(Resource::Memlock).current.unwrap_or(u64::MAX);
        let exempt =
            capabilities(None).is_ok_and(|has| has.effective.contains(CapabilitySet::IPC_LOCK));
        // The rings themselves count against the limit, in all of this user's processes.
        let bytes_max = if exempt { u64::MAX } else { memlock_bytes / 2 };
        Self { memlock_bytes, bytes_max, pinned_bytes: AtomicU64::new(0), monitor }
    }

    pub(super) fn pinned_bytes(&self) -> u64 {
        self.pinned_bytes.load(Relaxed)
    }

    fn take(&self, bytes: u64) -> bool {
        let fits = |pinned: u64| Some(pinned + bytes).filter(|&total| total <= self.bytes_max);
        let taken = self.pinned_bytes.fetch_update(Relaxed, Relaxed, fits);
        taken.inspect_err(|_| self.report_shortage()).is_ok()
    }

    fn give_back(&self, bytes: u64) {
        self.pinned_bytes.fetch_sub(bytes, Relaxed);
    }

    fn report_shortage(&self) {
        self.monitor.fall_back(Fallback::Memlock, || {
            format!(
                "the memlock limit of {} is too low to register the buffers, so each command pins \
                 its own pages; raise it (`ulimit -l`)",
                ByteSize(self.memlock_bytes)
            )
        });
    }
}
