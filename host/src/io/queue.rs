//! I/O on the caller's own thread: a [`Queue`] that it keeps, or one small [`InlineBatch`].

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::mpsc::channel;
use std::time::{Duration, Instant};

use tutti_os::fork::ProcessLocal;

use super::admission::{Admission, BatchGuards, SubmitMode, check_request};
use super::batch::{Batch, BatchState, Outcome};
use super::driver::QueueDriver;
use super::request::Request;
use super::scheduler::{QueueLease, Scheduler};
use super::target::TargetGuard;
use crate::gate::GateGuard;
use crate::memory::borrow::{Access, BorrowGuard};
use crate::op::Report;
use crate::{Code, Result, threads};

const REQUESTS_IN_FLIGHT_MAX: usize = 4096;

/// One of a backend's queues, driven by the thread that took it: no thread hand-off, no lock shared
/// with other queues, and no allocation per request. For host memory only.
///
/// Requests start and end only inside [`poll`](Self::poll). Dropping the queue runs those that
/// remain and discards their results.
pub struct Queue<'runtime> {
    inner: ProcessLocal<Inner>,
    /// The kernel completes a command on the thread that issued it, so this is not `Send`.
    runtime: PhantomData<*const &'runtime ()>,
}

struct Inner {
    driver: QueueDriver<(BorrowGuard, TargetGuard)>,
    lease: QueueLease,
    _gate: GateGuard,
}

/// How one request of a [`Queue`] ended.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Completion {
    /// What was passed to [`Queue::push`].
    pub tag: u64,
    /// `Ok` only if all its bytes were moved.
    pub result: Result<()>,
    /// The CRC32C of its bytes, if it asked for one and succeeded.
    pub checksum: Option<u32>,
}

impl Queue<'_> {
    pub(crate) fn new(_gate: GateGuard, scheduler: &Arc<Scheduler>) -> Result<Self> {
        let inner = Inner { driver: QueueDriver::default(), lease: scheduler.long_lease()?, _gate };
        Ok(Self { inner: ProcessLocal::new(inner), runtime: PhantomData })
    }

    /// Checks a request and adds it. With 4096 in flight, gives [`Code::Busy`].
    pub fn push(&mut self, request: Request<'_>, tag: u64) -> Result<()> {
        let Inner { driver, lease, .. } = self.inner.get_mut()?;
        let backend = &lease.scheduler.backend;
        backend.shared.gate.check_open()?;
        let mut op = check_request(&backend.shared, &request, SubmitMode::Host)?;
        if request.blocks.count > 1 {
            return Err(Code::Unsupported.error("a queue takes single blocks; use `submit`"));
        }
        let (_, memory_shift) = request.blocks.shift(0);
        op.raw.address += memory_shift;
        if op.backend as usize != backend.index {
            return Err(Code::InvalidArgument.error(format!(
                "{} is not in this queue's backend; use a queue of its own scheme",
                request.target.uri()
            )));
        }
        if driver.len() >= REQUESTS_IN_FLIGHT_MAX {
            return Err(Code::Busy
                .error(format!("the queue has {REQUESTS_IN_FLIGHT_MAX} requests; poll it first")));
        }
        let borrow = BorrowGuard::new(request.memory.span()?, Access::Transfer(request.direction))?;
        op.raw.tag = tag;
        driver.push(op, (borrow, TargetGuard::new(request.target.object()?)?));
        Ok(())
    }

    /// Starts what was pushed, and appends to `done` what has ended.
    ///
    /// With no `timeout` it blocks until something has ended, unless nothing is in flight. With
    /// one it blocks for at most that long, and may return sooner with nothing.
    pub fn poll(&mut self, timeout: Option<Duration>, done: &mut Vec<Completion>) -> Result<()> {
        let inner = self.inner.get_mut()?;
        let before = done.len();
        loop {
            inner.progress(timeout, |completion| done.push(completion));
            if timeout.is_some() || done.len() > before || inner.driver.is_empty() {
                return Ok(());
            }
        }
    }

    /// How many requests were pushed and have not yet been returned by [`poll`](Self::poll).
    pub fn in_flight(&self) -> usize {
        self.inner.peek().driver.len()
    }
}

impl Inner {
    fn progress(&mut self, timeout: Option<Duration>, mut on_end: impl FnMut(Completion)) {
        let QueueLease { scheduler, queue, .. } = &mut self.lease;
        self.driver.progress(&scheduler.backend, queue, timeout, |guards, op, ended| {
            if ended.abandoned {
                std::mem::forget(guards);
            }
            let checksum = ended.result.as_ref().ok().copied().flatten();
            on_end(Completion { tag: op.raw.tag, result: ended.result.map(drop), checksum });
        });
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        while !self.driver.is_empty() {
            self.progress(None, drop);
        }
    }
}

impl fmt::Debug for Queue<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Queue").field("in_flight", &self.in_flight()).finish()
    }
}

/// A small batch that runs on its caller's thread, which saves two thread hand-offs.
pub(crate) struct InlineBatch {
    driver: QueueDriver<()>,
    lease: QueueLease,
    report: Report,
    guards: BatchGuards,
    requests: usize,
}

impl InlineBatch {
    pub(crate) fn new(admission: Admission, lease: QueueLease) -> Self {
        let Admission { ops, guards, requests, .. } = admission;
        let mut driver = QueueDriver::default();
        ops.into_iter().for_each(|op| driver.push(op, ()));
        Self { driver, lease, report: Report::default(), guards, requests }
    }

    fn progress(&mut self, timeout: Option<Duration>) {
        let Self { driver, lease: QueueLease { scheduler, queue, .. }, report, .. } = self;
        driver.progress(&scheduler.backend, queue, timeout, |(), op, end| report.record(op, end));
    }

    pub(crate) fn finish(mut self) -> Outcome {
        while !self.driver.is_empty() {
            self.progress(None);
        }
        drop(self.lease);
        self.guards.release(&self.report.abandoned);
        Outcome::new(self.requests, self.report)
    }

    /// Runs the batch for up to `timeout`, and leaves the rest to a new thread.
    pub(crate) fn into_batch(mut self, timeout: Duration) -> Batch {
        let (start, state) = (Instant::now(), Arc::new(BatchState::default()));
        let batch = Batch::new(self.requests, state.clone(), None);
        while !self.driver.is_empty()
            && let Some(left) = timeout.checked_sub(start.elapsed())
        {
            self.progress(Some(left));
        }
        // Start the thread before handing it the batch: if that fails, the caller must finish.
        let sender = (!self.driver.is_empty()).then(|| {
            let ((sender, receiver), state) = (channel::<Self>(), state.clone());
            let finish = move || receiver.iter().for_each(|it| state.outcome.set(it.finish()));
            threads::spawn_io("tutti-io", None, finish).ok().map(|_| sender)
        });
        match sender.flatten() {
            Some(sender) => sender.send(self).expect("the thread waits for its batch"),
            None => state.outcome.set(self.finish()),
        }
        batch
    }
}
