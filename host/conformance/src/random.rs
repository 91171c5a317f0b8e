//! Runs random batches, and compares the backend with the model after each.

use std::{ops::Range, sync::Mutex};

use fastrand::Rng;
use tutti::{Direction, MemoryKind, Stream};

use crate::assert::Result;
use crate::fixture::{BLOCK, Fixture, KIB, in_parallel};
use crate::model::{Model, Op};

/// Runs `rounds` batches, and calls `between` before each.
pub(crate) fn compare(
    model: &mut Model<'_>,
    rng: &mut Rng,
    stream: Option<&Stream>,
    rounds: usize,
    between: impl Fn(&mut Model<'_>, &mut Rng) -> Result,
) -> Result {
    let seed = model.fixture.setup.seed;
    for round in 0..rounds {
        let mut run_round = || {
            between(model, rng)?;
            let ops = random_batch(model, rng);
            model.run_and_verify(stream, &ops)
        };
        run_round().map_err(|stop| {
            stop.during(format_args!("round {round} (to replay, use the seed {seed})"))
        })?;
    }
    Ok(())
}

/// Runs [`compare`] on one thread per entry of `streams`, each with a model of `size` bytes.
pub(crate) fn compare_in_parallel(
    f: &Fixture,
    (kind, size): (MemoryKind, usize),
    streams: &[Option<&Stream>],
    rounds: usize,
) -> Result {
    // Make the generators first, so that the same seed gives each thread the same batches.
    let model = |_| Ok(Mutex::new((Model::pair(f, kind, size)?, f.rng())));
    let models = streams.iter().map(model).collect::<Result<Vec<_>>>()?;
    let results = in_parallel(streams.len(), |thread| {
        let (model, rng) = &mut *models[thread].lock().expect("only this thread locks it");
        compare(model, rng, streams[thread], rounds, |_, _| Ok(()))
    });
    results.map(drop)
}

/// Reads and writes that share no byte, though many share a block or follow one another.
fn random_batch(model: &Model<'_>, rng: &mut Rng) -> Vec<Op> {
    let mut ops: Vec<Op> = Vec::new();
    for _ in 0..rng.usize(1..96) {
        let op = match ops.last() {
            Some(last) if rng.u8(..3) == 0 => Op {
                offset: last.offset + last.length,
                at: if rng.bool() {
                    last.at + last.length
                } else {
                    random_offset(rng, last.at + 1)
                },
                length: random_length(rng),
                ..*last
            },
            _ => random_op(model, rng),
        };
        let fits = op.offset + op.length <= model.object_bytes[op.object].len()
            && op.at + op.length <= model.memory_bytes[op.memory].len();
        if fits && !ops.iter().any(|other| collide(&op, other)) {
            ops.push(op);
        }
    }
    if rng.bool() {
        rng.shuffle(&mut ops);
    }
    ops
}

fn random_op(model: &Model<'_>, rng: &mut Rng) -> Op {
    let (object, memory) =
        (rng.usize(..model.object_bytes.len()), rng.usize(..model.memory_bytes.len()));
    let size = model.object_bytes[object].len();
    let offset = random_offset(rng, size);
    Op {
        direction: if rng.bool() { Direction::Read } else { Direction::Write },
        object,
        offset,
        memory,
        at: random_offset(rng, model.memory_bytes[memory].len()),
        // Clamp the length, so that many requests end at the object's last byte.
        length: random_length(rng).min(size - offset).max(1),
        checksum: rng.u8(..4) == 0,
    }
}

/// A position up to `limit`, often at or next to a sector, block or stripe boundary.
pub(crate) fn random_offset(rng: &mut Rng, limit: usize) -> usize {
    let anywhere = rng.usize(..=limit);
    let unit = [1, 1, 16, 512, BLOCK, BLOCK, 64 * KIB][rng.usize(..7)];
    let jitter = [0, 0, 0, 1, -1][rng.usize(..5)];
    (anywhere / unit * unit).saturating_add_signed(jitter).min(limit)
}

fn random_length(rng: &mut Rng) -> usize {
    let limit = [16, 600, 3 * BLOCK, 3 * BLOCK, 16 * BLOCK, 160 * KIB][rng.usize(..6)];
    random_offset(rng, limit).max(1)
}

fn collide(a: &Op, b: &Op) -> bool {
    let overlap = |a: Range<usize>, b: Range<usize>| a.start < b.end && b.start < a.end;
    a.object == b.object && overlap(a.offset..a.offset + a.length, b.offset..b.offset + b.length)
        || a.memory == b.memory && overlap(a.at..a.at + a.length, b.at..b.at + b.length)
}
