//! The ways to start I/O.

use std::time::Duration;

use super::{Core, StorageRuntime};
use crate::Result;
use crate::cuda::stream::Stream;
use crate::gpu::prepared::Prepared;
use crate::gpu::submitted::submit_on_stream;
use crate::io::admission::{Admission, SubmitMode};
use crate::io::batch::{Batch, Outcome};
use crate::io::queue::{InlineBatch, Queue};
use crate::io::request::Request;
use crate::io::scheduler::QueueLease;
use crate::io::target::Target;
use crate::memory::Memory;

/// What [`StorageRuntime::try_submit`] did with each request.
#[derive(Debug)]
#[must_use]
#[non_exhaustive]
pub struct Submission {
    /// The accepted requests, if there are any. Its outcome numbers all requests as they were
    /// passed, and counts the rejected ones as failed.
    pub batch: Option<Batch>,
    /// For each request, in order, `Ok` if it was accepted. Those rejected with
    /// [`Code::ResourceExhausted`](crate::Code) can be submitted again later.
    pub states: Vec<Result<()>>,
}

impl StorageRuntime {
    /// Starts a batch of any size on host memory, or refuses it whole and names the first bad
    /// request. The batch advances on the runtime's threads, whether or not anyone waits.
    ///
    /// Requests run in no particular order, within a batch and between batches.
    pub fn submit(&self, requests: &[Request<'_>]) -> Result<Batch> {
        let core = self.core()?;
        core.start(core.admit(requests, SubmitMode::Host)?, None)
    }

    /// Like [`submit`](Self::submit), for any kind of memory, and ordered on a GPU stream.
    ///
    /// I/O begins when the stream reaches this point, and later work on the stream waits until the
    /// batch has ended. That does not mean that it succeeded: see [`Batch::device_status`].
    pub fn submit_on(&self, stream: &Stream, requests: &[Request<'_>]) -> Result<Batch> {
        let core = self.core()?;
        core.start(core.admit(requests, SubmitMode::Stream)?, Some(stream))
    }

    /// Checks a batch once, for any number of runs on streams or in CUDA graphs. Call it outside
    /// a capture.
    pub fn prepare(&self, requests: &[Request<'_>]) -> Result<Prepared> {
        let core = self.core()?;
        Prepared::new(core.gpu()?, core.admit(requests, SubmitMode::Prepared)?)
    }

    /// Like [`prepare`](Self::prepare), but each run takes up to `capacity` requests from a list
    /// that an earlier kernel on its stream has written, at [`Prepared::device_list`].
    ///
    /// Entries name `targets` and `memories` by index. One that is out of range fails alone.
    pub fn prepare_list(
        &self,
        targets: &[&Target],
        memories: &[&Memory],
        capacity: usize,
    ) -> Result<Prepared> {
        let core = self.core()?;
        let (gpu, admission) = (core.gpu()?, core.admit(&[], SubmitMode::Prepared)?);
        Prepared::with_list(gpu, admission, targets, memories, capacity)
    }

    /// Starts the requests that are valid and that their backend has room for, and rejects the
    /// others. See [`BackendInfo`](crate::BackendInfo) for the limits.
    pub fn try_submit(&self, requests: &[Request<'_>]) -> Result<Submission> {
        self.core()?.try_submit(requests, None)
    }

    /// Like [`try_submit`](Self::try_submit), ordered as by [`submit_on`](Self::submit_on).
    pub fn try_submit_on(&self, stream: &Stream, requests: &[Request<'_>]) -> Result<Submission> {
        self.core()?.try_submit(requests, Some(stream))
    }

    /// [`submit`](Self::submit) and wait. A small batch runs on the calling thread if a queue is
    /// free, which saves two thread hand-offs.
    pub fn run(&self, requests: &[Request<'_>]) -> Result<Outcome> {
        let core = self.core()?;
        let admission = core.admit(requests, SubmitMode::Host)?;
        match core.lease_for(&admission) {
            Some(lease) => Ok(InlineBatch::new(admission, lease).finish()),
            None => Ok(core.start(admission, None)?.wait()),
        }
    }

    /// Like [`submit`](Self::submit), but a small batch first runs on the calling thread for up to
    /// `timeout`. It is as quick as [`run`](Self::run), for a caller that must be able to give up.
    #[doc(hidden)]
    pub fn submit_inline(&self, requests: &[Request<'_>], timeout: Duration) -> Result<Batch> {
        let core = self.core()?;
        let admission = core.admit(requests, SubmitMode::Host)?;
        match core.lease_for(&admission) {
            Some(lease) => Ok(InlineBatch::new(admission, lease).into_batch(timeout)),
            None => core.start(admission, None),
        }
    }

    /// Takes one of a backend's queues for the calling thread to drive, which is the cheapest way
    /// to do many small transfers. One queue always stays with the runtime's own threads.
    pub fn queue(&self, scheme: &str) -> Result<Queue<'_>> {
        let core = self.core()?;
        Queue::new(core.shared.gate.enter()?, core.scheduler(scheme)?)
    }
}

impl Core {
    fn admit(&self, requests: &[Request<'_>], mode: SubmitMode) -> Result<Admission> {
        let mut admission = Admission::new(&self.shared, requests.len(), mode)?;
        admission.add_all(&self.shared, requests).map(|()| admission)
    }

    fn try_submit(&self, requests: &[Request<'_>], stream: Option<&Stream>) -> Result<Submission> {
        let mode = if stream.is_some() { SubmitMode::Stream } else { SubmitMode::Host };
        let mut admission = Admission::new(&self.shared, requests.len(), mode)?;
        let mut accepted = vec![0; self.schedulers.len()];
        let mut states = Vec::with_capacity(requests.len());
        for (index, request) in requests.iter().enumerate() {
            let state = admission.add(&self.shared, index, request, Some(&mut accepted)).map(drop);
            if let Err(error) = &state {
                admission.rejected.push((index, error.clone()));
            }
            states.push(state);
        }
        let any = !admission.ops.is_empty();
        Ok(Submission { batch: any.then(|| self.start(admission, stream)).transpose()?, states })
    }

    /// A queue to run the batch on, if it is small, has only one backend, and a queue is free.
    fn lease_for(&self, admission: &Admission) -> Option<QueueLease> {
        self.schedulers[admission.sole_backend()?].lease_for(&admission.ops)
    }

    fn start(&self, admission: Admission, stream: Option<&Stream>) -> Result<Batch> {
        match stream {
            None => Ok(admission.dispatch(&self.schedulers)),
            Some(stream) => submit_on_stream(self.gpu()?, stream, admission),
        }
    }
}
