//! Descriptors that a forked child does not inherit, and locks on their bytes.
//!
//! A lock on an open file description lasts as long as any copy of its descriptor. If a child kept
//! a copy, a parent that died with the lock would block everyone else until the child ended too.
//! Likewise a removed file would keep its space.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use slab::Slab;

struct Registry {
    open: Slab<RawFd>,
    /// How many forks this process and its ancestors have begun.
    forks: u64,
    /// How many forks lie between the first process and this one.
    depth: u64,
}

// The standard mutex is a bare futex, so a child can unlock it without its parent's threads.
static REGISTRY: Mutex<Registry> = Mutex::new(Registry { open: Slab::new(), forks: 0, depth: 0 });

thread_local! {
    static HELD_ACROSS_FORK: Cell<Option<MutexGuard<'static, Registry>>> = const { Cell::new(None) };
}

fn registry() -> MutexGuard<'static, Registry> {
    REGISTRY.lock().unwrap_or_else(PoisonError::into_inner)
}

fn watch_forks() {
    static WATCH: Once = Once::new();
    WATCH.call_once(|| {
        // SAFETY: the child's handler only closes descriptors and unlocks a futex, and a plugin is
        // never unloaded.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
    });
}

extern "C" fn before_fork() {
    let mut registry = registry();
    registry.forks += 1;
    let _ = HELD_ACROSS_FORK.try_with(|held| held.set(Some(registry)));
}

extern "C" fn in_parent() {
    let _ = HELD_ACROSS_FORK.try_with(Cell::take);
}

extern "C" fn in_child() {
    let Ok(Some(mut registry)) = HELD_ACROSS_FORK.try_with(Cell::take) else { return };
    registry.depth += 1;
    for fd in registry.open.drain() {
        // SAFETY: its `PrivateFd` belongs to the parent, so the child never uses it, and the new
        // `depth` keeps it from closing the descriptor again.
        unsafe { libc::close(fd) };
    }
}

/// A descriptor that is closed in a forked child.
pub struct PrivateFd {
    /// `None` only while being dropped.
    fd: Option<OwnedFd>,
    key: usize,
    depth: u64,
}

impl PrivateFd {
    /// `open` must make a new open file description each time.
    pub fn new(mut open: impl FnMut() -> io::Result<OwnedFd>) -> io::Result<Self> {
        watch_forks();
        loop {
            let forks = registry().forks;
            let fd = Self::adopt(open()?);
            // Otherwise a child may have a copy that it was not told to close.
            if registry().forks == forks {
                return Ok(fd);
            }
        }
    }

    /// A child that was forked since the open keeps its copy, so take no lock on this one.
    pub fn adopt(fd: OwnedFd) -> Self {
        watch_forks();
        let mut registry = registry();
        Self { key: registry.open.insert(fd.as_raw_fd()), fd: Some(fd), depth: registry.depth }
    }
}

impl PrivateFd {
    /// Takes a write lock on `bytes` without waiting, and says whether it got it.
    pub fn try_lock(&self, bytes: &Range<u64>) -> io::Result<bool> {
        self.try_set(libc::F_WRLCK, bytes)
    }

    /// The same for a read lock.
    pub fn try_share(&self, bytes: &Range<u64>) -> io::Result<bool> {
        self.try_set(libc::F_RDLCK, bytes)
    }

    /// What `try_lock` gives, among read-only descriptors: each shares, and backs off unless alone.
    pub fn try_share_alone(&self, bytes: &Range<u64>) -> io::Result<bool> {
        if !self.try_share(bytes)? {
            return Ok(false);
        }
        match self.is_held_by_another(bytes).map(|is_held| !is_held) {
            Ok(true) => Ok(true),
            other => self.unlock(bytes).and(other),
        }
    }

    /// Whether another open file description has any lock on `bytes`.
    pub fn is_held_by_another(&self, bytes: &Range<u64>) -> io::Result<bool> {
        Ok(self.lock_call(libc::F_OFD_GETLK, libc::F_WRLCK, bytes)? != libc::F_UNLCK)
    }

    /// Whether another has a write lock on them.
    pub fn is_locked_by_another(&self, bytes: &Range<u64>) -> io::Result<bool> {
        Ok(self.lock_call(libc::F_OFD_GETLK, libc::F_RDLCK, bytes)? != libc::F_UNLCK)
    }

    fn try_set(&self, kind: libc::c_int, bytes: &Range<u64>) -> io::Result<bool> {
        match self.lock_call(libc::F_OFD_SETLK, kind, bytes) {
            Err(error) if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) => {
                Ok(false)
            }
            result => result.map(|_| true),
        }
    }

    /// Ends its locks on `bytes`.
    pub fn unlock(&self, bytes: &Range<u64>) -> io::Result<()> {
        self.lock_call(libc::F_OFD_SETLK, libc::F_UNLCK, bytes).map(drop)
    }

    /// Sets or tests a lock, and gives its kind as the call left it.
    fn lock_call(&self, command: i32, kind: i32, bytes: &Range<u64>) -> io::Result<i32> {
        let mut lock = libc::flock {
            l_type: kind as libc::c_short,
            l_whence: libc::SEEK_SET as libc::c_short,
            l_start: bytes.start as i64,
            l_len: (bytes.end - bytes.start) as i64,
            l_pid: 0,
        };
        // SAFETY: both commands use only the `flock` that they are given.
        match unsafe { libc::fcntl(self.as_fd().as_raw_fd(), command, &raw mut lock) } {
            ..0 => Err(io::Error::last_os_error()),
            _ => Ok(lock.l_type.into()),
        }
    }
}

impl AsFd for PrivateFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_ref().expect("only `drop` takes the descriptor").as_fd()
    }
}

impl Drop for PrivateFd {
    fn drop(&mut self) {
        let mut registry = registry();
        if registry.depth == self.depth {
            registry.open.remove(self.key);
            self.fd = None;
        } else {
            std::mem::forget(self.fd.take());
        }
    }
}
