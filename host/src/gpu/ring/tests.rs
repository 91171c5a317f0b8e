//! The protocol with threads in the kernel's role, and plain memory as the GPU's and the drive's.

mod block;
mod fixture;
mod kernel;

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use fixture::{Bytes, Drive, Fixture, whole};

use super::chunker::{BLOCK_BYTES, Chunker};
use super::poller::Message;
use super::slots::{SEGMENTS_MAX, SLOT_BYTES, STAGING_BYTES, STAGING_SLOTS};
use super::{control_block, slots};
use crate::Code;
use crate::Direction::{Read, Write};
use crate::op::{Op, TransferPath, VECTOR_BYTES};

const NO_STALL_TIMEOUT: Duration = Duration::from_secs(600);

fn in_place(mut op: Op) -> Op {
    op.raw.offset += std::mem::take(&mut op.raw.target) as u64;
    Op { path: TransferPath::InPlace, ..op }
}

/// Disjoint transfers between `object` and `memory`, at odd offsets and in a shuffled order.
fn random_ops(rng: &mut fastrand::Rng, object: &Bytes, memory: &Bytes) -> Vec<Op> {
    let (mut ops, mut offset, mut at) = (Vec::new(), 0, 0);
    let most = [40, 5000, 3 * SLOT_BYTES][rng.usize(..3)];
    while ops.len() < 700 {
        let unit = [1, 16, 4096][rng.usize(..3)];
        offset = (offset + rng.usize(..64)).next_multiple_of(unit);
        at = (at + rng.usize(..64)).next_multiple_of(unit);
        let length = rng.usize(1..most).next_multiple_of(unit);
        if offset.max(at) + length > object.len() {
            break;
        }
        let mut op = fixture::op([Read, Write][rng.usize(..2)], object, offset, memory, at, length);
        (op.checksum, op.background, op.backend) = (rng.bool(), rng.u8(..4) == 0, rng.u32(..2));
        match rng.u8(..8) {
            0 => op.path = TransferPath::Host,
            1 | 2 if !op.checksum => op = in_place(op),
            _ => {}
        }
        ops.push(op);
        (offset, at) = (offset + length, at + length);
    }
    rng.shuffle(&mut ops);
    fixture::numbered(ops)
}

#[test]
fn parts_fit_their_slots_and_suit_kernel_and_drive() {
    let (object, memory) = (Bytes::random(1, 8 << 20), Bytes::random(2, 8 << 20));
    for seed in 0..200 {
        let ops = random_ops(&mut fastrand::Rng::with_seed(seed), &object, &memory);
        let mut chunker = Chunker::new(ops.clone().into());
        let mut bytes = 0;
        while !chunker.rest().is_empty() {
            let (parts, mut free) = (chunker.cut(), 0);
            assert!((1..=SEGMENTS_MAX).contains(&parts.len()), "seed {seed}");
            bytes += parts.iter().map(|part| part.length).sum::<usize>();
            for part in parts.iter().filter(|part| ops[part.op].path == TransferPath::Staged) {
                let (raw, whole) = (chunker.op(part, 0).raw, ops[part.op].raw);
                assert!(raw.address >= free, "seed {seed}");
                free = raw.address + raw.length;
                let [from, to, _] = chunker.segment(part, 0);
                let unit = if ops[part.op].direction() == Read { 8 } else { VECTOR_BYTES };
                assert_eq!(from % unit, to % unit);
                if raw.length >= 512 && whole.offset as usize % unit == whole.address % unit {
                    assert_eq!(raw.address % BLOCK_BYTES, raw.offset as usize % BLOCK_BYTES);
                }
                let aligned = [whole.offset as usize, whole.address, whole.length];
                if aligned.iter().all(|value| value % BLOCK_BYTES == 0) {
                    let parts = [raw.offset as usize, raw.address, raw.length];
                    assert_eq!(parts.map(|value| value % BLOCK_BYTES), [0; 3], "seed {seed}");
                }
            }
            assert!(free <= SLOT_BYTES, "seed {seed}");
        }
        assert_eq!(bytes, ops.iter().map(|op| op.raw.length).sum::<usize>());
    }
}

