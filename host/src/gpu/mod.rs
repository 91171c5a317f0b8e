//! Batches that are ordered on a GPU stream, and staged for backends that know only host memory.
//!
//! `ring` is the protocol and makes no CUDA calls; `cuda` makes them all. This file joins the two.
#![allow(unsafe_code)]

mod cuda;
mod ring;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread::JoinHandle;
use std::time::Duration;

use crossbeam_channel::Sender;
use cuda::Kernel;
pub use cuda::{Accelerator, Stream, accelerators};
pub(crate) use cuda::{Device, DeviceAllocation, PinnedPages};
pub(crate) use ring::Board;
use ring::{Arena, Boards, Event, Flight, Plan, Poller, STAGING_BYTES};
use rustix_futex_sync::Mutex;

use crate::io::{Admission, Backend, BatchState, Op};
use crate::memory::Region;
use crate::runtime::shared::Shared;
use crate::{MemoryKind, Outcome, Result, threads};

/// How long a started batch may go without any of its transfers ending.
const STALL_LIMIT: Duration = Duration::from_secs(30);

pub(crate) struct Gpu {
    pub(crate) device: Arc<Device>,
    kernel: Kernel,
    boards: Arc<Boards>,
    /// The device address of the first staging slot.
    slots: usize,
    /// Keeps the slots mapped until the backends have stopped.
    staging: Arc<Region>,
    events: Sender<Event>,
    next_flight: AtomicU64,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

impl Gpu {
    pub(crate) fn start(
        device: Arc<Device>,
        shared: &Arc<Shared>,
        backends: Vec<Arc<Backend>>,
    ) -> Result<Self> {
        let pages = PinnedPages::new(&device, STAGING_BYTES)?;
        let (address, slots) = (pages.address(), pages.device_address()?);
        let staging =
            Region::new(shared, address, STAGING_BYTES, MemoryKind::Pinned, Box::new(pages));
        let staging = Arc::new(staging);
        let (events, inbox) = crossbeam_channel::unbounded();
        let gpu = Self {
            kernel: Kernel::load(&device)?,
            boards: Boards::new(arenas(device.clone()))?,
            device,
            slots,
            staging: staging.clone(),
            events: events.clone(),
            next_flight: AtomicU64::new(0),
            threads: Mutex::default(),
        };
        let worry = gpu.start_watchdog()?;
        let issue = Box::new(move |mut ops: Vec<Op>, slot: Option<usize>, on_done| {
            if let Some(slot) = slot {
                ops.iter_mut()
                    .for_each(|op| op.set_memory(&staging, address + slot + op.raw.address));
            }
            backends[ops[0].backend as usize].run(ops, on_done);
        });
        let poller = Poller::new(issue, events, worry, STALL_LIMIT);
        let cpus = shared.placement.gpu_thread.as_ref();
        let thread = threads::spawn_io("tutti-gpu", cpus, move || poller.run(&inbox));
        gpu.threads.lock().push(thread.inspect_err(|_| gpu.stop())?);
        Ok(gpu)
    }

    /// After a fault in any kernel of the context, ours never start or finish. The poller may make
    /// no CUDA call to find that out, so it asks this thread, which ends when the poller does.
    fn start_watchdog(&self) -> Result<Sender<()>> {
        let (worry, worries) = crossbeam_channel::bounded(1);
        let (device, events) = (self.device.clone(), self.events.clone());
        let thread = threads::spawn("tutti-gpu-watch", move || {
            for error in worries.iter().filter_map(|()| device.check_alive().err()) {
                let _ = events.send(Event::KernelLost { flight: None, error });
            }
        })?;
        self.threads.lock().push(thread);
        Ok(worry)
    }

    /// Hands the batch to the poller, and only then launches its kernel, as a launch may block
    /// until the kernel has ended.
    pub(crate) fn submit(
        &self,
        stream: &Stream,
        admission: Admission,
        state: Arc<BatchState>,
    ) -> Result<Arc<Board>> {
        let stream = stream.for_launch(&self.device)?;
        let Admission { ops, holds, requests, rejected, .. } = admission;
        let plan = Plan::new(ops)?;
        let board = Arc::new(Board::new(&self.boards, &plan, requests)?);
        for backend in holds.backends() {
            backend.totals.stream_batches.fetch_add(1, Relaxed);
        }
        let (ended, staging) = (state.clone(), self.staging.clone());
        let flight = Flight::new(plan, board.clone(), rejected, move |report| {
            if !report.abandoned.is_empty() {
                std::mem::forget(staging);
            }
            holds.release(&report);
            ended.finish(Outcome::new(requests, report));
        });
        let id = self.next_flight.fetch_add(1, Relaxed);
        self.send(Event::Submitted(id, Box::new(flight)));
        // SAFETY: `for_launch` checked the stream. The flight keeps the board and the requests'
        // memory until the kernel has finished or is lost, and its pass keeps the slots.
        if let Err(error) = unsafe { self.kernel.launch(stream, board.launch(self.slots)) } {
            self.send(Event::KernelLost { flight: Some(id), error: error.clone() });
            // A refused batch must leave its memory free.
            drop(state.wait(Duration::MAX));
            return Err(error);
        }
        Ok(board)
    }

    fn send(&self, event: Event) {
        // The poller stops only when no batch holds a pass, and then it needs no news.
        let _ = self.events.send(event);
    }

    /// Ends the threads. No batch may remain.
    pub(crate) fn stop(&self) {
        self.send(Event::Stop);
        std::mem::take(&mut *self.threads.lock()).into_iter().for_each(threads::join);
    }
}

fn arenas(device: Arc<Device>) -> impl Fn(usize) -> Result<Arena> + Send + Sync {
    move |length| {
        let pages = PinnedPages::new(&device, length)?;
        let (host, device) = (pages.address(), pages.device_address()?);
        // SAFETY: `pages` keeps this page-aligned memory mapped at both addresses.
        Ok(unsafe { Arena::new(host, device, Box::new(pages)) })
    }
}
