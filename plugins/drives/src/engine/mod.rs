//! Engines: the ways in which a command reaches the kernel.
#![allow(unsafe_code)]

mod kernel_ring;
mod reread;
mod ring;
mod threads;
mod uring;

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Weak};
use std::time::Duration;

use reread::Rereading;
use ring::PinBudget;
pub(crate) use ring::Ring;
use rustix_futex_sync::Mutex;
use threads::{Pool, Threads};
use tutti_sdk::{Code, Diagnostics, Direction, Region, Result};
use uring::Uring;

use crate::config::EngineChoice;
use crate::file::Handle;
use crate::monitor::{Fallback, Monitor, Tally};
use crate::passthrough::NvmeCommand;

/// The most commands that one engine runs at once.
pub(crate) const DEPTH: usize = 512;

/// A run of memory, laid out as the kernel takes it.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Segment {
    pub(crate) address: usize,
    pub(crate) length: usize,
}

const _: () = assert!(size_of::<Segment>() == size_of::<libc::iovec>());

/// Where a transfer starts.
#[derive(Clone, Copy)]
pub(crate) enum Address {
    /// In a file.
    Offset(u64),
    /// In a namespace, whose generic device is the transfer's handle. Only for passthrough's rings.
    Blocks(NvmeCommand),
}

/// One read or write of a contiguous range of a file.
pub(crate) struct Transfer<'a> {
    pub(crate) direction: Direction,
    pub(crate) handle: &'a Arc<Handle>,
    /// A descriptor to use in place of the handle's own.
    pub(crate) through: Option<BorrowedFd<'a>>,
    pub(crate) address: Address,
    pub(crate) segments: &'a [Segment],
    /// The caller's registration, if all the memory lies in one.
    pub(crate) region: Option<Region>,
    /// The file is on tmpfs.
    pub(crate) is_in_memory: bool,
}

/// A command's tag, and the bytes that it moved.
pub(crate) type Completion = (usize, io::Result<usize>);

pub(crate) trait Engine: Send {
    /// Adds a command, which starts no later than the next [`wait`](Self::wait).
    ///
    /// # Safety
    ///
    /// The descriptor, the slice of segments and the memory that they describe must stay valid until
    /// `wait` reports `tag`. Tags are below [`DEPTH`], and no two unreported commands share one.
    unsafe fn start(&mut self, tag: usize, transfer: Transfer<'_>, tally: &mut Tally);

    /// Reports the commands that have ended, waiting up to `timeout` for one. It may return early.
    fn wait(&mut self, timeout: Option<Duration>, ended: &mut Vec<Completion>) -> io::Result<()>;
}

/// Makes the engine of each queue of a datapath.
pub(crate) struct Engines {
    choice: EngineChoice,
    uses_rings: bool,
    /// The ring that showed that io_uring works, kept for the first queue.
    first: Mutex<Option<Uring>>,
    rings: Mutex<Vec<Weak<Ring>>>,
    budget: Arc<PinBudget>,
    pool: Arc<Pool>,
    monitor: Arc<Monitor>,
}

impl Engines {
    pub(crate) fn new(choice: EngineChoice, monitor: &Arc<Monitor>) -> Result<Self> {
        let mut engines = Self {
            choice,
            uses_rings: false,
            first: Mutex::default(),
            rings: Mutex::default(),
            budget: Arc::new(PinBudget::new(monitor.clone())),
            pool: Arc::new(threads::pool()),
            monitor: monitor.clone(),
        };
        // cuFile is for device memory, and the rest goes as it would without it.
        let first = if choice == EngineChoice::Threads { None } else { engines.ring()? };
        engines.uses_rings = first.is_some();
        engines.first = Mutex::new(first);
        Ok(engines)
    }

    pub(crate) fn make(&self) -> Result<Box<dyn Engine>> {
        let first = self.first.lock().take();
        let ring = if first.is_none() && self.uses_rings { self.ring()? } else { first };
        let engine: Box<dyn Engine> = match ring {
            Some(ring) => Box::new(ring),
            None => Box::new(Threads::new(self.pool.clone())),
        };
        let rereads = reread::is_needed(&rustix::system::uname().release().to_string_lossy());
        Ok(if rereads { Box::new(Rereading::new(engine)) } else { engine })
    }

    /// A new ring, or `None` if there can be none and threads may stand in.
    fn ring(&self) -> Result<Option<Uring>> {
        let is_passthrough = self.choice == EngineChoice::Passthrough;
        let error = match Uring::new(self.budget.clone(), is_passthrough) {
            Ok(uring) => {
                let mut rings = self.rings.lock();
                rings.retain(|ring| ring.strong_count() > 0);
                rings.push(Arc::downgrade(uring.ring()));
                return Ok(Some(uring));
            }
            Err(error) => error,
        };
        let (code, remedy) = match error.raw_os_error() {
            Some(libc::ENOMEM) => {
                (Code::ResourceExhausted, "raise the memlock limit (`ulimit -l`)")
            }
            Some(libc::EMFILE | libc::ENFILE) => {
                (Code::ResourceExhausted, "raise the descriptor limit (`ulimit -n`)")
            }
            Some(libc::EINVAL) if is_passthrough => (Code::Unsupported, "use Linux 5.19 or later"),
            _ => (
                Code::Unsupported,
                "use Linux 5.11 or later, and allow io_uring in the seccomp profile and in the \
                 sysctl `kernel.io_uring_disabled`",
            ),
        };
        if self.choice == EngineChoice::IoUring || is_passthrough {
            return Err(code.error(format!(
                "io_uring is unavailable: {error}; {remedy}, or set `io_engine` to `auto`"
            )));
        }
        self.monitor.fall_back(Fallback::Uring, || {
            format!("io_uring is unavailable: {error}, so I/O runs on a pool of threads; {remedy}")
        });
        Ok(None)
    }

    pub(crate) fn forget_region(&self, id: u64) {
        let rings: Vec<_> = self.rings.lock().iter().filter_map(Weak::upgrade).collect();
        rings.iter().for_each(|ring| ring.forget_region(id));
    }

    pub(crate) fn report(&self, into: &mut Diagnostics) {
        into.engine = match self.choice {
            EngineChoice::Passthrough => "passthrough",
            _ if self.uses_rings => "io_uring",
            _ => "threads",
        }
        .into();
        into.counters.insert("registered_buffer_bytes".into(), self.budget.pinned_bytes());
    }
}
