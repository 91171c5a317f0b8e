//! The end of a batch, and those who wait for it.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::Waker;
use std::time::Duration;

use super::{EventFd, Outcome};
use crate::sync::{Condvar, Mutex, OnceLock};
use crate::threads;

#[derive(Default)]
pub(crate) struct BatchState {
    outcome: OnceLock<Outcome>,
    listeners: Mutex<Listeners>,
    ended: Condvar,
    is_cancelled: AtomicBool,
}

#[derive(Default)]
struct Listeners {
    task: Option<Waker>,
    event_fds: Vec<EventFd>,
    /// Whether a thread has waited. If not, the batch ends without a system call.
    blocked: bool,
}

impl BatchState {
    pub(crate) fn finish(&self, outcome: Outcome) {
        let mut listeners = self.listeners.lock();
        assert!(self.outcome.set(outcome).is_ok(), "a batch ends once");
        let Listeners { task, event_fds, blocked } = std::mem::take(&mut *listeners);
        drop(listeners);
        if blocked {
            self.ended.notify_all();
        }
        event_fds.iter().for_each(EventFd::signal);
        if let Some(task) = task {
            threads::contain(|| task.wake());
        }
    }

    pub(crate) fn wait(&self, timeout: Duration) -> Option<Outcome> {
        if self.outcome.get().is_none() && !timeout.is_zero() {
            let running = |_: &mut Listeners| self.outcome.get().is_none();
            let mut listeners = self.listeners.lock();
            listeners.blocked = true;
            drop(self.ended.wait_timeout_while(listeners, timeout, running));
        }
        self.outcome.get().cloned()
    }

    pub(super) fn cancel(&self) {
        self.is_cancelled.store(true, Relaxed);
    }

    pub(super) fn is_cancelled(&self) -> bool {
        self.is_cancelled.load(Relaxed)
    }

    pub(super) fn notify(&self, event_fd: &EventFd) {
        let mut listeners = self.listeners.lock();
        match self.outcome.get() {
            Some(_) => event_fd.signal(),
            None => listeners.event_fds.push(event_fd.clone()),
        }
    }

    /// If it has ended already, `task` is not woken, so look afterwards.
    pub(super) fn wake(&self, task: &Waker) {
        let mut listeners = self.listeners.lock();
        if self.outcome.get().is_none() {
            listeners.task = Some(task.clone());
        }
    }
}
