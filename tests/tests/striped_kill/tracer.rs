//! Kills a child process just before its n-th system call that changes a file.
#![allow(unsafe_code)]

use std::io;
use std::process::Command;

use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

pub(crate) const NO_PTRACE: i32 = 77;

const CHANGES: &[i64] = &[
    libc::SYS_pwrite64,
    libc::SYS_fallocate,
    libc::SYS_ftruncate,
    libc::SYS_fsetxattr,
    libc::SYS_unlinkat,
    libc::SYS_renameat,
    libc::SYS_renameat2,
];

/// Applies a seccomp `action` to `calls`, in this thread and those that it starts.
pub(crate) fn filter(calls: Vec<(i64, Vec<SeccompRule>)>, action: SeccompAction) {
    let arch = std::env::consts::ARCH.try_into().unwrap();
    let filter =
        SeccompFilter::new(calls.into_iter().collect(), SeccompAction::Allow, action, arch);
    seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
}

/// Called in the child. Each later system call that changes a file is a step that the parent counts.
pub(crate) fn begin_steps() {
    // SAFETY: these calls take no pointers.
    unsafe {
        if libc::ptrace(libc::PTRACE_TRACEME, 0, 0, 0) != 0 {
            std::process::exit(NO_PTRACE);
        }
        libc::raise(libc::SIGSTOP);
    }
    // A filter cannot see the flags of `openat2`, so force the fallback to `openat`.
    filter(vec![(libc::SYS_openat2, Vec::new())], SeccompAction::Errno(libc::ENOSYS as u32));
    let (flag, size) = (libc::O_EXCL as u64, SeccompCmpArgLen::Dword);
    let creates = SeccompCondition::new(2, size, SeccompCmpOp::MaskedEq(flag), flag).unwrap();
    let mut calls = vec![(libc::SYS_openat, vec![SeccompRule::new(vec![creates]).unwrap()])];
    calls.extend(CHANGES.iter().map(|&call| (call, Vec::new())));
    filter(calls, SeccompAction::Trace(0));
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
