//! Locks on a range of bytes, which belong to an open file description.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};

use super::PrivateFd;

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
