//! Checks the kernel's features, and this process's resource limits.

use std::io;

use io_uring::IoUring;
use tutti::ByteSize;

use super::check::{Check, CheckResult};
use crate::machine::huge_pages::HugePagePool;
use crate::machine::requirements::Requirements;
use crate::machine::sysroot::SysRoot;

const LIMITS: &str = "proc/self/limits";
const CAP_IPC_LOCK: u32 = 14;
/// Enough to register a GPU's staging ring and a modest pool of buffers.
const MEMLOCK_BYTES_MIN: u64 = 1 << 30;
/// Enough to keep the objects of a long context open on a few drives.
const DESCRIPTORS_MIN: u64 = 8192;

pub(super) fn version(root: &SysRoot) -> CheckResult {
    let (check, file) = (Check("kernel"), "proc/sys/kernel/osrelease");
    let release: String = root.read(file).unwrap_or_default();
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map_while(|n| n.parse().ok());
    let lacks = match (numbers.next(), numbers.next()) {
        (Some(major), Some(minor)) if (major, minor) >= (5_u32, 19_u32) => {
            return check.ok(format!("Linux {release}"));
        }
        (Some(5), Some(11..)) => "registered files and buffers, and NVMe passthrough",
        (Some(_), Some(_)) => "the io_uring features that the fast engine needs",
        _ => return check.unreadable(file),
    };
    check.warn(format!("Linux {release} lacks {lacks}"), "upgrade to Linux 5.19 or later")
}

pub(super) fn io_uring(root: &SysRoot, required: &Requirements) -> CheckResult {
    let check = Check("io_uring");
    let disabled = root.read("proc/sys/kernel/io_uring_disabled");
    // A sandbox may allow making a ring and still deny using it.
    let probe = IoUring::new(1).and_then(|ring| ring.submit().map(|_| ring.params().clone()));
    let (cause, remedy) = match (probe, disabled) {
        (_, Some(2)) => ("it is disabled".into(), "run `sysctl kernel.io_uring_disabled=0`"),
        (Ok(features), _) if features.is_feature_ext_arg() => return check.ok("a ring works"),
        (Ok(_), _) => ("rings cannot wait with a timeout".into(), "upgrade to Linux 5.19 or later"),
        (Err(error), _) if error.kind() == io::ErrorKind::OutOfMemory => {
            (error.to_string(), "raise the memlock limit (`ulimit -l`)")
        }
        (Err(error), Some(1)) => (
            error.to_string(),
            "join the group in kernel.io_uring_group, or run `sysctl kernel.io_uring_disabled=0`",
        ),
        (Err(error), _) => (
            error.to_string(),
            "allow io_uring_setup, io_uring_enter and io_uring_register in the sandbox's seccomp \
             profile, and use a kernel built with CONFIG_IO_URING",
        ),
    };
    let effect = if required.io_uring { "`io_engine` needs it" } else { "I/O uses slower threads" };
    check.fail(format!("{cause}, and {effect}"), remedy).fail_only_if(required.io_uring)
}

/// The soft and the hard limit called `name` in `/proc/self/limits`.
fn limit(root: &SysRoot, name: &str) -> Option<(u64, u64)> {
    let line = root.field(LIMITS, name)?;
    let mut numbers = line.split_whitespace().map(|word| match word {
        "unlimited" => Some(u64::MAX),
        number => number.parse().ok(),
    });
    numbers.next()?.zip(numbers.next()?)
}

pub(super) fn memlock(root: &SysRoot) -> CheckResult {
    let check = Check("memlock");
    let capabilities = root.status_mask("CapEff:");
    // CAP_IPC_LOCK lifts the limit only in the host's user namespace, which maps every UID.
    let uid_map = root.field("proc/self/uid_map", "");
    let is_host = uid_map.is_none_or(|map| map.ends_with(&format!(" {}", u32::MAX)));
    let exempt = is_host && capabilities.is_some_and(|bits| bits >> CAP_IPC_LOCK & 1 == 1);
    match limit(root, "Max locked memory") {
        _ if exempt => check.ok("unlimited, by CAP_IPC_LOCK"),
        None => check.unreadable(LIMITS),
        Some((u64::MAX, _)) => check.ok("unlimited"),
        Some((soft @ MEMLOCK_BYTES_MIN.., _)) => check.ok(ByteSize(soft)),
        Some((soft, hard)) => check.warn(
            format!("{} is too little to register buffers, so commands pin theirs", ByteSize(soft)),
            match hard {
                MEMLOCK_BYTES_MIN.. => "run `ulimit -l hard`",
                _ => {
                    "set `LimitMEMLOCK=infinity` (systemd), `--ulimit memlock=-1` (Docker) or \
                      `memlock` in /etc/security/limits.conf"
                }
            },
        ),
    }
}

pub(super) fn descriptors(root: &SysRoot) -> CheckResult {
    let check = Check("descriptors");
    match limit(root, "Max open files") {
        None => check.unreadable(LIMITS),
        Some((soft @ DESCRIPTORS_MIN.., _)) => check.ok(format!("{soft} files can be open")),
        Some((soft, hard)) => check.warn(
            format!("only {soft} files can be open, so large batches keep reopening objects"),
            match hard {
                DESCRIPTORS_MIN.. => format!("run `ulimit -n {hard}`"),
                _ => "set `LimitNOFILE=65536` (systemd), `--ulimit nofile=65536` (Docker) or \
                      `nofile` in /etc/security/limits.conf"
                    .into(),
            },
        ),
    }
}

pub(super) fn huge_pages(root: &SysRoot) -> CheckResult {
    let check = Check("huge_pages");
    let modes: String = root.read("sys/kernel/mm/transparent_hugepage/enabled").unwrap_or_default();
    let mode = modes.split(['[', ']']).nth(1).unwrap_or("never");
    let describe = |pool: &HugePagePool| {
        let (size, free) = (ByteSize(pool.page_bytes), pool.available());
        (free > 0).then(|| format!("{free} reserved pages of {size} are free"))
    };
    let reserved: Vec<_> = HugePagePool::all(root).iter().filter_map(describe).collect();
    let text = |reserved: &str| format!("{reserved}; transparent huge pages: {mode}");
    match (reserved.is_empty(), mode) {
        (false, _) => check.ok(text(&reserved.join(", "))),
        (true, "always" | "madvise") => check.ok(text("no reserved page is free")),
        (true, _) => check.warn(
            text("no reserved page is free")
                + "; so buffers have small pages, and cost more to pin",
            "run `tutti setup --hugepages N` with enough 2 MiB pages for the buffers, or write \
             `madvise` to /sys/kernel/mm/transparent_hugepage/enabled",
        ),
    }
}
