//! Loom's versions of the types in `src/sync.rs`.

use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use loom::sync::MutexGuard;
pub(crate) use loom::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

#[derive(Default)]
pub(crate) struct Mutex<T>(loom::sync::Mutex<T>);

impl<T> Mutex<T> {
    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap()
    }
}

#[derive(Default)]
pub(crate) struct Condvar(loom::sync::Condvar);

impl Condvar {
    pub(crate) fn notify_all(&self) {
        self.0.notify_all();
    }

    /// It never times out, so a lost wake-up shows as a deadlock.
    pub(crate) fn wait_timeout_while<'a, T>(
        &self,
        mut guard: MutexGuard<'a, T>,
        _: Duration,
        mut waits: impl FnMut(&mut T) -> bool,
    ) -> MutexGuard<'a, T> {
        while waits(&mut guard) {
            guard = self.0.wait(guard).unwrap();
        }
        guard
    }
}

pub(crate) struct OnceLock<T>(std::sync::OnceLock<T>, AtomicBool);

impl<T> Default for OnceLock<T> {
    fn default() -> Self {
        Self(Default::default(), AtomicBool::new(false))
    }
}

impl<T> OnceLock<T> {
    pub(crate) fn set(&self, value: T) -> Result<(), T> {
        self.0.set(value).inspect(|()| self.1.store(true, Release))
    }

    pub(crate) fn get(&self) -> Option<&T> {
        self.1.load(Acquire).then(|| self.0.get()).flatten()
    }
}

/// A word of a buffer. Loom fails the model if two uses of it are not ordered.
#[derive(Default)]
#[repr(align(16))]
pub(crate) struct Bytes(loom::cell::Cell<u64>);

#[allow(unsafe_code)]
// SAFETY: loom runs one thread at a time.
unsafe impl Sync for Bytes {}

impl std::ops::Deref for Bytes {
    type Target = loom::cell::Cell<u64>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}
