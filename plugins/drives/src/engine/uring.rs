//! The io_uring engine, which also sends passthrough's NVMe commands.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use io_uring::squeue::Flags;
use io_uring::types::{Fd, SubmitArgs, Timespec};
use io_uring::{opcode, squeue};
use tutti_sdk::{Direction, Region};

use super::ring::{Entry, FixedFile, Ring, WINDOW_BYTES, Window, WindowKey};
use super::threads::BlockingCall;
use super::{Address, Completion, Engine, IoVec, Medium, Transfer};
use crate::stats::{Counter, LocalCounts};
use crate::sys::nvme::{NvmeCommand, status_error};

/// Registering a file costs more than it saves over a few commands, so wait for repeated use.
const USES_BEFORE_REGISTERING: u8 = 4;

/// A drive would sit idle while a long batch is prepared. So entries are submitted as soon as there are
/// as many as the kernel has already, and at least this many. A deep queue then costs no extra call.
const EARLY_SUBMIT_MIN: usize = 4;

/// An entry's user data is its tag. An NVMe command returns a status and no length, so its user
/// data also has its length in the upper 32 bits, and this bit if its memory is registered.
const IN_WINDOW: u64 = 1 << 31;

/// io_uring hands every tmpfs command to a kernel thread. A caller that is about to sleep instead
/// copies up to this many bytes itself, which also leaves them in its own core's cache.
const INLINE_BYTES_MAX: usize = 4 << 20;
/// Nor does it copy more than this for each microsecond of its timeout, which it could overrun.
const INLINE_BYTES_PER_MICROSECOND: u128 = 2048;

/// Only this type touches its ring's submission and completion queues.
pub(super) struct Uring {
    ring: Arc<Ring>,
    /// The state of each descriptor, indexed by its number.
    files: Vec<FileSlot>,
    /// Caches the last window that was registered or refused. Region ids are never reused.
    last_window: Option<(WindowKey, Option<u16>)>,
    refuses_windows: bool,
    /// tmpfs commands, each as an entry and as a blocking call. The next wait chooses which to use.
    deferred: Vec<(Entry, BlockingCall)>,
    deferred_bytes: usize,
    /// How many entries the kernel has yet to be told of, and how many it has yet to complete.
    unsubmitted: usize,
    submitted: usize,
}

#[derive(Clone, Copy, Default)]
struct FileSlot {
    file_id: u64,
    uses: u8,
    registered: bool,
}

impl Uring {
    pub(super) fn new(ring: Arc<Ring>) -> Self {
        let (files, last_window, refuses_windows, deferred, deferred_bytes) = Default::default();
        let (unsubmitted, submitted) = (0, 0);
        Self {
            ring,
            files,
            last_window,
            refuses_windows,
            deferred,
            deferred_bytes,
            unsubmitted,
            submitted,
        }
    }

    /// Whether every command that was started has been reported.
    pub(super) fn is_empty(&self) -> bool {
        self.unsubmitted + self.submitted + self.deferred.len() == 0
    }

    /// Counts a use of `fd`, and says whether it is in the ring's table.
    fn use_file(&mut self, fd: RawFd, file: &FixedFile) -> bool {
        let number = fd as usize;
        if number >= self.ring.file_slots {
            return false;
        }
        if number >= self.files.len() {
            self.files.resize(number + 1, FileSlot::default());
        }
        let slot = &mut self.files[number];
        if slot.file_id != file.id {
            *slot = FileSlot { file_id: file.id, ..FileSlot::default() };
        }
        if slot.uses == USES_BEFORE_REGISTERING {
            slot.registered = self.ring.register_file(fd, file).is_ok();
        }
        slot.uses = slot.uses.saturating_add(1);
        slot.registered
    }

