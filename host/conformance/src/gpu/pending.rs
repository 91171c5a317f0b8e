//! A batch that waits behind a slow kernel.

use std::time::Duration;

use tutti::MemoryKind::Device;
use tutti::{Capability, Code, State};

use super::device::Lane;
use crate::case::{IO, cases};
use crate::fault::{Checked, ensure, equal, refused, same_bytes, skip};
use crate::fixture::{BLOCK, FOREVER, Fixture, MIB, in_parallel};
use crate::model::{Model, Move};

cases!(IO;
    waiting_times_out_and_then_succeeds,
    shutdown_times_out_and_then_succeeds,
    what_is_pending_is_busy,
    dropped_handles_cancel_nothing,
    try_submit_refuses_past_the_batch_limit,
    a_waiting_batch_does_not_hold_up_another_stream,
    a_waiting_batch_does_not_hold_up_another_threads_default_stream,
    many_streams_wait_at_once,
);

fn waiting_times_out_and_then_succeeds(f: &Fixture) -> Checked {
    let mut model = Model::pair(f, Device, MIB)?;
    let (lane, write) = (Lane::new(f)?, [Move::write(0, 0, MIB)]);
    // A backend must not size its steps by a stream's first request.
    let small = [Move::read(0, 0, BLOCK)];
    model.settle(&small, &lane.submit(&model, &small)?.wait())?;
    let stall = lane.stall()?;
    let batch = lane.submit(&model, &write)?;
    stall.meanwhile(|| {
        refused("waiting for no time", batch.wait_timeout(Duration::ZERO), Code::Timeout)?;
        refused("waiting briefly", batch.wait_timeout(Duration::from_millis(20)), Code::Timeout)?;
        ensure!(batch.try_wait().is_none(), "the batch ended before its stream reached it");
        f.expect(&model.targets[0], &model.objects[0])
    })?;
    model.settle(&write, &batch.wait_timeout(FOREVER)?)?;
    model.verify()
}

fn shutdown_times_out_and_then_succeeds(f: &Fixture) -> Checked {
    let model = Model::pair(f, Device, MIB)?;
    let (lane, read) = (Lane::new(f)?, [Move::read(0, 0, MIB)]);
    let stall = lane.stall()?;
    let batch = lane.submit(&model, &read)?;
    stall.meanwhile(|| {
        refused("a shutdown with no patience", f.runtime.shutdown(Duration::ZERO), Code::Timeout)?;
        equal("the state after the timeout", f.runtime.state(), State::Draining)?;
        let late = f.runtime.submit_on(&lane.stream, &model.requests(&read));
        refused("submitting while draining", late, Code::NotReady)
    })?;
    f.runtime.shutdown(FOREVER)?;
    batch.wait().status()?;
    lane.stream.synchronize()?;
    let mut found = vec![0; MIB];
    model.memories[0].copy_to(0, &mut found)?;
    same_bytes("the memory", &found, &model.objects[0])
}

fn what_is_pending_is_busy(f: &Fixture) -> Checked {
    let mut model = Model::pair(f, Device, BLOCK)?;
    let (lane, read) = (Lane::new(f)?, [Move::read(0, 0, BLOCK)]);
    let stall = lane.stall()?;
    let batch = lane.submit(&model, &read)?;
    stall.meanwhile(|| {
        ensure!(model.targets[0].is_busy(), "the target of a pending read is not busy");
        refused("copying out of its memory", model.memories[0].copy_to(0, &mut [0]), Code::Busy)?;
        refused("copying into its memory", model.memories[0].copy_from(0, &[0]), Code::Busy)?;
        if f.supports(Capability::RESIZE) {
            refused("resizing its target", model.targets[0].resize(1), Code::Busy)?;
        }
        Ok(())
    })?;
    model.settle(&read, &batch.wait())?;
    ensure!(!model.targets[0].is_busy(), "the batch has ended, yet its target is busy");
    ensure!(!model.memories[0].is_busy(), "the batch has ended, yet its memory is busy");
    model.verify()
}

fn dropped_handles_cancel_nothing(f: &Fixture) -> Checked {
    let model = Model::pair(f, Device, MIB)?;
    let (uri, bytes) = (model.targets[0].uri().to_owned(), model.images[0].clone());
    let lane = Lane::new(f)?;
    let stall = lane.stall()?;
    let batch = lane.submit(&model, &[Move::write(0, 0, MIB)])?;
    stall.meanwhile(|| {
        ensure!(batch.try_wait().is_none(), "the batch ended before its stream reached it");
        Ok(())
    })?;
    drop(batch);
    drop(model);
    lane.stream.synchronize()?;
    f.expect(&f.runtime.open(&uri)?, &bytes)
}

