//! Times whole-object batches, whose blocks are adjacent in storage and scattered in memory.
//!
//! On a GPU stream, the next batch is submitted while the previous one runs, as in an application.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use tutti::{Batch, Direction, Request, Result, Stream};
use tutti_kernels::Kernels;

use super::job::{Job, JobData};
use crate::commands::bench::block_pool::MemoryType;
use crate::commands::bench::harness::Harness;
use crate::commands::bench::measure::{Latencies, Measurement};
use crate::commands::bench::pattern::shuffled;
use crate::interrupt;

/// A generous bound on the memory that one request takes, here and in the runtime.
const REQUEST_OVERHEAD_BYTES: u64 = 512;

pub(super) fn host_bytes(job: Job) -> u64 {
    let pool = if job.memory == MemoryType::Host { job.bytes() as u64 } else { 0 };
    pool.saturating_add(job.blocks as u64 * REQUEST_OVERHEAD_BYTES)
}

pub(super) fn round(harness: &Harness, job: Job, prepared: bool) -> Result<Measurement> {
    harness.phase("writing the object");
    let direction = job.access.direction();
    let data = JobData::new(harness, job, job.blocks)?;
    let JobData { object, pool, source, .. } = &data;
    let on_gpu = job.memory == MemoryType::Device;
    let stream = on_gpu.then(|| harness.runtime.create_stream()).transpose()?;

    let (slots, order) = (shuffled(job.blocks), job.access.order(job.blocks));
    let requests = |shift: usize| -> Vec<_> {
        let request = |&block: &usize| {
            let range = pool.range((slots[block] + shift) % job.blocks);
            object.request(direction, job.offset(block), &pool.memory, range)
        };
        order.iter().map(request).collect()
    };
    // The warm-up shifts each block by one slot, so only the timed I/O can pass verification.
    let (misplaced, requests) = (requests(1), requests(0));
    let run = |requests: &[Request], time| {
        let (runtime, wait) = (&harness.runtime, |batch: Batch| batch.wait().status());
        match &stream {
            None => repeat(harness, time, 1, || runtime.submit(requests), wait),
            Some(stream) if prepared => replay(harness, stream, requests, time),
            Some(stream) => repeat(harness, time, 2, || runtime.submit_on(stream, requests), wait),
        }
    };
    harness.phase("warming up");
    run(&misplaced, job.warm_up)?;
    harness.phase("measuring");
    let measured = run(&requests, job.measure)?;

    harness.phase("verifying");
    if direction == Direction::Write {
        harness.verify(object, job.block_bytes, &|block| source.at(job.offset(slots[block])))?;
    } else {
        let mut blocks = vec![0; job.blocks];
        slots.iter().enumerate().for_each(|(block, &slot)| blocks[slot] = block);
        data.verify_reads(job, &|slot| blocks[slot])?;
    }
    let operations = measured.latencies.count() * job.blocks as u64;
    Ok(Measurement { operations, bytes: operations * job.block_bytes as u64, ..measured })
}

/// Like [`repeat`], but it captures the batch once and replays it as a CUDA graph.
fn replay(
    harness: &Harness,
    stream: &Stream,
    requests: &[Request],
    time: Duration,
) -> Result<Measurement> {
    let prepared = harness.runtime.prepare(requests)?;
    let graph = Kernels::new(harness.runtime.spec().accel_id())?
        .capture(stream, || prepared.launch(stream))?;
    let mut runs = 0..;
    // SAFETY: the graph's only kernel is the prepared batch's, which keeps its memory alive.
    let start = || unsafe { graph.replay(stream) }.map(|()| runs.next().unwrap_or_default());
    let finish = |run| prepared.wait(run, Duration::MAX)?.status();
    let (measured, closed) =
        (repeat(harness, time, 2, start, finish), prepared.close(Duration::MAX));
    measured.and_then(|measured| closed.map(|()| measured))
}

/// Keeps `depth` batches in flight for `time`. A latency is the time between two completions.
fn repeat<T>(
    harness: &Harness,
    time: Duration,
    depth: usize,
    mut start: impl FnMut() -> Result<T>,
    finish: impl Fn(T) -> Result<()>,
) -> Result<Measurement> {
    let (mut measured, mut latencies) = (Measurement::default(), Latencies::default());
    harness.time(&mut measured, || -> Result<()> {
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
    })?;
    Ok(Measurement { latencies, ..measured })
}
