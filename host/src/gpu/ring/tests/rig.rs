//! A poller with a pretend GPU and drive around it.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender, bounded, unbounded};
use rustix_futex_sync::Mutex;
use tutti_sdk::abi::{RawRequest, copy_shared};

use crate::gpu::ring::board::*;
use crate::gpu::ring::{Arena, Boards, Event, Flight, Plan, Poller, SLOT_BYTES, STAGING_BYTES};
use crate::io::{OnDone, Op, Report};
use crate::memory::Pages;
use crate::{Code, Direction, Error, Outcome};

fn copy(from: usize, to: usize, length: usize) {
    // SAFETY: every address comes from a `Shared` or a vector that its test keeps alive.
    unsafe { copy_shared(from as _, to as _, length) }
}

fn word(base: usize, index: usize) -> &'static AtomicU32 {
    // SAFETY: every base comes from a board that the calling `Pending` keeps alive.
    unsafe { AtomicU32::from_ptr((base + 4 * index) as _) }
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
    let raw = RawRequest {
        tag: 0,
        target: object.address(),
        offset: offset as u64,
        address: memory.address() + at,
        length,
        region_id: 0,
        region_address: 0,
        region_length: 0,
        flags: if direction == Direction::Write { RawRequest::WRITE } else { 0 },
    };
    Op { raw, backend: 0, checksum: false, on_device: true }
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

pub(super) struct Rig {
    pub(super) drive: Arc<Drive>,
    pub(super) worries: Receiver<()>,
    staging: Pages,
    boards: Arc<Boards>,
    events: Sender<Event>,
    next_flight: AtomicU64,
    poller: Option<JoinHandle<()>>,
}

impl Rig {
    pub(super) fn new(stall_limit: Duration) -> Self {
        let (staging, drive) = (Pages::new(STAGING_BYTES).unwrap(), Arc::<Drive>::default());
        let ((events, inbox), (worry, worries)) = (unbounded(), bounded(1));
        let (slots, backend) = (staging.address(), drive.clone());
        let issue = Box::new(move |mut ops: Vec<Op>, slot: Option<usize>, on_done| {
            if let Some(slot) = slot {
                backend.slots.lock().push(slot);
                for op in &mut ops {
                    (op.raw.address, op.on_device) = (slots + slot + op.raw.address, false);
                }
            }
            backend.issue(ops, on_done);
        });
        let poller = Poller::new(issue, events.clone(), worry, stall_limit);
        let boards = Boards::new(|length| {
            let pages = Pages::new(length)?;
            // SAFETY: the arena owns these new pages.
            Ok(unsafe { Arena::new(pages.address(), pages.address(), Box::new(pages)) })
        });
        let poller = Some(thread::spawn(move || poller.run(&inbox)));
        Self {
            drive,
            worries,
            staging,
            boards: boards.unwrap(),
            events,
            next_flight: 0.into(),
            poller,
        }
    }

    pub(super) fn send(&self, event: Event) {
        self.events.send(event).unwrap();
    }

    pub(super) fn submit(&self, ops: Vec<Op>, rejected: Vec<(usize, Error)>) -> Pending {
        let (requests, plan) = (ops.len() + rejected.len(), Plan::new(ops).unwrap());
        let board = Arc::new(Board::new(&self.boards, &plan, requests).unwrap());
        let (end, outcome) = bounded(1);
        let on_end = move |report| _ = end.send(Outcome::new(requests, report));
        let flight = Box::new(Flight::new(plan, board.clone(), rejected, on_end));
        self.send(Event::Submitted(self.next_flight.fetch_add(1, Relaxed), flight));
        Pending { board, requests, outcome }
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.send(Event::Stop);
        self.poller.take().unwrap().join().unwrap();
    }
}

pub(super) struct Pending {
    board: Arc<Board>,
    requests: usize,
    outcome: Receiver<Outcome>,
}

impl Pending {
    /// Does what `kernel.cu` does, on three blocks. Gives the statuses that the next kernel sees.
    pub(super) fn run_kernel(&self, rig: &Rig) -> Vec<u32> {
        let (launch, tickets) = (self.board.launch(rig.staging.address()), AtomicUsize::new(0));
        word(launch.header, STARTED).store(1, Release);
        thread::scope(|scope| (0..3).for_each(|_| _ = scope.spawn(|| block(&launch, &tickets))));
        wait(&launch, word(launch.header, VERDICT));
        self.finish(&launch)
    }

    /// Ends the kernel with no copy made and no verdict.
    pub(super) fn give_up(&self, rig: &Rig) -> Vec<u32> {
        let launch = self.board.launch(rig.staging.address());
        word(launch.header, STARTED).store(1, Release);
        self.finish(&launch)
    }

    fn finish(&self, launch: &Launch) -> Vec<u32> {
        let status = |index| word(self.board.device_status(), index).load(Relaxed);
        let statuses = (0..=self.requests).map(status).collect();
        word(launch.header, FINISHED).store(1, Release);
        statuses
    }

    pub(super) fn has_ended(&self) -> bool {
        !self.outcome.is_empty()
    }

    pub(super) fn outcome(&self) -> Outcome {
        self.outcome.recv().unwrap()
    }
}

fn wait(launch: &Launch, flag: &AtomicU32) -> Option<u32> {
    loop {
        match (word(launch.header, VERDICT).load(Acquire), flag.load(Acquire)) {
            (0, 0) => thread::sleep(Duration::from_micros(50)),
            (_, value) => return (value != 0).then_some(value),
        }
    }
}

fn block(launch: &Launch, tickets: &AtomicUsize) {
    while let ticket = tickets.fetch_add(1, Relaxed)
        && ticket < launch.orders_total as usize
        && let Some(order) = wait(launch, word(launch.orders, ticket * ORDER_WORDS + 1))
    {
        let first = word(launch.orders, ticket * ORDER_WORDS).load(Relaxed) as usize;
        let slot = ((order & !ORDER_GATHERS) >> ORDER_SLOT_SHIFT) as usize;
        for segment in first..first + order as u16 as usize {
            let field =
                |at| word(launch.segments, segment * SEGMENT_WORDS + at).load(Relaxed) as usize;
            let (device, staged) =
                (field(1) << 32 | field(0), launch.slots + slot * SLOT_BYTES + field(2));
            let (from, to) =
                if order & ORDER_GATHERS == 0 { (staged, device) } else { (device, staged) };
            copy(from, to, field(3));
        }
        word(launch.done, ticket).store(1, Release);
    }
}