#[test]
fn concurrent_random_batches_match_a_model() {
    let fixture = Fixture::new(NO_STALL_TIMEOUT);
    let check = |seed: u64| {
        let (object, memory) = (Bytes::random(seed, 6 << 20), Bytes::random(!seed, 6 << 20));
        let ops = random_ops(&mut fastrand::Rng::with_seed(seed), &object, &memory);
        let (mut stored, mut loaded) = (object.to_vec(), memory.to_vec());
        let batch = fixture.submit(ops.clone());
        assert_eq!(batch.run_kernel(), vec![0; 1 + ops.len()], "seed {seed}");
        let outcome = batch.outcome();
        for (index, op) in ops.iter().enumerate() {
            let offset = op.raw.target + op.raw.offset as usize - object.address();
            let stored = &mut stored[offset..][..op.raw.length];
            let loaded = &mut loaded[op.raw.address - memory.address()..][..op.raw.length];
            match op.direction() {
                Read => loaded.copy_from_slice(stored),
                Write => stored.copy_from_slice(loaded),
            }
            let expected = op.checksum.then(|| crc_fast::crc32_iscsi(stored));
            assert_eq!(outcome.checksum(index), expected, "seed {seed}");
        }
        assert!(object.to_vec() == stored && memory.to_vec() == loaded, "seed {seed}");
    };
    std::thread::scope(|scope| {
        for thread in 0..3 {
            scope.spawn(move || (0..5).for_each(|round| check(thread * 100 + round)));
        }
    });
}

#[test]
fn a_batch_that_has_not_started_does_no_io_and_starves_nobody() {
    let fixture = Fixture::new(NO_STALL_TIMEOUT);
    let length = STAGING_BYTES + SLOT_BYTES;
    let (object, memory) = (Bytes::random(1, length), Bytes::random(2, length));
    let (untouched, later) = (Bytes::random(3, length), Bytes::random(3, length));
    let queued = fixture.submit(vec![whole(Read, &object, &later)]);
    let running = fixture.submit(vec![whole(Read, &object, &memory)]);
    assert_eq!(running.run_kernel(), [0, 0]);
    assert!(memory.to_vec() == object.to_vec() && later.to_vec() == untouched.to_vec());
    assert_eq!(fixture.drive.transfers.load(Relaxed), STAGING_SLOTS + 1);
    assert_eq!(queued.run_kernel(), [0, 0]);
    assert!(later.to_vec() == object.to_vec());
}

#[test]
fn a_failed_read_is_in_the_statuses_and_copies_nothing() {
    let fixture = Fixture::new(NO_STALL_TIMEOUT);
    let (object, memory) = (Bytes::random(1, 8192), Bytes::random(2, 8192));
    let expected = [&object.to_vec()[..4096], &memory.to_vec()[4096..]].concat();
    let ops = vec![
        fixture::op(Read, &object, 0, &memory, 0, 4096),
        fixture::op(Read, &object, Drive::BAD_OFFSET, &memory, 4096, 4096),
    ];
    let batch = fixture.open(fixture::numbered(ops), vec![(2, Code::Busy.error("rejected"))], true);
    let (lost, busy) = (Code::DataLoss as u32, Code::Busy as u32);
    assert_eq!(batch.run_kernel(), [lost, 0, lost, busy]);
    let outcome = batch.outcome();
    assert_eq!(outcome.failures().map(|failure| failure.0).collect::<Vec<_>>(), [1, 2]);
    assert!(memory.to_vec() == expected);
}

#[test]
fn adjacent_blocks_share_an_op_and_fail_alone() {
    for (direction, first) in
        [Read, Write].into_iter().flat_map(|it| [(it, 0), (it, Drive::BAD_OFFSET - 2 * 4096)])
    {
        let fixture = Fixture::new(NO_STALL_TIMEOUT);
        let (object, memory) = (Bytes::random(1, first + 5 * 4096), Bytes::random(2, 5 * 4096));
        let (mut stored, mut loaded) = (object.to_vec().split_off(first), memory.to_vec());
        let places = [3, 0, 4, 2, 1].map(|slot| slot * 4096).into_iter().zip((0..).step_by(4096));
        let block =
            |(at, offset)| fixture::op(direction, &object, first + offset, &memory, at, 4096);
        let batch = fixture.submit(fixture::numbered(places.clone().map(block).collect()));
        let lost = if first == 0 { 0 } else { Code::DataLoss as u32 };
        assert_eq!(batch.run_kernel(), [lost, 0, 0, lost, 0, 0]);
        assert_eq!(fixture.drive.ops.load(Relaxed), if first == 0 { 1 } else { 6 });
        for (at, offset) in places.filter(|&(_, offset)| first + offset != Drive::BAD_OFFSET) {
            let (stored, loaded) = (&mut stored[offset..][..4096], &mut loaded[at..][..4096]);
            if direction == Read {
                loaded.copy_from_slice(stored)
            } else {
                stored.copy_from_slice(loaded)
            }
        }
        assert!(object.to_vec()[first..] == stored && memory.to_vec() == loaded);
    }
}

