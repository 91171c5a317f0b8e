//! The io_uring engine.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::time::Duration;

use io_uring::squeue::Flags;
use io_uring::types::{Fd, SubmitArgs, Timespec};
use io_uring::{opcode, squeue};
use tutti_sdk::{Direction, Region};

use super::kernel_ring::{Entry, KernelRing};
use super::ring::{PinBudget, Ring, USES_BEFORE_REGISTERING, WINDOW_BYTES, Window, WindowKey};
use super::threads::Call;
use super::{Address, Completion, Engine, Segment, Transfer};
use crate::file::Handle;
use crate::monitor::{Counter, Tally};
use crate::passthrough::{NvmeCommand, status_error};

/// An entry's user data is its tag. That of an NVMe command, whose result is a status and no length,
/// also has its bytes in the upper half, and this bit if its memory is registered.
const IN_WINDOW: u64 = 1 << 31;

/// io_uring hands every command for tmpfs to a kernel thread. A caller that would sleep meanwhile
/// makes up to this much of the copies itself, and so finds the bytes in its own core's cache.
const INLINE_BYTES_MAX: usize = 4 << 20;
/// Those copies would overrun a shorter timeout.
const INLINE_TIMEOUT_MIN: Duration = Duration::from_millis(10);

/// Only this type touches its ring's submission and completion queues.
pub(super) struct Uring {
    ring: Arc<Ring>,
    /// By descriptor number.
    files: Vec<FileSlot>,
    /// The last window whose state is final. Region ids are never reused, so it cannot go stale.
    last_window: Option<(WindowKey, Option<u16>)>,
    refuses_windows: bool,
    /// Commands for tmpfs, in both forms, until the next wait chooses one.
    held: Vec<(Entry, Call)>,
    held_bytes: usize,
}

#[derive(Clone, Copy, Default)]
struct FileSlot {
    handle_id: u64,
    uses: u8,
    registered: bool,
}

