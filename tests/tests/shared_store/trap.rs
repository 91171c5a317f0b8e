//! Holds a process up at an exact point: where it touches some memory, or opens a file.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, OwnedFd};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use rustix::process::Signal;
use tutti::Memory;

use crate::sandbox;

/// Ends the wait of [`hang_at_first_touch`].
pub(crate) const RELEASE: Signal = Signal::USR1;

static START: AtomicUsize = AtomicUsize::new(0);
static BYTES: AtomicUsize = AtomicUsize::new(0);
static IS_TOUCHED: AtomicBool = AtomicBool::new(false);

/// Stops the process when it touches `memory`. When it continues, so does the access.
pub(crate) fn stop_at_first_touch(memory: &Memory) {
    extern "C" fn on_fault(_: i32) {
        // Any other thread faults again and again until the first has lifted the protection.
        if !IS_TOUCHED.swap(true, SeqCst) {
            // SAFETY: it is a plain system call.
            unsafe { libc::raise(libc::SIGSTOP) };
            lift_protection();
        }
    }
    protect(memory, on_fault);
}

/// Makes each thread that touches `memory` wait for [`RELEASE`]. The first prints an empty reply.
pub(crate) fn hang_at_first_touch(memory: &Memory) {
    static IS_RELEASED: AtomicBool = AtomicBool::new(false);
    extern "C" fn on_release(_: i32) {
        lift_protection();
        IS_RELEASED.store(true, SeqCst);
    }
    extern "C" fn on_fault(_: i32) {
        if !IS_TOUCHED.swap(true, SeqCst) {
            let _ = rustix::io::write(std::io::stdout(), b"null\n");
        }
        while !IS_RELEASED.load(SeqCst) {
            std::thread::sleep(Duration::from_millis(10));
        }
    }
    handle(RELEASE.as_raw(), on_release);
    protect(memory, on_fault);
}

fn handle(signal: i32, handler: extern "C" fn(i32)) {
    // SAFETY: this file's handlers use only atomics and system calls.
    unsafe { libc::signal(signal, handler as libc::sighandler_t) };
}

fn protect(memory: &Memory, on_fault: extern "C" fn(i32)) {
    START.store(memory.as_ptr() as usize, SeqCst);
    BYTES.store(memory.len(), SeqCst);
    handle(libc::SIGSEGV, on_fault);
    // SAFETY: the runtime has mapped these pages for this memory alone, and they are made usable again
    // before any access completes.
    assert_eq!(unsafe { libc::mprotect(memory.as_ptr().cast(), memory.len(), libc::PROT_NONE) }, 0);
}

fn lift_protection() {
    let (start, bytes) = (START.load(SeqCst), BYTES.load(SeqCst));
    // SAFETY: the put that faulted keeps the memory mapped.
    unsafe { libc::mprotect(start as *mut _, bytes, libc::PROT_READ | libc::PROT_WRITE) };
}

/// Has the kernel stop a process when one of `files` is opened, until the result is dropped.
pub(crate) fn stop_at_open(pid: u32, files: impl Iterator<Item = PathBuf>) -> OwnedFd {
    const F_SETSIG: i32 = 10;
    let events = inotify::init(CreateFlags::CLOEXEC)
        .unwrap_or_else(|error| sandbox::skip(format!("cannot watch files: {error}")));
    files.for_each(|file| _ = inotify::add_watch(&events, file, WatchFlags::OPEN).unwrap());
    let settings =
        [(libc::F_SETFL, libc::O_ASYNC), (libc::F_SETOWN, pid as i32), (F_SETSIG, libc::SIGSTOP)];
    for (command, value) in settings {
        // SAFETY: the descriptor is open, and none of these commands takes a pointer.
        assert_eq!(unsafe { libc::fcntl(events.as_raw_fd(), command, value) }, 0);
    }
    events
}
