//! Keeps a daemon thread from aborting the process as the interpreter exits.
//!
//! Before Python 3.14, a thread that wants the GIL by then is ended with `pthread_exit`, which
//! aborts if it unwinds into Rust. PyO3 guards its own requests for the GIL, but not those of Python
//! code that we call, such as a generator or `logging`. So a cleanup handler stops the thread before
//! any frame is unwound, and it sleeps until the process ends, as in later Pythons.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

/// Room for the C library's `struct _pthread_cleanup_buffer`.
type CleanupBuffer = [usize; 4];

unsafe extern "C" {
    fn _pthread_cleanup_push(
        buffer: *mut CleanupBuffer,
        routine: extern "C" fn(*mut c_void),
        argument: *mut c_void,
    );
    fn _pthread_cleanup_pop(buffer: *mut CleanupBuffer, execute: c_int);
}

/// The thread's cleanup handler. glibc runs a handler once unwinding has passed the address of its
/// buffer. A buffer on the heap counts as passed from the start, so this one runs first.
struct Handler(*mut CleanupBuffer);

impl Handler {
    fn push() -> Self {
        let buffer = Box::into_raw(Box::default());
        // SAFETY: the buffer stays where it is until this thread pops it.
        unsafe { _pthread_cleanup_push(buffer, sleep_if_exiting, null_mut()) };
        Self(buffer)
    }
}

impl Drop for Handler {
    fn drop(&mut self) {
        // SAFETY: this thread pushed the buffer, and is ending, so no later handler is left. Once it
        // is popped, nothing else points to the box.
        unsafe {
            _pthread_cleanup_pop(self.0, 0);
            drop(Box::from_raw(self.0));
        }
    }
}

extern "C" fn sleep_if_exiting(_: *mut c_void) {
    // SAFETY: this call needs no GIL, and may be made at any time.
    while unsafe { pyo3::ffi::Py_IsInitialized() } == 0 {
        std::thread::park();
    }
}

/// Installs the handler for the rest of this thread's life. Call it before running Python code.
pub(crate) fn guard_against_exit() {
    thread_local! {
        static HANDLER: Handler = Handler::push();
    }
    let _ = HANDLER.try_with(|_| ());
}
