//! A batch runs in stream order: after earlier work, and before later work.

use tutti::MemoryKind::{Device, Host, Pinned};
use tutti::{Code, Outcome};

use super::app::AppStream;
use crate::assert::{Result, Stop, ensure, equal, same_bytes};
use crate::case::{IO, cases};
use crate::fixture::{BLOCK, Fixture, MIB};
use crate::model::{Model, Op, contents};

cases!(IO;
    a_write_stores_the_output_of_the_kernel_before_it,
    a_kernel_after_a_read_sees_the_data,
    a_read_waits_for_the_kernel_that_uses_its_memory,
    a_kernel_after_a_write_cannot_change_what_is_stored,
    batches_on_one_stream_run_in_order,
    an_event_orders_batches_across_streams,
    kernels_see_the_status_of_a_good_batch,
    kernels_see_a_failed_read[RESIZE],
    kernels_see_a_rejected_request,
);

const LENGTH: usize = 4 * MIB + 3;

fn a_write_stores_the_output_of_the_kernel_before_it(f: &Fixture) -> Result {
    let mut model = Model::pair(f, Device, LENGTH)?;
    let (app, write) = (AppStream::new(f)?, [Op::write(0, 0, LENGTH)]);
    app.stall()?;
    let output = app.fill(&model.memories[0], 1)?;
    let batch = app.submit(&model, &write)?;
    model.memory_bytes[0] = output;
    model.wait_and_verify(&write, &batch)
}

fn a_kernel_after_a_read_sees_the_data(f: &Fixture) -> Result {
    let mut model = Model::new(f, &[LENGTH], &[(Device, LENGTH); 2])?;
    let (app, read) = (AppStream::new(f)?, [Op::read(0, 0, LENGTH)]);
    // The stall lets both launches be queued before either runs.
    app.stall()?;
    let batch = app.submit(&model, &read)?;
    app.copy(&model.memories[0], &model.memories[1])?;
    app.stream.synchronize()?;
    let seen = contents(&model.memories[1])?;
    same_bytes("what the kernel saw", &seen, &model.object_bytes[0])?;
    model.memory_bytes[1] = seen;
    model.wait_and_verify(&read, &batch)
}

fn a_read_waits_for_the_kernel_that_uses_its_memory(f: &Fixture) -> Result {
    let mut model = Model::new(f, &[LENGTH], &[(Device, LENGTH); 2])?;
    let (app, read) = (AppStream::new(f)?, [Op::read(0, 0, LENGTH)]);
    app.stall()?;
    app.copy(&model.memories[0], &model.memories[1])?;
    model.memory_bytes[1] = model.memory_bytes[0].clone();
    model.run_and_verify(Some(&app.stream), &read)
}

fn a_kernel_after_a_write_cannot_change_what_is_stored(f: &Fixture) -> Result {
    let mut model = Model::pair(f, Device, LENGTH)?;
    let (app, write) = (AppStream::new(f)?, [Op::write(0, 0, LENGTH)]);
    app.stall()?;
    let batch = app.submit(&model, &write)?;
    let output = app.fill(&model.memories[0], 2)?;
    app.stream.synchronize()?;
    model.apply_outcome(&write, &batch.wait())?;
    model.memory_bytes[0] = output;
    model.verify()
}

/// Each batch moves the bytes that the previous one moved, through every kind of memory.
fn batches_on_one_stream_run_in_order(f: &Fixture) -> Result {
    let mut model =
        Model::new(f, &[MIB; 4], &[(Device, MIB), (Pinned, MIB), (Host, MIB), (Device, MIB)])?;
    let app = AppStream::new(f)?;
    let write = |n| Op::write(0, 0, MIB).object(n).memory(n);
    let read = |n| Op::read(0, 0, MIB).object(n).memory((n + 1) % 4);
    let ops: Vec<_> = (0..4).flat_map(|n| [write(n), read(n)]).collect();
    app.stall()?;
    let batches = ops.iter().map(|&op| app.submit(&model, &[op]));
    for (&op, batch) in ops.iter().zip(batches.collect::<Result<Vec<_>>>()?) {
        model.apply_outcome(&[op], &batch.wait())?;
    }
    model.verify()
}

