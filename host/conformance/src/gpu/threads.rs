//! Nothing that the application does on the GPU deadlocks a batch.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tutti::MemoryKind::{Device, Pinned};

use super::device::Lane;
use crate::case::{IO, cases};
use crate::fault::Checked;
use crate::fixture::{Fixture, KIB, MIB, in_parallel};
use crate::model::{Model, Move};
use crate::random::compare;

cases!(IO;
    two_streams_share_the_staging_ring,
    two_threads_with_a_stream_each,
    two_threads_on_one_stream,
    a_concurrent_synchronize_does_not_deadlock,
    a_concurrent_free_does_not_deadlock,
);

/// Together the two batches need more than the ring holds.
fn two_streams_share_the_staging_ring(f: &Fixture) -> Checked {
    let mut model = Model::new(f, &[MIB, 20 * MIB], &[(Device, 40 * MIB), (Device, 20 * MIB)])?;
    let (first, second) = (Lane::new(f)?, Lane::new(f)?);
    let reads: Vec<_> = (0..40).map(|n| Move::read(0, n * MIB, MIB)).collect();
    let write = [Move::write(0, 0, 20 * MIB).object(1).memory(1)];
    // One event releases both.
    let start = first.kernels.event()?;
    first.stall()?;
    start.record(&first.stream)?;
    start.hold(&second.stream)?;
    let (reading, writing) = (first.submit(&model, &reads)?, second.submit(&model, &write)?);
    model.settle(&reads, &reading.wait())?;
    model.settle(&write, &writing.wait())?;
    model.verify()
}

fn two_threads(f: &Fixture, lanes: [&Lane<'_>; 2]) -> Checked {
    let model = || Model::pair(f, Device, 700 * KIB).map(|model| Mutex::new((model, f.rng())));
    let models = [model()?, model()?];
    in_parallel(2, |thread| {
        let (model, rng) = &mut *models[thread].lock().expect("only this thread locks it");
        compare(model, rng, Some(&lanes[thread].stream), 30, |_, _| Ok(()))
    })?;
    Ok(())
}

fn two_threads_with_a_stream_each(f: &Fixture) -> Checked {
    two_threads(f, [&Lane::new(f)?, &Lane::new(f)?])
}

fn two_threads_on_one_stream(f: &Fixture) -> Checked {
    two_threads(f, [&Lane::new(f)?; 2])
}

/// Runs batches while another thread repeats `disturb`, a call that waits for every kernel.
fn disturbed_by(f: &Fixture, disturb: impl Fn(&Lane<'_>) -> Checked + Sync) -> Checked {
    let model = Mutex::new(Model::pair(f, Device, 4 * MIB)?);
    let (lane, done) = (Lane::new(f)?, AtomicBool::new(false));
    let work = || {
        let mut model = model.lock().expect("only this thread locks it");
        for round in 0..12 {
            let moves = [Move::write(0, round, MIB), Move::read(2 * MIB - round, 2 * MIB, 2 * MIB)];
            let batch = lane.submit(&model, &moves)?;
            // From the submitting thread too, before anything has waited for the batch.
            disturb(&lane)?;
            model.settle(&moves, &batch.wait())?;
        }
        model.verify()
    };
    in_parallel(2, |thread| {
        if thread == 0 {
            let worked = work();
            done.store(true, Relaxed);
            return worked;
        }
        while !done.load(Relaxed) {
            disturb(&lane)?;
            // The driver's locks are not fair, and a tight loop could starve the other thread.
            std::thread::sleep(std::time::Duration::from_micros(100));
        }
        Ok(())
    })?;
    Ok(())
}

fn a_concurrent_synchronize_does_not_deadlock(f: &Fixture) -> Checked {
    disturbed_by(f, |lane| Ok(lane.kernels.synchronize()?))
}

fn a_concurrent_free_does_not_deadlock(f: &Fixture) -> Checked {
    disturbed_by(f, |_| {
        drop(f.runtime.allocate(4 * MIB, Device)?);
        drop(f.runtime.allocate(64 * KIB, Pinned)?);
        Ok(())
    })
}
