//! Bounds, resizing and discarding.

use tutti::{Code, Direction, MemoryKind::Host, Request};

use crate::assert::{Result, ensure, equal, refused};
use crate::case::{IO, cases};
use crate::fixture::{BLOCK, Fixture, KIB, MIB};
use crate::model::{Model, Op};

cases!(IO;
    requests_past_the_end_are_refused,
    resize_keeps_the_start_and_adds_zeros[RESIZE],
    another_target_sees_growth[RESIZE],
    a_read_past_a_shrunk_end_fails_alone[RESIZE],
    a_write_past_a_shrunk_end_does_not_grow_it[RESIZE],
    discard_zeroes_exactly_its_range[DISCARD],
    discard_past_the_end_is_refused[DISCARD],
);

fn requests_past_the_end_are_refused(f: &Fixture) -> Result {
    let size = BLOCK as u64 + 10;
    let model = Model::new(f, &[size as usize], &[(Host, 2 * BLOCK)])?;
    let (target, memory) = (&model.targets[0], &model.memories[0]);
    for direction in [Direction::Read, Direction::Write] {
        for (offset, length) in [(size, 1), (size - 1, 2), (0, 2 * BLOCK), (u64::MAX, 2)] {
            let batch =
                f.runtime.submit(&[Request::new(direction, target, offset, memory, ..length)]);
            refused(&format!("{length} bytes at {offset} of {size}"), batch, Code::OutOfRange)?;
        }
    }
    model.verify()
}

fn resize_keeps_the_start_and_adds_zeros(f: &Fixture) -> Result {
    let mut bytes = f.random_bytes(300 * KIB + 1);
    let target = f.object_with("elastic", &bytes)?;
    // Growing just after a shrink shows any bytes that the shrink left behind.
    for sizes in [[70 * KIB + 3, 2 * MIB + 5], [MIB, MIB + 1], [10, 100], [0, 3 * BLOCK]] {
        for size in sizes {
            target.resize(size as u64)?;
            bytes.resize(size, 0);
            f.verify(&target, &bytes)?;
        }
        bytes = f.random_bytes(bytes.len());
        f.write(&target, 0, &bytes)?;
    }
    f.verify(&f.runtime.open(target.uri())?, &bytes)
}

fn another_target_sees_growth(f: &Fixture) -> Result {
    let first = f.object_with("growing", b"start")?;
    let second = f.runtime.open(first.uri())?;
    first.resize(MIB as u64 + 3)?;
    f.write(&second, MIB, b"end")?;
    let bytes = [b"start", &vec![0; MIB - 5][..], b"end"].concat();
    f.verify(&first, &bytes)?;
    f.verify(&second, &bytes)
}

/// The runtime admits these reads by the size that it last saw, so only the backend can notice.
fn a_read_past_a_shrunk_end_fails_alone(f: &Fixture) -> Result {
    let mut model = Model::pair(f, Host, 16 * BLOCK)?;
    let size = 2 * BLOCK + 100;
    f.runtime.open(model.targets[0].uri())?.resize(size as u64)?;
    let ops = [
        Op::read(0, 0, BLOCK).with_checksum(),
        Op::read(BLOCK, BLOCK, 3 * BLOCK).with_checksum(),
        Op::read(size - 1, 5 * BLOCK, 2),
        Op::read(8 * BLOCK, 8 * BLOCK, BLOCK),
        Op::read(size - 50, 12 * BLOCK, 50),
    ];
    let outcome = f.runtime.submit(&model.requests(&ops))?.wait();
    for (index, (op, result)) in ops.iter().zip(outcome.results()).enumerate() {
        let checksum = if op.offset + op.length <= size {
            result.map_err(Clone::clone)?;
            model.apply(op)
        } else {
            ensure!(result.is_err(), "{op:?} succeeded on an object of {size} bytes");
            // A failed read leaves its memory unspecified, so accept whatever is there.
            model.memories[0].copy_to(op.at, &mut model.memory_bytes[0][op.at..][..op.length])?;
            None
        };
        equal("a request's checksum", outcome.checksum(index), checksum)?;
    }
    ensure!(outcome.status().is_err(), "a batch with failed requests succeeded");
    equal("the count of failed requests", f.statistics()?.failed_requests, 3)?;
    model.object_bytes[0].truncate(size);
    model.verify()
}

fn a_write_past_a_shrunk_end_does_not_grow_it(f: &Fixture) -> Result {
    let mut model = Model::pair(f, Host, 16 * BLOCK)?;
    f.runtime.open(model.targets[0].uri())?.resize(BLOCK as u64)?;
    let ops = [Op::write(4 * BLOCK, 0, BLOCK), Op::write(8 * BLOCK + 1, 0, 9)];
    let outcome = f.runtime.submit(&model.requests(&ops))?.wait();
    equal("the number of writes past the end that failed", outcome.failures().len(), 2)?;
    model.object_bytes[0].truncate(BLOCK);
    model.verify()
}

fn discard_zeroes_exactly_its_range(f: &Fixture) -> Result {
    let size = 3 * MIB + 7;
    let mut model = Model::new(f, &[size], &[(Host, BLOCK)])?;
    let small = [(5, 0), (10, 1), (BLOCK - 3, 6), (2 * BLOCK, BLOCK), (size - 9, 9)];
    for (offset, length) in small.into_iter().chain([(100 * KIB + 1, 2 * MIB + 3)]) {
        model.targets[0].discard(offset as u64, length as u64)?;
        model.object_bytes[0][offset..][..length].fill(0);
    }
    model.verify()?;
    model.run_and_verify(None, &[Op::write(MIB + 1, 0, 100)])
}

fn discard_past_the_end_is_refused(f: &Fixture) -> Result {
    let model = Model::new(f, &[100], &[])?;
    for (offset, length) in [(0, 101), (100, 1), (1, u64::MAX)] {
        let discarded = model.targets[0].discard(offset, length);
        refused(&format!("discarding {length} bytes at {offset}"), discarded, Code::OutOfRange)?;
    }
    model.verify()
}
