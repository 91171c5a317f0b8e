//! A batch's chunks, through one staging slot, between a drive and the blocks of a kernel.

#[path = "../../../src/gpu/ring/batch.rs"]
mod batch;
#[path = "../../../src/gpu/ring/tests/block.rs"]
mod block;
#[path = "../../../src/gpu/ring/chunker.rs"]
mod chunker;
#[path = "../../../src/gpu/ring/commands.rs"]
mod commands;
#[path = "../../../src/gpu/ring/control_block.rs"]
mod control_block;
#[path = "../../../src/gpu/ring/run.rs"]
mod run;
#[path = "../../../src/gpu/ring/slots.rs"]
mod slots;

mod kernel;
mod pool;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Sender, channel};
use std::time::Instant;

use batch::RegisteredBatch;
use control_block::ControlBlock;
use loom::thread;
use run::{Backends, BatchOwner, PollerContext, RunId, RunInput};
use slots::{SlotClass, Slots};

use crate::Direction::{self, Read, Write};
use crate::op::{Counts, Op, Report, TransferPath};
use crate::sync::Bytes;
use crate::{Error, check};

fn address(bytes: &Bytes) -> usize {
    &raw const *bytes as usize
}

/// A drive that ends each transfer at once.
struct Drive {
    staging: usize,
    ended: Sender<usize>,
}

impl Backends for Drive {
    fn issue(&self, _: RunId, chunk: usize, _: Option<usize>, ops: Vec<Op>) {
        match ops[0].direction() {
            Read => kernel::copy(ops[0].raw.target, self.staging, 8),
            Write => kernel::copy(self.staging, ops[0].raw.target, 8),
        }
        self.ended.send(chunk).unwrap();
    }

    fn count_in_place(&self, _: u32, _: &Counts) {}
}

impl BatchOwner for Arc<Vec<Op>> {
    fn begin(&self) -> RunInput {
        RunInput { ops: self.clone(), failures: Vec::new() }
    }

    fn end(&self, _: u64, report: Report) {
        assert_eq!(report.failures, []);
    }

    fn close(&self, runs: u64, _: &Error) {
        assert_eq!(runs, 1);
    }
}

/// The poller's steps for one run.
fn serve(mut batch: RegisteredBatch, slots: Slots, staging: usize) {
    let (ended, completions) = channel();
    let mut context = PollerContext { slots, backends: Box::new(Drive { staging, ended }) };
    let mut run = loop {
        match batch.start_run(0, || false) {
            Some(run) => break run,
            None => kernel::pause(),
        }
    };
    while !run.is_over() {
        while run.start_chunk(&mut context, SlotClass::Staged) {}
        for chunk in completions.try_iter() {
            run.on_transfer_done(&mut context, chunk, Report::default());
        }
        if !run.poll_kernel(&mut context, Instant::now()) {
            kernel::pause();
        }
    }
    run.end();
    batch.on_kernel_exit();
    assert!(batch.try_close(), "the control block counts a launch that has ended");
}

fn model(directions: &[Direction]) {
    let (pool, staging) = (Arc::new(pool::PinnedPool), Bytes::default());
    let mut slots = Slots::new(&pool, address(&staging)).unwrap();
    let first = slots.take(SlotClass::Staged).unwrap();
    while slots.take(SlotClass::Staged).is_some() {}
    slots.free(first);

    // The drive's and the GPU's bytes of each op.
    let buffers: Arc<[[Bytes; 2]]> = directions.iter().map(|_| Default::default()).collect();
    let ops = directions.iter().zip(&*buffers).zip(0..).map(|((&direction, pair), number)| {
        pair[direction as usize].set(1 + u64::from(number));
        // A backend of its own gives each op a chunk of its own.
        let mut op = Op { backend: number, path: TransferPath::Staged, ..Op::BLANK };
        (op.raw.target, op.raw.address) = (address(&pair[0]), address(&pair[1]));
        (op.raw.tag, op.raw.length) = (number.into(), 8);
        op.set_direction(direction);
        op
    });
    let ops = Arc::new(ops.collect::<Vec<_>>());
    let control = Arc::new(ControlBlock::new(&pool, &slots.tables(), ops.len(), 1).unwrap());
    let (launch, _tables) = (control.counted_launch().unwrap(), slots.tables());
    kernel::statuses(&launch).iter().for_each(|status| status.store(99, Relaxed));

    let stream = thread::spawn(move || {
        block::block(&launch, 1);
        assert!(kernel::statuses(&launch).iter().all(|status| status.load(Relaxed) == 0));
    });

    serve(RegisteredBatch::once(control.clone(), Arc::new(ops)), slots, address(&staging));
    for (pair, value) in buffers.iter().zip(1..) {
        assert_eq!(pair.each_ref().map(|bytes| bytes.get()), [value; 2]);
    }
    stream.join().unwrap();
}

#[test]
fn a_slot_is_reused_only_after_its_copy() {
    for directions in [[Read, Read], [Read, Write], [Write, Write]] {
        check(4, move || model(&directions));
    }
}

#[test]
fn the_last_block_to_leave_ends_the_run() {
    check(3, || {
        let pool = Arc::new(pool::PinnedPool);
        let control = ControlBlock::new(&pool, &pool.take(0).unwrap(), 0, 2).unwrap();
        let launch = control.counted_launch().unwrap();
        // Loom cannot schedule three threads that spin, so publish the stop commands up front.
        (0..2).for_each(|_| control.publish(0, 0));
        let other = thread::spawn(move || block::block(&launch, 2));
        block::block(&launch, 2);
        other.join().unwrap();
        assert!(control.has_ended(0) && control.try_refuse_launches(1));
    });
}
