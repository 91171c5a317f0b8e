//! Nothing that the application does on the GPU deadlocks a batch.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tutti::MemoryKind::{Device, Pinned};

use super::app::AppStream;
use crate::assert::Result;
use crate::case::{IO, cases};
use crate::fixture::{Fixture, KIB, MIB, in_parallel};
use crate::model::{Model, Op};
use crate::random::compare_in_parallel;

cases!(IO;
    two_streams_share_the_staging_ring,
    two_threads_with_a_stream_each,
    two_threads_on_one_stream,
    a_concurrent_synchronize_does_not_deadlock,
    a_concurrent_free_does_not_deadlock,
);

/// Together the two batches need more than the ring holds.
fn two_streams_share_the_staging_ring(f: &Fixture) -> Result {
    let mut model = Model::new(f, &[MIB, 20 * MIB], &[(Device, 40 * MIB), (Device, 20 * MIB)])?;
    let (first, second) = (AppStream::new(f)?, AppStream::new(f)?);
    let reads: Vec<_> = (0..40).map(|n| Op::read(0, n * MIB, MIB)).collect();
    let write = [Op::write(0, 0, 20 * MIB).object(1).memory(1)];
    // One event releases both.
    let start = first.kernels.event()?;
    first.stall()?;
    start.record(&first.stream)?;
    start.make_stream_wait(&second.stream)?;
    let (reading, writing) = (first.submit(&model, &reads)?, second.submit(&model, &write)?);
    model.apply_outcome(&reads, &reading.wait())?;
    model.wait_and_verify(&write, &writing)
}

fn two_threads(f: &Fixture, apps: [&AppStream<'_>; 2]) -> Result {
    compare_in_parallel(f, (Device, 700 * KIB), &apps.map(|app| Some(&app.stream)), 30)
}

fn two_threads_with_a_stream_each(f: &Fixture) -> Result {
    two_threads(f, [&AppStream::new(f)?, &AppStream::new(f)?])
}

fn two_threads_on_one_stream(f: &Fixture) -> Result {
    two_threads(f, [&AppStream::new(f)?; 2])
}

/// Runs batches while another thread repeats `disturb`, a call that waits for every kernel.
fn disturbed_by(f: &Fixture, disturb: impl Fn(&AppStream<'_>) -> Result + Sync) -> Result {
    let model = Mutex::new(Model::pair(f, Device, 4 * MIB)?);
    let (app, done) = (AppStream::new(f)?, AtomicBool::new(false));
    let work = || {
        let mut model = model.lock().expect("only this thread locks it");
        for round in 0..12 {
            let ops = [Op::write(0, round, MIB), Op::read(2 * MIB - round, 2 * MIB, 2 * MIB)];
            let batch = app.submit(&model, &ops)?;
            // Disturb from the submitting thread too, before anything has waited for the batch.
            disturb(&app)?;
            model.apply_outcome(&ops, &batch.wait())?;
        }
        model.verify()
    };
    in_parallel(2, |thread| {
        if thread == 0 {
            let result = work();
            done.store(true, Relaxed);
            return result;
        }
        while !done.load(Relaxed) {
            disturb(&app)?;
            // The driver's locks are not fair, and a tight loop could starve the other thread.
            std::thread::sleep(std::time::Duration::from_micros(100));
        }
        Ok(())
    })?;
    Ok(())
}

fn a_concurrent_synchronize_does_not_deadlock(f: &Fixture) -> Result {
    disturbed_by(f, |app| Ok(app.kernels.synchronize()?))
}

fn a_concurrent_free_does_not_deadlock(f: &Fixture) -> Result {
    disturbed_by(f, |_| {
        drop(f.runtime.allocate(4 * MIB, Device)?);
        drop(f.runtime.allocate(64 * KIB, Pinned)?);
        Ok(())
    })
}
