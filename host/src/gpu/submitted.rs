//! A batch from `submit_on`, which runs once.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use cudarc::driver::sys::CUstream;
use rustix_futex_sync::Mutex;
use tutti_sdk::abi::{EnqueuedBox, RawRequest};

use super::Gpu;
use super::ring::batch::RegisteredBatch;
use super::ring::chunker::thread_blocks_for;
use super::ring::poller::Message;
use super::ring::run::{BatchOwner, RunInput};
use crate::cuda::side_stream::SideStream;
use crate::cuda::stream::Stream;
use crate::io::admission::{Admission, BatchCompletion};
use crate::io::backend::Backend;
use crate::io::batch::Batch;
use crate::op::TransferPath::{Enqueued, Staged};
use crate::op::{Counts, Op, Report};
use crate::plugins::plugin_result;
use crate::shared::Shared;
use crate::{Code, Error, Result};

/// Ops that a plugin has put on the stream, ahead of the kernel.
struct PluginTransfers {
    backend: Arc<Backend>,
    ops: Vec<Op>,
    transfers: Result<EnqueuedBox>,
    _side: Result<Arc<SideStream>>,
}

/// Owns what the batch uses. The poller drops it after the run, and that ends the batch.
struct SubmittedBatch {
    shared: Arc<Shared>,
    ops: Arc<Vec<Op>>,
    /// Dropping this ends the batch, so it is the last field.
    progress: Mutex<(Vec<PluginTransfers>, BatchCompletion)>,
}

/// Registers the batch with the poller, and only then launches its kernel, because a launch may
/// block until the kernel has ended.
pub(crate) fn submit_on_stream(
    gpu: &Gpu,
    stream: &Stream,
    mut admission: Admission,
) -> Result<Batch> {
    let (raw_stream, None) = stream.for_launch(&gpu.device)? else {
        let message = "a submitted batch runs once, so it cannot join a CUDA graph; use `prepare`";
        return Err(Code::Unsupported.error(message));
    };
    // SAFETY: `for_launch` checked the stream, which is held.
    let side = unsafe { side_stream_or_stage(gpu, raw_stream, &mut admission.ops) };
    admission.sort();
    let (mut ops, completion) = admission.into_parts();
    let (requests, state) = (completion.requests, completion.state.clone());
    let control = gpu.control_block(requests, thread_blocks_for(&ops))?;
    let launch = control.counted_launch()?;
    let mut enqueued = Vec::new();
    for backend in completion.backends() {
        backend.totals.stream_batches.fetch_add(1, Relaxed);
        if let Some(side) = side.as_ref().filter(|_| backend.takes_device_memory) {
            let takes = |op: &mut Op| op.path == Enqueued && op.backend as usize == backend.index;
            let taken = ops.extract_if(.., takes).collect();
            enqueued.extend(enqueue(gpu, raw_stream, side.clone(), backend, taken));
        }
    }
    let has_enqueued = !enqueued.is_empty();
    let progress = Mutex::new((enqueued, completion));
    let batch = SubmittedBatch { shared: gpu.shared.clone(), ops: Arc::new(ops), progress };
    let id = gpu.register(RegisteredBatch::once(control.clone(), Arc::new(batch)));
    // SAFETY: `for_launch` checked the stream. The registered batch keeps the control block, the
    // requests' memory and (by its gate guard) the slots, until the kernel has ended or is lost.
    if let Err(error) = unsafe { gpu.kernel.launch(raw_stream, control.thread_blocks, launch) } {
        if has_enqueued {
            let _ = stream.synchronize();
        }
        gpu.send(Message::KernelLost { batch: Some(id), error: error.clone() });
        // Wait for the guards to be released, since a refused batch must leave its memory free.
        state.outcome.wait(std::time::Duration::MAX);
        return Err(error);
    }
    Ok(Batch::new(requests, state, Some((control.device_status(), control))))
}

/// The side stream for the ops that plugins would put on `stream`, if there are any. When none
/// is free, those ops are staged instead.
///
/// # Safety
///
/// `stream` must be live, and on this GPU.
unsafe fn side_stream_or_stage(
    gpu: &Gpu,
    stream: CUstream,
    ops: &mut [Op],
) -> Option<Result<Arc<SideStream>>> {
    let is_wanted = gpu.schedulers.iter().any(|scheduler| scheduler.backend.takes_device_memory)
        && ops.iter().any(|op| op.path == Enqueued);
    if !is_wanted {
        return None;
    }
    // SAFETY: the caller vouches for the stream.
    let side = unsafe { SideStream::for_stream(&gpu.device, stream) }.transpose();
    if side.is_none() {
        ops.iter_mut().filter(|op| op.path == Enqueued).for_each(|op| op.path = Staged);
        ops.sort_by_key(Op::chunk_key);
    }
    side
}

fn enqueue(
    gpu: &Gpu,
    stream: CUstream,
    side: Result<Arc<SideStream>>,
    backend: &Arc<Backend>,
    ops: Vec<Op>,
) -> Option<PluginTransfers> {
    let backend = (!ops.is_empty()).then(|| backend.clone())?;
    let requests: Vec<RawRequest> = ops.iter().map(|op| op.raw).collect();
    let transfers = backend.shared.with_plugins(|plugins| {
        let (side, datapath) = (side.clone()?, &backend.components(plugins).datapath);
        // SAFETY: the ops are this backend's. The batch keeps their memory, their targets and
        // the result until its kernel, which comes after them on the stream, has ended. A side
        // stream lasts, and `run` gives it to one thread at a time.
        let enqueue = |raw| plugin_result(unsafe { datapath.enqueue(raw, requests[..].into()) });
        // SAFETY: `submit_on_stream` checked the stream, and holds it.
        unsafe { side.run(&gpu.device, stream, enqueue) }
    });
    Some(PluginTransfers { backend, ops, transfers, _side: side })
}

impl BatchOwner for SubmittedBatch {
    fn begin(&self) -> RunInput {
        let (enqueued, completion) = &mut *self.progress.lock();
        let mut failures = std::mem::take(&mut completion.report.failures);
        for PluginTransfers { backend, ops, transfers, .. } in &*enqueued {
            let mut counts = Counts::default();
            for (index, op) in ops.iter().enumerate() {
                let all = transfers.as_ref().map_err(Error::clone);
                let result = all.and_then(|all| plugin_result(all.result(index)));
                counts.add(op.direction(), op.raw.length, result.is_ok());
                failures.extend(result.err().map(|error| (op.index(), error)));
            }
            backend.totals.add(&counts, true);
        }
        RunInput { ops: self.ops.clone(), failures }
    }

    fn end(&self, _: u64, report: Report) {
        self.progress.lock().1.report = report;
    }

    fn close(&self, runs: u64, cause: &Error) {
        if runs == 0 {
            let (enqueued, BatchCompletion { requests, report, .. }) = &mut *self.progress.lock();
            report.failures = (0..*requests).map(|index| (index, cause.clone())).collect();
            if cause.code() == Code::DeviceError {
                // After a GPU fault, nothing says when a plugin's transfers end, so leak them.
                enqueued.drain(..).for_each(|one| std::mem::forget(one.transfers));
            }
        }
    }
}

impl Drop for SubmittedBatch {
    fn drop(&mut self) {
        let (enqueued, _) = self.progress.get_mut();
        enqueued.drain(..).for_each(|one| self.shared.dispose(one.transfers));
        if let Some(ops) = Arc::get_mut(&mut self.ops) {
            self.shared.spare_lists.keep(std::mem::take(ops));
        }
    }
}
