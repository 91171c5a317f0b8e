//! Synchronization types for the files that `tests/loom` checks. It substitutes loom's versions.

pub(crate) use std::sync::OnceLock;
pub(crate) use std::sync::atomic::{AtomicU32, AtomicU64};

pub(crate) use rustix_futex_sync::{Condvar, Mutex};
