//! The ways to start I/O.

use std::sync::Arc;
use std::time::Duration;

use super::{Core, StorageRuntime};
use crate::io::{Admission, BatchState, InlineRun, Route};
use crate::{Batch, Memory, Outcome, Prepared, Queue, Request, Result, Stream, Target};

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
        core.start(core.admit(requests, Route::Host)?, None)
    }

    /// Like [`submit`](Self::submit), for any kind of memory, and ordered on a GPU stream.
    ///
    /// I/O begins when the stream reaches this point, and later work on the stream waits until the
    /// batch has ended. That does not mean that it succeeded: see [`Batch::device_status`].
    pub fn submit_on(&self, stream: &Stream, requests: &[Request<'_>]) -> Result<Batch> {
        let core = self.core()?;
        core.start(core.admit(requests, Route::Stream)?, Some(stream))
    }

    /// Checks a batch once, for any number of runs on streams or in CUDA graphs. Call it outside
    /// a capture.
    pub fn prepare(&self, requests: &[Request<'_>]) -> Result<Prepared> {
        let core = self.core()?;
        core.gpu()?.prepare(core.admit(requests, Route::Prepared)?)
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
        core.gpu()?.prepare_list(core.admit(&[], Route::Prepared)?, targets, memories, capacity)
    }

    /// Starts the requests that are valid and that their backend has room for, and rejects the
    /// others. See [`BackendInfo`](crate::BackendInfo) for the limits.
    pub fn try_submit(&self, requests: &[Request<'_>]) -> Result<Submission> {
        self.core()?.start_some(requests, None)
    }

    /// Like [`try_submit`](Self::try_submit), ordered as by [`submit_on`](Self::submit_on).
    pub fn try_submit_on(&self, stream: &Stream, requests: &[Request<'_>]) -> Result<Submission> {
        self.core()?.start_some(requests, Some(stream))
    }

    /// [`submit`](Self::submit) and wait. A small batch runs on the calling thread if a queue is
    /// free, which saves two thread hand-offs.
    pub fn run(&self, requests: &[Request<'_>]) -> Result<Outcome> {
        let core = self.core()?;
        let admission = core.admit(requests, Route::Host)?;
        match InlineRun::lease(&core.backends, &admission) {
            Some(lease) => Ok(InlineRun::new(admission, lease).finish()),
            None => Ok(core.start(admission, None)?.wait()),
        }
    }

    /// Like [`submit`](Self::submit), but a small batch first runs on the calling thread for up to
    /// `patience`. It is as quick as [`run`](Self::run), for a caller that must be able to give up.
    #[doc(hidden)]
    pub fn submit_inline(&self, requests: &[Request<'_>], patience: Duration) -> Result<Batch> {
        let core = self.core()?;
        let admission = core.admit(requests, Route::Host)?;
        match InlineRun::lease(&core.backends, &admission) {
            Some(lease) => Ok(InlineRun::new(admission, lease).into_batch(patience)),
            None => core.start(admission, None),
        }
    }

    /// Takes one of a backend's queues for the calling thread to drive, which is the cheapest way
    /// to do many small transfers. One queue always stays with the runtime's own threads.
    pub fn queue(&self, scheme: &str) -> Result<Queue<'_>> {
        let core = self.core()?;
        Queue::new(core.shared.gate.enter()?, core.backend(scheme)?)
    }
}

impl Core {
    fn admit(&self, requests: &[Request<'_>], route: Route) -> Result<Admission> {
        let mut admission = Admission::new(&self.shared, requests.len(), route)?;
        admission.add_all(&self.shared, requests).map(|()| admission)
    }

    fn start_some(&self, requests: &[Request<'_>], stream: Option<&Stream>) -> Result<Submission> {
        let route = if stream.is_some() { Route::Stream } else { Route::Host };
        let mut admission = Admission::new(&self.shared, requests.len(), route)?;
        let mut accepted = vec![0; self.backends.len()];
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

    fn start(&self, admission: Admission, stream: Option<&Stream>) -> Result<Batch> {
        let (requests, state) = (admission.requests, Arc::new(BatchState::default()));
        let Some(stream) = stream else {
            admission.dispatch(&self.backends, &state);
            return Ok(Batch::new(requests, state, None));
        };
        let board = self.gpu()?.submit(stream, admission, state.clone())?;
        Ok(Batch::new(requests, state, Some(board)))
    }
}
