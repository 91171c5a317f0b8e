//! A poller with a pretend GPU and drive around it.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender, bounded, unbounded};
use rustix_futex_sync::Mutex;
use tutti_sdk::abi::copy_shared;

use super::kernel;
use crate::gpu::ring::*;
use crate::io::{OnDone, Op, Report, Tally, Way};
use crate::memory::Pages;
use crate::{Code, Direction, Error, Outcome};

pub(super) fn copy(from: usize, to: usize, length: usize) {
    // SAFETY: every address comes from a `Shared` or a vector that its test keeps alive.
    unsafe { copy_shared(from as _, to as _, length) }
}

/// Bytes that several threads reach by address.
pub(super) struct Shared(Pages, usize);

impl Shared {
    pub(super) fn random(seed: u64, length: usize) -> Self {
        // A period that is odd shows any misplaced block, and is quick to make.
        let mut period = vec![0; 65_537];
        fastrand::Rng::with_seed(seed).fill(&mut period);
        let (bytes, pages) =
            (period.repeat(length / period.len() + 1), Pages::new(length).unwrap());
        copy(bytes.as_ptr() as _, pages.address(), length);
        Self(pages, length)
    }

    pub(super) fn address(&self) -> usize {
        self.0.address()
    }

    pub(super) fn len(&self) -> usize {
        self.1
    }

    pub(super) fn to_vec(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.1];
        copy(self.address(), bytes.as_mut_ptr() as _, self.1);
        bytes
    }
}

pub(super) fn op(
    direction: Direction,
    object: &Shared,
    offset: usize,
    memory: &Shared,
    at: usize,
    length: usize,
) -> Op {
    let mut op = Op { way: Way::Staged, ..Op::BLANK };
    (op.raw.target, op.raw.offset) = (object.address(), offset as u64);
    (op.raw.address, op.raw.length) = (memory.address() + at, length);
    op.set_direction(direction);
    op
}

pub(super) fn numbered(mut ops: Vec<Op>) -> Vec<Op> {
    ops.iter_mut().zip(0..).for_each(|(op, tag)| op.raw.tag = tag);
    ops
}

#[derive(Default)]
pub(super) struct Drive {
    pub(super) transfers: AtomicUsize,
    /// The slot of each staged transfer, in order.
    pub(super) slots: Mutex<Vec<usize>>,
    pub(super) hangs: AtomicBool,
    hung: Mutex<Vec<(Vec<Op>, OnDone)>>,
}

impl Drive {
    pub(super) const BAD_OFFSET: usize = 1 << 40;

    fn issue(&self, ops: Vec<Op>, on_done: OnDone) {
        self.transfers.fetch_add(1, Relaxed);
        if self.hangs.load(Relaxed) {
            self.hung.lock().push((ops, on_done));
        } else {
            thread::spawn(move || on_done(serve(&ops)));
        }
    }

    pub(super) fn hung(&self) -> usize {
        self.hung.lock().len()
    }

    pub(super) fn recover(&self) {
        self.hung.lock().drain(..).for_each(|(ops, on_done)| on_done(serve(&ops)));
    }
}

fn serve(ops: &[Op]) -> Report {
    let mut report = Report::default();
    for op @ Op { raw, .. } in ops {
        if raw.offset as usize == Drive::BAD_OFFSET {
            report.failures.push((op.index(), Code::DataLoss.error("bad sector")));
            continue;
        }
        match op.direction() {
            Direction::Read => copy(raw.target + raw.offset as usize, raw.address, raw.length),
            Direction::Write => copy(raw.address, raw.target + raw.offset as usize, raw.length),
        }
        report.checksums.extend(op.checksum.then(|| (op.index(), op.crc32c())));
    }
    report
}

/// The drive, and where the staging memory is.
struct Backend(Arc<Drive>, usize);

impl Drives for Backend {
    fn issue(&self, mut ops: Vec<Op>, staging: Option<usize>, on_done: OnDone) {
        if let Some(slot) = staging {
            self.0.slots.lock().push(slot);
            for op in &mut ops {
                (op.raw.address, op.way) = (self.1 + slot + op.raw.address, Way::Host);
            }
        }
        self.0.issue(ops, on_done);
    }

