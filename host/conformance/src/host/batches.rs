//! Batches of every shape, and batches that `try_submit` accepts only in part.

use tutti::{Code, Direction, MemoryKind::Host, Request};

use crate::assert::{Result, Stop, ensure, equal, refused, skip};
use crate::case::{IO, cases};
use crate::fixture::{BLOCK, Fixture, KIB};
use crate::model::{Model, Op};

cases!(IO;
    an_empty_batch_succeeds,
    reads_and_writes_on_several_objects_mix,
    keys_and_values_of_64_objects_in_one_batch,
    neighbours_in_the_object_scatter_in_memory,
    many_reads_of_one_range_all_get_it,
    submit_takes_more_than_the_limits,
    one_bad_request_refuses_the_whole_batch,
    try_submit_runs_the_good_requests,
    try_submit_stops_at_the_request_limit,
    try_submit_recovers_from_being_full,
    statistics_count_requests_and_bytes,
);

fn an_empty_batch_succeeds(f: &Fixture) -> Result {
    Model::pair(f, Host, BLOCK)?.run_and_verify(None, &[])?;
    f.runtime.run(&[])?.status()?;
    let submission = f.runtime.try_submit(&[])?;
    ensure!(submission.batch.is_none() && submission.states.is_empty(), "found {submission:?}");
    Ok(())
}

fn reads_and_writes_on_several_objects_mix(f: &Fixture) -> Result {
    const CELL: usize = 5 * BLOCK;
    let mut model = Model::new(f, &[12 * CELL; 3], &[(Host, 12 * CELL); 2])?;
    let op = |cell: usize| {
        let direction = if cell % 4 < 2 { Direction::Read } else { Direction::Write };
        let length = [BLOCK, 2 * BLOCK, CELL, 777, BLOCK + 1][cell % 5];
        Op::new(direction, cell * CELL, (11 - cell) * CELL, length)
            .object(cell % 3)
            .memory(cell % 2)
    };
    model.run_and_verify(None, &(0..12).map(op).collect::<Vec<_>>())
}

/// The shape of a KV cache: an object per chunk, with each layer's keys and then its values.
fn keys_and_values_of_64_objects_in_one_batch(f: &Fixture) -> Result {
    const TENSORS: usize = 8;
    let mut model = Model::new(f, &[TENSORS * BLOCK; 64], &[(Host, 64 * TENSORS * BLOCK)])?;
    for direction in [Direction::Write, Direction::Read] {
        let mut positions: Vec<_> = (0..64 * TENSORS).collect();
        f.rng().shuffle(&mut positions);
        let tensor = |(index, position): (usize, usize)| {
            Op::new(direction, index / 64 * BLOCK, position * BLOCK, BLOCK).object(index % 64)
        };
        let ops: Vec<_> = positions.into_iter().enumerate().map(tensor).collect();
        model.run_and_verify(None, &ops)?;
    }
    Ok(())
}

/// A backend may merge these adjacent requests, which are too many for one vectored command.
fn neighbours_in_the_object_scatter_in_memory(f: &Fixture) -> Result {
    const PIECES: usize = 1100;
    for length in [BLOCK, 100] {
        let mut model = Model::pair(f, Host, PIECES * length)?;
        for (direction, stride) in [(Direction::Write, 7), (Direction::Read, 13)] {
            let piece = |n| Op::new(direction, n * length, n * stride % PIECES * length, length);
            model.run_and_verify(None, &(0..PIECES).map(piece).collect::<Vec<_>>())?;
        }
    }
    Ok(())
}

fn many_reads_of_one_range_all_get_it(f: &Fixture) -> Result {
    let mut model = Model::new(f, &[4 * BLOCK], &[(Host, 64 * BLOCK)])?;
    let read = |n: usize| Op::read([0, BLOCK, 1][n % 3], n * 2 * BLOCK, 2 * BLOCK);
    model.run_and_verify(None, &(0..32).map(read).collect::<Vec<_>>())
}

fn submit_takes_more_than_the_limits(f: &Fixture) -> Result {
    let requests = f.backend.batch_requests.min(9000) as usize + 1;
    let batches = f.backend.batches_in_flight.min(200) as usize * 2 + 1;
    let mut model = Model::new(f, &[64 * BLOCK], &[(Host, (requests + batches) * 64)])?;
    let reads: Vec<_> =
        (0..requests + batches).map(|n| Op::read(n % 64 * BLOCK, n * 64, 60)).collect();
    let (large, small) = reads.split_at(requests);
    let mut running = Vec::new();
    for ops in [large].into_iter().chain(small.chunks(1)) {
        running.push((ops, f.runtime.submit(&model.requests(ops))?));
    }
    running.iter().try_for_each(|(ops, batch)| model.apply_outcome(ops, &batch.wait()))?;
    model.verify()
}

