//! A file's open descriptor, and the locks on its partly written blocks.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix_futex_sync::Mutex;
use tutti_sdk::{Code, Error};

use super::{File, Files};
use crate::cufile::{Library, Registered};
use crate::engine::Ring;
use crate::passthrough::Lease;
use crate::sys::PrivateFd;

pub(crate) enum Descriptor {
    Plain(PrivateFd),
    /// Of a claimed device, which also holds its locks.
    Claimed(PrivateFd),
    /// Of a file under passthrough.
    Leasable(Arc<Lease>),
}

impl From<OwnedFd> for Descriptor {
    fn from(fd: OwnedFd) -> Self {
        Self::Plain(PrivateFd::adopt(fd))
    }
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Plain(fd) | Self::Claimed(fd) => fd.as_fd(),
            Self::Leasable(lease) => lease.as_fd(),
        }
    }
}

/// An open descriptor. The cache closes it only when nothing else holds it.
pub(crate) struct Handle {
    /// Before the descriptor, so that it is dropped first.
    cufile: OnceLock<tutti_sdk::Result<Registered>>,
    fd: Descriptor,
    /// Never reused, unlike the descriptor's number.
    pub(crate) id: u64,
    /// A second descriptor, without O_DIRECT, which also holds the locks.
    side: OnceLock<PrivateFd>,
    /// The kernel cannot tell this runtime's threads apart, as they share `side`.
    locked: Mutex<Vec<Range<u64>>>,
    /// The rings that have the descriptor in their tables, which would keep the file open.
    rings: Mutex<Vec<Weak<Ring>>>,
    table: Arc<Files>,
    seat: usize,
}

impl Handle {
    pub(crate) fn new(fd: Descriptor, table: &Arc<Files>, owner: Weak<File>) -> Arc<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        Arc::new(Self {
            cufile: OnceLock::new(),
            fd,
            id: NEXT_ID.fetch_add(1, Relaxed),
            side: OnceLock::new(),
            locked: Mutex::default(),
            rings: Mutex::default(),
            table: table.clone(),
            seat: table.seat(owner),
        })
    }

    pub(crate) fn registered_in(&self, ring: &Arc<Ring>) {
        let mut rings = self.rings.lock();
        rings.retain(|ring| ring.strong_count() > 0);
        rings.push(Arc::downgrade(ring));
    }

    pub(crate) fn in_cufile(&self, library: &'static Library) -> tutti_sdk::Result<&Registered> {
        self.cufile.get_or_init(|| library.register(self.as_fd())).as_ref().map_err(Error::clone)
    }

    pub(super) fn lease(&self) -> Option<&Arc<Lease>> {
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

    /// The descriptor that holds the locks.
    fn locker(&self) -> io::Result<&PrivateFd> {
        match &self.fd {
            Descriptor::Plain(_) => self.side(),
            Descriptor::Claimed(fd) => Ok(fd),
            Descriptor::Leasable(lease) => Ok(&lease.fd),
        }
    }

    pub(super) fn side(&self) -> io::Result<&PrivateFd> {
        if let Some(side) = self.side.get() {
            return Ok(side);
        }
        let side = self.table.with_descriptor(|| PrivateFd::new(|| self.reopen(OFlags::RDWR)))?;
        Ok(self.side.get_or_init(|| {
            self.table.descriptors.fetch_add(1, Relaxed);
            side
        }))
    }

    /// Locks `bytes` against every other queue, runtime and process, unless one has them.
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

impl Drop for Handle {
    fn drop(&mut self) {
        for ring in self.rings.get_mut().iter().filter_map(Weak::upgrade) {
            ring.forget_file(self.fd.as_fd());
        }
        self.table.unseat(self.seat, 1 + usize::from(self.side.get().is_some()));
    }
}

/// The sole right, among all processes, to read and then rewrite some bytes of a file.
pub struct EdgeLock {
    handle: Arc<Handle>,
    bytes: Range<u64>,
}

impl EdgeLock {
    /// How long to sleep before trying a taken lock again.
    pub(crate) const RETRY: Duration = Duration::from_micros(50);
    /// Tutti holds a lock for one read and one write, so a longer wait is for something else.
    pub(crate) const PATIENCE: Duration = Duration::from_secs(30);

    pub(crate) fn timed_out(file: &File) -> Error {
        Code::Busy.error(format!(
            "cannot change {}: it has been locked for {:?}; find the holder with `lslocks`",
            file.place(),
            Self::PATIENCE
        ))
    }

    /// The file's descriptor that goes through the page cache.
    pub(crate) fn buffered(&self) -> BorrowedFd<'_> {
        self.handle.side.get().expect("the lock of an ordinary file is taken on it").as_fd()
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
