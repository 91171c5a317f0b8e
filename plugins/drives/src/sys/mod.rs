//! System calls that have no safe wrapper elsewhere.
#![allow(unsafe_code)]

mod ioctl;
mod lease;

use std::io;
use std::os::fd::{AsFd, AsRawFd};

pub(crate) use ioctl::{FileExtent, extents, namespace_id, run_nvme, xfs_geometry};
pub(crate) use lease::{LeaseKind, end_lease, has_lease, on_lease_signal, take_lease};
pub(crate) use tutti_os::fork::{ForkWatch, PrivateFd, without_forks};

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
