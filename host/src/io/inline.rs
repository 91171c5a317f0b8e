//! A small batch that runs on its caller's thread.

use std::sync::Arc;
use std::sync::mpsc::channel;
use std::time::{Duration, Instant};

use super::admission::Holds;
use super::driver::Driver;
use super::scheduler::Lease;
use super::{Admission, Backend, Batch, BatchState, Outcome, Report};
use crate::threads;

pub(crate) struct InlineRun {
    driver: Driver<()>,
    lease: Lease,
    report: Report,
    holds: Holds,
    requests: usize,
}

impl InlineRun {
    /// A queue to run the batch on, if it is small, of one backend, and a queue is free.
    pub(crate) fn lease(backends: &[Arc<Backend>], admission: &Admission) -> Option<Lease> {
        backends[admission.sole_backend()?].lease_for(&admission.ops)
    }

    pub(crate) fn new(admission: Admission, lease: Lease) -> Self {
        let Admission { ops, holds, requests, .. } = admission;
        let mut driver = Driver::default();
        ops.into_iter().for_each(|op| driver.push(op, ()));
        Self { driver, lease, report: Report::default(), holds, requests }
    }

    fn progress(&mut self, timeout: Option<Duration>) {
        let Self { driver, lease, report, .. } = self;
        driver.progress(lease, timeout, |(), op, answer| report.record(op, answer));
    }

    pub(crate) fn finish(mut self) -> Outcome {
        while !self.driver.is_empty() {
            self.progress(None);
        }
        drop(self.lease);
        self.holds.release(&self.report.abandoned);
        Outcome::new(self.requests, self.report)
    }

    /// Runs it for up to `patience`, and leaves the rest to a new thread.
    pub(crate) fn into_batch(mut self, patience: Duration) -> Batch {
        let (start, state) = (Instant::now(), Arc::new(BatchState::default()));
        let batch = Batch::new(self.requests, state.clone(), None);
        while !self.driver.is_empty()
            && let Some(left) = patience.checked_sub(start.elapsed())
        {
            self.progress(Some(left));
        }
        // The run is sent only to a thread that exists. Without one, the caller must finish it.
        let helper = (!self.driver.is_empty()).then(|| {
            let ((sender, receiver), state) = (channel::<Self>(), state.clone());
            let finish = move || receiver.iter().for_each(|run| state.outcome.set(run.finish()));
            threads::spawn_io("tutti-io", None, finish).ok().map(|_| sender)
        });
        match helper.flatten() {
            Some(helper) => helper.send(self).expect("the thread waits for its run"),
            None => state.outcome.set(self.finish()),
        }
        batch
    }
}
