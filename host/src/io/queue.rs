//! A queue that the caller drives.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use super::admission::check;
use super::driver::Driver;
use super::scheduler::Lease;
use super::{Backend, Request, Route};
use crate::memory::{Loan, Purpose};
use crate::runtime::gate::Pass;
use crate::target::Use;
use crate::{Code, Result, StorageRuntime};
use tutti_os::fork::ProcessLocal;

const REQUESTS_IN_FLIGHT_MAX: usize = 4096;

/// One of a backend's queues, driven by the thread that took it: no thread hand-off, no lock shared
/// with other queues, and no allocation per request. For host memory only.
///
/// Requests start and end only inside [`poll`](Self::poll). Dropping the queue runs those that
/// remain and discards their results.
pub struct Queue<'runtime> {
    inner: ProcessLocal<Inner>,
    /// The kernel completes a command on the thread that issued it, so this is not `Send`.
    runtime: PhantomData<*const &'runtime StorageRuntime>,
}

struct Inner {
    driver: Driver<(Loan, Use)>,
    lease: Lease,
    _pass: Pass,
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
    pub(crate) fn new(pass: Pass, backend: &Arc<Backend>) -> Result<Self> {
        let inner =
            Inner { driver: Driver::default(), lease: backend.lease_to_keep()?, _pass: pass };
        Ok(Self { inner: ProcessLocal::new(inner), runtime: PhantomData })
    }

    /// Checks a request and adds it. With 4096 in flight, gives [`Code::Busy`].
    pub fn push(&mut self, request: Request<'_>, tag: u64) -> Result<()> {
        let Inner { driver, lease: Lease { backend, .. }, .. } = self.inner.get_mut()?;
        backend.shared.gate.check_open()?;
        let mut op = check(&backend.shared, &request, Route::Host)?;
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
        let loan = Loan::new(request.memory.claim()?, Purpose::Transfer(request.direction))?;
        op.raw.tag = tag;
        driver.push(op, (loan, Use::new(request.target.object()?)?));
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
        self.driver.progress(&mut self.lease, timeout, |holds, op, answer| {
            if answer.abandoned {
                std::mem::forget(holds);
            }
            let checksum = answer.result.as_ref().ok().copied().flatten();
            on_end(Completion { tag: op.raw.tag, result: answer.result.map(drop), checksum });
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
