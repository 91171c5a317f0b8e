//! A fixed number of requests in flight on each thread's own queue, as fio does it.
//!
//! The timed loop allocates nothing, touches no data, and reads the clock once per poll.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use tutti::{Direction, Queue, Result};

use super::Job;
use super::rival::Written;
use crate::bench::data::{POISON, Pattern};
use crate::bench::measure::{Latencies, Measurement};
use crate::bench::pool::{Place, Pool};
use crate::bench::rig::{Object, Rig};
use crate::bench::{join, spawn};
use crate::interrupt;

/// How often the thread that keeps time looks for a signal or a failure.
const TICK: Duration = Duration::from_millis(50);

pub(super) fn host_bytes(job: Job, depth: usize) -> u64 {
    (depth * job.block_bytes + job.blocks * (size_of::<usize>() + 1)) as u64
}

/// How the thread that keeps time and the workers tell each other where they are.
#[derive(Default)]
struct Signals {
    measuring: AtomicBool,
    stop: AtomicBool,
    /// The workers that have counted at least one request.
    counting: AtomicUsize,
}

impl Signals {
    /// Sleeps for `time` and then until `enough`, unless a worker fails.
    fn sleep(&self, time: Duration, enough: impl Fn() -> bool) -> Result<()> {
        let start = Instant::now();
        while !self.stop.load(Relaxed) && (start.elapsed() < time || !enough()) {
            interrupt::check()?;
            thread::sleep(time.saturating_sub(start.elapsed()).clamp(TICK / 50, TICK));
        }
        Ok(())
    }
}

pub(super) fn round(
    rig: &Rig,
    job: Job,
    threads: usize,
    depth: usize,
    rival: Option<&Written>,
) -> Result<Measurement> {
    rig.phase("writing the objects");
    let workers = (0..threads).map(|_| Worker::new(rig, job, depth));
    let mut workers = workers.collect::<Result<Vec<_>>>()?;
    let (signals, mut measured) = (&Signals::default(), Measurement::default());
    let mut extras = Vec::new();
    thread::scope(|scope| {
        let running = workers.iter_mut().map(|worker| {
            spawn(scope, || worker.run(signals).inspect_err(|_| signals.stop.store(true, Relaxed)))
        });
        let running = running.collect::<Result<Vec<_>>>().and_then(|running| {
            rig.phase("warming up");
            signals.sleep(job.warm_up, || true)?;
            rig.phase("measuring");
            measured.time(Some(rig), || {
                signals.measuring.store(true, Relaxed);
                let sleep =
                    || signals.sleep(job.measure, || signals.counting.load(Relaxed) == threads);
                let slept = rival.map_or_else(sleep, |rival| rival.during(&mut extras, sleep));
                signals.stop.store(true, Relaxed);
                slept.map(|()| running)
            })
        });
        signals.stop.store(true, Relaxed);
        running?.into_iter().try_for_each(join)
    })?;
    rig.phase("verifying");
    for worker in &workers {
        worker.verify()?;
        measured.latencies.add(&worker.latencies);
    }
    measured.operations = measured.latencies.count();
    measured.bytes = measured.operations * job.block_bytes as u64;
    Ok(Measurement { extras, ..measured })
}

/// Aligned so that two workers share no cache line.
#[repr(align(128))]
struct Worker<'a> {
    rig: &'a Rig,
    job: Job,
    object: Object<'a>,
    /// What the object holds at first.
    stored: Pattern,
    /// What the pool holds for writing.
    fresh: Pattern,
    pool: Pool,
    order: Vec<usize>,
    /// The place in `order` of the next request, and whether all of it has been requested.
    cursor: usize,
    wrapped: bool,
    /// For each tag, the block of its last request and when that was pushed.
    requests: Vec<(usize, Instant)>,
    latencies: Latencies,
}

impl<'a> Worker<'a> {
    fn new(rig: &'a Rig, job: Job, depth: usize) -> Result<Self> {
        let (stored, fresh) = (Pattern::random(), Pattern::random());
        let object = rig.create("io", job.bytes())?;
        rig.store(&object, stored)?;
        let mut pool = Pool::new(&rig.runtime, Place::Host, depth, job.block_bytes)?;
        pool.fill(|slot, bytes| match job.access.direction() {
            Direction::Read => bytes.fill(POISON),
            Direction::Write => fresh.at(job.offset(slot)).fill(bytes),
        })?;
        Ok(Self {
            rig,
            job,
            object,
            stored,
            fresh,
            pool,
            order: job.access.order(job.blocks),
            cursor: 0,
            wrapped: false,
            requests: vec![(0, Instant::now()); depth],
            latencies: Latencies::default(),
        })
    }

    fn run(&mut self, signals: &Signals) -> Result<()> {
        let mut queue = self.rig.runtime.queue(&self.rig.backend.scheme)?;
        let mut done = Vec::with_capacity(self.requests.len());
        let start = Instant::now();
        (0..self.requests.len()).try_for_each(|tag| self.push(&mut queue, tag, start))?;
        let mut counting = false;
        while queue.in_flight() > 0 {
            queue.poll(None, &mut done)?;
            let now = Instant::now();
            let stop = signals.stop.load(Relaxed);
            if !counting && signals.measuring.load(Relaxed) {
                counting = true;
                signals.counting.fetch_add(1, Relaxed);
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

    /// A block is always written from the same slot, so its contents do not depend on which of two
    /// writes to it ends last.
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
        let (offset, pool) = (self.job.offset(block), &self.pool);
        queue.push(
            self.object.request(direction, offset, &pool.memory, pool.range(slot)),
            tag as u64,
        )
    }

    fn verify(&self) -> Result<()> {
        let (job, target) = (self.job, &self.object.target);
        let mut written = vec![false; job.blocks];
        match job.access.direction() {
            Direction::Read => self.pool.check(|tag, bytes| {
                let block = self.requests[tag].0;
                let place = || format!("a read of block {block} of {}", target.uri());
                self.stored.at(job.offset(block)).check(bytes, place)
            })?,
            Direction::Write if self.wrapped => written.fill(true),
            Direction::Write => self.order[..self.cursor].iter().for_each(|&b| written[b] = true),
        }
        self.rig.verify(&self.object, job.block_bytes, |block| match written[block] {
            true => self.fresh.at(job.offset(self.source_slot(block))),
            false => self.stored.at(job.offset(block)),
        })
    }
}
