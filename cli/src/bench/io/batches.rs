//! One batch after another, each for a whole object: adjacent in storage, scattered in memory.

use std::time::{Duration, Instant};

use tutti::{Direction, Request, Result, Stream};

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

pub(super) fn round(rig: &Rig, job: Job, place: Place) -> Result<Measurement> {
    rig.phase("writing the object");
    let direction = job.access.direction();
    let (stored, fresh) = (Pattern::random(), Pattern::random());
    let mut pool = Pool::new(&rig.runtime, place, job.blocks, job.block_bytes)?;
    pool.fill(|slot, bytes| match direction {
        Direction::Read => bytes.fill(POISON),
        Direction::Write => fresh.at(job.offset(slot)).fill(bytes),
    })?;
    let object = rig.create("io", job.bytes())?;
    rig.store(&object.target, stored)?;
    let stream = (place == Place::Device).then(|| rig.runtime.create_stream()).transpose()?;

    let (slots, order) = (shuffled(job.blocks), job.access.order(job.blocks));
    let requests = |shift: usize| -> Vec<_> {
        let request = |&block: &usize| {
            let range = pool.range((slots[block] + shift) % job.blocks);
            Request::new(direction, &object.target, job.offset(block), &pool.memory, range)
        };
        order.iter().map(request).collect()
    };
    // The warm-up puts every block one slot off, so that only the timed batches can pass the check.
    let (misplaced, requests) = (requests(1), requests(0));
    let (mut measured, mut latencies) = (Measurement::default(), Latencies::default());
    rig.phase("warming up");
    repeat(rig, stream.as_ref(), &misplaced, job.warm_up, &mut Latencies::default())?;
    rig.phase("measuring");
    let timed = || repeat(rig, stream.as_ref(), &requests, job.measure, &mut latencies);
    measured.time(&rig.drives, timed)?;

    rig.phase("verifying");
    if direction == Direction::Write {
        rig.verify(&object.target, job.block_bytes, |block| fresh.at(job.offset(slots[block])))?;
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

/// Runs the batch at least once, and again until `time` has passed.
fn repeat(
    rig: &Rig,
    stream: Option<&Stream>,
    requests: &[Request],
    time: Duration,
    latencies: &mut Latencies,
) -> Result<()> {
    let start = Instant::now();
    loop {
        interrupt::check()?;
        let submitted = Instant::now();
        let batch = match stream {
            Some(stream) => rig.runtime.submit_on(stream, requests)?,
            None => rig.runtime.submit(requests)?,
        };
        let outcome = batch.wait();
        stream.map_or(Ok(()), Stream::synchronize)?;
        outcome.status()?;
        latencies.record(submitted.elapsed());
        if start.elapsed() >= time {
            return Ok(());
        }
    }
}
