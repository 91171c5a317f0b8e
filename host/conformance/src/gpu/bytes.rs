//! A request on a stream moves its own bytes and no others, for every kind of memory.

use tutti::MemoryKind::{self, Device, Host, Managed, Pinned};

use super::app::AppStream;
use crate::assert::{Result, equal};
use crate::case::{IO, cases};
use crate::fixture::{BLOCK, Fixture, KIB, MIB};
use crate::host::bytes::{BOTH, every_shape};
use crate::model::{Model, Op};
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

/// The copy kernel's widest loads are of 16 bytes, so the shapes straddle those as well as pages.
fn any_shape(f: &Fixture, kind: MemoryKind) -> Result {
    let (app, offsets) = (AppStream::new(f)?, [0, 1, 8, 511, BLOCK - 1]);
    let lengths = [1, 3, 15, 16, 17, 33, 512, BLOCK - 1, BLOCK, BLOCK + 1, 3 * BLOCK + 7];
    every_shape(f, kind, Some(&app.stream), &offsets, &lengths, &[0, 1, 4, 8, 15])
}

fn device_memory_at_any_offset_length_and_address(f: &Fixture) -> Result {
    any_shape(f, Device)
}

fn managed_memory_at_any_offset_length_and_address(f: &Fixture) -> Result {
    any_shape(f, Managed)
}

fn pinned_memory_at_any_offset_length_and_address(f: &Fixture) -> Result {
    any_shape(f, Pinned)
}

fn requests_around_the_size_of_a_staging_slot(f: &Fixture) -> Result {
    const SLOT: usize = 512 * KIB;
    let mut model = Model::pair(f, Device, 2 * SLOT + 4 * BLOCK)?;
    let app = AppStream::new(f)?;
    for length in [SLOT - 1, SLOT, SLOT + 1, 2 * SLOT] {
        for (offset, at) in [(0, 0), (BLOCK - 1, 3)] {
            model.randomize_memory()?;
            model.run_and_verify(Some(&app.stream), &[Op::write(offset, at, length)])?;
            model.run_and_verify(Some(&app.stream), &[Op::read(offset, at + BLOCK, length)])?;
        }
    }
    Ok(())
}

fn a_request_larger_than_the_staging_ring(f: &Fixture) -> Result {
    const LENGTH: usize = 37 * MIB + 5;
    let mut model = Model::pair(f, Device, LENGTH + 2 * BLOCK)?;
    let app = AppStream::new(f)?;
    model.run_and_verify(Some(&app.stream), &[Op::write(1, 2, LENGTH)])?;
    model.run_and_verify(Some(&app.stream), &[Op::read(BLOCK, 16, LENGTH)])
}

fn thousands_of_scattered_blocks(f: &Fixture) -> Result {
    let app = AppStream::new(f)?;
    for (blocks, length) in [(3000, BLOCK), (6000, 72)] {
        // A gap follows each block in memory.
        let mut model = Model::new(f, &[blocks * length], &[(Device, blocks * (length + 16))])?;
        for direction in BOTH {
            let mut positions: Vec<_> = (0..blocks).map(|block| block * (length + 16)).collect();
            f.rng().shuffle(&mut positions);
            let block = |(block, at)| Op::new(direction, block * length, at, length);
            let ops: Vec<_> = positions.into_iter().enumerate().map(block).collect();
            model.run_and_verify(Some(&app.stream), &ops)?;
        }
    }
    Ok(())
}

fn reads_writes_and_kinds_of_memory_mix(f: &Fixture) -> Result {
    const CELL: usize = 40 * KIB;
    let memories = [Device, Host, Pinned, Managed].map(|kind| (kind, 48 * CELL));
    let mut model = Model::new(f, &[48 * CELL; 3], &memories)?;
    let op = |cell: usize| {
        let length = [BLOCK, CELL, 1, 777, 2 * BLOCK + 1][cell % 5];
        let op = Op::new(BOTH[cell / 4 % 2], cell * CELL, (47 - cell) * CELL, length);
        op.object(cell % 3).memory(cell % 4)
    };
    let app = AppStream::new(f)?;
    model.run_and_verify(Some(&app.stream), &(0..48).map(op).collect::<Vec<_>>())?;
    model.run_and_verify(Some(&app.stream), &[])
}

/// A long request passes through several staging slots, whose checksums must be combined in order.
fn checksums_cover_whole_requests(f: &Fixture) -> Result {
    let mut model = Model::new(f, &[6 * MIB], &[(Device, 6 * MIB), (Host, BLOCK)])?;
    let ops = [
        Op::write(1, 3, 2 * MIB + 7).with_checksum(),
        Op::read(3 * MIB - 5, 3 * MIB, 2 * MIB + 9).with_checksum(),
        Op::read(5 * MIB + BLOCK, 5 * MIB + BLOCK, BLOCK),
        Op::read(6 * MIB - 9, 6 * MIB - 1, 1).with_checksum(),
        Op::write(6 * MIB - 5, 0, 5).memory(1).with_checksum(),
    ];
    model.run_and_verify(Some(&AppStream::new(f)?.stream), &ops)
}

fn a_batch_is_one_launch(f: &Fixture) -> Result {
    let mut model = Model::new(f, &[8 * BLOCK; 64], &[(Device, 512 * BLOCK)])?;
    let app = AppStream::new(f)?;
    let mut launches = 0;
    for (objects, direction) in [1, 2, 8, 64].into_iter().flat_map(|n| BOTH.map(|d| (n, d))) {
        let tensor = |n: usize| Op::new(direction, n / objects * BLOCK, n * BLOCK, BLOCK);
        let ops: Vec<_> = (0..8 * objects).map(|n| tensor(n).object(n % objects)).collect();
        model.randomize_memory()?;
        model.run_and_verify(Some(&app.stream), &ops)?;
        launches += 1;
        equal("stream_batches", f.statistics()?.stream_batches, launches)?;
    }
    Ok(())
}

fn unaligned_batches_match_a_model(f: &Fixture) -> Result {
    let sizes = [MIB + 70 * KIB + 13, 3 * BLOCK - 1];
    let mut model = Model::new(f, &sizes, &[(Device, MIB), (Device, 100 * KIB + 1)])?;
    compare(&mut model, &mut f.rng(), Some(&AppStream::new(f)?.stream), 60, |_, _| Ok(()))
}
