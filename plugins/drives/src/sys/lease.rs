//! File leases, whose signals go to one thread of ours and never reach the program's handlers.
#![allow(unsafe_code)]

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd};

use tutti_os::fork::PrivateFd;

use super::checked;

/// This signal is ignored by default, so a stray one is harmless. `SIGIO` would end the process.
const SIGNAL: libc::c_int = libc::SIGURG;
const F_SETSIG: libc::c_int = 10;
const F_SETOWN_EX: libc::c_int = 15;
const F_OWNER_TID: libc::c_int = 0;

/// Which opens by others must wait until the lease is released.
#[derive(Clone, Copy)]
#[repr(i32)]
pub(crate) enum LeaseKind {
    AgainstWriters = libc::F_RDLCK,
    AgainstAll = libc::F_WRLCK,
}

/// Fails with `WouldBlock` while anyone whom `kind` excludes has the file open.
pub(crate) fn take_lease(file: &PrivateFd, kind: LeaseKind, thread: libc::pid_t) -> io::Result<()> {
    let (fd, owner) = (file.as_fd().as_raw_fd(), [F_OWNER_TID, thread]);
    // Set the owner and the signal first, and every time. The end of a lease clears both, and a new
    // lease keeps an owner that is already set.
    // SAFETY: the first reads a `struct f_owner_ex`, which is two ints. The others take numbers.
    unsafe {
        checked(libc::fcntl(fd, F_SETOWN_EX, &owner))?;
        checked(libc::fcntl(fd, F_SETSIG, SIGNAL))?;
        checked(libc::fcntl(fd, libc::F_SETLEASE, kind as libc::c_int)).map(drop)
    }
}

/// Whether the lease is held and no opener is waiting for it.
pub(crate) fn has_lease(file: &PrivateFd, kind: LeaseKind) -> bool {
    // SAFETY: this command has no argument.
    unsafe { libc::fcntl(file.as_fd().as_raw_fd(), libc::F_GETLEASE) == kind as libc::c_int }
}

/// Ignores failure, which only means that the kernel has ended the lease already.
pub(crate) fn end_lease(file: &PrivateFd) {
    // SAFETY: this command takes a number.
    unsafe { libc::fcntl(file.as_fd().as_raw_fd(), libc::F_SETLEASE, libc::F_UNLCK) };
}

/// Starts a thread that calls `react` after each signal from a lease, and gives its id.
pub(crate) fn on_lease_signal(react: impl Fn() + Send + 'static) -> io::Result<libc::pid_t> {
    let (started, id) = crossbeam_channel::bounded(1);
    std::thread::Builder::new().name("tutti-leases".into()).spawn(move || {
        let (mut all, mut ours) = (MaybeUninit::uninit(), MaybeUninit::uninit());
        // SAFETY: each set is initialized by its first call, and only this thread's mask changes.
        let ours = unsafe {
            libc::sigfillset(all.as_mut_ptr());
            libc::pthread_sigmask(libc::SIG_BLOCK, all.as_ptr(), std::ptr::null_mut());
            libc::sigemptyset(ours.as_mut_ptr());
            libc::sigaddset(ours.as_mut_ptr(), SIGNAL);
            ours.assume_init()
        };
        let _ = started.send(rustix::thread::gettid().as_raw_pid());
        loop {
            // SAFETY: the set is initialized, and the second argument may be null.
            unsafe { libc::sigwaitinfo(&ours, std::ptr::null_mut()) };
            react();
        }
    })?;
    id.recv().map_err(io::Error::other)
}
