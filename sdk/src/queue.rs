//! Queues: the hot path between the host and a datapath.

use std::time::Duration;

use crate::error::Result;
use crate::request::{Completions, Request};

/// Serves requests on targets of type `T`.
///
/// One thread at a time uses a queue, and the queue moves to another only while nothing is in
/// flight. That thread may be one of the host's I/O threads, so a queue must make no CUDA calls.
/// Requests may complete in any order.
///
/// After a panic or an error from [`poll`](Self::poll), the queue is dropped, its requests fail and
/// the host makes a new one. Its `Drop` must wait for transfers that a device still runs.
pub trait Queue<T>: Send {
    /// Takes ownership of a request. The queue may delay it until the next [`poll`](Self::poll),
    /// which always follows, in order to merge adjacent requests.
    fn submit(&mut self, request: Request<T>);

    /// Starts the delayed requests, and completes those that have finished. If none has, blocks
    /// until one does or `wait` runs out. Returning early is allowed.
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
    pub(crate) completions: &'a Completions,
}

impl Wait<'_> {
    /// The longest time to block: zero for "do not block", `None` for "until a request completes".
    pub fn timeout(&self) -> Option<Duration> {
        self.timeout
    }

    /// Sleeps until any thread completes a request of this queue, or the timeout passes.
    pub fn for_other_threads(self) {
        self.completions.wait(self.timeout);
    }
}
