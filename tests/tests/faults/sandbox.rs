//! Restricts a test's process: denies system calls, lowers limits, drops root, isolates mounts.
#![allow(unsafe_code)]

use std::fmt::Display;
use std::path::PathBuf;
use std::process::Command;

use rustix::process::{Resource, Rlimit, Uid, getegid, geteuid, getrlimit, setrlimit};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};
use tutti::Spec;

/// The exit status of a child whose case cannot run on this machine.
pub(crate) const SKIPPED: i32 = 77;

pub(crate) fn skip(reason: impl Display) -> ! {
    eprintln!("{reason}");
    std::process::exit(SKIPPED)
}

pub(crate) fn require_root(purpose: &str) {
    if !geteuid().is_root() {
        skip(format!("{purpose} needs root"));
    }
}

pub(crate) fn die_if_hung() {
    // SAFETY: this only sets a timer.
    unsafe { libc::alarm(300) };
}

/// Matches a system call's argument: its index, a mask, and the value that it has under the mask.
type Argument = (u8, i32, i32);

fn filter(call: i64, arguments: &[Argument], action: SeccompAction) -> BpfProgram {
    let conditions = arguments.iter().map(|&(index, mask, value)| {
        let masked = SeccompCmpOp::MaskedEq(mask as u32 as u64);
        SeccompCondition::new(index, SeccompCmpArgLen::Dword, masked, value as u64).unwrap()
    });
    // With no conditions there is no rule, and every call matches.
    let rules = [(call, SeccompRule::new(conditions.collect()).into_iter().collect())].into();
    let arch = std::env::consts::ARCH.try_into().unwrap();
    SeccompFilter::new(rules, SeccompAction::Allow, action, arch).unwrap().try_into().unwrap()
}

/// Fails `call` with `errno`, in this thread and those that it starts, if its arguments match.
pub(crate) fn deny(call: i64, arguments: &[Argument], errno: i32) {
    intercept(call, arguments, SeccompAction::Errno(errno as u32));
}

/// Like [`deny`], with any seccomp action.
pub(crate) fn intercept(call: i64, arguments: &[Argument], action: SeccompAction) {
    seccompiler::apply_filter(&filter(call, arguments, action)).unwrap();
}

/// Fails `calls` with `errno` in the threads that are already running too.
pub(crate) fn deny_everywhere(calls: &[i64], errno: i32) {
    for &call in calls {
        let filter = filter(call, &[], SeccompAction::Errno(errno as u32));
        seccompiler::apply_filter_all_threads(&filter).unwrap();
    }
}

pub(crate) fn deny_io_uring() {
    deny(libc::SYS_io_uring_setup, &[], libc::EPERM);
}

pub(crate) fn deny_o_direct() {
    let direct = (2, libc::O_DIRECT, libc::O_DIRECT);
    // A filter cannot see the flags of `openat2`, so paths are opened step by step.
    deny(libc::SYS_openat2, &[], libc::ENOSYS);
    deny(libc::SYS_openat, &[direct], libc::EINVAL);
    deny(libc::SYS_fcntl, &[(1, -1, libc::F_SETFL), direct], libc::EINVAL);
}

pub(crate) fn limit(resource: Resource, value: u64) {
    setrlimit(resource, Rlimit { current: Some(value), ..getrlimit(resource) })
        .unwrap_or_else(|error| skip(format!("cannot set {resource:?}: {error}")));
}

/// Becomes an ordinary user, as root is exempt from the memlock limit and file permissions.
pub(crate) fn drop_root(spec: &Spec) {
    // Load the plugins first, as the new user may be unable to read the build directory.
    spec.validate().unwrap();
    if geteuid().is_root() {
        let uid = Uid::from_raw(60_000 + std::process::id() % 5000);
        rustix::thread::set_thread_uid(uid)
            .unwrap_or_else(|error| skip(format!("setuid: {error}")));
    }
}

/// Runs a program and returns its output. If it fails, the case is skipped.
pub(crate) fn run_or_skip(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| skip(format!("{command:?}: {error}")));
    if !output.status.success() {
        skip(format!("{command:?}: {}", String::from_utf8_lossy(&output.stderr)));
    }
    String::from_utf8(output.stdout).unwrap().trim().into()
}

/// Makes this process's mounts its own, so that they end with it, and gives its temporary directory.
pub(crate) fn unshare_mounts() -> PathBuf {
    let (user, group) = (geteuid(), getegid());
    let flags = libc::CLONE_NEWNS | if user.is_root() { 0 } else { libc::CLONE_NEWUSER };
    // SAFETY: no other thread has started, and the table of descriptors stays shared.
    if unsafe { libc::unshare(flags) } != 0 {
        skip(format!("cannot make a mount namespace: {}", std::io::Error::last_os_error()));
    }
    let [uids, gids] = [user.as_raw(), group.as_raw()].map(|id| format!("0 {id} 1"));
    let maps = [("uid_map", &*uids), ("setgroups", "deny"), ("gid_map", &gids)];
    for (file, text) in maps.into_iter().filter(|_| !user.is_root()) {
        std::fs::write(format!("/proc/self/{file}"), text)
            .unwrap_or_else(|error| skip(format!("cannot make a user namespace: {error}")));
    }
    run_or_skip(Command::new("mount").args(["--make-rprivate", "/"]));
    std::env::temp_dir()
}