fn try_submit_refuses_past_the_batch_limit(f: &Fixture) -> Checked {
    if f.backend.batches_in_flight > 128 {
        return skip("the backend takes more than 128 batches at once");
    }
    let limit = f.backend.batches_in_flight as usize;
    let mut model = Model::pair(f, Device, (limit + 1) * BLOCK)?;
    let (lane, read) = (Lane::new(f)?, |n| [Move::read(n * BLOCK, n * BLOCK, BLOCK)]);
    let attempt =
        |model: &Model<'_>, n| f.runtime.try_submit_on(&lane.stream, &model.requests(&read(n)));
    let stall = lane.stall()?;
    let mut batches = Vec::new();
    for n in 0..limit {
        let mut submission = attempt(&model, n)?;
        submission.states.remove(0)?;
        batches.extend(submission.batch);
    }
    stall.meanwhile(|| {
        let state = attempt(&model, limit)?.states.remove(0);
        refused("a batch past the limit", state, Code::ResourceExhausted)
    })?;
    batches.iter().try_for_each(|batch| batch.wait().status())?;
    batches.extend(attempt(&model, limit)?.batch);
    equal("the batches accepted in the end", batches.len(), limit + 1)?;
    for (n, batch) in batches.iter().enumerate() {
        model.settle(&read(n), &batch.wait())?;
    }
    model.verify()
}

fn a_waiting_batch_does_not_hold_up_another_stream(f: &Fixture) -> Checked {
    overtake(f, Lane::new)
}

fn a_waiting_batch_does_not_hold_up_another_threads_default_stream(f: &Fixture) -> Checked {
    overtake(f, Lane::per_thread)
}

/// The waiting batch is larger than the staging ring, of which it must not yet take any. All but one
/// of its requests are unaligned, so that every backend stages them.
fn overtake<'a>(f: &'a Fixture, lane: fn(&'a Fixture) -> Checked<Lane<'a>>) -> Checked {
    let mut model = Model::new(f, &[MIB], &[(Device, 40 * MIB), (Device, BLOCK)])?;
    let (slow, fast) = (lane(f)?, lane(f)?);
    let staged = (1..40).map(|n| Move::read(1, n * MIB, MIB - 1));
    let large: Vec<_> = staged.chain([Move::read(0, 0, MIB)]).collect();
    let small = [Move::read(0, 0, BLOCK).memory(1)];
    let stall = slow.stall()?;
    let waiting = slow.submit(&model, &large)?;
    let outcomes = in_parallel(1, |_| Ok(fast.submit(&model, &small)?.wait()))?;
    model.settle(&small, &outcomes[0])?;
    stall.meanwhile(|| {
        ensure!(waiting.try_wait().is_none(), "a free stream's batch waited for the stalled one");
        Ok(())
    })?;
    model.settle(&large, &waiting.wait())?;
    model.verify()
}

/// They are more than the GPU runs kernels at once, and than the host has streams for plugins.
fn many_streams_wait_at_once(f: &Fixture) -> Checked {
    const STREAMS: usize = 160;
    // cuFile blocks its caller once about 55 reads are waiting, on whichever streams.
    let unblocked = if f.supports(Capability::DEVICE_MEMORY) { 40 } else { STREAMS };
    let mut model = Model::pair(f, Device, STREAMS * BLOCK)?;
    let lanes = (0..STREAMS).map(|_| Lane::new(f)).collect::<Checked<Vec<_>>>()?;
    let read = |n| [Move::read(n * BLOCK, n * BLOCK, BLOCK)];
    let (start, mut were_all_waiting) = (lanes[0].kernels.event()?, false);
    // A library may wait for running kernels when it first meets a stream.
    for is_warm in [false, true] {
        let stall = lanes[0].stall_for(Duration::from_secs(1))?;
        start.record(&lanes[0].stream)?;
        let mut batches = Vec::new();
        for (n, lane) in lanes.iter().enumerate() {
            start.hold(&lane.stream)?;
            batches.push(lane.submit(&model, &read(n))?);
            if is_warm && batches.len() == unblocked {
                stall.meanwhile(|| {
                    let ended = batches.iter().any(|batch| batch.try_wait().is_some());
                    ensure!(!ended, "a batch ended before its stream reached it");
                    were_all_waiting = true;
                    Ok(())
                })?;
            }
        }
        for (n, batch) in batches.iter().enumerate() {
            model.settle(&read(n), &batch.wait())?;
        }
    }
    if were_all_waiting && f.supports(Capability::DEVICE_MEMORY) {
        let staged = (2 * STREAMS * BLOCK) as u64 - f.statistics()?.unstaged_bytes;
        ensure!(staged > 0, "waiting streams shared one of the host's, which can deadlock them");
    }
    model.verify()
}
