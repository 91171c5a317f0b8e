//! An io_uring as the kernel sees it: its queues, its registered files and its registered memory.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use io_uring::{IoUring, Submitter, cqueue, squeue};
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use rustix_futex_sync::Mutex;
use slab::Slab;
use tutti_os::fork::{ClosedInChild, without_forks};
use tutti_sdk::Region;
use tutti_sdk::config::ByteSize;

use crate::config::{COMMAND_BYTES_MAX, QUEUE_DEPTH};
use crate::stats::{Fallback, Stats};

/// A command on unregistered memory pins its own pages. Its cost counts as at least this much.
const COMMAND_WEIGHT_MIN: usize = 256 << 10;
/// Memory is registered in windows, so that only the used parts of a huge region are pinned. Each
/// window overlaps the next by one command's length, so a command fits the one in which it starts.
pub(super) const WINDOW_BYTES: usize = 32 << 20;
const WINDOWS_MAX: usize = 2048;
const FILES_MAX: u64 = 4096;

/// A region's id, and a window's index in it.
pub(super) type WindowKey = (u64, usize);

#[derive(Clone, Copy)]
pub(super) enum Window {
    /// Not registered yet. Holds the bytes that commands have pinned in it so far.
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

/// An io_uring, with its registered files and memory. Other threads unregister those as they go.
pub(super) struct Ring {
    /// A child's copy of the ring would keep its files open, even after this process was killed.
    _closed_in_child: ClosedInChild,
    pub(super) uring: KernelRing,
    /// The size of the file table. A descriptor's slot is its number, so a slot changes only while
    /// no command uses it.
    pub(super) file_slots: usize,
    window_slots: usize,
    windows: Mutex<Windows>,
    budget: Arc<PinBudget>,
}

impl Ring {
    /// Before Linux 5.19 there are no sparse tables, so nothing is registered. Commands still work.
    pub(super) fn new(budget: Arc<PinBudget>, is_wide: bool, is_polled: bool) -> io::Result<Self> {
        let (_closed_in_child, uring) = without_forks(|| {
            let uring = match is_wide {
                true => KernelRing::Wide(build(is_polled)?),
                false => KernelRing::Plain(build(is_polled)?),
            };
            // SAFETY: the ring is dropped after this guard, and a child leaks its parent's runtime.
            io::Result::Ok((unsafe { ClosedInChild::new(uring.as_raw_fd()) }, uring))
        })?;
        let files = getrlimit(Resource::Nofile).current.unwrap_or(FILES_MAX).min(FILES_MAX);
        let submitter = uring.submitter();
        let file_slots =
            submitter.register_files_sparse(files as u32).map_or(0, |()| files as usize);
        let window_slots =
            submitter.register_buffers_sparse(WINDOWS_MAX as u32).map_or(0, |()| WINDOWS_MAX);
        let windows = Mutex::default();
        Ok(Self { _closed_in_child, uring, file_slots, window_slots, windows, budget })
    }

    /// Puts `fd` in the table of files, where it stays until `file` is dropped.
    pub(super) fn register_file(self: &Arc<Self>, fd: RawFd, file: &FixedFile) -> io::Result<()> {
        self.uring.submitter().register_files_update(fd as u32, &[fd])?;
        let mut slots = file.slots.lock();
        slots.retain(|(ring, _)| ring.strong_count() > 0);
        slots.push((Arc::downgrade(self), fd as u32));
        Ok(())
    }

    /// Counts a use of `bytes` of a window of `region`. The window is registered once commands have
    /// pinned twice its size in it, so that memory which a ring seldom uses is never registered.
    pub(super) fn use_window(&self, region: Region, index: usize, bytes: usize) -> Window {
        let weight = bytes.max(COMMAND_WEIGHT_MIN);
        let threshold = 2 * region.length.clamp(2 * weight, WINDOW_BYTES);
        let Windows { by_key, slots } = &mut *self.windows.lock();
        let window = by_key.entry((region.id, index)).or_insert(Window::Counting(0));
        *window = match *window {
            Window::Counting(pinned) if pinned < threshold => Window::Counting(pinned + weight),
            Window::Counting(_) => self.register(region, index, slots),
            decided => decided,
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
        self.budget.release(length as u64);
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
                self.budget.release(slots.remove(slot.into()));
            }
        }
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // Closing the ring releases these only later, and not at all if a fork overlaps the close.
        let _ = self.uring.submitter().unregister_files();
        let _ = self.uring.submitter().unregister_buffers();
        self.budget.release(self.windows.get_mut().slots.drain().sum());
    }
}

/// One descriptor's registrations in rings. Drop it just before the descriptor closes, or the rings
/// would keep the file open.
pub(crate) struct FixedFile {
    /// Identifies the descriptor. Unlike the descriptor's number, it is never reused.
    pub(super) id: u64,
    slots: Mutex<Vec<(Weak<Ring>, u32)>>,
}

impl FixedFile {
    pub(crate) fn new() -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        Self { id: NEXT_ID.fetch_add(1, Relaxed), slots: Mutex::default() }
    }
}

impl Drop for FixedFile {
    fn drop(&mut self) {
        for (ring, slot) in self.slots.get_mut() {
            if let Some(ring) = ring.upgrade()
                && let Err(error) = ring.uring.submitter().register_files_update(*slot, &[-1])
            {
                tracing::warn!(
                    "a closed file stays open in a ring until the runtime ends: {error}"
                );
            }
        }
    }
}