#[test]
fn an_empty_batch_ends() {
    let fixture = Fixture::new(NO_STALL_TIMEOUT);
    let batch = fixture.submit(Vec::new());
    assert_eq!(batch.run_kernel(), [0]);
    assert_eq!(batch.outcome().status(), Ok(()));
}

#[test]
fn a_hung_drive_releases_the_stream_but_keeps_its_slot() {
    let fixture = Fixture::new(Duration::from_millis(500));
    let (object, memory) = (Bytes::random(1, 4096), Bytes::random(2, 4096));
    let before = memory.to_vec();
    fixture.drive.hangs.store(true, Relaxed);
    let hung = fixture.submit(vec![whole(Read, &object, &memory)]);
    assert_eq!(hung.run_kernel(), [Code::Timeout as u32; 2]);
    assert!(!hung.has_ended());

    fixture.drive.hangs.store(false, Relaxed);
    let (other, copy) = (Bytes::random(3, STAGING_BYTES), Bytes::random(4, STAGING_BYTES));
    let next = fixture.submit(vec![whole(Read, &other, &copy)]);
    next.run_kernel();
    let slots = fixture.drive.slots.lock().clone();
    assert!(slots.len() > 1 && !slots[1..].contains(&slots[0]), "{slots:?}");

    fixture.drive.recover();
    assert_eq!(hung.outcome().status().unwrap_err().code(), Code::Timeout);
    assert!(memory.to_vec() == before);
}

#[test]
fn a_lost_context_fails_batches_that_never_started() {
    let fixture = Fixture::new(NO_STALL_TIMEOUT);
    let (object, memory) = (Bytes::random(1, 4096), Bytes::random(2, 4096));
    let batch = fixture.submit(vec![whole(Write, &object, &memory)]);
    fixture.probes.recv().unwrap();
    fixture.send(Message::KernelLost { batch: None, error: Code::DeviceError.error("fault") });
    assert_eq!(batch.outcome().status().unwrap_err().code(), Code::DeviceError);
    assert_eq!(fixture.drive.transfers.load(Relaxed), 0);
}

#[test]
fn a_kernel_that_gives_up_fails_its_batch() {
    let fixture = Fixture::new(NO_STALL_TIMEOUT);
    let (object, memory) = (Bytes::random(1, 4096), Bytes::random(2, 4096));
    let batch = fixture.submit(vec![whole(Read, &object, &memory)]);
    kernel::give_up(&batch.launch);
    assert_eq!(batch.run_kernel(), [Code::Timeout as u32; 2]);
    assert_eq!(batch.outcome().status().unwrap_err().code(), Code::Timeout);
}

#[test]
fn commands_left_by_a_run_that_gave_up_are_never_carried_out() {
    let fixture = Fixture::new(NO_STALL_TIMEOUT);
    let (object, memory) = (Bytes::random(1, 4096), Bytes::random(2, 4096));
    let op = whole(Read, &object, &memory);
    let (other, dead) = (fixture.submit(vec![op]), fixture.prepare(vec![op]));
    kernel::give_up(&dead.launch);
    dead.run_kernel();
    assert_eq!(dead.outcome().status().unwrap_err().code(), Code::Timeout);
    // This leaves the first slot's table pointing at `memory`.
    assert_eq!(other.run_kernel(), [0, 0]);
    let since = Bytes::random(3, 4096);
    fixture::copy(since.address(), memory.address(), 4096);
    (0..2 * dead.control.thread_blocks).for_each(|_| dead.control.publish(0, 1));
    assert_eq!(dead.run_kernel(), [Code::Timeout as u32; 2]);
    assert!(memory.to_vec() == since.to_vec());
}

#[test]
fn more_commands_than_the_ring_holds_are_all_carried_out() {
    let fixture = Fixture::new(NO_STALL_TIMEOUT);
    let length = 3 * control_block::RING_ENTRIES as usize * SEGMENTS_MAX;
    let (object, memory) = (Bytes::random(1, length), Bytes::random(2, length));
    let ops = (0..length).map(|at| in_place(fixture::op(Read, &object, at, &memory, at, 1)));
    let batch = fixture.submit(fixture::numbered(ops.collect()));
    assert!(batch.run_kernel().iter().all(|&status| status == 0));
    assert!(memory.to_vec() == object.to_vec());
    assert_eq!(fixture.drive.transfers.load(Relaxed), 0);
}

