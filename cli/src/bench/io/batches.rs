//! One batch after another, each for a whole object: adjacent in storage, scattered in memory.
//!
//! On a stream the next batch is submitted while the last one runs, as an application would.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use tutti::{Direction, Request, Result, Stream};
use tutti_kernels::Kernels;

use super::Job;
use crate::bench::data::{POISON, Pattern, shuffled};
use crate::bench::measure::{Latencies, Measurement};
use crate::bench::pool::{Place, Pool};
use crate::bench::rig::Rig;
use crate::interrupt;

/// A generous bound on what a request costs here and in the runtime.
const REQUEST_BYTES: u64 = 512;

pub(super) fn host_bytes(job: Job, place: Place) -> u64 {
    let pool = if place == Place::Host { job.bytes() as u64 } else { 0 };
    pool.saturating_add(job.blocks as u64 * REQUEST_BYTES)
}

pub(super) fn round(rig: &Rig, job: Job, place: Place, prepared: bool) -> Result<Measurement> {
    rig.phase("writing the object");
    let direction = job.access.direction();
    let (stored, fresh) = (Pattern::random(), Pattern::random());
    let mut pool = Pool::new(&rig.runtime, place, job.blocks, job.block_bytes)?;
    pool.fill(|slot, bytes| match direction {
        Direction::Read => bytes.fill(POISON),
        Direction::Write => fresh.at(job.offset(slot)).fill(bytes),
    })?;
    let object = rig.create("io", job.bytes())?;
    rig.store(&object, stored)?;
    let stream = (place == Place::Device).then(|| rig.runtime.create_stream()).transpose()?;

    let (slots, order) = (shuffled(job.blocks), job.access.order(job.blocks));
    let requests = |shift: usize| -> Vec<_> {
        let request = |&block: &usize| {
            let range = pool.range((slots[block] + shift) % job.blocks);
            object.request(direction, job.offset(block), &pool.memory, range)
        };
        order.iter().map(request).collect()
    };
    // The warm-up puts every block one slot off, so that only the timed batches can pass the check.
    let (misplaced, requests) = (requests(1), requests(0));
    let (mut measured, mut latencies) = (Measurement::default(), Latencies::default());
    let run = |requests: &[Request],
               time,
               measured: &mut Measurement,
               latencies: &mut Latencies| {
        let runtime = &rig.runtime;
        match &stream {
            None => measured.time(Some(rig), || {
                repeat(
                    time,
                    1,
                    latencies,
                    || runtime.submit(requests),
                    |batch| batch.wait().status(),
                )
            }),
            Some(stream) if prepared => replay(rig, stream, requests, time, measured, latencies),
            Some(stream) => {
                let submit = || runtime.submit_on(stream, requests);
                measured.time(Some(rig), || {
                    repeat(time, 2, latencies, submit, |batch| batch.wait().status())
                })
            }
        }
    };
    rig.phase("warming up");
    run(&misplaced, job.warm_up, &mut Measurement::default(), &mut Latencies::default())?;
    rig.phase("measuring");
    run(&requests, job.measure, &mut measured, &mut latencies)?;

    rig.phase("verifying");
    if direction == Direction::Write {
        rig.verify(&object, job.block_bytes, |block| fresh.at(job.offset(slots[block])))?;
    } else {
        let mut blocks = vec![0; job.blocks];
        slots.iter().enumerate().for_each(|(block, &slot)| blocks[slot] = block);
        pool.check(|slot, bytes| {
            let place = || format!("a read of block {} of {}", blocks[slot], object.target.uri());
            stored.at(job.offset(blocks[slot])).check(bytes, place)
        })?;
    }
    let operations = latencies.count() * job.blocks as u64;
    Ok(Measurement {
        operations,
        bytes: operations * job.block_bytes as u64,
        latencies,
        ..measured
    })
}

fn replay(
    rig: &Rig,
    stream: &Stream,
    requests: &[Request],
    time: Duration,
    measured: &mut Measurement,
    latencies: &mut Latencies,
) -> Result<()> {
    let prepared = rig.runtime.prepare(requests)?;
    let graph =
        Kernels::new(rig.runtime.spec().accel_id())?.capture(stream, || prepared.launch(stream))?;
    let mut runs = 0..;
    // SAFETY: the graph has no kernel but the batch's, which keeps what it uses.
    let start = || unsafe { graph.replay(stream) }.map(|()| runs.next().unwrap_or_default());
    let finish = |run| prepared.wait(run, Duration::MAX)?.status();
    let repeated = measured.time(Some(rig), || repeat(time, 2, latencies, start, finish));
    repeated.and(prepared.close(Duration::MAX))
}

/// Keeps `depth` batches in flight until `time` has passed, and records the time from each one's
/// end to the next's.
fn repeat<T>(
    time: Duration,
    depth: usize,
    latencies: &mut Latencies,
    mut start: impl FnMut() -> Result<T>,
    finish: impl Fn(T) -> Result<()>,
) -> Result<()> {
    let (began, mut in_flight) = (Instant::now(), VecDeque::new());
    let mut last = began;
    loop {
        interrupt::check()?;
        while in_flight.len() < depth && last - began < time {
            in_flight.push_back(start()?);
        }
        let Some(oldest) = in_flight.pop_front() else { return Ok(()) };
        finish(oldest)?;
        latencies.record(std::mem::replace(&mut last, Instant::now()).elapsed());
    }
}
