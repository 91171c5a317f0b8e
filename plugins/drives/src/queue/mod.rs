//! The queue that serves every [`Layout`]. Each `poll` takes requests through these steps:
//!
//! 1. `requests.rs` splits each into fragments, which are contiguous in one file.
//! 2. `plan.rs` merges neighbouring fragments into commands, and chooses each one's [`Route`].
//! 3. A command waits in this file for room, a descriptor and perhaps a lock.
//! 4. `in_flight.rs` hands it to the engine, and then completes or retries its fragments.

mod in_flight;
mod plan;
mod requests;

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use in_flight::{CommandResources, InFlight};
use plan::{Fragment, Route};
use requests::{Command, RequestTable};
use tutti_os::lock::LOCK_TIMEOUT;
use tutti_sdk::{Code, Direction, Error, Queue, Request, Result, Wait};

use crate::engine::Engine;
use crate::file::handle::{EdgeLock, Handle};
use crate::layout::Layout;
use crate::stats::{Counter, Stats};

/// How long a queue waits before it tries a taken lock again.
const LOCK_RETRY: Duration = Duration::from_micros(50);

pub(crate) struct FileQueue<L: Layout> {
    in_flight: InFlight,
    requests: RequestTable<L>,
    /// Commands that have not started, by route, so that a lack of bounce buffers or a taken lock
    /// holds up no direct command. `Tail` commands share the list of `Edge`, as both need a lock.
    waiting: [VecDeque<Command>; 3],
    stats: Arc<Stats>,
}

/// Why a command cannot start.
enum StartError {
    /// No descriptor is free until a running command ends.
    Descriptors,
    /// Someone else has locked its block or, under passthrough, has its file open.
    Lock,
    PastTheEnd,
    Failed(Error),
}

impl<L: Layout> FileQueue<L> {
    pub(crate) fn new(engine: Box<dyn Engine>, stats: Arc<Stats>) -> Result<Self> {
        let (in_flight, requests) = (InFlight::new(engine)?, RequestTable::new());
        Ok(Self { in_flight, requests, waiting: Default::default(), stats })
    }

    /// Starts as many of a route's waiting commands as it can, and says whether any met a lock.
    fn start(&mut self, route: Route) -> bool {
        let (list, mut blocked) = (route as usize, false);
        for _ in 0..self.waiting[list].len() {
            let has_room = |command: &mut Command| self.in_flight.has_room(command.route);
            let Some(mut command) = self.waiting[list].pop_front_if(has_room) else {
                break;
            };
            match self.acquire_resources(&mut command) {
                Ok(resources) => self.in_flight.start(&self.requests, command, resources),
                Err(StartError::PastTheEnd) => self.requests.fail_past_end(command),
                Err(StartError::Failed(error)) => self.requests.fail(command, &error),
                Err(StartError::Lock) => {
                    blocked = true;
                    self.waiting[list].push_back(command);
                }
                Err(StartError::Descriptors) => {
                    self.waiting[list].push_front(command);
                    break;
                }
            }
        }
        blocked
    }

    fn acquire_resources(&mut self, command: &mut Command) -> Result<CommandResources, StartError> {
        let mut handle = self.descriptor(command)?;
        let (file, mut guard) = (self.requests.file(&command.first), None);
        if let Some(state) = file.passthrough.get() {
            handle = file.leasable(handle).map_err(StartError::Failed)?;
            let taken = file.pin_extents(state, &handle, command.first.direction);
            let taken = taken.map_err(StartError::Failed)?.ok_or(StartError::Lock)?;
            // The last block's unused end must stay zeros, but the drive would accept a write.
            let (size, writes) = (taken.map.size, command.first.direction == Direction::Write);
            let mut ends = self.requests.fragments(command).map(Fragment::end);
            if command.first.offset >= size || (writes && ends.any(|end| end > size)) {
                return Err(StartError::PastTheEnd);
            }
            guard = Some(taken);
        }
        Ok(CommandResources { lock: self.lock(command, &handle)?, guard, handle })
    }

