//! Batches that run any number of times, also in CUDA graphs.
#![allow(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::Sender;
use rustix_futex_sync::{Condvar, Mutex};
use tutti_os::fork::ProcessLocal;

use super::Gpu;
use super::kernel::Kernel;
use super::list::List;
use super::ring::batch::RegisteredBatch;
use super::ring::chunker::thread_blocks_for;
use super::ring::control_block::{ControlBlock, THREAD_BLOCKS_MAX};
use super::ring::poller::Message;
use super::ring::pool::PinnedBuffer;
use super::ring::run::{BatchOwner, RunInput};
use crate::cuda::device::Device;
use crate::cuda::stream::Stream;
use crate::io::admission::{Admission, BatchGuards};
use crate::io::backend::Backend;
use crate::io::batch::Outcome;
use crate::io::target::Target;
use crate::memory::Memory;
use crate::op::{Op, Report};
use crate::{Code, Error, Result};

const OUTCOMES_KEPT: usize = 1024;

/// A batch that has been checked once, and runs each time that a stream reaches one of its launches.
///
/// Until it is dropped, its memory and targets count as in use. Dropping it waits for nothing.
/// Launches on streams still run, and then it closes: replays of a graph move nothing from there
/// on, and have [`Code::NotReady`] as their statuses.
pub struct Prepared(ProcessLocal<Inner>);

struct Inner {
    device: Arc<Device>,
    resources: Arc<LaunchResources>,
    log: Arc<RunLog>,
    id: u64,
    messages: Sender<Message>,
}

/// Everything that a graph's replay touches, even after the runtime has gone.
struct LaunchResources {
    kernel: Arc<Kernel>,
    control: Arc<ControlBlock>,
    list: Option<Arc<PinnedBuffer>>,
}

/// The outcomes of a prepared batch, which the poller writes and its handle waits for.
#[derive(Default)]
struct RunLog {
    runs: Mutex<Runs>,
    changed: Condvar,
}

#[derive(Default)]
struct Runs {
    /// The number of requests of each run under way, by run number.
    requests: BTreeMap<u64, usize>,
    started: u64,
    outcomes: BTreeMap<u64, Outcome>,
    closed: Option<Error>,
    /// Whether the memory and targets are free again.
    has_released: bool,
    abandoned: BTreeSet<usize>,
}

enum Source {
    Fixed { ops: Arc<Vec<Op>>, requests: usize },
    Listed(List),
}

/// The poller's side of a [`Prepared`].
struct PreparedBatch {
    /// Dropped before the guards, so that a resize never finds a list's pin in its way.
    source: Option<Source>,
    guards: Option<BatchGuards>,
    backends: Vec<Arc<Backend>>,
    log: Arc<RunLog>,
}

impl Prepared {
    pub(crate) fn new(gpu: &Gpu, mut admission: Admission) -> Result<Self> {
        admission.sort();
        let Admission { ops, guards, requests, .. } = admission;
        let control = gpu.control_block(requests, thread_blocks_for(&ops))?;
        Ok(Self::register(gpu, control, Source::Fixed { ops: Arc::new(ops), requests }, guards))
    }

    pub(crate) fn with_list(
        gpu: &Gpu,
        mut admission: Admission,
        targets: &[&Target],
        memories: &[&Memory],
        capacity: usize,
    ) -> Result<Self> {
        let list = List::new(gpu, &mut admission, targets, memories, capacity)?;
        let control = gpu.control_block(capacity, THREAD_BLOCKS_MAX)?;
        Ok(Self::register(gpu, control, Source::Listed(list), admission.guards))
    }

    fn register(
        gpu: &Gpu,
        control: Arc<ControlBlock>,
        source: Source,
        guards: BatchGuards,
    ) -> Self {
        let list = if let Source::Listed(it) = &source { Some(it.buffer.clone()) } else { None };
        let kernel = gpu.kernel.clone();
        let resources = Arc::new(LaunchResources { kernel, control: control.clone(), list });
        let backends = gpu.schedulers.iter().map(|scheduler| scheduler.backend.clone()).collect();
        let (source, guards, log) = (Some(source), Some(guards), Arc::<RunLog>::default());
        let owner = Arc::new(PreparedBatch { source, guards, backends, log: log.clone() });
        let id = gpu.register(RegisteredBatch::prepared(control, owner));
        let (device, messages) = (gpu.device.clone(), gpu.messages.clone());
        Self(ProcessLocal::new(Inner { device, resources, log, id, messages }))
    }

    /// Puts one run on `stream`, ordered as by [`submit_on`](crate::StorageRuntime::submit_on). If
    /// the stream is capturing, each replay of that graph is a run.
    ///
    /// A run that starts before the last one has ended fails with [`Code::Busy`].
    pub fn launch(&self, stream: &Stream) -> Result<()> {
        let Inner { device, resources, .. } = self.0.get()?;
        let (stream, capture) = stream.for_launch(device)?;
        let launch = match &capture {
            None => resources.control.counted_launch()?,
            Some(graph) => {
                device.enter(|| graph.keep(Box::new(resources.clone())))?;
                resources.control.captured_launch()?
            }
        };
        // SAFETY: `for_launch` checked the stream. The batch stays registered for a counted launch.
        // A graph keeps the resources, and once the batch has closed the kernel touches no more.
        let launched =
            unsafe { resources.kernel.launch(stream, resources.control.thread_blocks, launch) };
        if launched.is_err() && capture.is_none() {
            resources.control.uncount_launch();
        }
        launched
    }

