//! Checks that the machine has the memory that a command is about to use.

use std::path::Path;

use tutti::{ByteSize, Code, Result};

use crate::sysroot::SysRoot;

/// What the machine has available, or less if a cgroup of this process has a limit.
pub fn available_bytes() -> Option<u64> {
    let root = SysRoot::default();
    let own = root.field("proc/self/cgroup", "0::").unwrap_or_default();
    let room = |group: &Path| {
        let file = |name| format!("sys/fs/cgroup{}/memory.{name}", group.display());
        let used = |key| root.field(&file("stat"), key)?.parse::<u64>().ok();
        // The rest of what it has is page cache, which can be dropped.
        Some(root.read::<u64>(&file("max"))?.saturating_sub(used("anon ")? + used("shmem ")?))
    };
    Path::new(&own).ancestors().filter_map(room).chain(root.memory_bytes("MemAvailable")).min()
}

/// Fails unless `bytes` are available. The kernel would overcommit, and later kill some process.
pub fn check_available(bytes: u64, user: &str, remedy: &str) -> Result<()> {
    match available_bytes() {
        Some(available) if bytes > available => Err(Code::ResourceExhausted.error(format!(
            "{user} needs {} of memory, and {} is available; {remedy}",
            ByteSize(bytes),
            ByteSize(available)
        ))),
        _ => Ok(()),
    }
}
