//! Batches that are ordered on a GPU stream, and staged for backends that know only host memory.
//!
//! `ring` is the protocol and makes no CUDA calls; `cuda` makes them all. The other files join the
//! two: `once` for submitted batches, `prepared` and `list` for those that repeat. `copy` is for
//! callers that stage bytes themselves.
#![allow(unsafe_code)]

mod copy;
mod cuda;
mod list;
mod once;
mod pins;
mod prepared;
mod ring;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread::JoinHandle;
use std::time::Duration;

pub(crate) use copy::DeviceCopier;
use crossbeam_channel::Sender;
use cuda::Kernel;
pub use cuda::{Accelerator, Event as StreamMark, Stream, accelerators};
pub(crate) use cuda::{Device, DeviceAllocation, PinnedPages};
pub use list::ListEntry;
pub(crate) use pins::{Pin, PinUse, Pins};
pub use prepared::Prepared;
pub(crate) use ring::Board;
use ring::{Arena, Block, Boards, Drives, Event, Poller, STAGING_BYTES, Slots, Station};
use rustix_futex_sync::Mutex;

use crate::io::{Backend, OnDone, Op, Tally};
use crate::memory::Region;
use crate::runtime::shared::Shared;
use crate::{MemoryKind, Result, threads};

/// How long a started batch may go without any of its transfers ending.
const STALL_LIMIT: Duration = Duration::from_secs(30);

pub(crate) struct Gpu {
    pub(crate) device: Arc<Device>,
    shared: Arc<Shared>,
    backends: Vec<Arc<Backend>>,
    kernel: Arc<Kernel>,
    boards: Arc<Boards>,
    tables: Arc<Block>,
    /// Keeps the slots mapped until the backends have stopped.
    staging: Option<Arc<Region>>,
    events: Sender<Event>,
    next_station: AtomicU64,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

struct Backends {
    all: Vec<Arc<Backend>>,
    staging: Arc<Region>,
}

impl Drives for Backends {
    fn issue(&self, mut ops: Vec<Op>, staging: Option<usize>, on_done: OnDone) {
        if let Some(slot) = staging.map(|offset| self.staging.address + offset) {
            ops.iter_mut().for_each(|op| op.set_memory(&self.staging, slot + op.raw.address));
        }
        self.all[ops[0].backend as usize].run(ops, None, on_done);
    }

    fn count(&self, backend: u32, tally: &Tally) {
        self.all[backend as usize].totals.add(tally, true);
    }
}

impl Gpu {
    pub(crate) fn start(
        device: Arc<Device>,
        shared: &Arc<Shared>,
        backends: Vec<Arc<Backend>>,
    ) -> Result<Self> {
        let boards = Boards::new(arenas(device.clone()))?;
        let pages = PinnedPages::new(&device, STAGING_BYTES)?;
        let (address, slots) = (pages.address(), Slots::new(&boards, pages.device_address())?);
        let staging =
            Region::new(shared, address, STAGING_BYTES, MemoryKind::Pinned, Box::new(pages));
        let staging = Arc::new(staging);
        let (events, inbox) = crossbeam_channel::unbounded();
        let gpu = Self {
            kernel: Arc::new(Kernel::load(&device)?),
            device,
            shared: shared.clone(),
            backends: backends.clone(),
            boards,
            tables: slots.tables(),
            staging: Some(staging.clone()),
            events: events.clone(),
            next_station: AtomicU64::new(0),
            threads: Mutex::default(),
        };
        let worry = gpu.start_watchdog()?;
        let drives = Box::new(Backends { all: backends, staging });
        let poller = Poller::new(slots, drives, events, worry, STALL_LIMIT);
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
                let _ = events.send(Event::KernelLost { station: None, error });
            }
        })?;
        self.threads.lock().push(thread);
        Ok(worry)
    }

    fn board(&self, requests: usize, blocks: u32) -> Result<Arc<Board>> {
        Board::new(&self.boards, &self.tables, requests, blocks).map(Arc::new)
    }

    fn open(&self, station: Station) -> u64 {
        let id = self.next_station.fetch_add(1, Relaxed);
        self.send(Event::Opened(id, station));
        id
    }

    fn send(&self, event: Event) {
        // The poller stops only when no batch holds a pass, and then it needs no news.
        let _ = self.events.send(event);
    }

    /// Makes prepared batches let go of the runtime, once their launches on streams have ended.
    pub(crate) fn close(&self) {
        self.send(Event::Closing(None));
    }

    /// Ends the threads. No batch may remain.
    pub(crate) fn stop(&self) {
        self.send(Event::Stop);
        std::mem::take(&mut *self.threads.lock()).into_iter().for_each(threads::join);
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        // A plugin that abandoned a request may still use its slot.
        std::mem::forget(self.staging.take_if(|staging| staging.shared.is_tainted()));
    }
}

fn arenas(device: Arc<Device>) -> impl Fn(usize) -> Result<Arena> + Send + Sync {
    move |length| {
        let pages = PinnedPages::new(&device, length)?;
        let (host, device) = (pages.address(), pages.device_address());
        // SAFETY: `pages` keeps this page-aligned memory mapped at both addresses.
        Ok(unsafe { Arena::new(host, device, Box::new(pages)) })
    }
}
