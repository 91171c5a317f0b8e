//! A request on a stream moves its own bytes and no others, for every kind of memory.

use tutti::Direction;
use tutti::MemoryKind::{self, Device, Host, Managed, Pinned};

use super::device::Lane;
use crate::case::{IO, cases};
use crate::fault::{Checked, equal};
use crate::fixture::{BLOCK, Fixture, KIB, MIB};
use crate::model::{Model, Move};
use crate::random::compare;

cases!(IO;
    device_memory_at_any_offset_length_and_address,
    managed_memory_at_any_offset_length_and_address,
    pinned_memory_at_any_offset_length_and_address,
    requests_around_the_size_of_a_staging_slot,
    a_request_larger_than_the_staging_ring,
    thousands_of_scattered_blocks,
    reads_writes_and_kinds_of_memory_mix,
    checksums_cover_whole_requests,
    a_batch_is_one_launch,
    unaligned_batches_match_a_model,
);

const BOTH: [Direction; 2] = [Direction::Write, Direction::Read];

/// The kernel's widest loads are of 16 bytes, so the shapes straddle those as well as pages.
fn any_shape(f: &Fixture, kind: MemoryKind) -> Checked {
    const CELL: usize = 5 * BLOCK;
    let offsets = [0, 1, 8, 511, BLOCK - 1];
    let lengths = [1, 3, 15, 16, 17, 33, 512, BLOCK - 1, BLOCK, BLOCK + 1, 3 * BLOCK + 7];
    let shapes = offsets.iter().flat_map(|&offset| lengths.map(|length| (offset, length)));
    let mut model = Model::pair(f, kind, offsets.len() * lengths.len() * CELL)?;
    let lane = Lane::new(f)?;
    for (at, direction) in [0, 1, 4, 8, 15].into_iter().flat_map(|at| BOTH.map(|d| (at, d))) {
        let place = |(cell, (offset, length))| {
            Move::new(direction, cell * CELL + offset, cell * CELL + at, length)
        };
        let moves: Vec<_> = shapes.clone().enumerate().map(place).collect();
        model.scramble()?;
        model.perform(Some(&lane.stream), &moves)?;
    }
    Ok(())
}

fn device_memory_at_any_offset_length_and_address(f: &Fixture) -> Checked {
    any_shape(f, Device)
}

fn managed_memory_at_any_offset_length_and_address(f: &Fixture) -> Checked {
    any_shape(f, Managed)
}

fn pinned_memory_at_any_offset_length_and_address(f: &Fixture) -> Checked {
    any_shape(f, Pinned)
}

fn requests_around_the_size_of_a_staging_slot(f: &Fixture) -> Checked {
    const SLOT: usize = 512 * KIB;
    let mut model = Model::pair(f, Device, 2 * SLOT + 4 * BLOCK)?;
    let lane = Lane::new(f)?;
    for length in [SLOT - 1, SLOT, SLOT + 1, 2 * SLOT] {
        for (offset, at) in [(0, 0), (BLOCK - 1, 3)] {
            model.scramble()?;
            model.perform(Some(&lane.stream), &[Move::write(offset, at, length)])?;
            model.perform(Some(&lane.stream), &[Move::read(offset, at + BLOCK, length)])?;
        }
    }
    Ok(())
}

fn a_request_larger_than_the_staging_ring(f: &Fixture) -> Checked {
    const LENGTH: usize = 37 * MIB + 5;
    let mut model = Model::pair(f, Device, LENGTH + 2 * BLOCK)?;
    let lane = Lane::new(f)?;
    model.perform(Some(&lane.stream), &[Move::write(1, 2, LENGTH)])?;
    model.perform(Some(&lane.stream), &[Move::read(BLOCK, 16, LENGTH)])
}

fn thousands_of_scattered_blocks(f: &Fixture) -> Checked {
    let lane = Lane::new(f)?;
    for (blocks, length) in [(3000, BLOCK), (6000, 72)] {
        // A gap follows each block in memory.
        let mut model = Model::new(f, &[blocks * length], &[(Device, blocks * (length + 16))])?;
        for direction in BOTH {
            let mut places: Vec<_> = (0..blocks).map(|block| block * (length + 16)).collect();
            f.rng().shuffle(&mut places);
            let block = |(block, at)| Move::new(direction, block * length, at, length);
            let moves: Vec<_> = places.into_iter().enumerate().map(block).collect();
            model.perform(Some(&lane.stream), &moves)?;
        }
    }
    Ok(())
}

fn reads_writes_and_kinds_of_memory_mix(f: &Fixture) -> Checked {
    const CELL: usize = 40 * KIB;
    let memories = [Device, Host, Pinned, Managed].map(|kind| (kind, 48 * CELL));
    let mut model = Model::new(f, &[48 * CELL; 3], &memories)?;
    let step = |cell: usize| {
        let length = [BLOCK, CELL, 1, 777, 2 * BLOCK + 1][cell % 5];
        let step = Move::new(BOTH[cell / 4 % 2], cell * CELL, (47 - cell) * CELL, length);
        step.object(cell % 3).memory(cell % 4)
    };
    let lane = Lane::new(f)?;
    model.perform(Some(&lane.stream), &(0..48).map(step).collect::<Vec<_>>())?;
    model.perform(Some(&lane.stream), &[])
}

/// A long request passes through several staging slots, whose checksums must be combined in order.
fn checksums_cover_whole_requests(f: &Fixture) -> Checked {
    let mut model = Model::new(f, &[6 * MIB], &[(Device, 6 * MIB), (Host, BLOCK)])?;
    let moves = [
        Move::write(1, 3, 2 * MIB + 7).with_checksum(),
        Move::read(3 * MIB - 5, 3 * MIB, 2 * MIB + 9).with_checksum(),
        Move::read(5 * MIB + BLOCK, 5 * MIB + BLOCK, BLOCK),
        Move::read(6 * MIB - 9, 6 * MIB - 1, 1).with_checksum(),
        Move::write(6 * MIB - 5, 0, 5).memory(1).with_checksum(),
    ];
    model.perform(Some(&Lane::new(f)?.stream), &moves)
}

fn a_batch_is_one_launch(f: &Fixture) -> Checked {
    let mut model = Model::new(f, &[8 * BLOCK; 64], &[(Device, 512 * BLOCK)])?;
    let lane = Lane::new(f)?;
    let mut launches = 0;
    for (objects, direction) in [1, 2, 8, 64].into_iter().flat_map(|n| BOTH.map(|d| (n, d))) {
        let tensor = |n: usize| Move::new(direction, n / objects * BLOCK, n * BLOCK, BLOCK);
        let moves: Vec<_> = (0..8 * objects).map(|n| tensor(n).object(n % objects)).collect();
        model.scramble()?;
        model.perform(Some(&lane.stream), &moves)?;
        launches += 1;
        equal("stream_batches", f.statistics()?.stream_batches, launches)?;
    }
    Ok(())
}

fn unaligned_batches_match_a_model(f: &Fixture) -> Checked {
    let sizes = [MIB + 70 * KIB + 13, 3 * BLOCK - 1];
    let mut model = Model::new(f, &sizes, &[(Device, MIB), (Device, 100 * KIB + 1)])?;
    compare(&mut model, &mut f.rng(), Some(&Lane::new(f)?.stream), 60, |_, _| Ok(()))
}