fn an_event_orders_batches_across_streams(f: &Fixture) -> Result {
    let mut model = Model::new(f, &[LENGTH], &[(Device, LENGTH); 2])?;
    let (writer, reader) = (AppStream::new(f)?, AppStream::new(f)?);
    let (write, read) = ([Op::write(0, 0, LENGTH)], [Op::read(0, 0, LENGTH).memory(1)]);
    let stored = writer.kernels.event()?;
    writer.stall()?;
    let writing = writer.submit(&model, &write)?;
    stored.record(&writer.stream)?;
    stored.make_stream_wait(&reader.stream)?;
    let reading = reader.submit(&model, &read)?.wait();
    model.apply_outcome(&write, &writing.wait())?;
    model.apply_outcome(&read, &reading)?;
    model.verify()
}

fn kernels_see_the_status_of_a_good_batch(f: &Fixture) -> Result {
    let model = Model::new(f, &[MIB], &[(Device, MIB), (Device, BLOCK)])?;
    let ops: Vec<_> = (0..200).map(|n| Op::read(n * BLOCK, n * BLOCK, BLOCK)).collect();
    let app = AppStream::new(f)?;
    let batch = app.submit(&model, &ops)?;
    let seen = app.statuses(&batch, ops.len(), &model.memories[1])?;
    equal("the statuses", seen, vec![0; 1 + ops.len()])?;
    let unordered = f.runtime.submit(&[])?;
    ensure!(unordered.device_status().is_none(), "a batch with no stream has a device status");
    Ok(batch.wait().status()?)
}

/// Requires that a kernel saw the results of `outcome`, in which exactly `failed` failed.
fn statuses_agree(seen: &[u32], outcome: &Outcome, failed: &[usize]) -> Result {
    let failures: Vec<_> = outcome.failures().map(|failure| failure.0).collect();
    equal("the requests that failed", &failures[..], failed)?;
    let number =
        |result: Result<(), &tutti::Error>| result.map_or_else(|e| e.code() as u32, |()| 0);
    let codes: Vec<_> = outcome.results().map(number).collect();
    equal("the statuses of the requests", &seen[1..], &codes)?;
    ensure!(Code::from_number(seen[0]).is_some(), "a failed batch has the status {}", seen[0]);
    Ok(())
}

fn kernels_see_a_failed_read(f: &Fixture) -> Result {
    let mut model = Model::new(f, &[4 * MIB], &[(Device, 4 * MIB), (Device, BLOCK)])?;
    let app = AppStream::new(f)?;
    // The first handle keeps the old size, so the runtime admits reads that the backend must fail.
    f.runtime.open(model.targets[0].uri())?.resize(MIB as u64)?;
    let ops = [
        Op::read(0, 0, BLOCK),
        Op::read(2 * MIB, BLOCK, BLOCK),
        Op::read(BLOCK, 2 * BLOCK, 100),
        // This read starts inside the object, and fails in a later staging slot.
        Op::read(2 * BLOCK, MIB, 3 * MIB),
    ];
    let batch = app.submit(&model, &ops)?;
    statuses_agree(&app.statuses(&batch, ops.len(), &model.memories[1])?, &batch.wait(), &[1, 3])?;
    for good in [ops[0], ops[2]] {
        let found = &contents(&model.memories[0])?[good.at..][..good.length];
        same_bytes("a good read", found, &model.object_bytes[0][good.offset..][..good.length])?;
    }
    model.object_bytes[0].truncate(MIB);
    model.randomize_memory()?;
    let next = app.submit(&model, &ops[..1])?;
    equal("the next batch's statuses", app.statuses(&next, 1, &model.memories[1])?, vec![0, 0])?;
    Ok(next.wait().status()?)
}

fn kernels_see_a_rejected_request(f: &Fixture) -> Result {
    let mut model = Model::new(f, &[2 * BLOCK], &[(Device, 2 * BLOCK), (Device, 12)])?;
    let app = AppStream::new(f)?;
    let ops = [Op::read(2 * BLOCK, 0, 1), Op::read(1, BLOCK, BLOCK)];
    let submission = f.runtime.try_submit_on(&app.stream, &model.requests(&ops))?;
    let batch = submission.batch.ok_or_else(|| Stop::failed("there is no batch"))?;
    let seen = app.statuses(&batch, ops.len(), &model.memories[1])?;
    statuses_agree(&seen, &batch.wait(), &[0])?;
    equal("the rejected request's status", seen[1], Code::OutOfRange as u32)?;
    model.apply(&ops[1]);
    model.memory_bytes[1] = seen.into_iter().flat_map(u32::to_ne_bytes).collect();
    model.verify()
}
