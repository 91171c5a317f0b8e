//! A batch takes its place in its stream: after earlier work, and before later work.

use tutti::MemoryKind::{Device, Host, Pinned};
use tutti::{Code, Outcome};

use super::device::Lane;
use crate::case::{IO, cases};
use crate::fault::{Checked, Fault, ensure, equal, same_bytes};
use crate::fixture::{BLOCK, Fixture, MIB};
use crate::model::{Model, Move};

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

fn a_write_stores_the_output_of_the_kernel_before_it(f: &Fixture) -> Checked {
    let mut model = Model::pair(f, Device, LENGTH)?;
    let (lane, write) = (Lane::new(f)?, [Move::write(0, 0, LENGTH)]);
    lane.stall()?;
    let output = lane.fill(&model.memories[0], 1)?;
    let batch = lane.submit(&model, &write)?;
    model.images[0] = output;
    model.settle(&write, &batch.wait())?;
    model.verify()
}

fn a_kernel_after_a_read_sees_the_data(f: &Fixture) -> Checked {
    let mut model = Model::new(f, &[LENGTH], &[(Device, LENGTH); 2])?;
    let (lane, read) = (Lane::new(f)?, [Move::read(0, 0, LENGTH)]);
    // The stall lets both launches be queued before either runs.
    lane.stall()?;
    let batch = lane.submit(&model, &read)?;
    lane.copy(&model.memories[0], &model.memories[1])?;
    lane.stream.synchronize()?;
    let mut seen = vec![0; LENGTH];
    model.memories[1].copy_to(0, &mut seen)?;
    same_bytes("what the kernel saw", &seen, &model.objects[0])?;
    model.images[1] = seen;
    model.settle(&read, &batch.wait())?;
    model.verify()
}

fn a_read_waits_for_the_kernel_that_uses_its_memory(f: &Fixture) -> Checked {
    let mut model = Model::new(f, &[LENGTH], &[(Device, LENGTH); 2])?;
    let (lane, read) = (Lane::new(f)?, [Move::read(0, 0, LENGTH)]);
    lane.stall()?;
    lane.copy(&model.memories[0], &model.memories[1])?;
    model.images[1] = model.images[0].clone();
    model.perform(Some(&lane.stream), &read)
}

fn a_kernel_after_a_write_cannot_change_what_is_stored(f: &Fixture) -> Checked {
    let mut model = Model::pair(f, Device, LENGTH)?;
    let (lane, write) = (Lane::new(f)?, [Move::write(0, 0, LENGTH)]);
    lane.stall()?;
    let batch = lane.submit(&model, &write)?;
    let output = lane.fill(&model.memories[0], 2)?;
    lane.stream.synchronize()?;
    model.settle(&write, &batch.wait())?;
    model.images[0] = output;
    model.verify()
}

/// Each batch passes on what the last one moved, through every kind of memory.
fn batches_on_one_stream_run_in_order(f: &Fixture) -> Checked {
    let mut model =
        Model::new(f, &[MIB; 4], &[(Device, MIB), (Pinned, MIB), (Host, MIB), (Device, MIB)])?;
    let lane = Lane::new(f)?;
    let hop = |n| {
        [
            Move::write(0, 0, MIB).object(n).memory(n),
            Move::read(0, 0, MIB).object(n).memory((n + 1) % 4),
        ]
    };
    let moves: Vec<_> = (0..4).flat_map(hop).collect();
    lane.stall()?;
    let batches = moves.iter().map(|&step| lane.submit(&model, &[step]));
    for (&step, batch) in moves.iter().zip(batches.collect::<Checked<Vec<_>>>()?) {
        model.settle(&[step], &batch.wait())?;
    }
    model.verify()
}

fn an_event_orders_batches_across_streams(f: &Fixture) -> Checked {
    let mut model = Model::new(f, &[LENGTH], &[(Device, LENGTH); 2])?;
    let (writer, reader) = (Lane::new(f)?, Lane::new(f)?);
    let (write, read) = ([Move::write(0, 0, LENGTH)], [Move::read(0, 0, LENGTH).memory(1)]);
    let stored = writer.kernels.event()?;
    writer.stall()?;
    let writing = writer.submit(&model, &write)?;
    stored.record(&writer.stream)?;
    stored.hold(&reader.stream)?;
    let reading = reader.submit(&model, &read)?.wait();
    model.settle(&write, &writing.wait())?;
    model.settle(&read, &reading)?;
    model.verify()
}

