//! A real poller, with a fake GPU and a fake drive around it.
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
use crate::gpu::ring::batch::RegisteredBatch;
use crate::gpu::ring::control_block::{ControlBlock, Launch};
use crate::gpu::ring::poller::{Message, Poller};
use crate::gpu::ring::pool::{Arena, PinnedBuffer, PinnedPool};
use crate::gpu::ring::run::{Backends, BatchOwner, PollerContext, RunId, RunInput};
use crate::gpu::ring::slots::{STAGING_BYTES, Slots};
use crate::io::batch::Outcome;
use crate::memory::pages::Pages;
use crate::op::{Counts, OnDone, Op, Report, TransferPath};
use crate::{Code, Direction, Error};

type Failures = Vec<(usize, Error)>;

pub(super) fn copy(from: usize, to: usize, length: usize) {
    // SAFETY: every address comes from a `Bytes` or a vector that its test keeps alive.
    unsafe { copy_shared(from as _, to as _, length) }
}

/// Bytes that several threads reach by address.
pub(super) struct Bytes(Pages, usize);

impl Bytes {
    pub(super) fn random(seed: u64, length: usize) -> Self {
        // A repeated pattern is quick to make, and its odd length exposes any misplaced block.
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
    object: &Bytes,
    offset: usize,
    memory: &Bytes,
    at: usize,
    length: usize,
) -> Op {
    let mut op = Op { path: TransferPath::Staged, ..Op::BLANK };
    (op.raw.target, op.raw.offset) = (object.address(), offset as u64);
    (op.raw.address, op.raw.length) = (memory.address() + at, length);
    op.set_direction(direction);
    op
}

/// An op between all of `object` and all of `memory`.
pub(super) fn whole(direction: Direction, object: &Bytes, memory: &Bytes) -> Op {
    op(direction, object, 0, memory, 0, object.len())
}

pub(super) fn numbered(mut ops: Vec<Op>) -> Vec<Op> {
    ops.iter_mut().zip(0..).for_each(|(op, tag)| op.raw.tag = tag);
    ops
}

#[derive(Default)]
pub(super) struct Drive {
    pub(super) transfers: AtomicUsize,
    pub(super) ops: AtomicUsize,
    /// The slot of each staged transfer, in order.
    pub(super) slots: Mutex<Vec<usize>>,
    pub(super) hangs: AtomicBool,
    hung: Mutex<Vec<(Vec<Op>, OnDone)>>,
}

impl Drive {
    /// Any transfer of the byte at this offset fails. It lies past the objects of the other tests.
    pub(super) const BAD_OFFSET: usize = 33 << 20;

