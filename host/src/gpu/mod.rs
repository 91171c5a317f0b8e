//! Batches that are ordered on a GPU stream, and staged for backends that know only host memory.
//!
//! Read `submitted` first: it hands a batch to the poller and launches its `kernel`. `prepared` and
//! `list` do so for batches that repeat. `ring` is the protocol between the poller and the kernel,
//! and makes no CUDA calls. `copy` is separate, for callers that stage bytes themselves.
#![allow(unsafe_code)]

pub(crate) mod copy;
mod kernel;
pub(crate) mod list;
pub(crate) mod prepared;
mod ring;
pub(crate) mod submitted;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread::JoinHandle;
use std::time::Duration;

use crossbeam_channel::Sender;
use rustix_futex_sync::Mutex;
use tutti_os::thread::spawn;

use self::kernel::Kernel;
use self::ring::batch::RegisteredBatch;
use self::ring::control_block::ControlBlock;
use self::ring::poller::{Message, Poller};
use self::ring::pool::{Arena, PinnedBuffer, PinnedPool};
use self::ring::run::{Backends, PollerContext, RunId};
use self::ring::slots::{STAGING_BYTES, Slots};
use crate::cuda::device::Device;
use crate::io::scheduler::Scheduler;
use crate::memory::device::PinnedPages;
use crate::memory::region::{MemoryKind, Region};
use crate::op::{Counts, Op};
use crate::shared::Shared;
use crate::{Result, threads};

/// How long a started batch may go without any of its transfers ending.
const STALL_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) struct Gpu {
    pub(crate) device: Arc<Device>,
    shared: Arc<Shared>,
    schedulers: Vec<Arc<Scheduler>>,
    kernel: Arc<Kernel>,
    pool: Arc<PinnedPool>,
    tables: Arc<PinnedBuffer>,
    /// Keeps the staging memory mapped until the backends have stopped.
    staging: Option<Arc<Region>>,
    messages: Sender<Message>,
    next_batch_id: AtomicU64,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

/// The backends, for ops whose addresses may be offsets in a staging slot.
struct StagedBackends {
    schedulers: Vec<Arc<Scheduler>>,
    staging: Arc<Region>,
    messages: Sender<Message>,
}

impl Backends for StagedBackends {
    fn issue(&self, run: RunId, chunk: usize, staging: Option<usize>, mut ops: Vec<Op>) {
        if let Some(slot) = staging.map(|offset| self.staging.address + offset) {
            ops.iter_mut().for_each(|op| self.staging.assign(op, slot + op.raw.address));
        }
        let messages = self.messages.clone();
        let on_done = move |report| _ = messages.send(Message::TransferDone { run, chunk, report });
        self.schedulers[ops[0].backend as usize].submit(ops, None, Box::new(on_done));
    }

    fn count_in_place(&self, backend: u32, counts: &Counts) {
        self.schedulers[backend as usize].backend.totals.add(counts, true);
    }
}

impl Gpu {
    pub(crate) fn start(
        device: Arc<Device>,
        shared: &Arc<Shared>,
        schedulers: Vec<Arc<Scheduler>>,
    ) -> Result<Self> {
        let pool_device = device.clone();
        let pool = PinnedPool::new(move |length| {
            let pages = PinnedPages::new(&pool_device, length)?;
            // SAFETY: `pages` keeps this page-aligned memory mapped at both addresses.
            Ok(unsafe { Arena::new(pages.address(), pages.device_address(), Box::new(pages)) })
        })?;
        let pages = PinnedPages::new(&device, STAGING_BYTES)?;
        let (address, slots) = (pages.address(), Slots::new(&pool, pages.device_address())?);
        let staging =
            Region::new(shared, address, STAGING_BYTES, MemoryKind::Pinned, Box::new(pages));
        let staging = Arc::new(staging);
        let (messages, inbox) = crossbeam_channel::unbounded();
        let gpu = Self {
            kernel: Arc::new(Kernel::load(&device)?),
            device,
            shared: shared.clone(),
            schedulers: schedulers.clone(),
            pool,
            tables: slots.tables(),
            staging: Some(staging.clone()),
            messages: messages.clone(),
            next_batch_id: AtomicU64::new(0),
            threads: Mutex::default(),
        };
        let watchdog = gpu.start_watchdog()?;
        let backends = Box::new(StagedBackends { schedulers, staging, messages });
        let poller = Poller::new(PollerContext { slots, backends }, watchdog, STALL_TIMEOUT);
        let cpus = shared.placement.gpu_thread.as_ref();
        let thread = threads::spawn_io("tutti-gpu", cpus, move || poller.run(&inbox));
        gpu.threads.lock().push(thread.inspect_err(|_| gpu.stop())?);
        Ok(gpu)
    }

    /// After a fault in any kernel of the context, the ring's kernels never start or finish. The
    /// poller may make no CUDA call to find that out, so it asks this thread, which ends with it.
    fn start_watchdog(&self) -> Result<Sender<()>> {
        let (watchdog, probes) = crossbeam_channel::bounded(1);
        let (device, messages) = (self.device.clone(), self.messages.clone());
        let thread = spawn("tutti-gpu-watch", move || {
            for error in probes.iter().filter_map(|()| device.check_alive().err()) {
                let _ = messages.send(Message::KernelLost { batch: None, error });
            }
        })?;
        self.threads.lock().push(thread);
        Ok(watchdog)
    }

    fn control_block(&self, requests: usize, thread_blocks: u32) -> Result<Arc<ControlBlock>> {
        ControlBlock::new(&self.pool, &self.tables, requests, thread_blocks).map(Arc::new)
    }

    fn register(&self, batch: RegisteredBatch) -> u64 {
        let id = self.next_batch_id.fetch_add(1, Relaxed);
        self.send(Message::Register(id, batch));
        id
    }

    fn send(&self, message: Message) {
        // The poller stops only when no batch is left, and then no message matters.
        let _ = self.messages.send(message);
    }

    /// Closes every prepared batch once its launches on streams have ended, so shutdown can go on.
    pub(crate) fn close(&self) {
        self.send(Message::Close(None));
    }

    /// Ends the threads. No batch may remain.
    pub(crate) fn stop(&self) {
        self.send(Message::Stop);
        std::mem::take(&mut *self.threads.lock()).into_iter().for_each(threads::join);
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        // A plugin that abandoned a request may still use its slot.
        std::mem::forget(self.staging.take_if(|staging| staging.shared.has_abandoned_requests()));
    }
}
