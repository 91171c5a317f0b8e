//! A stand-in for `src/event_fd.rs` that counts its signals. It also serves as a waker.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Wake;

use crate::sync::AtomicU64;

#[derive(Clone, Default)]
pub(crate) struct EventFd(pub(crate) Arc<AtomicU64>);

impl EventFd {
    pub(crate) fn signal(&self) {
        self.0.fetch_add(1, Relaxed);
    }
}

impl Wake for EventFd {
    fn wake(self: Arc<Self>) {
        self.signal();
    }
}