/// How much memory the rings of one datapath may pin together.
pub(super) struct PinBudget {
    memlock_bytes: u64,
    bytes_max: u64,
    pinned_bytes: AtomicU64,
    stats: Arc<Stats>,
}

impl PinBudget {
    pub(super) fn new(stats: Arc<Stats>) -> Self {
        let memlock_bytes = getrlimit(Resource::Memlock).current.unwrap_or(u64::MAX);
        let exempt =
            capabilities(None).is_ok_and(|has| has.effective.contains(CapabilitySet::IPC_LOCK));
        // Use only half of the limit: rings count against it too, in all of this user's processes.
        let bytes_max = if exempt { u64::MAX } else { memlock_bytes / 2 };
        Self { memlock_bytes, bytes_max, pinned_bytes: AtomicU64::new(0), stats }
    }

    pub(super) fn pinned_bytes(&self) -> u64 {
        self.pinned_bytes.load(Relaxed)
    }

    fn take(&self, bytes: u64) -> bool {
        let fits = |pinned: u64| Some(pinned + bytes).filter(|&total| total <= self.bytes_max);
        let taken = self.pinned_bytes.fetch_update(Relaxed, Relaxed, fits);
        taken.inspect_err(|_| self.report_shortage()).is_ok()
    }

    fn release(&self, bytes: u64) {
        self.pinned_bytes.fetch_sub(bytes, Relaxed);
    }

    fn report_shortage(&self) {
        self.stats.fall_back(Fallback::Memlock, || {
            format!(
                "the memlock limit of {} is too low to register the buffers, so each command pins \
                 its own pages; raise it (`ulimit -l`)",
                ByteSize(self.memlock_bytes)
            )
        });
    }
}

/// An io_uring with entries of either size. NVMe commands need the wide ones.
pub(super) enum KernelRing {
    Plain(IoUring),
    Wide(IoUring<squeue::Entry128, cqueue::Entry32>),
}

pub(super) enum Entry {
    Plain(squeue::Entry),
    Wide(squeue::Entry128),
}

macro_rules! either {
    ($ring:expr, $uring:ident => $body:expr) => {
        match $ring {
            KernelRing::Plain($uring) => $body,
            KernelRing::Wide($uring) => $body,
        }
    };
}

impl KernelRing {
    fn as_raw_fd(&self) -> RawFd {
        either!(self, uring => uring.as_raw_fd())
    }

    pub(super) fn submitter(&self) -> Submitter<'_> {
        either!(self, uring => uring.submitter())
    }

    /// Whether the kernel must be entered to start or to finish anything.
    ///
    /// # Safety
    ///
    /// Only one thread at a time may call this type's unsafe methods.
    pub(super) unsafe fn has_work(&self) -> bool {
        either!(self, uring => {
            // SAFETY: the caller is the queue's only user.
            let queue = unsafe { uring.submission_shared() };
            !queue.is_empty() || queue.taskrun() || uring.params().is_setup_iopoll()
        })
    }

    /// # Safety
    ///
    /// As for [`has_work`](Self::has_work), and the entry's buffers must outlive its completion.
    pub(super) unsafe fn push(&self, entry: &Entry) {
        // SAFETY: these are the caller's promises.
        let pushed = unsafe {
            match (self, entry) {
                (Self::Plain(uring), Entry::Plain(entry)) => uring.submission_shared().push(entry),
                (Self::Wide(uring), Entry::Wide(entry)) => uring.submission_shared().push(entry),
                _ => unreachable!("a datapath uses passthrough for all of its files or for none"),
            }
        };
        pushed.expect("the ring has an entry for each command in flight");
    }

    /// Calls `each` with the user data and the result of every completion.
    ///
    /// # Safety
    ///
    /// As for [`has_work`](Self::has_work).
    pub(super) unsafe fn drain(&self, mut each: impl FnMut(u64, i32)) {
        either!(self, uring => {
            // SAFETY: the caller is the queue's only user.
            let completions = unsafe { uring.completion_shared() };
            completions.for_each(|entry| each(entry.user_data(), entry.result()));
        })
    }
}

fn build<S: squeue::EntryMarker, C: cqueue::EntryMarker>(
    is_polled: bool,
) -> io::Result<IoUring<S, C>> {
    let mut plain = IoUring::builder();
    plain.dontfork();
    if is_polled {
        plain.setup_iopoll();
    }
    // With these flags a completion interrupts no thread. Queues move between threads, which rules
    // out `SINGLE_ISSUER` and `DEFER_TASKRUN`.
    let mut cooperative = plain.clone();
    cooperative.setup_coop_taskrun().setup_taskrun_flag().setup_submit_all();
    let uring = match cooperative.build(QUEUE_DEPTH as u32) {
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {
            plain.build(QUEUE_DEPTH as u32)?
        }
        built => built?,
    };
    if !uring.params().is_feature_ext_arg() {
        return Err(io::Error::other("this kernel's rings cannot wait with a timeout"));
    }
    // A sandbox may allow making a ring and still deny using it.
    uring.submit()?;
    Ok(uring)
}