fn one_bad_request_refuses_the_whole_batch(f: &Fixture) -> Result {
    let model = Model::new(f, &[4 * BLOCK], &[(Host, 2 * BLOCK)])?;
    for (what, bad, code) in [
        ("an empty request", Op::read(0, 5, 0), Code::InvalidArgument),
        ("a request past the memory", Op::read(0, 2 * BLOCK - 1, 2), Code::OutOfRange),
        ("a request past the object", Op::write(4 * BLOCK, 0, 1), Code::OutOfRange),
    ] {
        let requests = model.requests(&[Op::write(0, 0, BLOCK), bad]);
        refused(what, f.runtime.submit(&requests), code)?;
        refused(what, f.runtime.run(&requests), code)?;
    }
    ensure!(!model.targets[0].is_busy(), "a refused batch left its target busy");
    ensure!(!model.memories[0].is_busy(), "a refused batch left its memory busy");
    model.verify()
}

fn try_submit_runs_the_good_requests(f: &Fixture) -> Result {
    if f.backend.batch_requests < 2 {
        return skip("the backend takes one request at a time");
    }
    let mut model = Model::pair(f, Host, 4 * BLOCK)?;
    let ops = [
        Op::read(4 * BLOCK, 0, 1),
        Op::write(1, 2, BLOCK),
        Op::write(0, 0, 0),
        Op::read(2 * BLOCK, 3 * BLOCK, BLOCK).with_checksum(),
    ];
    let codes = [Some(Code::OutOfRange), None, Some(Code::InvalidArgument), None];
    let submission = f.runtime.try_submit(&model.requests(&ops))?;
    let states = submission.states.iter().map(|state| state.as_ref().err().map(|e| e.code()));
    equal("the states", &states.collect::<Vec<_>>()[..], &codes)?;
    let outcome = submission.batch.ok_or_else(|| Stop::failed("there is no batch"))?.wait();
    let results = outcome.results().map(|result| result.err().map(|error| error.code()));
    equal("the results", &results.collect::<Vec<_>>()[..], &codes)?;
    model.apply(&ops[1]);
    equal("the last checksum", outcome.checksum(3), model.apply(&ops[3]))?;
    let nothing = f.runtime.try_submit(&model.requests(&ops[..1]))?;
    ensure!(nothing.batch.is_none(), "no request was accepted, yet there is a batch");
    model.verify()
}

fn try_submit_stops_at_the_request_limit(f: &Fixture) -> Result {
    if f.backend.batch_requests > 1 << 16 {
        return skip("the backend takes more than 65536 requests at a time");
    }
    let limit = f.backend.batch_requests as usize;
    let mut model = Model::new(f, &[16 * BLOCK], &[(Host, (limit + 1) * 16)])?;
    let ops: Vec<_> = (0..=limit).map(|n| Op::read(n % 16 * BLOCK, n * 16, 15)).collect();
    let mut submission = f.runtime.try_submit(&model.requests(&ops))?;
    let last = submission.states.pop().unwrap_or(Ok(()));
    refused("the request past the limit", last, Code::ResourceExhausted)?;
    submission.states.into_iter().collect::<tutti::Result<()>>()?;
    let outcome = submission.batch.ok_or_else(|| Stop::failed("there is no batch"))?.wait();
    equal("the failures", outcome.failures().map(|failure| failure.0).collect(), vec![limit])?;
    ops[..limit].iter().for_each(|op| _ = model.apply(op));
    model.verify()?;
    model.run_and_verify(None, &ops[limit..])
}

/// Whether a backend fills up depends on timing. If it does, it must accept work again once idle.
fn try_submit_recovers_from_being_full(f: &Fixture) -> Result {
    const LENGTH: usize = 16 * KIB;
    let count = f.backend.batches_in_flight.min(64) as usize * 4;
    let mut model = Model::pair(f, Host, count * LENGTH)?;
    let mut running = Vec::new();
    for ops in (0..count).map(|n| [Op::write(n * LENGTH, n * LENGTH, LENGTH)]) {
        let mut submission = f.runtime.try_submit(&model.requests(&ops))?;
        if submission.batch.is_none() {
            let state = submission.states.remove(0);
            refused("a batch past the limit", state, Code::ResourceExhausted)?;
            for (ops, batch) in running.drain(..) {
                model.apply_outcome(&[ops], &tutti::Batch::wait(&batch))?;
            }
            submission = f.runtime.try_submit(&model.requests(&ops))?;
        }
        let batch = submission.batch.ok_or_else(|| Stop::failed("an idle backend is full"))?;
        running.push((ops[0], batch));
    }
    running.iter().try_for_each(|(op, batch)| model.apply_outcome(&[*op], &batch.wait()))?;
    model.verify()
}

fn statistics_count_requests_and_bytes(f: &Fixture) -> Result {
    let target = f.create("counted", 4 * BLOCK)?;
    let memory = f.runtime.allocate(4 * BLOCK, Host)?;
    let writes = [0, 1].map(|n| Request::write(&target, n * BLOCK as u64, &memory, ..BLOCK));
    f.runtime.submit(&writes)?.wait().status()?;
    f.runtime.run(&[Request::read(&target, 3, &memory, ..100)])?.status()?;
    let found = f.statistics()?;
    equal("requests", found.requests, 3)?;
    equal("failed_requests", found.failed_requests, 0)?;
    equal("written_bytes", found.written_bytes, 2 * BLOCK as u64)?;
    equal("read_bytes", found.read_bytes, 100)?;
    equal("stream_batches", found.stream_batches, 0)
}
