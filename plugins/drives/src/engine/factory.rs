//! Chooses a datapath's engine, and makes one for each of its queues.

use std::io;
use std::sync::{Arc, Weak};

use rustix_futex_sync::Mutex;
use tutti_sdk::Code::{ResourceExhausted, Unsupported};
use tutti_sdk::{Diagnostics, Result};

use super::Engine;
use super::polling::Polling;
use super::reread::{self, Rereading};
use super::ring::{PinBudget, Ring};
use super::threads::{BACKLOG_MAX, Pool, THREADS_MAX, Threads};
use super::uring::Uring;
use crate::config::{DataPathConfig, EngineChoice, OR_AUTO};
use crate::stats::{Fallback, Stats};

pub(crate) struct EngineFactory {
    choice: EngineChoice,
    polls: bool,
    uses_rings: bool,
    /// The ring that showed that io_uring works, kept for the first queue.
    first: Mutex<Option<Uring>>,
    rings: Arc<Rings>,
    pool: Arc<Pool>,
}

/// The rings of one datapath.
pub(super) struct Rings {
    is_passthrough: bool,
    all: Mutex<Vec<Weak<Ring>>>,
    budget: Arc<PinBudget>,
    pub(super) stats: Arc<Stats>,
}

impl Rings {
    pub(super) fn make(&self, is_polled: bool) -> io::Result<Uring> {
        let ring = Arc::new(Ring::new(self.budget.clone(), self.is_passthrough, is_polled)?);
        let mut all = self.all.lock();
        all.retain(|ring| ring.strong_count() > 0);
        all.push(Arc::downgrade(&ring));
        Ok(Uring::new(ring))
    }
}

impl EngineFactory {
    pub(crate) fn new(config: &DataPathConfig, stats: &Arc<Stats>) -> Result<Self> {
        let choice = config.io_engine;
        let rings = Rings {
            is_passthrough: config.uses_passthrough(),
            all: Mutex::default(),
            budget: Arc::new(PinBudget::new(stats.clone())),
            stats: stats.clone(),
        };
        let mut factory = Self {
            choice,
            polls: config.polls(),
            uses_rings: false,
            first: Mutex::default(),
            rings: Arc::new(rings),
            pool: Arc::new(Pool::new(THREADS_MAX, Some(BACKLOG_MAX))),
        };
        // The `cufile` choice covers only device memory. Host memory is served as under `auto`.
        let first = if choice == EngineChoice::Threads { None } else { factory.new_ring()? };
        factory.uses_rings = first.is_some();
        factory.first = Mutex::new(first);
        Ok(factory)
    }

    pub(crate) fn make(&self) -> Result<Box<dyn Engine>> {
        let first = self.first.lock().take();
        let ring = if first.is_none() && self.uses_rings { self.new_ring()? } else { first };
        let engine: Box<dyn Engine> = match ring {
            Some(ring) if self.polls => Box::new(Polling::new(ring, self.rings.clone())),
            Some(ring) => Box::new(ring),
            None => Box::new(Threads::new(self.pool.clone())),
        };
        let rereads = reread::is_needed(&rustix::system::uname().release().to_string_lossy());
        Ok(if rereads { Box::new(Rereading::new(engine)) } else { engine })
    }

    /// A new ring, or `None` if io_uring is unavailable and the config allows threads instead.
    fn new_ring(&self) -> Result<Option<Uring>> {
        let is_passthrough = self.rings.is_passthrough;
        let error = match self.rings.make(false) {
            Ok(uring) => return Ok(Some(uring)),
            Err(error) => error,
        };
        let (code, remedy) = match error.raw_os_error() {
            Some(libc::ENOMEM) => (ResourceExhausted, "raise the memlock limit (`ulimit -l`)"),
            Some(libc::EMFILE | libc::ENFILE) => {
                (ResourceExhausted, "raise the descriptor limit (`ulimit -n`)")
            }
            Some(libc::EINVAL) if is_passthrough => (Unsupported, "use Linux 5.19 or later"),
            _ => (
                Unsupported,
                "use Linux 5.11 or later, and allow io_uring in the seccomp profile and in the \
                 sysctl `kernel.io_uring_disabled`",
            ),
        };
        let cause = format!("io_uring is unavailable: {error}");
        if self.choice == EngineChoice::IoUring || is_passthrough {
            return Err(code.error(format!("{cause}; {remedy}, {OR_AUTO}")));
        }
        let message = || format!("{cause}, so I/O runs on a pool of threads; {remedy}");
        self.rings.stats.fall_back(Fallback::Uring, message);
        Ok(None)
    }

    pub(crate) fn forget_region(&self, id: u64) {
        let rings: Vec<_> = self.rings.all.lock().iter().filter_map(Weak::upgrade).collect();
        rings.iter().for_each(|ring| ring.forget_region(id));
    }

    pub(crate) fn report(&self, into: &mut Diagnostics) {
        into.engine = String::from(match self.choice {
            EngineChoice::Passthrough => "passthrough",
            _ if self.uses_rings => "io_uring",
            _ => "threads",
        });
        into.counters.insert("registered_buffer_bytes".into(), self.rings.budget.pinned_bytes());
    }
}
