//! Queues: the hot path between the host and a datapath.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use abi_stable::std_types::RVec;

use crate::abi::{RawCompletion, guard};
use crate::{Buffer, Request, Result, Target};

/// Serves requests on targets of type `T`.
///
/// One thread at a time uses a queue, and the queue moves to another only while nothing is in
/// flight. That thread may be one of the host's I/O threads, so a queue must make no CUDA calls.
/// Requests may complete in any order.
///
/// After a panic or an error from [`poll`](Self::poll), the queue is dropped, its requests fail and
/// the host makes a new one. Its `Drop` must wait for transfers that a device still runs.
pub trait Queue<T>: Send {
    /// Takes over a request. It may be held back until the next [`poll`](Self::poll), which always
    /// follows, so that neighbours can be merged.
    fn submit(&mut self, request: Request<T>);

    /// Starts what was held back and completes what has finished. If nothing has, blocks until
    /// something does or `wait` runs out. Returning early is allowed.
    ///
    /// The default suits queues whose requests complete in `submit` or on threads of their own.
    fn poll(&mut self, wait: Wait<'_>) -> Result<()> {
        wait.for_other_threads();
        Ok(())
    }
}

/// How long [`Queue::poll`] may block.
pub struct Wait<'a> {
    pub(crate) timeout: Option<Duration>,
    pub(crate) mailbox: &'a Mailbox,
}

impl Wait<'_> {
    /// The limit: zero for "do not block", `None` for "until a request completes".
    pub fn timeout(&self) -> Option<Duration> {
        self.timeout
    }

    /// Sleeps until any thread completes a request of this queue, or the limit passes.
    pub fn for_other_threads(self) {
        let mut inbox = self.mailbox.lock();
        if !inbox.completions.is_empty() || self.timeout == Some(Duration::ZERO) {
            return;
        }
        inbox.sleeping = true;
        // Waking early is allowed, so neither a spurious wake-up nor poison matters.
        match self.timeout {
            Some(timeout) => drop(self.mailbox.posted.wait_timeout(inbox, timeout)),
            None => drop(self.mailbox.posted.wait(inbox)),
        }
    }
}

/// Completions on their way from any thread to the one that polls their queue.
#[derive(Default)]
pub(crate) struct Mailbox {
    inbox: Mutex<Inbox>,
    posted: Condvar,
}

#[derive(Default)]
struct Inbox {
    completions: Vec<RawCompletion>,
    sleeping: bool,
}

impl Mailbox {
    fn lock(&self) -> MutexGuard<'_, Inbox> {
        self.inbox.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn post(&self, completion: RawCompletion) {
        let mut inbox = self.lock();
        inbox.completions.push(completion);
        if std::mem::take(&mut inbox.sleeping) {
            self.posted.notify_one();
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.lock().completions.is_empty()
    }

    pub(crate) fn drain_into(&self, done: &mut RVec<RawCompletion>) {
        done.extend(self.lock().completions.drain(..));
    }
}

/// The default queue: each request is one blocking call on its target.
pub(crate) struct BlockingQueue;

impl<T: Target> Queue<T> for BlockingQueue {
    fn submit(&mut self, request: Request<T>) {
        let (target, offset) = (request.target(), request.offset());
        let result = guard(|| match request.buffer() {
            Buffer::Read(into) => target.read(offset, into),
            Buffer::Write(from) => target.write(offset, from),
        });
        request.complete(result);
    }
}
