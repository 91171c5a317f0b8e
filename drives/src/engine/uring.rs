//! The io_uring engine.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::time::Duration;

use io_uring::squeue::Flags;
use io_uring::types::{Fd, SubmitArgs, Timespec};
use io_uring::{IoUring, opcode};
use tutti_sdk::{Direction, Region};

use super::ring::{PinBudget, Ring, USES_BEFORE_REGISTERING, WINDOW_BYTES, Window, WindowKey};
use super::{Completion, DEPTH, Engine, Segment, Transfer};
use crate::file::Handle;
use crate::monitor::{Counter, Tally};

/// Only this type touches its ring's submission and completion queues.
pub(super) struct Uring {
    ring: Arc<Ring>,
    /// By descriptor number.
    files: Vec<FileSlot>,
    /// The last window whose state is final. Region ids are never reused, so it cannot go stale.
    last_window: Option<(WindowKey, Option<u16>)>,
}

#[derive(Clone, Copy, Default)]
struct FileSlot {
    handle_id: u64,
    uses: u8,
    registered: bool,
}

impl Uring {
    pub(super) fn new(budget: Arc<PinBudget>) -> io::Result<Self> {
        let mut plain = IoUring::builder();
        plain.dontfork();
        // Completions then interrupt no thread. Queues move between threads, which rules out
        // `SINGLE_ISSUER` and `DEFER_TASKRUN`.
        let mut cooperative = plain.clone();
        cooperative.setup_coop_taskrun().setup_taskrun_flag().setup_submit_all();
        let uring = match cooperative.build(DEPTH as u32) {
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {
                plain.build(DEPTH as u32)?
            }
            built => built?,
        };
        if !uring.params().is_feature_ext_arg() {
            return Err(io::Error::other("this kernel's rings cannot wait with a timeout"));
        }
        // A sandbox may allow making a ring and still deny using it.
        uring.submit()?;
        Ok(Self { ring: Arc::new(Ring::new(uring, budget)), files: Vec::new(), last_window: None })
    }

    pub(super) fn ring(&self) -> &Arc<Ring> {
        &self.ring
    }

    /// Counts a use of `handle`, and says whether it is in the ring's table.
    fn use_file(&mut self, handle: &Handle) -> bool {
        let number = handle.as_fd().as_raw_fd() as usize;
        if number >= self.ring.file_slots {
            return false;
        }
        if number >= self.files.len() {
            self.files.resize(number + 1, FileSlot::default());
        }
        let slot = &mut self.files[number];
        if slot.handle_id != handle.id {
            *slot = FileSlot { handle_id: handle.id, ..FileSlot::default() };
        }
        if slot.uses == USES_BEFORE_REGISTERING && self.ring.register_file(handle.as_fd()).is_ok() {
            handle.registered_in(&self.ring);
            slot.registered = true;
        }
        slot.uses = slot.uses.saturating_add(1);
        slot.registered
    }

    /// Counts a use of `segment`, and gives the slot of the registered window that holds it.
    fn use_memory(&mut self, region: Region, segment: Segment) -> Option<u16> {
        let key = (region.id, (segment.address - region.address) / WINDOW_BYTES);
        if let Some((last, slot)) = self.last_window
            && last == key
        {
            return slot;
        }
        let slot = match self.ring.use_window(region, key.1) {
            Window::Counting(_) => return None,
            Window::Registered(slot) => Some(slot),
            Window::Refused => None,
        };
        self.last_window = Some((key, slot));
        slot
    }

    fn enter(&self, timeout: Option<Duration>) -> io::Result<usize> {
        let submitter = self.ring.uring.submitter();
        match timeout {
            None => submitter.submit_and_wait(1),
            Some(Duration::ZERO) => {
                // SAFETY: only `self` uses the submission queue, and it holds no other view of it.
                let queue = unsafe { self.ring.uring.submission_shared() };
                let has_work = !queue.is_empty() || queue.taskrun();
                drop(queue);
                if has_work { submitter.submit() } else { Ok(0) }
            }
            Some(timeout) => {
                let timeout = Timespec::from(timeout);
                submitter.submit_with_args(1, &SubmitArgs::new().timespec(&timeout))
            }
        }
    }
}

impl Engine for Uring {
    unsafe fn start(&mut self, tag: usize, transfer: Transfer<'_>, tally: &mut Tally) {
        let Transfer { direction, handle, through, offset, segments, region } = transfer;
        let fd = Fd(through.unwrap_or(handle.as_fd()).as_raw_fd());
        let entry = if let [segment] = *segments {
            let (at, length) = (segment.address as *mut u8, segment.length as u32);
            let window = region.and_then(|region| self.use_memory(region, segment));
            tally.add(Counter::RegisteredBufferCommands, window.is_some().into());
            match (direction, window) {
                (Direction::Read, None) => opcode::Read::new(fd, at, length).offset(offset).build(),
                (Direction::Write, None) => {
                    opcode::Write::new(fd, at, length).offset(offset).build()
                }
                (Direction::Read, Some(slot)) => {
                    opcode::ReadFixed::new(fd, at, length, slot).offset(offset).build()
                }
                (Direction::Write, Some(slot)) => {
                    opcode::WriteFixed::new(fd, at, length, slot).offset(offset).build()
                }
            }
        } else {
            let (list, count) = (segments.as_ptr().cast(), segments.len() as u32);
            match direction {
                Direction::Read => opcode::Readv::new(fd, list, count).offset(offset).build(),
                Direction::Write => opcode::Writev::new(fd, list, count).offset(offset).build(),
            }
        };
        let registered = through.is_none() && self.use_file(handle);
        let flags = if registered { Flags::FIXED_FILE } else { Flags::empty() };
        let entry = entry.flags(flags).user_data(tag as u64);
        // SAFETY: only `self` uses the submission queue. The caller keeps all that the entry points
        // to valid until it completes.
        let pushed = unsafe { self.ring.uring.submission_shared().push(&entry) };
        pushed.expect("the ring has an entry for each command in flight");
    }

    fn wait(&mut self, timeout: Option<Duration>, ended: &mut Vec<Completion>) -> io::Result<()> {
        if let Err(error) = self.enter(timeout) {
            match error.raw_os_error() {
                Some(libc::ETIME | libc::EINTR) => {}
                // The kernel is short of memory for now. The entries stay queued for the next call.
                Some(libc::EAGAIN | libc::EBUSY | libc::ENOMEM) => std::thread::yield_now(),
                _ => return Err(error),
            }
        }
        // SAFETY: only `self` uses the completion queue, and it holds no other view of it.
        let completions = unsafe { self.ring.uring.completion_shared() };
        ended.extend(completions.map(|entry| {
            let moved = usize::try_from(entry.result());
            (
                entry.user_data() as usize,
                moved.map_err(|_| io::Error::from_raw_os_error(-entry.result())),
            )
        }));
        Ok(())
    }
}
