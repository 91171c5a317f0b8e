//! Keeps a fixed number of requests in flight on each thread's own queue, as fio does.
//!
//! The timed loop allocates nothing, touches no data, and reads the clock once per poll.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use tutti::{Direction, Queue, Result};

use super::competing_writes::BytesWritten;
use super::job::{Job, JobData};
use crate::commands::bench::harness::{Harness, join, spawn};
use crate::commands::bench::measure::{Latencies, Measurement};
use crate::interrupt;

/// How often the main thread checks for a signal or a failed worker.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

pub(super) fn host_bytes(job: Job, depth: usize) -> u64 {
    (depth * job.block_bytes + job.blocks * (size_of::<usize>() + 1)) as u64
}

/// State shared by the workers and the main thread, which starts and stops the measurement.
#[derive(Default)]
struct Control {
    measuring: AtomicBool,
    stop: AtomicBool,
    /// How many workers have started to record latencies.
    counting: AtomicUsize,
}

impl Control {
    /// Sleeps until `time` has passed and `is_done` holds. Returns early if a worker fails.
    fn sleep(&self, time: Duration, is_done: impl Fn() -> bool) -> Result<()> {
        let start = Instant::now();
        while !self.stop.load(Relaxed) && (start.elapsed() < time || !is_done()) {
            interrupt::check()?;
            let remaining = time.saturating_sub(start.elapsed());
            thread::sleep(remaining.clamp(POLL_INTERVAL / 50, POLL_INTERVAL));
        }
        Ok(())
    }
}

pub(super) fn round(
    harness: &Harness,
    job: Job,
    threads: usize,
    depth: usize,
    writes: Option<&BytesWritten>,
) -> Result<Measurement> {
    harness.phase("writing the objects");
    let workers = (0..threads).map(|_| Worker::new(harness, job, depth));
    let mut workers = workers.collect::<Result<Vec<_>>>()?;
    let (control, mut measured) = (&Control::default(), Measurement::default());
    let mut metrics = Vec::new();
    thread::scope(|scope| {
        let running = workers.iter_mut().map(|worker| {
            spawn(scope, || worker.run(control).inspect_err(|_| control.stop.store(true, Relaxed)))
        });
        let running = running.collect::<Result<Vec<_>>>().and_then(|running| {
            harness.phase("warming up");
            control.sleep(job.warm_up, || true)?;
            harness.phase("measuring");
            harness.time(&mut measured, || {
                control.measuring.store(true, Relaxed);
                let sleep =
                    || control.sleep(job.measure, || control.counting.load(Relaxed) == threads);
                let slept =
                    writes.map_or_else(sleep, |writes| writes.record_rate(&mut metrics, sleep));
                control.stop.store(true, Relaxed);
                slept.map(|()| running)
            })
        });
        control.stop.store(true, Relaxed);
        running?.into_iter().try_for_each(join)
    })?;
    harness.phase("verifying");
    for worker in &workers {
        worker.verify()?;
        measured.latencies.add(&worker.latencies);
    }
    measured.operations = measured.latencies.count();
    measured.bytes = measured.operations * job.block_bytes as u64;
    Ok(Measurement { metrics, ..measured })
}

/// Aligned so that two workers share no cache line.
#[repr(align(128))]
struct Worker<'a> {
    harness: &'a Harness,
    job: Job,
    data: JobData<'a>,
    order: Vec<usize>,
    /// The index in `order` of the next request, and whether it has gone through all of `order`.
    cursor: usize,
    wrapped: bool,
    /// For each tag, the block of its last request and when that was pushed.
    requests: Vec<(usize, Instant)>,
    latencies: Latencies,
}

impl<'a> Worker<'a> {
    fn new(harness: &'a Harness, job: Job, depth: usize) -> Result<Self> {
        Ok(Self {
            harness,
            job,
            data: JobData::new(harness, job, depth)?,
            order: job.access.order(job.blocks),
            cursor: 0,
            wrapped: false,
            requests: vec![(0, Instant::now()); depth],
            latencies: Latencies::default(),
        })
    }

    fn run(&mut self, control: &Control) -> Result<()> {
        let mut queue = self.harness.runtime.queue(&self.harness.backend.scheme)?;
        let mut done = Vec::with_capacity(self.requests.len());
        let start = Instant::now();
        (0..self.requests.len()).try_for_each(|tag| self.push(&mut queue, tag, start))?;
        let mut counting = false;
        while queue.in_flight() > 0 {
            queue.poll(None, &mut done)?;
            let now = Instant::now();
            let stop = control.stop.load(Relaxed);
            if !counting && control.measuring.load(Relaxed) {
                counting = true;
                control.counting.fetch_add(1, Relaxed);
            }
            for completion in done.drain(..) {
                completion.result?;
                let tag = completion.tag as usize;
                if stop {
                    continue;
                }
                if counting {
                    self.latencies.record(now - self.requests[tag].1);
                }
                self.push(&mut queue, tag, now)?;
            }
        }
        Ok(())
    }

    /// A block is always written from the same slot, so that concurrent writes to it store the same
    /// bytes in whichever order they complete.
    fn source_slot(&self, block: usize) -> usize {
        block % self.requests.len()
    }

    #[inline]
    fn push(&mut self, queue: &mut Queue, tag: usize, now: Instant) -> Result<()> {
        let block = self.order[self.cursor];
        self.cursor += 1;
        if self.cursor == self.order.len() {
            (self.cursor, self.wrapped) = (0, true);
        }
        self.requests[tag] = (block, now);
        let direction = self.job.access.direction();
        let slot = if direction == Direction::Read { tag } else { self.source_slot(block) };
        let (offset, JobData { object, pool, .. }) = (self.job.offset(block), &self.data);
        queue.push(object.request(direction, offset, &pool.memory, pool.range(slot)), tag as u64)
    }

    fn verify(&self) -> Result<()> {
        let (job, data) = (self.job, &self.data);
        let mut written = vec![false; job.blocks];
        match job.access.direction() {
            Direction::Read => data.verify_reads(job, &|tag| self.requests[tag].0)?,
            Direction::Write if self.wrapped => written.fill(true),
            Direction::Write => self.order[..self.cursor].iter().for_each(|&b| written[b] = true),
        }
        self.harness.verify(&data.object, job.block_bytes, &|block| match written[block] {
            true => data.source.at(job.offset(self.source_slot(block))),
            false => data.initial.at(job.offset(block)),
        })
    }
}
