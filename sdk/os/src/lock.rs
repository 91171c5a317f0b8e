//! Locks between processes, on ranges of a file's bytes.
//!
//! They are open file description (OFD) locks. Nothing else that the process opens or closes ends
//! them, two descriptors exclude each other even in one process, and they work between containers
//! that share a volume.
#![allow(unsafe_code)]

use std::io;
use std::ops::{Deref, Range};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use crate::fork::PrivateFd;

/// Every byte that a file can have.
pub const WHOLE_FILE: Range<u64> = 0..i64::MAX as u64;

/// How long to wait for a lock that is held for a few syncs. A slower holder has been stopped.
pub const LOCK_TIMEOUT: Duration = Duration::from_secs(30);

/// A file or directory that is open in order to be locked. Its locks end when this is dropped or
/// its process ends, and a forked child inherits none.
pub struct FileLock {
    fd: PrivateFd,
    identity: (u64, u64),
}

impl FileLock {
    /// Opens a file with `open`, which must make a new open file description each time it is called.
    /// No byte is locked yet.
    pub fn open<F: Into<OwnedFd>>(mut open: impl FnMut() -> io::Result<F>) -> io::Result<Self> {
        let fd = PrivateFd::new(|| open().map(Into::into))?;
        let stat = rustix::fs::fstat(&fd)?;
        Ok(Self { fd, identity: (stat.st_dev, stat.st_ino) })
    }

    /// The file's device and inode. Compare them with a path's to learn if the file was replaced.
    pub fn identity(&self) -> (u64, u64) {
        self.identity
    }
}

impl Deref for FileLock {
    type Target = PrivateFd;

    fn deref(&self) -> &PrivateFd {
        &self.fd
    }
}

impl Drop for FileLock {
    fn drop(&mut self) {
        // Closing is not enough while a child that is being spawned has a copy of the descriptor.
        if !self.fd.is_inherited() {
            let _ = self.fd.unlock(&WHOLE_FILE);
        }
    }
}

/// Calls `try_lock` until it returns true, and returns false if `deadline` comes first. The kernel's
/// own wait has no deadline, so this polls. The pauses grow with the wait and are random, so two
/// callers that backed off together do not come back together.
pub fn wait_for(
    deadline: Instant,
    mut try_lock: impl FnMut() -> io::Result<bool>,
) -> io::Result<bool> {
    const PAUSE_MIN: Duration = Duration::from_micros(50);
    const PAUSE_MAX: Duration = Duration::from_millis(40);
    let start = Instant::now();
    while !try_lock()? {
        if Instant::now() > deadline {
            return Ok(false);
        }
        let fraction = f64::from(getrandom::u32().unwrap_or(u32::MAX)) / f64::from(u32::MAX);
        std::thread::sleep(PAUSE_MIN + (start.elapsed() / 8).min(PAUSE_MAX).mul_f64(fraction));
    }
    Ok(true)
}

impl PrivateFd {
    /// Takes a write lock on `bytes` without waiting, and says whether it got it.
    pub fn try_lock(&self, bytes: &Range<u64>) -> io::Result<bool> {
        self.try_set(libc::F_WRLCK, bytes)
    }

    /// Takes a read lock on `bytes` without waiting, and says whether it got it.
    pub fn try_share(&self, bytes: &Range<u64>) -> io::Result<bool> {
        self.try_set(libc::F_RDLCK, bytes)
    }

    /// An exclusive lock for read-only descriptors, which cannot take a write lock: it takes a read
    /// lock, and gives that up if anyone else has one too.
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

    /// Whether another open file description has a write lock on `bytes`.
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

    /// Releases this descriptor's locks on `bytes`.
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
