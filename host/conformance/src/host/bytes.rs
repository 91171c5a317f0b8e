//! A request moves its own bytes and no others, at any offset, length and address.

use tutti::{Direction, MemoryKind::Host, Request};

use crate::case::{IO, cases};
use crate::fault::{Checked, equal};
use crate::fixture::{BLOCK, Fixture, KIB, MIB};
use crate::model::{Model, Move};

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

const BOTH: [Direction; 2] = [Direction::Write, Direction::Read];

fn objects_of_any_size_round_trip(f: &Fixture) -> Checked {
    for size in [0, 1, 511, 512, 513, BLOCK - 1, BLOCK, BLOCK + 1, 64 * KIB + 1, MIB - 1] {
        let (name, bytes) = (format!("size-{size}"), f.noise(size));
        drop(f.object_with(&name, &bytes)?);
        f.expect(&f.runtime.open(&f.uri(&name))?, &bytes)?;
    }
    Ok(())
}

/// An NVMe command describes one page, two pages and more in three different ways.
fn aligned_requests_of_one_two_and_many_pages(f: &Fixture) -> Checked {
    let mut model = Model::pair(f, Host, 160 * BLOCK)?;
    for pages in [1, 2, 3, 32, 33, 129] {
        model.scramble()?;
        model.perform(None, &[Move::write(5 * BLOCK, 2 * BLOCK, pages * BLOCK)])?;
        model.perform(None, &[Move::read(4 * BLOCK, 7 * BLOCK, pages * BLOCK)])?;
    }
    Ok(())
}

fn any_offset_length_and_address(f: &Fixture) -> Checked {
    const CELL: usize = 5 * BLOCK;
    let offsets = [0, 1, 511, 512, BLOCK - 1];
    let lengths = [1, 2, 511, 512, BLOCK - 1, BLOCK, BLOCK + 1, 3 * BLOCK + 1];
    let shapes = offsets.iter().flat_map(|&offset| lengths.map(|length| (offset, length)));
    let mut model = Model::pair(f, Host, offsets.len() * lengths.len() * CELL)?;
    for (at, direction) in [0, 1, 512, BLOCK - 1].into_iter().flat_map(|at| BOTH.map(|d| (at, d))) {
        let place = |(cell, (offset, length))| {
            Move::new(direction, cell * CELL + offset, cell * CELL + at, length)
        };
        model.scramble()?;
        model.perform(None, &shapes.clone().enumerate().map(place).collect::<Vec<_>>())?;
    }
    Ok(())
}

fn one_request_larger_than_any_command(f: &Fixture) -> Checked {
    let mut model = Model::pair(f, Host, 9 * MIB + 3 * BLOCK)?;
    model.perform(None, &[Move::write(BLOCK, 0, 9 * MIB), Move::read(0, 9 * MIB, 1)])?;
    // Unaligned at both ends, with memory that is out of step with the object throughout.
    model.perform(None, &[Move::write(BLOCK + 1, 7, 9 * MIB - 3)])?;
    model.perform(None, &[Move::read(3, BLOCK + 2, 9 * MIB + 5)])
}

/// The suite cannot know a backend's stripe unit, so it straddles every multiple of 4 KiB.
fn requests_across_every_stripe_edge(f: &Fixture) -> Checked {
    let edges = (2 * MIB + BLOCK) / BLOCK;
    let mut model = Model::new(f, &[(edges + 1) * BLOCK], &[(Host, 300 * edges + 300)])?;
    for (direction, before) in [(Direction::Write, 100), (Direction::Read, 150)] {
        let straddle = |edge| Move::new(direction, edge * BLOCK - before, edge * 300, 2 * before);
        model.perform(None, &(1..=edges).map(straddle).collect::<Vec<_>>())?;
    }
    Ok(())
}

/// Writing two objects in turns, backwards, leaves a filesystem little choice but many extents.
fn an_object_written_in_fragments_reads_whole(f: &Fixture) -> Checked {
    const PIECE: usize = 64 * KIB;
    let bytes = f.noise(12 * PIECE);
    let targets = [f.create("first", bytes.len())?, f.create("second", bytes.len())?];
    for (index, piece) in bytes.chunks(PIECE).enumerate().rev() {
        targets.iter().try_for_each(|target| f.write(target, index * PIECE, piece))?;
    }
    targets.iter().try_for_each(|target| f.expect(target, &bytes))
}

fn unwritten_ranges_read_as_zeros(f: &Fixture) -> Checked {
    let mut bytes = vec![0; 3 * MIB + 17];
    let target = f.create("sparse", bytes.len())?;
    f.expect(&target, &bytes)?;
    for offset in [BLOCK - 1, MIB + 100, bytes.len() - 3] {
        f.write(&target, offset, b"dot")?;
        bytes[offset..][..3].copy_from_slice(b"dot");
    }
    f.expect(&target, &bytes)
}

fn a_later_write_wins(f: &Fixture) -> Checked {
    let mut model = Model::pair(f, Host, 4 * BLOCK)?;
    // Aligned and unaligned writes may take different routes, which must see each other's bytes.
    for (offset, length) in [(0, 2 * BLOCK), (100, 9), (0, BLOCK), (104, BLOCK), (BLOCK, BLOCK)] {
        model.scramble()?;
        model.perform(None, &[Move::write(offset, 0, length)])?;
    }
    Ok(())
}

fn checksums_are_crc32c(f: &Fixture) -> Checked {
    let target = f.object_with("digits", b"-123456789-")?;
    let memory = f.runtime.allocate(9, Host)?;
    let outcome = f.runtime.run(&[Request::read(&target, 1, &memory, ..).with_checksum()])?;
    equal("the CRC32C of `123456789`", outcome.checksum(0), Some(0xe306_9283))?;

    let moves = [
        Move::write(1, 3, 70 * KIB).with_checksum(),
        Move::read(80 * KIB, 80 * KIB, BLOCK),
        Move::read(96 * KIB, 96 * KIB, 128 * KIB).with_checksum(),
        Move::write(255 * KIB, 255 * KIB, 1).with_checksum(),
    ];
    Model::pair(f, Host, 256 * KIB)?.perform(None, &moves)
}