    fn count(&self, _: u32, _: &Tally) {}
}

pub(super) struct Rig {
    pub(super) drive: Arc<Drive>,
    pub(super) worries: Receiver<()>,
    boards: Arc<Boards>,
    tables: Arc<Block>,
    events: Sender<Event>,
    next_station: AtomicU64,
    poller: Option<JoinHandle<()>>,
    _staging: Pages,
}

impl Rig {
    pub(super) fn new(stall_limit: Duration) -> Self {
        let (staging, drive) = (Pages::new(STAGING_BYTES).unwrap(), Arc::<Drive>::default());
        let ((events, inbox), (worry, worries)) = (unbounded(), bounded(1));
        let boards = Boards::new(|length| {
            let pages = Pages::new(length)?;
            // SAFETY: the arena owns these new pages.
            Ok(unsafe { Arena::new(pages.address(), pages.address(), Box::new(pages)) })
        });
        let boards = boards.unwrap();
        let slots = Slots::new(&boards, staging.address()).unwrap();
        let (tables, backend) =
            (slots.tables(), Box::new(Backend(drive.clone(), staging.address())));
        let poller = Poller::new(slots, backend, events.clone(), worry, stall_limit);
        let (poller, next_station) = (Some(thread::spawn(move || poller.run(&inbox))), 0.into());
        Self { drive, worries, boards, tables, events, next_station, poller, _staging: staging }
    }

    pub(super) fn send(&self, event: Event) {
        self.events.send(event).unwrap();
    }

    pub(super) fn submit(&self, ops: Vec<Op>, rejected: Vec<(usize, Error)>) -> Pending {
        self.open(ops, rejected, true)
    }

    pub(super) fn prepare(&self, ops: Vec<Op>) -> Pending {
        self.open(ops, Vec::new(), false)
    }

    fn open(&self, mut ops: Vec<Op>, rejected: Vec<(usize, Error)>, is_once: bool) -> Pending {
        let requests = ops.len() + rejected.len();
        let board = Arc::new(Board::new(&self.boards, &self.tables, requests, 3).unwrap());
        let launch = if is_once { board.counted_launch() } else { board.captured_launch() };
        let (ends, outcomes) = unbounded();
        ops.sort_by_key(Op::kind);
        let owner = Arc::new(Script { ops: Arc::new(ops), rejected, ends });
        let station = if is_once { Station::once } else { Station::prepared };
        let id = self.next_station.fetch_add(1, Relaxed);
        self.send(Event::Opened(id, station(board.clone(), owner)));
        Pending { id, board, launch: launch.unwrap(), outcomes }
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.send(Event::Stop);
        self.poller.take().unwrap().join().unwrap();
    }
}

struct Script {
    ops: Arc<Vec<Op>>,
    rejected: Vec<(usize, Error)>,
    ends: Sender<Outcome>,
}

impl Owner for Script {
    fn begin(&self) -> Work {
        Work { ops: self.ops.clone(), failures: self.rejected.clone() }
    }

    fn end(&self, _: u64, report: Report) {
        let _ = self.ends.send(Outcome::new(self.ops.len() + self.rejected.len(), report));
    }

    fn close(&self, runs: u64, cause: &Error) {
        if runs == 0 {
            self.end(0, Report { failures: vec![(0, cause.clone())], ..Report::default() });
        }
    }
}

pub(super) struct Pending {
    pub(super) id: u64,
    pub(super) board: Arc<Board>,
    pub(super) launch: Launch,
    outcomes: Receiver<Outcome>,
}

impl Pending {
    /// Gives the statuses that the next kernel sees.
    pub(super) fn run_kernel(&self) -> Vec<u32> {
        kernel::run(&self.launch, self.board.blocks)
    }

    pub(super) fn has_ended(&self) -> bool {
        !self.outcomes.is_empty()
    }

    /// Of the next run to end.
    pub(super) fn outcome(&self) -> Outcome {
        self.outcomes.recv().unwrap()
    }

    /// Waits until the owner has been dropped, with no further run.
    pub(super) fn await_release(&self) {
        assert!(self.outcomes.recv().is_err());
    }
}
