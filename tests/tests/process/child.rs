//! Forked children.
#![allow(unsafe_code)]

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};

use rustix::process::{Pid, WaitOptions, waitpid};
use tutti_tests::scripted::TIMEOUT;

#[must_use]
pub(crate) struct Child(Pid);

/// Forks. The child passes its copy of `state` to `body` and exits; the parent gets its own back.
pub(crate) fn fork<T>(state: T, body: impl FnOnce(T)) -> (Child, T) {
    // SAFETY: glibc keeps its allocator and its loader usable in a child, and the child leaves by
    // `_exit`. That the runtime's handles are harmless there is what these tests check.
    let pid = unsafe { libc::fork() };
    assert!(pid >= 0, "cannot fork: {}", std::io::Error::last_os_error());
    if let Some(pid) = Pid::from_raw(pid) {
        return (Child(pid), state);
    }
    // SAFETY: this only sets a timer, whose signal ends a child that hangs.
    unsafe { libc::alarm(TIMEOUT.as_secs() as u32) };
    let failed = catch_unwind(AssertUnwindSafe(|| body(state))).is_err();
    // SAFETY: it ends the process without running the parent's destructors.
    unsafe { libc::_exit(failed.into()) }
}

impl Child {
    #[track_caller]
    pub(crate) fn assert_succeeds(self) {
        let (_, status) = waitpid(Some(self.0), WaitOptions::empty()).unwrap().unwrap();
        let signal = status.terminating_signal();
        assert_eq!((status.exit_status(), signal), (Some(0), None), "the child's exit and signal");
    }
}

/// One end of a barrier between two processes.
pub(crate) struct ProcessBarrier(UnixStream);

impl ProcessBarrier {
    pub(crate) fn pair() -> [Self; 2] {
        <[_; 2]>::from(UnixStream::pair().unwrap()).map(|end| {
            end.set_read_timeout(Some(TIMEOUT)).unwrap();
            Self(end)
        })
    }

    pub(crate) fn wait(&self) {
        (&self.0).write_all(&[0]).unwrap();
        (&self.0).read_exact(&mut [0]).expect("the other process arrives");
    }
}
