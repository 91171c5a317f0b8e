//! A file's open descriptor, and the locks on its partly written blocks.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use rustix::fs::{Mode, OFlags};
use rustix_futex_sync::Mutex;
use tutti_sdk::{Code, Error};

use super::{File, Files};
use crate::cufile::{Library, Registered};
use crate::engine::Ring;
use crate::sys::LockFd;

/// An open descriptor. The cache closes it only when nothing else holds it.
pub(crate) struct Handle {
    /// Before the descriptor, so that it is dropped first.
    cufile: OnceLock<tutti_sdk::Result<Registered>>,
    fd: OwnedFd,
    /// Never reused, unlike the descriptor's number.
    pub(crate) id: u64,
    /// A second descriptor, without O_DIRECT, which also holds the locks.
    side: OnceLock<LockFd>,
    /// The kernel cannot tell this runtime's threads apart, as they share `side`.
    locked: Mutex<Vec<Range<u64>>>,
    /// The rings that have the descriptor in their tables, which would keep the file open.
    rings: Mutex<Vec<Weak<Ring>>>,
    table: Arc<Files>,
    seat: usize,
}

impl Handle {
    pub(super) fn new(fd: OwnedFd, table: &Arc<Files>, owner: Weak<File>) -> Arc<Self> {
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

    pub(super) fn side(&self) -> io::Result<&LockFd> {
        if let Some(side) = self.side.get() {
            return Ok(side);
        }
        // This path still leads to the file after its name is gone.
        let path = format!("/proc/self/fd/{}", self.fd.as_raw_fd());
        let open = || Ok(rustix::fs::open(&path, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())?);
        let side = self.table.with_descriptor(|| LockFd::new(open));
        let side = side.map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => {
                io::Error::new(io::ErrorKind::Unsupported, "/proc is not mounted")
            }
            _ => error,
        })?;
        Ok(self.side.get_or_init(|| {
            self.table.descriptors.fetch_add(1, Relaxed);
            side
        }))
    }

    /// Locks `bytes` against every other queue, runtime and process, unless one has them.
    pub(crate) fn try_lock(self: &Arc<Self>, bytes: Range<u64>) -> io::Result<Option<EdgeLock>> {
        let side = self.side()?;
        let mut locked = self.locked.lock();
        let overlaps = |other: &Range<u64>| other.start < bytes.end && bytes.start < other.end;
        if locked.iter().any(overlaps) || !side.try_lock(&bytes)? {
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
        self.side().as_fd()
    }

    fn side(&self) -> &LockFd {
        self.handle.side.get().expect("the lock was taken on it")
    }
}

impl Drop for EdgeLock {
    fn drop(&mut self) {
        let mut locked = self.handle.locked.lock();
        if let Err(error) = self.side().unlock(&self.bytes) {
            tracing::error!("cannot unlock a block, so other processes may wait for it: {error}");
        }
        locked.retain(|other| *other != self.bytes);
    }
}