impl Uring {
    pub(super) fn new(budget: Arc<PinBudget>, for_passthrough: bool) -> io::Result<Self> {
        let ring = Arc::new(Ring::new(KernelRing::new(for_passthrough)?, budget));
        let (files, last_window, refuses_windows, held, held_bytes) = Default::default();
        Ok(Self { ring, files, last_window, refuses_windows, held, held_bytes })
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
        let slot = match self.ring.use_window(region, key.1, segment.length) {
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
                // SAFETY: only `self` uses the queues.
                let has_work = unsafe { self.ring.uring.has_work() };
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
        let Transfer { direction, handle, through, address, segments, region, .. } = transfer;
        let fd = Fd(through.unwrap_or(handle.as_fd()).as_raw_fd());
        let window = match (segments, region) {
            (&[segment], Some(region)) if region.may_pin && !self.refuses_windows => {
                self.use_memory(region, segment)
            }
            _ => None,
        };
        tally.add(Counter::RegisteredBufferCommands, window.is_some().into());
        let registered = through.is_none() && self.use_file(handle);
        let flags = if registered { Flags::FIXED_FILE } else { Flags::empty() };
        let entry = match address {
            Address::Offset(offset) => {
                let entry = file_entry(fd, direction, offset, segments, window);
                Entry::Plain(entry.flags(flags).user_data(tag as u64))
            }
            Address::Blocks(command) => {
                let bytes: usize = segments.iter().map(|segment| segment.length).sum();
                let marks = (bytes as u64) << 32 | if window.is_some() { IN_WINDOW } else { 0 };
                let entry = nvme_entry(fd, command, segments, window);
                Entry::Wide(entry.flags(flags).user_data(tag as u64 | marks))
            }
        };
        if transfer.is_in_memory {
            self.held_bytes += segments.iter().map(|segment| segment.length).sum::<usize>();
            return self.held.push((entry, Call::new(tag, &transfer)));
        }
        // SAFETY: only `self` uses the queues. The caller keeps all that the entry points to valid
        // until it completes.
        unsafe { self.ring.uring.push(&entry) };
    }

    fn wait(
        &mut self,
        mut timeout: Option<Duration>,
        ended: &mut Vec<Completion>,
    ) -> io::Result<()> {
        let is_inline = std::mem::take(&mut self.held_bytes) <= INLINE_BYTES_MAX
            && timeout.is_none_or(|timeout| timeout >= INLINE_TIMEOUT_MIN);
        for (entry, call) in self.held.drain(..) {
            if is_inline {
                ended.push(call.run());
                timeout = Some(Duration::ZERO);
            } else {
                // SAFETY: as in `start`, whose caller's promise lasts until the command is reported.
                unsafe { self.ring.uring.push(&entry) };
            }
        }
        if let Err(error) = self.enter(timeout) {
            match error.raw_os_error() {
                Some(libc::ETIME | libc::EINTR) => {}
                // The kernel is short of memory for now. The entries stay queued for the next call.
                Some(libc::EAGAIN | libc::EBUSY | libc::ENOMEM) => std::thread::yield_now(),
                _ => return Err(error),
            }
        }
        let report = |data: u64, result: i32| {
            let moved = match ((data >> 32) as usize, result) {
                // Linux 6.1 takes no large registered buffer for an NVMe command.
                (_, ..0) if result == -libc::EINVAL && data & IN_WINDOW != 0 => {
                    self.refuses_windows = true;
                    Err(io::ErrorKind::Interrupted.into())
                }
                (_, ..0) => Err(io::Error::from_raw_os_error(-result)),
                (0, moved) => Ok(moved as usize),
                (bytes, 0) => Ok(bytes),
                (_, status) => Err(status_error(status)),
            };
            ended.push(((data & (IN_WINDOW - 1)) as usize, moved));
        };
        // SAFETY: only `self` uses the queues.
        unsafe { self.ring.uring.drain(report) };
        Ok(())
    }
}

fn file_entry(
    fd: Fd,
    direction: Direction,
    offset: u64,
    segments: &[Segment],
    window: Option<u16>,
) -> squeue::Entry {
    let &[Segment { address, length }] = segments else {
        let (list, count) = (segments.as_ptr().cast(), segments.len() as u32);
        return match direction {
            Direction::Read => opcode::Readv::new(fd, list, count).offset(offset).build(),
            Direction::Write => opcode::Writev::new(fd, list, count).offset(offset).build(),
        };
    };
    let (at, length) = (address as *mut u8, length as u32);
    match (direction, window) {
        (Direction::Read, None) => opcode::Read::new(fd, at, length).offset(offset).build(),
        (Direction::Write, None) => opcode::Write::new(fd, at, length).offset(offset).build(),
        (Direction::Read, Some(slot)) => {
            opcode::ReadFixed::new(fd, at, length, slot).offset(offset).build()
        }
        (Direction::Write, Some(slot)) => {
            opcode::WriteFixed::new(fd, at, length, slot).offset(offset).build()
        }
    }
}

fn nvme_entry(
    fd: Fd,
    command: NvmeCommand,
    segments: &[Segment],
    window: Option<u16>,
) -> squeue::Entry128 {
    const NVME_URING_CMD_IO: u32 = libc::_IOWR::<[u8; 72]>(b'N' as u32, 0x80) as u32;
    const NVME_URING_CMD_IO_VEC: u32 = libc::_IOWR::<[u8; 72]>(b'N' as u32, 0x81) as u32;
    let (operation, address, length) = match *segments {
        [Segment { address, length }] => (NVME_URING_CMD_IO, address, length),
        _ => (NVME_URING_CMD_IO_VEC, segments.as_ptr() as usize, segments.len()),
    };
    let command = command.encode(address, length as u32);
    opcode::UringCmd80::new(fd, operation).buf_index(window).cmd(command).build()
}
