//! Engines hand reads and writes to the kernel. They know descriptors and memory, but not files.
//!
//! Read [`Engine`] first, and then `uring.rs`, which is the usual one. `factory.rs` chooses.
#![allow(unsafe_code)]

pub(crate) mod factory;
mod polling;
mod reread;
pub(crate) mod ring;
mod threads;
mod uring;

use std::io;
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::time::Duration;

use ring::FixedFile;
use tutti_os::sysfs;
use tutti_sdk::{Direction, Region};

use crate::stats::LocalCounts;
use crate::sys::nvme::NvmeCommand;

/// A contiguous range of memory, with the layout of an `iovec`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct IoVec {
    pub(crate) address: usize,
    pub(crate) length: usize,
}

const _: () = assert!(size_of::<IoVec>() == size_of::<libc::iovec>());

/// Where a transfer starts.
#[derive(Clone, Copy)]
pub(crate) enum Address {
    /// At a byte offset in a file.
    Offset(u64),
    /// At blocks of the NVMe namespace whose generic device is `fd`. Only for passthrough's rings.
    Blocks(NvmeCommand),
}

/// One read or write of a contiguous range of a file.
pub(crate) struct Transfer<'a> {
    pub(crate) direction: Direction,
    pub(crate) fd: BorrowedFd<'a>,
    /// `Some` if io_uring may register `fd`.
    pub(crate) fixed_file: Option<&'a FixedFile>,
    pub(crate) address: Address,
    pub(crate) segments: &'a [IoVec],
    /// The caller's registered region, if all the memory lies in one.
    pub(crate) region: Option<Region>,
    pub(crate) medium: Medium,
}

impl Transfer<'_> {
    fn bytes(&self) -> usize {
        self.segments.iter().map(|segment| segment.length).sum()
    }
}

/// What holds a file's bytes, as far as that decides how a command runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Medium {
    Drive,
    /// A drive that is reached with no filesystem, and whose driver has poll queues.
    PolledDrive,
    /// tmpfs, where a transfer is a copy and waits for no drive.
    Memory,
}

impl Medium {
    /// That of the block device with this sysfs directory.
    pub(crate) fn of_device(device: &Path) -> Self {
        if sysfs::has_poll_queues(sysfs::disk_of(device)) { Self::PolledDrive } else { Self::Drive }
    }
}

/// A command's tag, and how many bytes it transferred.
pub(crate) type Completion = (usize, io::Result<usize>);

/// Runs one queue's commands asynchronously.
pub(crate) trait Engine: Send {
    /// Adds a command, which starts no later than the next [`wait`](Self::wait).
    ///
    /// # Safety
    ///
    /// The descriptor, the segments and their memory must stay valid until `wait` reports `tag`.
    /// Tags are below `QUEUE_DEPTH`, and no two unreported commands share one.
    unsafe fn start(&mut self, tag: usize, transfer: Transfer<'_>, counts: &mut LocalCounts);

    /// Appends the commands that have ended to `done`. Waits at most `timeout` for the first.
    fn wait(&mut self, timeout: Option<Duration>, done: &mut Vec<Completion>) -> io::Result<()>;
}
