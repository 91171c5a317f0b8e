//! Noticing forks, and descriptors that a forked child does not inherit.
//!
//! A lock on an open file description lasts as long as any copy of its descriptor. If a child kept
//! a copy, a parent that died with the lock would block everyone else until the child ended too.
//! Likewise a removed file would keep its space.
#![allow(unsafe_code)]

mod lock;

use std::cell::Cell;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use slab::Slab;

struct Registry {
    open: Slab<RawFd>,
    /// How many forks lie between the first process and this one.
    depth: u64,
}

// The standard mutex is a bare futex, so a child can unlock it without its parent's threads.
static REGISTRY: Mutex<Registry> = Mutex::new(Registry { open: Slab::new(), depth: 0 });
/// Goes up as each fork begins and again as it ends, so it is odd during one.
static FORK_SEQUENCE: AtomicU64 = AtomicU64::new(0);

thread_local! {
    static HELD_ACROSS_FORK: Cell<Option<MutexGuard<'static, Registry>>> = const { Cell::new(None) };
}

fn registry() -> MutexGuard<'static, Registry> {
    REGISTRY.lock().unwrap_or_else(PoisonError::into_inner)
}

fn watch_forks() {
    static WATCH: Once = Once::new();
    WATCH.call_once(|| {
        // SAFETY: the child's handler only changes an atomic, closes descriptors and unlocks a
        // futex, and a plugin is never unloaded.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
    });
}

extern "C" fn before_fork() {
    let registry = registry();
    FORK_SEQUENCE.fetch_add(1, SeqCst);
    let _ = HELD_ACROSS_FORK.try_with(|held| held.set(Some(registry)));
}

extern "C" fn in_parent() {
    FORK_SEQUENCE.fetch_add(1, SeqCst);
    let _ = HELD_ACROSS_FORK.try_with(Cell::take);
}

extern "C" fn in_child() {
    FORK_SEQUENCE.fetch_add(1, SeqCst);
    let Ok(Some(mut registry)) = HELD_ACROSS_FORK.try_with(Cell::take) else { return };
    registry.depth += 1;
    for fd in registry.open.drain() {
        // SAFETY: its `PrivateFd` belongs to the parent, so the child never uses it, and the new
        // `depth` keeps it from closing the descriptor again.
        unsafe { libc::close(fd) };
    }
}

/// Tells whether the process has been forking at any time since its start.
pub struct ForkWatch(u64);

impl ForkWatch {
    /// Starts watching.
    pub fn start() -> Self {
        watch_forks();
        Self(FORK_SEQUENCE.load(SeqCst))
    }

    /// Whether a fork has been under way since the start.
    pub fn has_seen_a_fork(&self) -> bool {
        self.0 % 2 == 1 || self.0 != FORK_SEQUENCE.load(SeqCst)
    }
}

/// Runs `work` while any thread that forks waits. It must not make or drop a [`PrivateFd`].
pub fn without_forks<T>(work: impl FnOnce() -> T) -> T {
    let _registry = registry();
    work()
}

/// A descriptor that is closed in a forked child.
pub struct PrivateFd {
    /// `None` only while being dropped.
    fd: Option<OwnedFd>,
    key: usize,
    depth: u64,
}

impl PrivateFd {
    /// `open` must make a new open file description each time.
    pub fn new(mut open: impl FnMut() -> io::Result<OwnedFd>) -> io::Result<Self> {
        loop {
            let watch = ForkWatch::start();
            let fd = Self::adopt(open()?);
            // Otherwise a child may have a copy that it was not told to close.
            if !watch.has_seen_a_fork() {
                return Ok(fd);
            }
        }
    }

    /// A child that was forked since the open keeps its copy, so take no lock on this one.
    pub fn adopt(fd: OwnedFd) -> Self {
        watch_forks();
        let mut registry = registry();
        Self { key: registry.open.insert(fd.as_raw_fd()), fd: Some(fd), depth: registry.depth }
    }
}

impl AsFd for PrivateFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_ref().expect("only `drop` takes the descriptor").as_fd()
    }
}

impl Drop for PrivateFd {
    fn drop(&mut self) {
        let mut registry = registry();
        if registry.depth == self.depth {
            registry.open.remove(self.key);
            self.fd = None;
        } else {
            std::mem::forget(self.fd.take());
        }
    }
}
