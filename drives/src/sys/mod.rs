//! System calls that have no safe wrapper elsewhere.
#![allow(unsafe_code)]

mod fork;
mod ioctl;
mod lease;

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};

pub(crate) use fork::{ForkWatch, PrivateFd, without_forks};
pub(crate) use ioctl::{FileExtent, extents, namespace_id, run_nvme, xfs_geometry};
pub(crate) use lease::{LeaseKind, end_lease, has_lease, on_lease_signal, take_lease};

fn checked(result: libc::c_int) -> io::Result<libc::c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// The inode's generation, which tells it from an earlier file with the same number, on
/// filesystems that have one.
pub(crate) fn generation(file: impl AsFd) -> Option<libc::c_long> {
    let mut generation: libc::c_long = 0;
    // SAFETY: this request writes at most one `long`, to a pointer that is valid for one.
    let status =
        unsafe { libc::ioctl(file.as_fd().as_raw_fd(), libc::FS_IOC_GETVERSION, &mut generation) };
    (status == 0).then_some(generation)
}

/// Writes the file's cached changes, and gives any error in that. It flushes no drive.
pub(crate) fn write_back(file: impl AsFd) -> io::Result<()> {
    let wait = libc::SYNC_FILE_RANGE_WAIT_BEFORE | libc::SYNC_FILE_RANGE_WAIT_AFTER;
    let how = wait | libc::SYNC_FILE_RANGE_WRITE;
    // SAFETY: the call takes only numbers.
    match checked(unsafe { libc::sync_file_range(file.as_fd().as_raw_fd(), 0, 0, how) }) {
        // A sandbox has refused the call itself.
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOSYS | libc::EPERM)) => Ok(()),
        result => result.map(drop),
    }
}

impl PrivateFd {
    /// Takes a write lock on `bytes` without waiting, and says whether it got it.
    pub(crate) fn try_lock(&self, bytes: &Range<u64>) -> io::Result<bool> {
        self.try_set(libc::F_WRLCK, bytes)
    }

    /// The same for a read lock.
    pub(crate) fn try_share(&self, bytes: &Range<u64>) -> io::Result<bool> {
        self.try_set(libc::F_RDLCK, bytes)
    }

    /// What `try_lock` gives, among read-only descriptors: each shares, and backs off unless alone.
    pub(crate) fn try_share_alone(&self, bytes: &Range<u64>) -> io::Result<bool> {
        if !self.try_share(bytes)? {
            return Ok(false);
        }
        let rival = self.lock_call(libc::F_OFD_GETLK, libc::F_WRLCK, bytes);
        match rival.map(|kind| kind == libc::F_UNLCK) {
            Ok(true) => Ok(true),
            other => self.unlock(bytes).and(other),
        }
    }

    fn try_set(&self, kind: libc::c_int, bytes: &Range<u64>) -> io::Result<bool> {
        match self.lock_call(libc::F_OFD_SETLK, kind, bytes) {
            Err(error) if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) => {
                Ok(false)
            }
            result => result.map(|_| true),
        }
    }

    pub(crate) fn unlock(&self, bytes: &Range<u64>) -> io::Result<()> {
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
        checked(unsafe { libc::fcntl(self.as_fd().as_raw_fd(), command, &raw mut lock) })?;
        Ok(lock.l_type.into())
    }
}
