//! The queue that serves every layout.
//!
//! The [`Ledger`] cuts requests into pieces, the planner merges those into commands, and each
//! command waits here for room, a descriptor and perhaps a lock before it joins the [`Flights`].

mod bounce;
mod flight;
mod ledger;
mod plan;

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use flight::{Equipment, Flights};
use ledger::{Command, Ledger};
pub(crate) use plan::COMMAND_BYTES_MAX;
use plan::{Piece, Route};
use tutti_sdk::{Code, Direction, Error, Queue, Request, Result, Wait};

use crate::Layout;
use crate::engine::Engine;
use crate::file::{EdgeLock, Handle};
use crate::monitor::{Counter, Monitor};

pub(crate) struct FileQueue<L: Layout> {
    flights: Flights,
    ledger: Ledger<L>,
    /// Commands that have not started, by [`Lane`], so that each kind waits only for what it needs.
    lanes: [VecDeque<Command>; 3],
    monitor: Arc<Monitor>,
}

#[derive(Clone, Copy)]
enum Lane {
    Direct,
    Bounced,
    Locked,
}

/// Why a command cannot start.
enum Obstacle {
    Descriptors,
    /// Someone else has its block, or under passthrough its file.
    Lock,
    PastTheEnd,
    Failed(Error),
}

impl<L: Layout> FileQueue<L> {
    pub(crate) fn new(engine: Box<dyn Engine>, monitor: Arc<Monitor>) -> Result<Self> {
        let flights = Flights::new(engine)
            .map_err(|error| Error::io("cannot map a queue's bounce buffers", &error))?;
        Ok(Self { flights, ledger: Ledger::new(), lanes: Default::default(), monitor })
    }

    fn plan(&mut self) {
        self.ledger.plan(&mut self.flights.tally, |command| {
            let lane = match command.route {
                Route::Direct => Lane::Direct,
                Route::Bounce => Lane::Bounced,
                Route::Edge | Route::Tail => Lane::Locked,
            };
            self.lanes[lane as usize].push_back(command);
        });
    }

    /// Starts what it can of a lane, and says whether a command found its block locked.
    fn start(&mut self, lane: Lane) -> bool {
        let mut blocked = false;
        for _ in 0..self.lanes[lane as usize].len() {
            let has_room = |command: &mut Command| self.flights.has_room(command.route);
            let Some(mut command) = self.lanes[lane as usize].pop_front_if(has_room) else { break };
            match self.equip(&mut command) {
                Ok(equipment) => self.flights.start(&self.ledger, command, equipment),
                Err(Obstacle::PastTheEnd) => self.ledger.trim(command),
                Err(Obstacle::Failed(error)) => self.ledger.fail(command, &error),
                Err(Obstacle::Lock) => {
                    blocked = true;
                    self.lanes[lane as usize].push_back(command);
                }
                Err(Obstacle::Descriptors) => {
                    self.lanes[lane as usize].push_front(command);
                    break;
                }
            }
        }
        blocked
    }

    fn equip(&mut self, command: &mut Command) -> Result<Equipment, Obstacle> {
        let mut handle = self.descriptor(command)?;
        let (file, mut grip) = (self.ledger.file(&command.first), None);
        if let Some(mapped) = file.mapped.get() {
            let leasable = file.leasable(handle).map_err(|error| file.error("reopen", error));
            handle = leasable.map_err(Obstacle::Failed)?;
            let taken = file.grip(mapped, &handle, command.first.direction);
            let taken = taken.map_err(Obstacle::Failed)?.ok_or(Obstacle::Lock)?;
            // Past the end is the rest of the last block, which must stay zeros.
            let is_beyond =
                |piece: &Piece| piece.direction == Direction::Write && piece.end() > taken.map.size;
            if command.first.offset >= taken.map.size || self.ledger.pieces(command).any(is_beyond)
            {
                return Err(Obstacle::PastTheEnd);
            }
            grip = Some(taken);
        }
        Ok(Equipment { lock: self.lock(command, &handle)?, grip, handle })
    }

    fn descriptor(&mut self, command: &Command) -> Result<Arc<Handle>, Obstacle> {
        let file = self.ledger.file(&command.first);
        Ok(match file.cached_handle() {
            Some(handle) => {
                self.flights.tally.add(Counter::DescriptorCacheHits, 1);
                handle
            }
            // Our own commands will free a descriptor. Those of other queues might never.
            None if !self.flights.is_empty() && !file.make_room() => {
                return Err(Obstacle::Descriptors);
            }
            None => file.handle().map_err(|error| match error.code() {
                Code::ResourceExhausted if !self.flights.is_empty() => Obstacle::Descriptors,
                _ => Obstacle::Failed(error),
            })?,
        })
    }

    fn lock(
        &mut self,
        command: &mut Command,
        handle: &Arc<Handle>,
    ) -> Result<Option<EdgeLock>, Obstacle> {
        let file = self.ledger.file(&command.first);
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
                self.flights
                    .tally
                    .add(Counter::EdgeLockWaits, command.blocked_since.is_none().into());
                if command.blocked_since.get_or_insert_with(Instant::now).elapsed()
                    < EdgeLock::PATIENCE
                {
                    return Err(Obstacle::Lock);
                }
                Err(Obstacle::Failed(EdgeLock::timed_out(file)))
            }
            Err(error)
                if error.raw_os_error() == Some(libc::EMFILE) && !self.flights.is_empty() =>
            {
                Err(Obstacle::Descriptors)
            }
            Err(error) => Err(Obstacle::Failed(file.error("lock a block of", error))),
        }
    }

    fn advance(&mut self, mut timeout: Option<Duration>) -> io::Result<()> {
        self.ledger.has_completed = false;
        self.plan();
        let blocked =
            self.start(Lane::Locked) | self.start(Lane::Bounced) | self.start(Lane::Direct);
        if self.ledger.has_completed {
            timeout = Some(Duration::ZERO);
        } else if blocked {
            timeout = Some(timeout.unwrap_or(Duration::MAX).min(EdgeLock::RETRY));
        }
        if self.flights.is_empty() {
            if blocked {
                std::thread::sleep(timeout.unwrap_or_default());
            }
            return Ok(());
        }
        self.flights.reap(&mut self.ledger, timeout)?;
        // The caller may not poll again for a long time, or may next wait for another queue that
        // needs one of these blocks. So no lock outlasts the poll that took it, and none is waited
        // for meanwhile.
        while self.flights.holds_locks() {
            self.start(Lane::Direct);
            self.flights.reap(&mut self.ledger, None)?;
        }
        Ok(())
    }
}

impl<L: Layout> Queue<L> for FileQueue<L> {
    fn submit(&mut self, request: Request<L>) {
        self.ledger.admit(request);
    }

    fn poll(&mut self, wait: Wait<'_>) -> Result<()> {
        let advanced = self.advance(wait.timeout());
        self.monitor.publish(&mut self.flights.tally);
        advanced.map_err(|error| Error::io("cannot reach the kernel's I/O queue", &error))
    }
}

impl<L: Layout> Drop for FileQueue<L> {
    fn drop(&mut self) {
        // Otherwise the requests are dropped, which tells the host never to reuse their memory.
        if self.flights.drain() {
            let error = "the queue closed before this request ended; submit it again";
            self.ledger.abort(&Code::DeviceError.error(error));
        }
    }
}