    /// The device address of the statuses of the run that its stream has last passed: one `u32` for
    /// the batch, then one for each request. 0 is success, and anything else a [`Code`].
    ///
    /// It is valid while this value, or a graph that captured it, exists.
    pub fn device_status(&self) -> *const u32 {
        self.0.peek().resources.control.device_status() as *const u32
    }

    /// For a [list](crate::StorageRuntime::prepare_list), its device address: a `u64` that counts
    /// the requests, then a [`ListEntry`](crate::ListEntry) for each. Valid as `device_status` is.
    pub fn device_list(&self) -> Option<*mut u64> {
        self.0.peek().resources.list.as_ref().map(|list| list.device_address() as *mut u64)
    }

    /// How many runs have started. They are numbered from 0.
    pub fn runs(&self) -> u64 {
        self.0.get().map_or(0, |inner| inner.log.runs.lock().started)
    }

    /// Drops it, and waits up to `timeout` until its memory and targets are free.
    pub fn close(self, timeout: Duration) -> Result<()> {
        let log = self.0.get()?.log.clone();
        drop(self);
        let runs =
            log.changed.wait_timeout_while(log.runs.lock(), timeout, |runs| !runs.has_released).0;
        let message = "a launch has not ended; the batch closes once it has";
        runs.has_released.then_some(()).ok_or_else(|| Code::Timeout.error(message))
    }

    /// Waits up to `timeout` for run number `run` to end. The last 1024 outcomes are kept.
    pub fn wait(&self, run: u64, timeout: Duration) -> Result<Outcome> {
        let log = &self.0.get()?.log;
        let is_pending = |runs: &mut Runs| {
            runs.requests.contains_key(&run) || run >= runs.started && runs.closed.is_none()
        };
        let mut runs = log.changed.wait_timeout_while(log.runs.lock(), timeout, is_pending).0;
        if is_pending(&mut runs) {
            return Err(Code::Timeout.error(format!("run {run} has not ended; wait again")));
        }
        let closed = runs.closed.clone().filter(|_| run >= runs.started);
        let forgotten = || {
            let message = format!("run {run} is not among the last {OUTCOMES_KEPT}; ask sooner");
            Code::OutOfRange.error(message)
        };
        runs.outcomes.get(&run).cloned().ok_or_else(|| closed.unwrap_or_else(forgotten))
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        // A runtime that has stopped has closed the batch already.
        let _ = self.messages.send(Message::Close(Some(self.id)));
    }
}

impl fmt::Debug for Prepared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Prepared").field("runs", &self.runs()).finish_non_exhaustive()
    }
}

impl BatchOwner for PreparedBatch {
    fn begin(&self) -> RunInput {
        let grants: Vec<_> = self.backends.iter().map(|backend| backend.check_grant()).collect();
        let (requests, input) = match self.source.as_ref().expect("only the drop takes it") {
            Source::Listed(list) => list.read(|op| {
                grants[op.backend as usize].clone()?;
                self.backends[op.backend as usize].check_direction(op.direction())
            }),
            Source::Fixed { ops, requests } if grants.iter().all(Result::is_ok) => {
                (*requests, RunInput { ops: ops.clone(), ..RunInput::default() })
            }
            Source::Fixed { ops, requests } => {
                let refusal = |op: &Op| grants[op.backend as usize].clone().err();
                let failures =
                    ops.iter().filter_map(|op| Some((op.index(), refusal(op)?))).collect();
                let ops = ops.iter().filter(|op| refusal(op).is_none()).copied().collect();
                (*requests, RunInput { ops: Arc::new(ops), failures })
            }
        };
        let runs = &mut *self.log.runs.lock();
        runs.requests.insert(runs.started, requests);
        runs.started += 1;
        input
    }

    fn end(&self, run: u64, mut report: Report) {
        let mut runs = self.log.runs.lock();
        runs.abandoned.append(&mut report.abandoned);
        let requests = runs.requests.remove(&run).expect("a run that has begun");
        runs.outcomes.insert(run, Outcome::new(requests, report));
        if runs.outcomes.len() > OUTCOMES_KEPT {
            runs.outcomes.pop_first();
        }
        self.log.changed.notify_all();
    }

    fn close(&self, _: u64, cause: &Error) {
        self.log.runs.lock().closed = Some(cause.clone());
        self.log.changed.notify_all();
    }
}

impl Drop for PreparedBatch {
    fn drop(&mut self) {
        self.source = None;
        let abandoned = std::mem::take(&mut self.log.runs.lock().abandoned);
        self.guards.take().into_iter().for_each(|guards| guards.release(&abandoned));
        self.log.runs.lock().has_released = true;
        self.log.changed.notify_all();
    }
}
