//! A batch in flight, and the ways to learn that it has ended.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use super::{BatchState, Outcome, Report};
use crate::gpu::Board;
use crate::{Code, EventFd, Result};
use tutti_os::fork::ProcessLocal;

/// Submitted requests. Block on it, poll it, `.await` it on any executor, or have it signal an
/// [`EventFd`].
///
/// Dropping it cancels nothing: the requests run on, and keep their targets and memory alive. Once
/// it has ended, it no longer touches them. In a forked child, every request counts as failed.
#[must_use = "requests may fail; wait for the outcome"]
pub struct Batch {
    requests: usize,
    inner: ProcessLocal<(Arc<BatchState>, Option<Arc<Board>>)>,
}

impl Batch {
    pub(crate) fn new(requests: usize, state: Arc<BatchState>, board: Option<Arc<Board>>) -> Self {
        Self { requests, inner: ProcessLocal::new((state, board)) }
    }

    /// Blocks until every request has ended.
    pub fn wait(&self) -> Outcome {
        loop {
            if let Some(outcome) = self.outcome_within(Duration::MAX) {
                return outcome;
            }
        }
    }

    /// Blocks for at most `timeout`. [`Code::Timeout`] cancels nothing, and waiting again is fine.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<Outcome> {
        self.outcome_within(timeout).ok_or_else(|| {
            Code::Timeout.error(format!("the batch is still running after {timeout:?}; wait again"))
        })
    }

    /// The outcome if the batch has ended. Never blocks.
    pub fn try_wait(&self) -> Option<Outcome> {
        self.outcome_within(Duration::ZERO)
    }

    /// Fails with [`Code::NotReady`] the requests that no drive has been given yet, so that the batch
    /// ends sooner. It never blocks, and the memory is in use until the batch has ended. A batch on a
    /// stream runs on.
    pub fn cancel(&self) {
        if let Ok((state, _)) = self.inner.get() {
            state.cancel();
        }
    }

    /// [`cancel`](Self::cancel), for one who gives the batch itself away.
    #[doc(hidden)]
    pub fn canceller(&self) -> impl Fn() + Send + Sync + use<> {
        let state = self.inner.peek().0.clone();
        move || state.cancel()
    }

    /// Adds 1 to `event_fd` when the batch ends, or now if it has.
    pub fn notify(&self, event_fd: &EventFd) -> Result<()> {
        self.inner.get().map(|(state, _)| state.outcome.notify(event_fd))
    }

    /// For a batch on a stream, the device address of its statuses, which kernels later on that
    /// stream can read: one `u32` for the batch, then one for each request. 0 is success, and
    /// anything else a [`Code`].
    ///
    /// The address is valid until this value is dropped.
    pub fn device_status(&self) -> Option<*const u32> {
        self.inner.get().ok()?.1.as_ref().map(|board| board.device_status() as *const u32)
    }

    fn outcome_within(&self, timeout: Duration) -> Option<Outcome> {
        match self.inner.get() {
            Ok((state, _)) => state.outcome.wait(timeout).cloned(),
            Err(error) => {
                let failures = (0..self.requests).map(|index| (index, error.clone())).collect();
                Some(Outcome::new(self.requests, Report { failures, ..Report::default() }))
            }
        }
    }
}

/// The waker is called on an I/O thread, so it must not block or call CUDA.
impl Future for Batch {
    type Output = Outcome;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Outcome> {
        if let Ok((state, _)) = self.inner.get() {
            state.outcome.register_waker(context.waker());
        }
        self.try_wait().map_or(Poll::Pending, Poll::Ready)
    }
}

impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ended = self.try_wait().is_some();
        f.debug_struct("Batch").field("requests", &self.requests).field("ended", &ended).finish()
    }
}