fn kernels_see_the_status_of_a_good_batch(f: &Fixture) -> Checked {
    let model = Model::new(f, &[MIB], &[(Device, MIB), (Device, BLOCK)])?;
    let moves: Vec<_> = (0..200).map(|n| Move::read(n * BLOCK, n * BLOCK, BLOCK)).collect();
    let lane = Lane::new(f)?;
    let batch = lane.submit(&model, &moves)?;
    let seen = lane.statuses(&batch, moves.len(), &model.memories[1])?;
    equal("the statuses", seen, vec![0; 1 + moves.len()])?;
    let unordered = f.runtime.submit(&[])?;
    ensure!(unordered.device_status().is_none(), "a batch with no stream has a device status");
    Ok(batch.wait().status()?)
}

/// Requires that a kernel saw the results of `outcome`, in which exactly `failed` failed.
fn agree(seen: &[u32], outcome: &Outcome, failed: &[usize]) -> Checked {
    let failures: Vec<_> = outcome.failures().map(|failure| failure.0).collect();
    equal("the requests that failed", &failures[..], failed)?;
    let number =
        |result: Result<(), &tutti::Error>| result.map_or_else(|e| e.code() as u32, |()| 0);
    let codes: Vec<_> = outcome.results().map(number).collect();
    equal("the statuses of the requests", &seen[1..], &codes)?;
    ensure!(Code::from_number(seen[0]).is_some(), "a failed batch has the status {}", seen[0]);
    Ok(())
}

fn kernels_see_a_failed_read(f: &Fixture) -> Checked {
    let mut model = Model::new(f, &[4 * MIB], &[(Device, 4 * MIB), (Device, BLOCK)])?;
    let lane = Lane::new(f)?;
    // The first handle keeps the old size, so the runtime admits reads that the backend must fail.
    f.runtime.open(model.targets[0].uri())?.resize(MIB as u64)?;
    let moves = [
        Move::read(0, 0, BLOCK),
        Move::read(2 * MIB, BLOCK, BLOCK),
        Move::read(BLOCK, 2 * BLOCK, 100),
        // It starts well, and fails in a later staging slot.
        Move::read(2 * BLOCK, MIB, 3 * MIB),
    ];
    let batch = lane.submit(&model, &moves)?;
    agree(&lane.statuses(&batch, moves.len(), &model.memories[1])?, &batch.wait(), &[1, 3])?;
    for good in [moves[0], moves[2]] {
        let mut found = vec![0; good.length];
        model.memories[0].copy_to(good.at, &mut found)?;
        same_bytes("a good read", &found, &model.objects[0][good.offset..][..good.length])?;
    }
    model.objects[0].truncate(MIB);
    model.scramble()?;
    let next = lane.submit(&model, &moves[..1])?;
    equal("the next batch's statuses", lane.statuses(&next, 1, &model.memories[1])?, vec![0, 0])?;
    Ok(next.wait().status()?)
}

fn kernels_see_a_rejected_request(f: &Fixture) -> Checked {
    let mut model = Model::new(f, &[2 * BLOCK], &[(Device, 2 * BLOCK), (Device, 12)])?;
    let lane = Lane::new(f)?;
    let moves = [Move::read(2 * BLOCK, 0, 1), Move::read(1, BLOCK, BLOCK)];
    let submission = f.runtime.try_submit_on(&lane.stream, &model.requests(&moves))?;
    let batch = submission.batch.ok_or_else(|| Fault::failed("there is no batch"))?;
    let seen = lane.statuses(&batch, moves.len(), &model.memories[1])?;
    agree(&seen, &batch.wait(), &[0])?;
    equal("the rejected request's status", seen[1], Code::OutOfRange as u32)?;
    model.apply(&moves[1]);
    model.images[1] = seen.into_iter().flat_map(u32::to_ne_bytes).collect();
    model.verify()
}