    fn descriptor(&mut self, command: &Command) -> Result<Arc<Handle>, StartError> {
        let file = self.requests.file(&command.first);
        Ok(match file.cached_handle() {
            Some(handle) => {
                self.in_flight.counts.add(Counter::DescriptorCacheHits, 1);
                handle
            }
            // With a full cache, wait only for our own commands: other queues' may never end.
            None if !self.in_flight.is_empty() && !file.cache.make_room(1) => {
                return Err(StartError::Descriptors);
            }
            None => file.handle().map_err(|error| match error.code() {
                Code::ResourceExhausted if !self.in_flight.is_empty() => StartError::Descriptors,
                _ => StartError::Failed(error),
            })?,
        })
    }

    fn lock(
        &mut self,
        command: &mut Command,
        handle: &Arc<Handle>,
    ) -> Result<Option<EdgeLock>, StartError> {
        let file = self.requests.file(&command.first);
        let bytes = match command.route {
            Route::Direct | Route::Bounce => return Ok(None),
            Route::Edge => command.span.clone(),
            Route::Tail => {
                let page = u64::from(file.alignment.page);
                command.span.start / page * page..command.span.end.next_multiple_of(page)
            }
        };
        match handle.try_lock(bytes) {
            Ok(Some(lock)) => Ok(Some(lock)),
            Ok(None) => {
                let is_first_try = command.blocked_since.is_none();
                self.in_flight.counts.add(Counter::EdgeLockWaits, is_first_try.into());
                match command.blocked_since.get_or_insert_with(Instant::now).elapsed() {
                    waited if waited < LOCK_TIMEOUT => Err(StartError::Lock),
                    _ => Err(StartError::Failed(file.lock_timeout_error())),
                }
            }
            Err(error) => Err(match error.raw_os_error() {
                Some(libc::EMFILE) if !self.in_flight.is_empty() => StartError::Descriptors,
                _ => StartError::Failed(file.error("lock a block of", error)),
            }),
        }
    }

    fn advance(&mut self, mut timeout: Option<Duration>) -> io::Result<()> {
        self.requests.has_completed = false;
        self.requests.plan(&mut self.in_flight.counts, |command| {
            let list = if command.route == Route::Tail { Route::Edge } else { command.route };
            self.waiting[list as usize].push_back(command);
        });
        let blocked =
            self.start(Route::Edge) | self.start(Route::Bounce) | self.start(Route::Direct);
        if self.requests.has_completed {
            timeout = Some(Duration::ZERO);
        } else if blocked {
            timeout = Some(timeout.unwrap_or(Duration::MAX).min(LOCK_RETRY));
        }
        if self.in_flight.is_empty() {
            if blocked {
                std::thread::sleep(timeout.unwrap_or_default());
            }
            return Ok(());
        }
        self.in_flight.reap(&mut self.requests, timeout)?;
        // Finish every locked command before returning, and start no new one. The caller may not
        // poll again soon, or may next wait for another queue that needs one of these blocks.
        while self.in_flight.holds_locks() {
            self.start(Route::Direct);
            self.in_flight.reap(&mut self.requests, None)?;
        }
        Ok(())
    }
}

impl<L: Layout> Queue<L> for FileQueue<L> {
    fn submit(&mut self, request: Request<L>) {
        self.requests.insert(request);
    }

    fn poll(&mut self, wait: Wait<'_>) -> Result<()> {
        let advanced = self.advance(wait.timeout());
        self.stats.publish(&mut self.in_flight.counts);
        advanced.map_err(|error| Error::io("cannot reach the kernel's I/O queue", &error))
    }
}

impl<L: Layout> Drop for FileQueue<L> {
    fn drop(&mut self) {
        // If draining fails, the requests are dropped, so that the host never reuses their memory.
        if self.in_flight.drain() {
            let error = "the queue closed before this request ended; submit it again";
            self.requests.abort(&Code::DeviceError.error(error));
        }
    }
}
