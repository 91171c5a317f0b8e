//! A batch that waits behind a slow kernel.

use std::time::Duration;

use tutti::MemoryKind::Device;
use tutti::{Capability, Code, State};

use super::app::AppStream;
use crate::assert::{Result, ensure, equal, refused, same_bytes, skip};
use crate::case::{IO, cases};
use crate::fixture::{BLOCK, FOREVER, Fixture, MIB, join};
use crate::model::{Model, Op, contents};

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

fn waiting_times_out_and_then_succeeds(f: &Fixture) -> Result {
    let mut model = Model::pair(f, Device, MIB)?;
    let (app, write) = (AppStream::new(f)?, [Op::write(0, 0, MIB)]);
    // Start small, to catch a backend that sizes its transfers by a stream's first request.
    let small = [Op::read(0, 0, BLOCK)];
    model.apply_outcome(&small, &app.submit(&model, &small)?.wait())?;
    let stall = app.stall()?;
    let batch = app.submit(&model, &write)?;
    stall.while_running(|| {
        refused("waiting for no time", batch.wait_timeout(Duration::ZERO), Code::Timeout)?;
        refused("waiting briefly", batch.wait_timeout(Duration::from_millis(20)), Code::Timeout)?;
        ensure!(batch.try_wait().is_none(), "the batch ended before its stream reached it");
        f.verify(&model.targets[0], &model.object_bytes[0])
    })?;
    model.apply_outcome(&write, &batch.wait_timeout(FOREVER)?)?;
    model.verify()
}

fn shutdown_times_out_and_then_succeeds(f: &Fixture) -> Result {
    let model = Model::pair(f, Device, MIB)?;
    let (app, read) = (AppStream::new(f)?, [Op::read(0, 0, MIB)]);
    let stall = app.stall()?;
    let batch = app.submit(&model, &read)?;
    stall.while_running(|| {
        refused("an immediate shutdown", f.runtime.shutdown(Duration::ZERO), Code::Timeout)?;
        equal("the state after the timeout", f.runtime.state(), State::Draining)?;
        let late = f.runtime.submit_on(&app.stream, &model.requests(&read));
        refused("submitting while draining", late, Code::NotReady)
    })?;
    f.runtime.shutdown(FOREVER)?;
    batch.wait().status()?;
    app.stream.synchronize()?;
    same_bytes("the memory", &contents(&model.memories[0])?, &model.object_bytes[0])
}

fn what_is_pending_is_busy(f: &Fixture) -> Result {
    let mut model = Model::pair(f, Device, BLOCK)?;
    let (app, read) = (AppStream::new(f)?, [Op::read(0, 0, BLOCK)]);
    let stall = app.stall()?;
    let batch = app.submit(&model, &read)?;
    stall.while_running(|| {
        ensure!(model.targets[0].is_busy(), "the target of a pending read is not busy");
        refused("copying out of its memory", model.memories[0].copy_to(0, &mut [0]), Code::Busy)?;
        refused("copying into its memory", model.memories[0].copy_from(0, &[0]), Code::Busy)?;
        if f.supports(Capability::RESIZE) {
            refused("resizing its target", model.targets[0].resize(1), Code::Busy)?;
        }
        Ok(())
    })?;
    model.apply_outcome(&read, &batch.wait())?;
    ensure!(!model.targets[0].is_busy(), "the batch has ended, yet its target is busy");
    ensure!(!model.memories[0].is_busy(), "the batch has ended, yet its memory is busy");
    model.verify()
}

fn dropped_handles_cancel_nothing(f: &Fixture) -> Result {
    let model = Model::pair(f, Device, MIB)?;
    let (uri, bytes) = (model.targets[0].uri().to_owned(), model.memory_bytes[0].clone());
    let app = AppStream::new(f)?;
    let stall = app.stall()?;
    let batch = app.submit(&model, &[Op::write(0, 0, MIB)])?;
    stall.while_running(|| {
        ensure!(batch.try_wait().is_none(), "the batch ended before its stream reached it");
        Ok(())
    })?;
    drop(batch);
    drop(model);
    app.stream.synchronize()?;
    f.verify(&f.runtime.open(&uri)?, &bytes)
}

