//! Strided and paged requests, and background requests.

use tutti::{Code, Direction, MemoryKind, Request, Stream};

use crate::assert::{Result, equal, refused};
use crate::case::{IO, cases};
use crate::fixture::{BLOCK, Fixture, MIB};
use crate::model::{Model, Op};

cases!(IO;
    strided_and_paged_requests_move_each_block,
    a_block_out_of_range_refuses_its_request,
    background_requests_end_beside_constant_reads,
);

fn strided_and_paged_requests_move_each_block(f: &Fixture) -> Result {
    strided_and_paged(f, MemoryKind::Host, None)
}

pub(crate) fn strided_and_paged(f: &Fixture, kind: MemoryKind, stream: Option<&Stream>) -> Result {
    let mut pages: Vec<u32> = (0..300).collect();
    f.rng().shuffle(&mut pages);
    let (table, in_order) = (&pages[..200], Vec::from_iter(0..200));
    let mut model = Model::pair(f, kind, 3 * MIB)?;
    let layouts = [(BLOCK, BLOCK, 2 * BLOCK), (333, 1001, 777)];
    for direction in [Direction::Read, Direction::Write] {
        for (length, object_stride, memory_stride) in layouts {
            for (is_paged, pages) in [(false, &in_order[..]), (true, table)] {
                model.randomize_memory()?;
                let first = Op::new(direction, length, 2 * length, length);
                let (request, stride) = (model.request(&first), object_stride as u64);
                let request = match is_paged {
                    true => request.paged(pages, stride, memory_stride),
                    false => request.strided(pages.len(), stride, memory_stride),
                };
                let outcome = match stream {
                    Some(stream) => f.runtime.submit_on(stream, &[request])?.wait(),
                    None => f.runtime.run(&[request])?,
                };
                outcome.status()?;
                equal("the number of results", outcome.results().len(), 1)?;
                for (number, &page) in pages.iter().enumerate() {
                    let offset = first.offset + number * object_stride;
                    let at = first.at + page as usize * memory_stride;
                    model.apply(&Op { offset, at, ..first });
                }
                model.verify()?;
            }
        }
    }
    Ok(())
}

fn a_block_out_of_range_refuses_its_request(f: &Fixture) -> Result {
    let model = Model::pair(f, MemoryKind::Host, 4 * BLOCK)?;
    let write = |offset, at, length| model.request(&Op::write(offset, at, length));
    let (one, stride) = (write(0, 0, BLOCK), BLOCK as u64);
    for (what, request, code) in [
        ("a block past the object", one.strided(5, stride, 0), Code::OutOfRange),
        ("a page past the memory", one.paged(&[1, 4, 0], stride, BLOCK), Code::OutOfRange),
        ("a stride that overflows", one.strided(3, 1 << 63, 1 << 63), Code::OutOfRange),
        ("a range past the object", write(3 * BLOCK + 1, 0, BLOCK), Code::OutOfRange),
        ("a range past the memory", write(0, 3 * BLOCK + 1, BLOCK), Code::OutOfRange),
        ("an empty range", write(0, 1, 0), Code::InvalidArgument),
        ("no blocks", one.paged(&[], stride, BLOCK), Code::InvalidArgument),
        ("too many blocks", one.strided(usize::MAX, 0, 0), Code::InvalidArgument),
        ("a checksum of blocks", one.strided(2, stride, 0).with_checksum(), Code::InvalidArgument),
    ] {
        refused(what, f.runtime.submit(&[one, request]), code)?;
    }
    model.verify()
}

fn background_requests_end_beside_constant_reads(f: &Fixture) -> Result {
    let mut model = Model::new(f, &[10 * MIB, BLOCK], &[(MemoryKind::Host, 10 * MIB); 2])?;
    // The first two are long enough to be split. All but the last are background requests.
    let mut ops =
        vec![Op::write(7, 9, 5 * MIB).with_checksum(), Op::read(6 * MIB, 6 * MIB, 2 * MIB + 1)];
    ops.extend((0..200).map(|n| Op::write(9 * MIB + n * BLOCK, 9 * MIB + n * BLOCK, BLOCK)));
    let mut requests = model.requests(&ops);
    requests[..201].iter_mut().for_each(|request: &mut Request| *request = request.in_background());
    let foreground = Op::read(0, 0, BLOCK).object(1).memory(1);
    f.runtime.run(&[model.request(&foreground)])?.status()?;
    let batch = f.runtime.submit(&requests)?;
    while batch.try_wait().is_none() {
        f.runtime.submit(&[model.request(&foreground)])?.wait().status()?;
    }
    model.apply(&foreground);
    model.wait_and_verify(&ops, &batch)
}
