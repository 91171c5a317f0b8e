//! The Linux plumbing that the host, the plugins and the products share. Look here before writing a
//! lock, a fork check or a pool of threads.
//!
//! Its Rust API is internal to Tutti, and may change in any release.

pub mod access;
pub mod fork;
pub mod lock;
pub mod parallel;
pub mod sysfs;
pub mod thread;
pub mod thread_pool;

use tutti_sdk::{Code, Result};

/// 64 random bits from the kernel, for ids and salts.
pub fn random() -> Result<u64> {
    getrandom::u64().map_err(|error| {
        Code::Unsupported.error(format!("cannot get random bytes: {error}; allow `getrandom`"))
    })
}
