//! Kills a child process just before its n-th system call that changes a file.
#![allow(unsafe_code)]

use std::io;
use std::process::Command;

use seccompiler::SeccompAction;

use crate::sandbox::{SKIPPED, deny, intercept};

const CHANGES: &[i64] = &[
    libc::SYS_pwrite64,
    libc::SYS_fallocate,
    libc::SYS_ftruncate,
    libc::SYS_fsetxattr,
    libc::SYS_unlinkat,
    libc::SYS_renameat,
    libc::SYS_renameat2,
];

/// Called in the child. Each later system call that changes a file is a step that the parent counts.
pub(crate) fn begin_steps() {
    // SAFETY: these calls take no pointers.
    unsafe {
        if libc::ptrace(libc::PTRACE_TRACEME, 0, 0, 0) != 0 {
            std::process::exit(SKIPPED);
        }
        libc::raise(libc::SIGSTOP);
    }
    // A filter cannot see the flags of `openat2`, so force the fallback to `openat`.
    deny(libc::SYS_openat2, &[], libc::ENOSYS);
    intercept(libc::SYS_openat, &[(2, libc::O_EXCL, libc::O_EXCL)], SeccompAction::Trace(0));
    CHANGES.iter().for_each(|&call| intercept(call, &[], SeccompAction::Trace(0)));
}

/// Runs `command` for up to `steps` steps. Returns its exit status, or `None` if it had to be killed.
pub(crate) fn run(command: &mut Command, mut steps: usize) -> Option<i32> {
    #[allow(clippy::zombie_processes, reason = "the loop reaps it")]
    let child = command.spawn().unwrap().id() as i32;
    let options = libc::PTRACE_O_TRACESECCOMP | libc::PTRACE_O_TRACECLONE | libc::PTRACE_O_EXITKILL;
    loop {
        let mut status = 0;
        // SAFETY: `status` is valid, and only this thread's own children are reaped.
        let thread = unsafe { libc::waitpid(-1, &mut status, libc::__WALL | libc::__WNOTHREAD) };
        assert!(thread > 0, "{}", io::Error::last_os_error());
        if !libc::WIFSTOPPED(status) {
            if thread == child {
                return libc::WIFEXITED(status).then(|| libc::WEXITSTATUS(status));
            }
            continue;
        }
        let is_step = status >> 16 == libc::PTRACE_EVENT_SECCOMP;
        // SAFETY: these calls take no pointers, and `child` has not been reaped.
        unsafe {
            if is_step && steps == 0 {
                libc::kill(child, libc::SIGKILL);
                continue;
            }
            libc::ptrace(libc::PTRACE_SETOPTIONS, thread, 0, options);
            libc::ptrace(libc::PTRACE_CONT, thread, 0, 0);
        }
        steps -= usize::from(is_step);
    }
}
