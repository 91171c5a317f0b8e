//! A value that is set once, and the ways to wait for it.

use std::task::Waker;
use std::time::Duration;

use tutti_os::thread::catch_panic;

use crate::event_fd::EventFd;
use crate::sync::{Condvar, Mutex, OnceLock};

/// A cell that is set once. Threads can block on it, a task can await it, and it can signal
/// [`EventFd`]s. It does not notice a fork, so its owner must check for one first.
pub struct Latch<T> {
    value: OnceLock<T>,
    /// Held while `value` is set, so that no waiter is added after the wake-up.
    waiters: Mutex<Waiters>,
    is_set: Condvar,
}

#[derive(Default)]
struct Waiters {
    waker: Option<Waker>,
    event_fds: Vec<EventFd>,
    /// Whether a thread has blocked. If none has, `set` skips the condition variable's system call.
    has_blocked: bool,
}

impl<T> Default for Latch<T> {
    fn default() -> Self {
        Self { value: OnceLock::default(), waiters: Mutex::default(), is_set: Condvar::default() }
    }
}

impl<T> Latch<T> {
    /// Sets the value and wakes every waiter. Panics if it is set already.
    pub fn set(&self, value: T) {
        let mut waiters = self.waiters.lock();
        assert!(self.value.set(value).is_ok(), "a latch is set once");
        let Waiters { waker, event_fds, has_blocked } = std::mem::take(&mut *waiters);
        drop(waiters);
        if has_blocked {
            self.is_set.notify_all();
        }
        event_fds.iter().for_each(EventFd::signal);
        if let Some(waker) = waker {
            catch_panic(|| waker.wake());
        }
    }

    /// The value, if it is set. Takes no lock.
    pub fn get(&self) -> Option<&T> {
        self.value.get()
    }

    /// Blocks until the value is set, for at most `timeout`. [`Duration::MAX`] means no limit.
    pub fn wait(&self, timeout: Duration) -> Option<&T> {
        if self.get().is_none() && !timeout.is_zero() {
            let mut waiters = self.waiters.lock();
            waiters.has_blocked = true;
            drop(self.is_set.wait_timeout_while(waiters, timeout, |_| self.get().is_none()));
        }
        self.get()
    }

    /// Adds 1 to `event_fd` when the value is set, or now if it is.
    pub fn notify(&self, event_fd: &EventFd) {
        let mut waiters = self.waiters.lock();
        match self.get() {
            Some(_) => event_fd.signal(),
            None => waiters.event_fds.push(event_fd.clone()),
        }
    }

    /// Makes `waker` the one that [`set`](Self::set) wakes. If the value is set already, nothing is
    /// woken, so call [`get`](Self::get) afterwards.
    pub fn register_waker(&self, waker: &Waker) {
        let mut waiters = self.waiters.lock();
        if self.get().is_none() {
            waiters.waker = Some(waker.clone());
        }
    }
}
