//! A batch in flight, the ways to wait for it, and its outcome.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::Duration;

use tutti_os::fork::ProcessLocal;

use crate::event_fd::EventFd;
use crate::latch::Latch;
use crate::op::Report;
use crate::{Code, Error, Result};

/// Submitted requests. Block on it, poll it, `.await` it on any executor, or have it signal an
/// [`EventFd`].
///
/// Dropping it cancels nothing: the requests run on, and keep their targets and memory alive. Once
/// it has ended, it no longer touches them. In a forked child, every request counts as failed.
#[must_use = "requests may fail; wait for the outcome"]
pub struct Batch {
    requests: usize,
    state: ProcessLocal<Arc<BatchState>>,
    /// For a batch on a stream, the device address of its statuses, and what keeps them mapped.
    statuses: Option<ProcessLocal<(usize, Arc<dyn Send + Sync>)>>,
}

/// What a [`Batch`] shares with the threads that serve it.
#[derive(Default)]
pub(crate) struct BatchState {
    pub(crate) outcome: Latch<Outcome>,
    pub(super) is_cancelled: AtomicBool,
}

impl Batch {
    pub(crate) fn new(
        requests: usize,
        state: Arc<BatchState>,
        statuses: Option<(usize, Arc<dyn Send + Sync>)>,
    ) -> Self {
        let statuses = statuses.map(ProcessLocal::new);
        Self { requests, state: ProcessLocal::new(state), statuses }
    }

    /// Blocks until every request has ended.
    pub fn wait(&self) -> Outcome {
        self.outcome_within(Duration::MAX).expect("this wait has no time limit")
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
        if let Ok(state) = self.state.get() {
            state.is_cancelled.store(true, Relaxed);
        }
    }

    /// A closure that does what [`cancel`](Self::cancel) does, and outlives this handle.
    #[doc(hidden)]
    pub fn canceller(&self) -> impl Fn() + Send + Sync + use<> {
        let state = self.state.peek().clone();
        move || state.is_cancelled.store(true, Relaxed)
    }

    /// Adds 1 to `event_fd` when the batch ends, or now if it has.
    pub fn notify(&self, event_fd: &EventFd) -> Result<()> {
        self.state.get().map(|state| state.outcome.notify(event_fd))
    }

    /// For a batch on a stream, the device address of its statuses, which kernels later on that
    /// stream can read: one `u32` for the batch, then one for each request. 0 is success, and
    /// anything else a [`Code`].
    ///
    /// The address is valid until this value is dropped.
    pub fn device_status(&self) -> Option<*const u32> {
        Some(self.statuses.as_ref()?.get().ok()?.0 as *const u32)
    }

    fn outcome_within(&self, timeout: Duration) -> Option<Outcome> {
        match self.state.get() {
            Ok(state) => state.outcome.wait(timeout).cloned(),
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
        if let Ok(state) = self.state.get() {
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

/// How each request of a batch ended. Requests are numbered from 0, as they were passed.
///
/// A request succeeds only if all its bytes were moved. After a failed read its memory range is
/// unspecified, and after a failed write its range of the object is.
#[derive(Clone, Debug)]
#[must_use = "requests may have failed; call `status`"]
pub struct Outcome {
    requests: usize,
    /// `None` when every request succeeded and none has a checksum.
    details: Option<Arc<Details>>,
}

/// Both lists are sorted by request.
#[derive(Debug)]
struct Details {
    failures: Vec<(usize, Error)>,
    checksums: Vec<(usize, u32)>,
}

impl Outcome {
    pub(crate) fn new(requests: usize, mut report: Report) -> Self {
        report.sort_failures();
        let Report { failures, mut checksums, .. } = report;
        checksums.sort_unstable_by_key(|entry| entry.0);
        let plain = failures.is_empty() && checksums.is_empty();
        Self { requests, details: (!plain).then(|| Arc::new(Details { failures, checksums })) }
    }

    /// `Ok` if every request succeeded, otherwise the first failure.
    pub fn status(&self) -> Result<()> {
        let mut failures = self.failures();
        let Some((index, error)) = failures.next() else { return Ok(()) };
        Err(error.clone().context(match failures.len() {
            0 => format!("request {index}"),
            more => format!("request {index} (and {more} more)"),
        }))
    }

    /// The result of each request, in order.
    pub fn results(&self) -> impl ExactSizeIterator<Item = Result<(), &Error>> {
        let mut failures = self.failures().peekable();
        (0..self.requests).map(move |index| {
            failures.next_if(|failure| failure.0 == index).map_or(Ok(()), |(_, error)| Err(error))
        })
    }

    /// The requests that failed, in order.
    pub fn failures(&self) -> impl ExactSizeIterator<Item = (usize, &Error)> {
        let failures = self.details.as_ref().map_or(&[][..], |details| &details.failures);
        failures.iter().map(|(index, error)| (*index, error))
    }

    /// The CRC32C of request `index`, if it asked for one and succeeded.
    pub fn checksum(&self, index: usize) -> Option<u32> {
        let checksums = &self.details.as_ref()?.checksums;
        checksums.binary_search_by_key(&index, |entry| entry.0).ok().map(|at| checksums[at].1)
    }
}