    /// Counts a use of `segment`, and gives the slot of the registered window that holds it.
    fn use_memory(&mut self, region: Region, segment: IoVec) -> Option<u16> {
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
    unsafe fn start(&mut self, tag: usize, transfer: Transfer<'_>, counts: &mut LocalCounts) {
        let Transfer { direction, fd, fixed_file, address, segments, region, .. } = transfer;
        let fd = Fd(fd.as_raw_fd());
        let window = match (segments, region) {
            (&[segment], Some(region)) if region.may_pin && !self.refuses_windows => {
                self.use_memory(region, segment)
            }
            _ => None,
        };
        counts.add(Counter::RegisteredBufferCommands, window.is_some().into());
        let registered = fixed_file.is_some_and(|file| self.use_file(fd.0, file));
        let flags = if registered { Flags::FIXED_FILE } else { Flags::empty() };
        let entry = match address {
            Address::Offset(offset) => {
                let entry = file_entry(fd, direction, offset, segments, window);
                Entry::Plain(entry.flags(flags).user_data(tag as u64))
            }
            Address::Blocks(command) => {
                let marks =
                    (transfer.bytes() as u64) << 32 | if window.is_some() { IN_WINDOW } else { 0 };
                let entry = nvme_entry(fd, command, segments, window);
                Entry::Wide(entry.flags(flags).user_data(tag as u64 | marks))
            }
        };
        if transfer.medium == Medium::Memory {
            self.deferred_bytes += transfer.bytes();
            return self.deferred.push((entry, BlockingCall::new(tag, &transfer)));
        }
        // SAFETY: only `self` uses the queues. The caller keeps all that the entry points to valid
        // until it completes.
        unsafe { self.ring.uring.push(&entry) };
        self.unsubmitted += 1;
        if self.unsubmitted >= self.submitted.max(EARLY_SUBMIT_MIN) {
            // After an error the entries stay queued, and the next wait reports it if it lasts.
            let _ = self.ring.uring.submitter().submit();
            self.submitted += std::mem::take(&mut self.unsubmitted);
        }
    }

    fn wait(
        &mut self,
        mut timeout: Option<Duration>,
        done: &mut Vec<Completion>,
    ) -> io::Result<()> {
        let bytes = std::mem::take(&mut self.deferred_bytes);
        let has_time =
            |timeout: Duration| bytes as u128 <= timeout.as_micros() * INLINE_BYTES_PER_MICROSECOND;
        let is_inline = bytes <= INLINE_BYTES_MAX && timeout.is_none_or(has_time);
        for (entry, call) in self.deferred.drain(..) {
            if is_inline {
                done.push(call.run());
                timeout = Some(Duration::ZERO);
            } else {
                // SAFETY: as in `start`, whose caller's promise lasts until the command is reported.
                unsafe { self.ring.uring.push(&entry) };
                self.unsubmitted += 1;
            }
        }
        self.submitted += std::mem::take(&mut self.unsubmitted);
        if let Err(error) = self.enter(timeout) {
            match error.raw_os_error() {
                Some(libc::ETIME | libc::EINTR) => {}
                // The kernel is short of memory for now. The entries stay queued for the next call.
                Some(libc::EAGAIN | libc::EBUSY | libc::ENOMEM) => std::thread::yield_now(),
                _ => return Err(error),
            }
        }
        let report = |data: u64, result: i32| {
            self.submitted -= 1;
            let moved = match ((data >> 32) as usize, result) {
                // Linux 6.1 refuses large registered buffers for NVMe commands. Retry without them.
                (_, ..0) if result == -libc::EINVAL && data & IN_WINDOW != 0 => {
                    self.refuses_windows = true;
                    Err(io::ErrorKind::Interrupted.into())
                }
                (_, ..0) => Err(io::Error::from_raw_os_error(-result)),
                (0, moved) => Ok(moved as usize),
                (bytes, 0) => Ok(bytes),
                (_, status) => Err(status_error(status)),
            };
            done.push(((data & (IN_WINDOW - 1)) as usize, moved));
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
    segments: &[IoVec],
    window: Option<u16>,
) -> squeue::Entry {
    let &[IoVec { address, length }] = segments else {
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
    segments: &[IoVec],
    window: Option<u16>,
) -> squeue::Entry128 {
    const NVME_URING_CMD_IO: u32 = libc::_IOWR::<[u8; 72]>(b'N' as u32, 0x80) as u32;
    const NVME_URING_CMD_IO_VEC: u32 = libc::_IOWR::<[u8; 72]>(b'N' as u32, 0x81) as u32;
    let (operation, address, length) = match *segments {
        [IoVec { address, length }] => (NVME_URING_CMD_IO, address, length),
        _ => (NVME_URING_CMD_IO_VEC, segments.as_ptr() as usize, segments.len()),
    };
    let command = command.encode(address, length as u32);
    opcode::UringCmd80::new(fd, operation).buf_index(window).cmd(command).build()
}