fn try_submit_refuses_past_the_batch_limit(f: &Fixture) -> Result {
    if f.backend.batches_in_flight > 128 {
        return skip("the backend takes more than 128 batches at once");
    }
    let limit = f.backend.batches_in_flight as usize;
    let mut model = Model::pair(f, Device, (limit + 1) * BLOCK)?;
    let (app, read) = (AppStream::new(f)?, |n| [Op::read(n * BLOCK, n * BLOCK, BLOCK)]);
    let attempt =
        |model: &Model<'_>, n| f.runtime.try_submit_on(&app.stream, &model.requests(&read(n)));
    let stall = app.stall()?;
    let mut batches = Vec::new();
    for n in 0..limit {
        let mut submission = attempt(&model, n)?;
        submission.states.remove(0)?;
        batches.extend(submission.batch);
    }
    stall.while_running(|| {
        let state = attempt(&model, limit)?.states.remove(0);
        refused("a batch past the limit", state, Code::ResourceExhausted)
    })?;
    batches.iter().try_for_each(|batch| batch.wait().status())?;
    batches.extend(attempt(&model, limit)?.batch);
    equal("the batches accepted in the end", batches.len(), limit + 1)?;
    for (n, batch) in batches.iter().enumerate() {
        model.apply_outcome(&read(n), &batch.wait())?;
    }
    model.verify()
}

fn a_waiting_batch_does_not_hold_up_another_stream(f: &Fixture) -> Result {
    overtake(f, AppStream::new)
}

fn a_waiting_batch_does_not_hold_up_another_threads_default_stream(f: &Fixture) -> Result {
    overtake(f, AppStream::per_thread)
}

/// The waiting batch is larger than the staging ring, and would starve the other if it took slots
/// early. All but one of its requests are unaligned, so that every backend stages them.
fn overtake<'a>(f: &'a Fixture, new_stream: fn(&'a Fixture) -> Result<AppStream<'a>>) -> Result {
    let mut model = Model::new(f, &[MIB], &[(Device, 40 * MIB), (Device, BLOCK)])?;
    let (slow, fast) = (new_stream(f)?, new_stream(f)?);
    let staged = (1..40).map(|n| Op::read(1, n * MIB, MIB - 1));
    let large: Vec<_> = staged.chain([Op::read(0, 0, MIB)]).collect();
    let small = [Op::read(0, 0, BLOCK).memory(1)];
    let stall = slow.stall()?;
    let waiting = slow.submit(&model, &large)?;
    let overtake = || fast.submit(&model, &small).map(|batch| batch.wait());
    let outcome = std::thread::scope(|scope| join(scope.spawn(overtake)))?;
    model.apply_outcome(&small, &outcome)?;
    stall.while_running(|| {
        ensure!(waiting.try_wait().is_none(), "a free stream's batch waited for the stalled one");
        Ok(())
    })?;
    model.wait_and_verify(&large, &waiting)
}

/// Uses more streams than the GPU can run kernels at once, and than the host keeps for plugins.
fn many_streams_wait_at_once(f: &Fixture) -> Result {
    const STREAMS: usize = 160;
    // cuFile blocks its caller once about 55 reads are waiting, on whichever streams.
    let unblocked = if f.supports(Capability::DEVICE_MEMORY) { 40 } else { STREAMS };
    let mut model = Model::pair(f, Device, STREAMS * BLOCK)?;
    let apps = (0..STREAMS).map(|_| AppStream::new(f)).collect::<Result<Vec<_>>>()?;
    let read = |n| [Op::read(n * BLOCK, n * BLOCK, BLOCK)];
    let (start, mut were_all_waiting) = (apps[0].kernels.event()?, false);
    // Assert on the second pass: a library may wait for running kernels on a stream's first use.
    for is_warm in [false, true] {
        let stall = apps[0].stall_for(Duration::from_secs(1))?;
        start.record(&apps[0].stream)?;
        let mut batches = Vec::new();
        for (n, app) in apps.iter().enumerate() {
            start.make_stream_wait(&app.stream)?;
            batches.push(app.submit(&model, &read(n))?);
            if is_warm && batches.len() == unblocked {
                stall.while_running(|| {
                    let ended = batches.iter().any(|batch| batch.try_wait().is_some());
                    ensure!(!ended, "a batch ended before its stream reached it");
                    were_all_waiting = true;
                    Ok(())
                })?;
            }
        }
        for (n, batch) in batches.iter().enumerate() {
            model.apply_outcome(&read(n), &batch.wait())?;
        }
    }
    if were_all_waiting && f.supports(Capability::DEVICE_MEMORY) {
        let staged = (2 * STREAMS * BLOCK) as u64 - f.statistics()?.unstaged_bytes;
        ensure!(staged > 0, "waiting streams shared one of the host's, which can deadlock them");
    }
    model.verify()
}
