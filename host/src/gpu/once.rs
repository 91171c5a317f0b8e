//! A batch that runs once.
#![allow(unsafe_code)]

use std::sync::Arc;

use cudarc::driver::sys::CUstream;
use rustix_futex_sync::Mutex;
use tutti_sdk::abi::{EnqueuedBox, RawRequest};

use super::Gpu;
use super::cuda::SideStream;
use super::ring::{self, Board, Event, Owner, Station, Work};
use crate::io::{Admission, Backend, BatchState, Holds, Op, Report, Tally, Way};
use crate::runtime::shared::{Shared, answer};
use crate::{Code, Error, Outcome, Result, Stream};

/// Ops that a plugin has put on the stream, ahead of the kernel.
struct Enqueued {
    backend: Arc<Backend>,
    ops: Vec<Op>,
    transfers: Result<EnqueuedBox>,
    _side: Result<Arc<SideStream>>,
}

struct Once {
    shared: Arc<Shared>,
    state: Arc<BatchState>,
    requests: usize,
    ops: Arc<Vec<Op>>,
    inner: Mutex<Inner>,
}

struct Inner {
    rejected: Vec<(usize, Error)>,
    enqueued: Vec<Enqueued>,
    report: Report,
    /// `None` only while it is being dropped.
    holds: Option<Holds>,
}

impl Gpu {
    /// Hands the batch to the poller, and only then launches its kernel, as a launch may block
    /// until the kernel has ended.
    pub(crate) fn submit(
        &self,
        stream: &Stream,
        mut admission: Admission,
        state: Arc<BatchState>,
    ) -> Result<Arc<Board>> {
        let (raw_stream, None) = stream.for_launch(&self.device)? else {
            let fault =
                "a submitted batch runs once, so it cannot join a CUDA graph; use `prepare`";
            return Err(Code::Unsupported.error(fault));
        };
        // SAFETY: `for_launch` checked the stream, which is held.
        let side = unsafe { self.side_or_stage(raw_stream, &mut admission.ops) };
        admission.sort();
        let Admission { mut ops, holds, requests, rejected, .. } = admission;
        let board = self.board(requests, ring::blocks_for(&ops))?;
        let launch = board.counted_launch()?;
        let mut enqueued = Vec::new();
        for backend in holds.backends() {
            backend.count_stream_batch();
            if let Some(side) = side.as_ref().filter(|_| backend.takes_device_memory) {
                let is_its =
                    |op: &mut Op| op.way == Way::Enqueued && op.backend as usize == backend.index;
                let its = ops.extract_if(.., is_its).collect();
                enqueued.extend(self.enqueue(raw_stream, side.clone(), backend.index, its));
            }
        }
        let has_enqueued = !enqueued.is_empty();
        let (shared, ops, report) = (self.shared.clone(), Arc::new(ops), Report::default());
        let inner = Mutex::new(Inner { rejected, enqueued, report, holds: Some(holds) });
        let once = Once { shared, state: state.clone(), requests, ops, inner };
        let id = self.open(Station::once(board.clone(), Arc::new(once)));
        // SAFETY: `for_launch` checked the stream. The station keeps the board and the requests'
        // memory until the kernel has ended or is lost, and its pass keeps the slots.
        if let Err(error) = unsafe { self.kernel.launch(raw_stream, board.blocks, launch) } {
            if has_enqueued {
                let _ = stream.synchronize();
            }
            self.send(Event::KernelLost { station: Some(id), error: error.clone() });
            // A refused batch must leave its memory free.
            state.outcome.wait(std::time::Duration::MAX);
            return Err(error);
        }
        Ok(board)
    }

    /// The side stream for the ops that plugins would put on `stream`, if there are any. When none
    /// is free, those ops are staged instead.
    ///
    /// # Safety
    ///
    /// `stream` must be live, and on this GPU.
    unsafe fn side_or_stage(
        &self,
        stream: CUstream,
        ops: &mut [Op],
    ) -> Option<Result<Arc<SideStream>>> {
        let is_wanted = self.backends.iter().any(|backend| backend.takes_device_memory)
            && ops.iter().any(|op| op.way == Way::Enqueued);
        if !is_wanted {
            return None;
        }
        // SAFETY: the caller vouches for the stream.
        let side = unsafe { SideStream::beside(&self.device, stream) }.transpose();
        if side.is_none() {
            ops.iter_mut().filter(|op| op.way == Way::Enqueued).for_each(|op| op.way = Way::Staged);
            ops.sort_by_key(Op::kind);
        }
        side
    }

    fn enqueue(
        &self,
        stream: CUstream,
        side: Result<Arc<SideStream>>,
        backend: usize,
        ops: Vec<Op>,
    ) -> Option<Enqueued> {
        let backend = self.backends.get(backend).filter(|_| !ops.is_empty())?.clone();
        let requests: Vec<RawRequest> = ops.iter().map(|op| op.raw).collect();
        let transfers = backend.shared.with_live(|live| {
            let (side, datapath) = (side.clone()?, &backend.parts(live).datapath);
            // SAFETY: the ops are this backend's. The batch keeps their memory, their targets and
            // the result until its kernel, which comes after them on the stream, has ended. A side
            // stream lasts, and `run` gives it to one thread at a time.
            let enqueue = |raw| answer(unsafe { datapath.enqueue(raw, requests[..].into()) });
            // SAFETY: `submit` checked the stream, and holds it.
            unsafe { side.run(&self.device, stream, enqueue) }
        });
        Some(Enqueued { backend, ops, transfers, _side: side })
    }
}

impl Owner for Once {
    fn begin(&self) -> Work {
        let inner = &mut *self.inner.lock();
        let mut work =
            Work { ops: self.ops.clone(), failures: std::mem::take(&mut inner.rejected) };
        for Enqueued { backend, ops, transfers, .. } in &inner.enqueued {
            let mut tally = Tally::default();
            for (index, op) in ops.iter().enumerate() {
                let result = transfers
                    .as_ref()
                    .map_err(Error::clone)
                    .and_then(|all| answer(all.result(index)));
                tally.add(op.direction(), op.raw.length, result.is_ok());
                work.failures.extend(result.err().map(|error| (op.index(), error)));
            }
            backend.totals.add(&tally, true);
        }
        work
    }

    fn end(&self, _: u64, report: Report) {
        self.inner.lock().report = report;
    }

    fn close(&self, runs: u64, cause: &Error) {
        if runs == 0 {
            let failures = (0..self.requests).map(|index| (index, cause.clone()));
            let inner = &mut *self.inner.lock();
            inner.report.failures = failures.collect();
            if cause.code() == Code::DeviceError {
                // After a fault, nothing says when a plugin's transfers end.
                inner.enqueued.drain(..).for_each(|one| std::mem::forget(one.transfers));
            }
        }
    }
}

impl Drop for Once {
    fn drop(&mut self) {
        let Inner { enqueued, report, holds, .. } = self.inner.get_mut();
        enqueued.drain(..).for_each(|one| self.shared.janitor.dispose(Box::new(one.transfers)));
        Arc::get_mut(&mut self.ops)
            .into_iter()
            .for_each(|ops| self.shared.spare_lists.keep(std::mem::take(ops)));
        // Holds go first, so that whoever sees the outcome finds its memory free.
        holds.take().into_iter().for_each(|holds| holds.release(&report.abandoned));
        self.state.outcome.set(Outcome::new(self.requests, std::mem::take(report)));
    }
}
