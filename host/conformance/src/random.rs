//! Random batches, compared with the model after each.

use std::ops::Range;

use fastrand::Rng;
use tutti::{Direction, Stream};

use crate::fault::Checked;
use crate::fixture::{BLOCK, KIB};
use crate::model::{Model, Move};

/// Runs `rounds` batches, and calls `between` before each.
pub(crate) fn compare(
    model: &mut Model<'_>,
    rng: &mut Rng,
    stream: Option<&Stream>,
    rounds: usize,
    between: impl Fn(&mut Model<'_>, &mut Rng) -> Checked,
) -> Checked {
    let seed = model.fixture.setup.seed;
    for round in 0..rounds {
        let mut play = || {
            between(model, rng)?;
            let moves = batch(model, rng);
            model.perform(stream, &moves)
        };
        play().map_err(|fault| {
            fault.during(format_args!("round {round} (to replay, use the seed {seed})"))
        })?;
    }
    Ok(())
}

/// Reads and writes that share no byte, though many share a block or follow one another.
fn batch(model: &Model<'_>, rng: &mut Rng) -> Vec<Move> {
    let mut moves: Vec<Move> = Vec::new();
    for _ in 0..rng.usize(1..96) {
        let step = match moves.last() {
            Some(last) if rng.u8(..3) == 0 => Move {
                offset: last.offset + last.length,
                at: if rng.bool() { last.at + last.length } else { place(rng, last.at + 1) },
                length: length(rng),
                ..*last
            },
            _ => anywhere(model, rng),
        };
        let fits = step.offset + step.length <= model.objects[step.object].len()
            && step.at + step.length <= model.images[step.memory].len();
        if fits && !moves.iter().any(|other| collide(&step, other)) {
            moves.push(step);
        }
    }
    if rng.bool() {
        rng.shuffle(&mut moves);
    }
    moves
}

fn anywhere(model: &Model<'_>, rng: &mut Rng) -> Move {
    let (object, memory) = (rng.usize(..model.objects.len()), rng.usize(..model.images.len()));
    let size = model.objects[object].len();
    let offset = place(rng, size);
    Move {
        direction: if rng.bool() { Direction::Read } else { Direction::Write },
        object,
        offset,
        memory,
        at: place(rng, model.images[memory].len()),
        // Cutting it short makes the object's last byte a common end.
        length: length(rng).min(size - offset).max(1),
        checksum: rng.u8(..4) == 0,
    }
}

/// A position up to `limit`, often on or beside a boundary that a drive cares about.
pub(crate) fn place(rng: &mut Rng, limit: usize) -> usize {
    let anywhere = rng.usize(..=limit);
    let unit = [1, 1, 16, 512, BLOCK, BLOCK, 64 * KIB][rng.usize(..7)];
    let nudge = [0, 0, 0, 1, -1][rng.usize(..5)];
    (anywhere / unit * unit).saturating_add_signed(nudge).min(limit)
}

fn length(rng: &mut Rng) -> usize {
    let limit = [16, 600, 3 * BLOCK, 3 * BLOCK, 16 * BLOCK, 160 * KIB][rng.usize(..6)];
    place(rng, limit).max(1)
}

fn collide(a: &Move, b: &Move) -> bool {
    let overlap = |a: Range<usize>, b: Range<usize>| a.start < b.end && b.start < a.end;
    a.object == b.object && overlap(a.offset..a.offset + a.length, b.offset..b.offset + b.length)
        || a.memory == b.memory && overlap(a.at..a.at + a.length, b.at..b.at + b.length)
}