    fn issue(&self, ops: Vec<Op>, on_done: OnDone) {
        self.transfers.fetch_add(1, Relaxed);
        self.ops.fetch_add(ops.len(), Relaxed);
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
        if (raw.offset as usize..raw.offset as usize + raw.length).contains(&Drive::BAD_OFFSET) {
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

struct FakeBackends {
    drive: Arc<Drive>,
    staging: usize,
    messages: Sender<Message>,
}

impl Backends for FakeBackends {
    fn issue(&self, run: RunId, chunk: usize, staging: Option<usize>, mut ops: Vec<Op>) {
        if let Some(slot) = staging {
            self.drive.slots.lock().push(slot);
            for op in &mut ops {
                (op.raw.address, op.path) =
                    (self.staging + slot + op.raw.address, TransferPath::Host);
            }
        }
        let messages = self.messages.clone();
        let on_done = move |report| _ = messages.send(Message::TransferDone { run, chunk, report });
        self.drive.issue(ops, Box::new(on_done));
    }

    fn count_in_place(&self, _: u32, _: &Counts) {}
}

pub(super) struct Fixture {
    pub(super) drive: Arc<Drive>,
    pub(super) probes: Receiver<()>,
    pool: Arc<PinnedPool>,
    tables: Arc<PinnedBuffer>,
    messages: Sender<Message>,
    next_batch_id: AtomicU64,
    poller: Option<JoinHandle<()>>,
    _staging: Pages,
}

impl Fixture {
    pub(super) fn new(stall_timeout: Duration) -> Self {
        let (staging, drive) = (Pages::new(STAGING_BYTES).unwrap(), Arc::<Drive>::default());
        let ((messages, inbox), (watchdog, probes)) = (unbounded(), bounded(1));
        let pool = PinnedPool::new(|length| {
            let pages = Pages::new(length)?;
            // SAFETY: the arena owns these new pages.
            Ok(unsafe { Arena::new(pages.address(), pages.address(), Box::new(pages)) })
        });
        let pool = pool.unwrap();
        let slots = Slots::new(&pool, staging.address()).unwrap();
        let tables = slots.tables();
        let backends = Box::new(FakeBackends {
            drive: drive.clone(),
            staging: staging.address(),
            messages: messages.clone(),
        });
        let poller = Poller::new(PollerContext { slots, backends }, watchdog, stall_timeout);
        let (poller, next_batch_id) = (Some(thread::spawn(move || poller.run(&inbox))), 0.into());
        Self { drive, probes, pool, tables, messages, next_batch_id, poller, _staging: staging }
    }

    pub(super) fn send(&self, message: Message) {
        self.messages.send(message).unwrap();
    }

    pub(super) fn submit(&self, ops: Vec<Op>) -> TestBatch {
        self.open(ops, Vec::new(), true)
    }

    pub(super) fn prepare(&self, ops: Vec<Op>) -> TestBatch {
        self.open(ops, Vec::new(), false)
    }

    pub(super) fn open(&self, mut ops: Vec<Op>, rejected: Failures, is_once: bool) -> TestBatch {
        let requests = ops.len() + rejected.len();
        let control = Arc::new(ControlBlock::new(&self.pool, &self.tables, requests, 3).unwrap());
        let launch = if is_once { control.counted_launch() } else { control.captured_launch() };
        let (ends, outcomes) = unbounded();
        ops.sort_by_key(Op::chunk_key);
        let owner = Arc::new(TestOwner { ops: Arc::new(ops), rejected, ends });
        let batch = if is_once { RegisteredBatch::once } else { RegisteredBatch::prepared };
        let id = self.next_batch_id.fetch_add(1, Relaxed);
        self.send(Message::Register(id, batch(control.clone(), owner)));
        TestBatch { id, control, launch: launch.unwrap(), outcomes }
    }
}

impl Drop for Fixture {
    fn drop(&mut self) {
        self.send(Message::Stop);
        self.poller.take().unwrap().join().unwrap();
    }
}

struct TestOwner {
    ops: Arc<Vec<Op>>,
    rejected: Failures,
    ends: Sender<Outcome>,
}

impl BatchOwner for TestOwner {
    fn begin(&self) -> RunInput {
        RunInput { ops: self.ops.clone(), failures: self.rejected.clone() }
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

pub(super) struct TestBatch {
    pub(super) id: u64,
    pub(super) control: Arc<ControlBlock>,
    pub(super) launch: Launch,
    outcomes: Receiver<Outcome>,
}

impl TestBatch {
    /// Runs the kernel, and returns the statuses that the next kernel on its stream would see.
    pub(super) fn run_kernel(&self) -> Vec<u32> {
        kernel::run(&self.launch, self.control.thread_blocks)
    }

    pub(super) fn has_ended(&self) -> bool {
        !self.outcomes.is_empty()
    }

    /// Waits for the next run to end.
    pub(super) fn outcome(&self) -> Outcome {
        self.outcomes.recv().unwrap()
    }

    /// Waits until the owner has been dropped, with no further run.
    pub(super) fn await_release(&self) {
        assert!(self.outcomes.recv().is_err());
    }
}
