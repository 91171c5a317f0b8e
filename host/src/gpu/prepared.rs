//! Batches that run any number of times, also in CUDA graphs.
#![allow(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::Sender;
use rustix_futex_sync::{Condvar, Mutex};

use super::cuda::{Device, Kernel};
use super::list::List;
use super::ring::{self, BLOCKS_MAX, Block, Board, Event, Owner, Station, Work};
use super::{Gpu, Stream};
use crate::io::{Admission, Backend, Holds, Op, Report};
use crate::{Code, Error, Memory, Outcome, Result, Target};
use tutti_os::fork::ProcessLocal;

const OUTCOMES_KEPT: usize = 1024;

/// A batch that has been checked once, and runs each time that a stream reaches one of its launches.
///
/// Until it is dropped, its memory and targets count as in use. Dropping it waits for nothing.
/// Launches on streams still run, and then it closes: replays of a graph move nothing from there
/// on, and have [`Code::NotReady`] as their statuses.
pub struct Prepared(ProcessLocal<Inner>);

struct Inner {
    device: Arc<Device>,
    parts: Arc<Parts>,
    log: Arc<Log>,
    station: u64,
    events: Sender<Event>,
}

/// All that a replay touches, even after the runtime has gone.
struct Parts {
    kernel: Arc<Kernel>,
    board: Arc<Board>,
    list: Option<Arc<Block>>,
}

#[derive(Default)]
struct Log {
    runs: Mutex<Runs>,
    changed: Condvar,
}

#[derive(Default)]
struct Runs {
    /// How many requests each run that is under way has, oldest first.
    requests: BTreeMap<u64, usize>,
    started: u64,
    outcomes: BTreeMap<u64, Outcome>,
    closed: Option<Error>,
    has_released: bool,
    abandoned: BTreeSet<usize>,
}

enum Source {
    Fixed { ops: Arc<Vec<Op>>, requests: usize },
    Listed(List),
}

struct Keeper {
    /// Before the holds, which say that the objects can be resized again.
    source: Option<Source>,
    holds: Option<Holds>,
    backends: Vec<Arc<Backend>>,
    log: Arc<Log>,
}

impl Gpu {
    pub(crate) fn prepare(&self, mut admission: Admission) -> Result<Prepared> {
        admission.sort();
        let Admission { ops, holds, requests, .. } = admission;
        let board = self.board(requests, ring::blocks_for(&ops))?;
        Ok(self.keep(board, Source::Fixed { ops: Arc::new(ops), requests }, holds))
    }

    pub(crate) fn prepare_list(
        &self,
        mut admission: Admission,
        targets: &[&Target],
        memories: &[&Memory],
        capacity: usize,
    ) -> Result<Prepared> {
        let list =
            List::new((&self.boards, &self.shared), &mut admission, targets, memories, capacity)?;
        Ok(self.keep(self.board(capacity, BLOCKS_MAX)?, Source::Listed(list), admission.holds))
    }

    fn keep(&self, board: Arc<Board>, source: Source, holds: Holds) -> Prepared {
        let list = if let Source::Listed(list) = &source { Some(list.block.clone()) } else { None };
        let parts = Arc::new(Parts { kernel: self.kernel.clone(), board: board.clone(), list });
        let (log, backends) = (Arc::<Log>::default(), self.backends.clone());
        let keeper =
            Keeper { source: Some(source), holds: Some(holds), backends, log: log.clone() };
        let station = self.open(Station::prepared(board, Arc::new(keeper)));
        let (device, events) = (self.device.clone(), self.events.clone());
        Prepared(ProcessLocal::new(Inner { device, parts, log, station, events }))
    }
}

