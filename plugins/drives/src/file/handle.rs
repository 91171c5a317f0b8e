//! A file's open descriptor, and the locks on its partly written blocks.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, OnceLock};

use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix_futex_sync::Mutex;
use tutti_os::fork::PrivateFd;
use tutti_sdk::Error;

use crate::descriptor_cache::CacheSlot;
use crate::engine::ring::FixedFile;
use crate::passthrough::lease::FileLease;
use crate::sys::cufile::{Library, Registered};

pub(super) enum Descriptor {
    Plain(PrivateFd),
    /// The exclusive descriptor of a block device. Edge locks are taken on it too.
    Claimed(PrivateFd),
    /// The read-only descriptor of a file under passthrough.
    Leasable(Arc<FileLease>),
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Plain(fd) | Self::Claimed(fd) => fd.as_fd(),
            Self::Leasable(lease) => lease.fd.as_fd(),
        }
    }
}

/// An open descriptor. The cache closes it only when nothing else holds it.
pub(crate) struct Handle {
    // Fields drop in order, and the first three must go before `fd` closes.
    pub(crate) fixed_file: FixedFile,
    slot: CacheSlot,
    cufile: OnceLock<tutti_sdk::Result<Registered>>,
    fd: Descriptor,
    /// A second descriptor, without O_DIRECT, which also holds the locks.
    buffered: OnceLock<PrivateFd>,
    /// The ranges that this runtime's threads have locked. They lock through one descriptor, so the
    /// kernel does not keep them apart.
    locked: Mutex<Vec<Range<u64>>>,
}

impl Handle {
    pub(super) fn new(fd: Descriptor, slot: CacheSlot) -> Arc<Self> {
        let (cufile, buffered, locked) = Default::default();
        Arc::new(Self { fixed_file: FixedFile::new(), slot, cufile, fd, buffered, locked })
    }

    pub(crate) fn cufile_handle(
        &self,
        library: &'static Library,
    ) -> tutti_sdk::Result<&Registered> {
        self.cufile.get_or_init(|| library.register(self.as_fd())).as_ref().map_err(Error::clone)
    }

    pub(super) fn lease(&self) -> Option<&Arc<FileLease>> {
        if let Descriptor::Leasable(lease) = &self.fd { Some(lease) } else { None }
    }

    /// Opens the file again, even after its name is gone.
    pub(super) fn reopen(&self, access: OFlags) -> io::Result<OwnedFd> {
        let path = format!("/proc/self/fd/{}", self.as_fd().as_raw_fd());
        let open = || rustix::fs::open(&path, access | OFlags::CLOEXEC, Mode::empty());
        retry_on_intr(open).map_err(|error| match error {
            Errno::NOENT => io::Error::new(io::ErrorKind::Unsupported, "/proc is not mounted"),
            error => error.into(),
        })
    }

    /// The descriptor on which edge locks are taken.
    fn locker(&self) -> io::Result<&PrivateFd> {
        match &self.fd {
            Descriptor::Plain(_) => self.buffered(),
            Descriptor::Claimed(fd) => Ok(fd),
            Descriptor::Leasable(lease) => Ok(&lease.fd),
        }
    }

    pub(super) fn buffered(&self) -> io::Result<&PrivateFd> {
        if let Some(buffered) = self.buffered.get() {
            return Ok(buffered);
        }
        let buffered =
            self.slot.cache.with_fd_retry(|| PrivateFd::new(|| self.reopen(OFlags::RDWR)))?;
        Ok(self.buffered.get_or_init(|| {
            self.slot.count_another_descriptor();
            buffered
        }))
    }

    /// Locks `bytes` against every other queue, runtime and process. `None` if they are taken.
    pub(crate) fn try_lock(self: &Arc<Self>, bytes: Range<u64>) -> io::Result<Option<EdgeLock>> {
        let locker = self.locker()?;
        let take =
            if self.lease().is_some() { PrivateFd::try_share_alone } else { PrivateFd::try_lock };
        let mut locked = self.locked.lock();
        let overlaps = |other: &Range<u64>| other.start < bytes.end && bytes.start < other.end;
        if locked.iter().any(overlaps) || !take(locker, &bytes)? {
            return Ok(None);
        }
        locked.push(bytes.clone());
        Ok(Some(EdgeLock { handle: self.clone(), bytes }))
    }
}

impl AsFd for Handle {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// An exclusive lock, among all processes, for a read-modify-write of some bytes of a file.
pub struct EdgeLock {
    handle: Arc<Handle>,
    bytes: Range<u64>,
}

impl EdgeLock {
    /// The file's descriptor that goes through the page cache.
    pub(crate) fn buffered(&self) -> BorrowedFd<'_> {
        self.handle.buffered.get().expect("the lock of an ordinary file is taken on it").as_fd()
    }
}

impl Drop for EdgeLock {
    fn drop(&mut self) {
        let mut locked = self.handle.locked.lock();
        if let Err(error) = self.handle.locker().and_then(|fd| fd.unlock(&self.bytes)) {
            tracing::error!("cannot unlock a block, so other processes may wait for it: {error}");
        }
        locked.retain(|other| *other != self.bytes);
    }
}
