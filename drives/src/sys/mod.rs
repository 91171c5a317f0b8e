//! System calls that have no safe wrapper elsewhere.
#![allow(unsafe_code)]

mod fork;

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};

pub(crate) use fork::LockFd;

/// The inode's generation, which tells it from an earlier file with the same number, on
/// filesystems that have one.
pub(crate) fn generation(file: impl AsFd) -> Option<libc::c_long> {
    let mut generation: libc::c_long = 0;
    // SAFETY: this request writes at most one `long`, to a pointer that is valid for one.
    let status =
        unsafe { libc::ioctl(file.as_fd().as_raw_fd(), libc::FS_IOC_GETVERSION, &mut generation) };
    (status == 0).then_some(generation)
}

impl LockFd {
    /// Takes a write lock on `bytes` without waiting, and says whether it got it.
    pub(crate) fn try_lock(&self, bytes: &Range<u64>) -> io::Result<bool> {
        self.try_set(libc::F_WRLCK, bytes)
    }

    /// The same for a read lock.
    pub(crate) fn try_share(&self, bytes: &Range<u64>) -> io::Result<bool> {
        self.try_set(libc::F_RDLCK, bytes)
    }

    fn try_set(&self, kind: libc::c_int, bytes: &Range<u64>) -> io::Result<bool> {
        match self.set_lock(kind, bytes) {
            Err(error) if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) => {
                Ok(false)
            }
            result => result.map(|()| true),
        }
    }

    pub(crate) fn unlock(&self, bytes: &Range<u64>) -> io::Result<()> {
        self.set_lock(libc::F_UNLCK, bytes)
    }

    fn set_lock(&self, kind: i32, bytes: &Range<u64>) -> io::Result<()> {
        let lock = libc::flock {
            l_type: kind as libc::c_short,
            l_whence: libc::SEEK_SET as libc::c_short,
            l_start: bytes.start as i64,
            l_len: (bytes.end - bytes.start) as i64,
            l_pid: 0,
        };
        // SAFETY: this command only reads the `flock` that it is given.
        let status = unsafe { libc::fcntl(self.as_fd().as_raw_fd(), libc::F_OFD_SETLK, &lock) };
        if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }
}