impl Prepared {
    /// Puts one run on `stream`, ordered as by [`submit_on`](crate::StorageRuntime::submit_on). If
    /// the stream is capturing, each replay of that graph is a run.
    ///
    /// A run that starts before the last one has ended fails with [`Code::Busy`].
    pub fn launch(&self, stream: &Stream) -> Result<()> {
        let Inner { device, parts, .. } = self.0.get()?;
        let (stream, capture) = stream.for_launch(device)?;
        let launch = match &capture {
            None => parts.board.counted_launch()?,
            Some(graph) => {
                device.enter(|| graph.keep(Box::new(parts.clone())))?;
                parts.board.captured_launch()?
            }
        };
        // SAFETY: `for_launch` checked the stream. The station stays for a counted launch, and a
        // graph keeps the parts, which are all that the kernel touches once the station has closed.
        let launched = unsafe { parts.kernel.launch(stream, parts.board.blocks, launch) };
        if launched.is_err() && capture.is_none() {
            parts.board.uncount_launch();
        }
        launched
    }

    /// The device address of the statuses of the run that its stream has last passed: one `u32` for
    /// the batch, then one for each request. 0 is success, and anything else a [`Code`].
    ///
    /// It is valid while this value, or a graph that captured it, exists.
    pub fn device_status(&self) -> *const u32 {
        self.0.peek().parts.board.device_status() as *const u32
    }

    /// For a [list](crate::StorageRuntime::prepare_list), its device address: a `u64` that counts
    /// the requests, then a [`ListEntry`](crate::ListEntry) for each. Valid as `device_status` is.
    pub fn device_list(&self) -> Option<*mut u64> {
        self.0.peek().parts.list.as_ref().map(|list| list.device_address() as *mut u64)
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
        let fault = "a launch has not ended; the batch closes once it has";
        runs.has_released.then_some(()).ok_or_else(|| Code::Timeout.error(fault))
    }

    /// Waits up to `timeout` for run number `run` to end. The last 1024 outcomes are kept.
    pub fn wait(&self, run: u64, timeout: Duration) -> Result<Outcome> {
        let log = &self.0.get()?.log;
        let is_due = |runs: &mut Runs| {
            runs.requests.contains_key(&run) || run >= runs.started && runs.closed.is_none()
        };
        let mut runs = log.changed.wait_timeout_while(log.runs.lock(), timeout, is_due).0;
        if is_due(&mut runs) {
            return Err(Code::Timeout.error(format!("run {run} has not ended; wait again")));
        }
        let closed = runs.closed.clone().filter(|_| run >= runs.started);
        runs.outcomes.get(&run).cloned().ok_or_else(|| {
            closed.unwrap_or_else(|| {
                Code::OutOfRange
                    .error(format!("run {run} is not among the last {OUTCOMES_KEPT}; ask sooner"))
            })
        })
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        // A runtime that has stopped has closed the station already.
        let _ = self.events.send(Event::Closing(Some(self.station)));
    }
}

impl fmt::Debug for Prepared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Prepared").field("runs", &self.runs()).finish_non_exhaustive()
    }
}

impl Owner for Keeper {
    fn begin(&self) -> Work {
        let grants: Vec<_> = self.backends.iter().map(|backend| backend.check_grant()).collect();
        let (requests, work) = match self.source.as_ref().expect("only the drop takes it") {
            Source::Listed(list) => list.read(|op| {
                grants[op.backend as usize].clone()?;
                self.backends[op.backend as usize].allow(op.direction())
            }),
            Source::Fixed { ops, requests } if grants.iter().all(Result::is_ok) => {
                (*requests, Work { ops: ops.clone(), ..Work::default() })
            }
            Source::Fixed { ops, requests } => {
                let refusal = |op: &Op| grants[op.backend as usize].clone().err();
                let failures =
                    ops.iter().filter_map(|op| Some((op.index(), refusal(op)?))).collect();
                let ops = ops.iter().filter(|op| refusal(op).is_none()).copied().collect();
                (*requests, Work { ops: Arc::new(ops), failures })
            }
        };
        let runs = &mut *self.log.runs.lock();
        runs.requests.insert(runs.started, requests);
        runs.started += 1;
        work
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

impl Drop for Keeper {
    fn drop(&mut self) {
        self.source = None;
        let abandoned = std::mem::take(&mut self.log.runs.lock().abandoned);
        self.holds.take().into_iter().for_each(|holds| holds.release(&abandoned));
        self.log.runs.lock().has_released = true;
        self.log.changed.notify_all();
    }
}