#[test]
fn background_writes_leave_slots_for_reads() {
    let fixture = Fixture::new(NO_STALL_TIMEOUT);
    let (object, memory) = (Bytes::random(1, STAGING_BYTES), Bytes::random(2, STAGING_BYTES));
    let write = Op { background: true, ..whole(Write, &object, &memory) };
    let (other, copy) = (Bytes::random(3, 4096), Bytes::random(4, 4096));
    fixture.drive.hangs.store(true, Relaxed);
    let slow = fixture.submit(vec![write]);
    std::thread::scope(|scope| {
        scope.spawn(|| assert_eq!(slow.run_kernel(), [0, 0]));
        wait_until(|| fixture.drive.hung() == STAGING_SLOTS / 2);
        fixture.drive.hangs.store(false, Relaxed);
        let read = fixture.submit(vec![whole(Read, &other, &copy)]);
        assert_eq!(read.run_kernel(), [0, 0]);
        fixture.drive.recover();
    });
    assert!(object.to_vec() == memory.to_vec() && copy.to_vec() == other.to_vec());
}

fn wait_until(done: impl Fn() -> bool) {
    while !done() {
        std::thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn a_prepared_batch_runs_until_it_closes_and_then_moves_nothing() {
    let fixture = Fixture::new(NO_STALL_TIMEOUT);
    let (object, memory) = (Bytes::random(1, 3 << 20), Bytes::random(2, 3 << 20));
    let batch = fixture.prepare(vec![whole(Read, &object, &memory)]);
    let scramble =
        |seed| fixture::copy(Bytes::random(seed, 3 << 20).address(), object.address(), 3 << 20);
    for run in 0..30 {
        scramble(run);
        assert_eq!(batch.run_kernel(), [0, 0]);
        assert!(memory.to_vec() == object.to_vec() && batch.outcome().status().is_ok());
    }
    let last = batch.control.counted_launch().unwrap();
    fixture.send(Message::Close(Some(batch.id)));
    assert_eq!(kernel::run(&last, batch.control.thread_blocks), [0, 0]);
    assert_eq!(batch.outcome().status(), Ok(()));
    batch.await_release();

    scramble(99);
    assert!(batch.control.counted_launch().is_err());
    for _ in 0..2 {
        assert_eq!(batch.run_kernel(), [Code::NotReady as u32; 2]);
    }
    assert!(memory.to_vec() != object.to_vec());
}

#[test]
fn a_run_that_starts_beside_another_is_busy_and_the_next_is_not() {
    let fixture = Fixture::new(NO_STALL_TIMEOUT);
    let (object, memory) = (Bytes::random(1, 4096), Bytes::random(2, 4096));
    let batch = fixture.prepare(vec![whole(Read, &object, &memory)]);
    fixture.drive.hangs.store(true, Relaxed);
    std::thread::scope(|scope| {
        scope.spawn(|| batch.run_kernel());
        wait_until(|| fixture.drive.hung() == 1 && kernel::arrivals(&batch.launch) == 3);
        scope.spawn(|| assert_eq!(batch.run_kernel(), [Code::Busy as u32; 2]));
        wait_until(|| kernel::waiting(&batch.launch) == 3);
        fixture.drive.hangs.store(false, Relaxed);
        fixture.drive.recover();
    });
    assert_eq!(batch.outcome().status(), Ok(()));
    assert_eq!(batch.outcome().status().unwrap_err().code(), Code::Busy);
    assert_eq!((batch.run_kernel(), fixture.drive.transfers.load(Relaxed)), (vec![0, 0], 2));
}

#[test]
fn a_run_is_busy_while_a_drive_still_has_the_one_that_timed_out() {
    let fixture = Fixture::new(Duration::from_millis(300));
    let (object, memory) = (Bytes::random(1, 4096), Bytes::random(2, 4096));
    let batch = fixture.prepare(vec![whole(Write, &object, &memory)]);
    fixture.drive.hangs.store(true, Relaxed);
    assert_eq!(batch.run_kernel(), [Code::Timeout as u32; 2]);
    assert_eq!(batch.run_kernel(), [Code::Busy as u32; 2]);
    assert_eq!(batch.outcome().status().unwrap_err().code(), Code::Busy);
    fixture.drive.hangs.store(false, Relaxed);
    fixture.drive.recover();
    assert_eq!(batch.outcome().status().unwrap_err().code(), Code::Timeout);
    assert_eq!(batch.run_kernel(), [0, 0]);
}
