//! A request moves its own bytes and no others, at any offset, length and address.

use tutti::{Direction, MemoryKind, MemoryKind::Host, Request, Stream};

use crate::assert::{Result, equal};
use crate::case::{IO, cases};
use crate::fixture::{BLOCK, Fixture, KIB, MIB};
use crate::model::{Model, Op};

cases!(IO;
    objects_of_any_size_round_trip,
    aligned_requests_of_one_two_and_many_pages,
    any_offset_length_and_address,
    one_request_larger_than_any_command,
    requests_across_every_stripe_edge,
    an_object_written_in_fragments_reads_whole,
    unwritten_ranges_read_as_zeros,
    a_later_write_wins,
    checksums_are_crc32c,
);

pub(crate) const BOTH: [Direction; 2] = [Direction::Write, Direction::Read];

fn objects_of_any_size_round_trip(f: &Fixture) -> Result {
    for size in [0, 1, 511, 512, 513, BLOCK - 1, BLOCK, BLOCK + 1, 64 * KIB + 1, MIB - 1] {
        let (name, bytes) = (format!("size-{size}"), f.random_bytes(size));
        drop(f.object_with(&name, &bytes)?);
        f.verify(&f.runtime.open(&f.uri(&name))?, &bytes)?;
    }
    Ok(())
}

/// An NVMe command describes one page, two pages and more in three different ways.
fn aligned_requests_of_one_two_and_many_pages(f: &Fixture) -> Result {
    let mut model = Model::pair(f, Host, 160 * BLOCK)?;
    for pages in [1, 2, 3, 32, 33, 129] {
        model.randomize_memory()?;
        model.run_and_verify(None, &[Op::write(5 * BLOCK, 2 * BLOCK, pages * BLOCK)])?;
        model.run_and_verify(None, &[Op::read(4 * BLOCK, 7 * BLOCK, pages * BLOCK)])?;
    }
    Ok(())
}

fn any_offset_length_and_address(f: &Fixture) -> Result {
    let lengths = [1, 2, 511, 512, BLOCK - 1, BLOCK, BLOCK + 1, 3 * BLOCK + 1];
    every_shape(f, Host, None, &[0, 1, 511, 512, BLOCK - 1], &lengths, &[0, 1, 512, BLOCK - 1])
}

/// Writes and reads every combination of an object offset, a length and a memory misalignment.
pub(crate) fn every_shape(
    f: &Fixture,
    kind: MemoryKind,
    stream: Option<&Stream>,
    offsets: &[usize],
    lengths: &[usize],
    misalignments: &[usize],
) -> Result {
    const CELL: usize = 5 * BLOCK;
    let shapes =
        offsets.iter().flat_map(|offset| lengths.iter().map(move |length| (offset, length)));
    let mut model = Model::pair(f, kind, offsets.len() * lengths.len() * CELL)?;
    for (at, direction) in misalignments.iter().flat_map(|at| BOTH.map(|d| (at, d))) {
        let op = |(cell, (&offset, &length))| {
            Op::new(direction, cell * CELL + offset, cell * CELL + at, length)
        };
        model.randomize_memory()?;
        model.run_and_verify(stream, &shapes.clone().enumerate().map(op).collect::<Vec<_>>())?;
    }
    Ok(())
}

fn one_request_larger_than_any_command(f: &Fixture) -> Result {
    let mut model = Model::pair(f, Host, 9 * MIB + 3 * BLOCK)?;
    model.run_and_verify(None, &[Op::write(BLOCK, 0, 9 * MIB), Op::read(0, 9 * MIB, 1)])?;
    // Unaligned at both ends, and the memory's alignment differs from the object's.
    model.run_and_verify(None, &[Op::write(BLOCK + 1, 7, 9 * MIB - 3)])?;
    model.run_and_verify(None, &[Op::read(3, BLOCK + 2, 9 * MIB + 5)])
}

/// The suite cannot know a backend's stripe unit, so it straddles every multiple of 4 KiB.
fn requests_across_every_stripe_edge(f: &Fixture) -> Result {
    let edges = (2 * MIB + BLOCK) / BLOCK;
    let mut model = Model::new(f, &[(edges + 1) * BLOCK], &[(Host, 300 * edges + 300)])?;
    for (direction, before) in [(Direction::Write, 100), (Direction::Read, 150)] {
        let straddle = |edge| Op::new(direction, edge * BLOCK - before, edge * 300, 2 * before);
        model.run_and_verify(None, &(1..=edges).map(straddle).collect::<Vec<_>>())?;
    }
    Ok(())
}

/// Writing two objects alternately and backwards makes a filesystem give each many extents.
fn an_object_written_in_fragments_reads_whole(f: &Fixture) -> Result {
    const PIECE: usize = 64 * KIB;
    let bytes = f.random_bytes(12 * PIECE);
    let targets = [f.create("first", bytes.len())?, f.create("second", bytes.len())?];
    for (index, piece) in bytes.chunks(PIECE).enumerate().rev() {
        targets.iter().try_for_each(|target| f.write(target, index * PIECE, piece))?;
    }
    targets.iter().try_for_each(|target| f.verify(target, &bytes))
}

fn unwritten_ranges_read_as_zeros(f: &Fixture) -> Result {
    let mut bytes = vec![0; 3 * MIB + 17];
    let target = f.create("sparse", bytes.len())?;
    f.verify(&target, &bytes)?;
    for offset in [BLOCK - 1, MIB + 100, bytes.len() - 3] {
        f.write(&target, offset, b"dot")?;
        bytes[offset..][..3].copy_from_slice(b"dot");
    }
    f.verify(&target, &bytes)
}

fn a_later_write_wins(f: &Fixture) -> Result {
    let mut model = Model::pair(f, Host, 4 * BLOCK)?;
    // Aligned and unaligned writes may take different routes, which must see each other's bytes.
    for (offset, length) in [(0, 2 * BLOCK), (100, 9), (0, BLOCK), (104, BLOCK), (BLOCK, BLOCK)] {
        model.randomize_memory()?;
        model.run_and_verify(None, &[Op::write(offset, 0, length)])?;
    }
    Ok(())
}

fn checksums_are_crc32c(f: &Fixture) -> Result {
    let target = f.object_with("digits", b"-123456789-")?;
    let memory = f.runtime.allocate(9, Host)?;
    let outcome = f.runtime.run(&[Request::read(&target, 1, &memory, ..).with_checksum()])?;
    equal("the CRC32C of `123456789`", outcome.checksum(0), Some(0xe306_9283))?;

    let ops = [
        Op::write(1, 3, 70 * KIB).with_checksum(),
        Op::read(80 * KIB, 80 * KIB, BLOCK),
        Op::read(96 * KIB, 96 * KIB, 128 * KIB).with_checksum(),
        Op::write(255 * KIB, 255 * KIB, 1).with_checksum(),
    ];
    Model::pair(f, Host, 256 * KIB)?.run_and_verify(None, &ops)
}
