//! Checks that the machine has the memory that a command is about to use.

use tutti::{ByteSize, Code, Result};

use crate::sysroot::SysRoot;

/// Fails unless `bytes` are available. The kernel would overcommit, and later kill some process.
pub fn check_available(bytes: u64, user: &str, remedy: &str) -> Result<()> {
    match SysRoot::default().memory_bytes("MemAvailable") {
        Some(available) if bytes > available => Err(Code::ResourceExhausted.error(format!(
            "{user} needs {} of memory, and {} is available; {remedy}",
            ByteSize(bytes),
            ByteSize(available)
        ))),
        _ => Ok(()),
    }
}
