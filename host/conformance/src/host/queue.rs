//! A queue that the caller drives.

use std::time::Duration;

use tutti::{Code, Direction, MemoryKind::Host};

use crate::assert::{Result, ensure, equal, refused, skip};
use crate::case::{IO, cases};
use crate::fixture::{BLOCK, Fixture};
use crate::model::{Model, Op};

cases!(IO;
    each_request_completes_once,
    polling_without_blocking_makes_progress,
    what_is_in_flight_is_busy,
    dropping_it_finishes_its_requests,
    the_last_one_stays_with_the_runtime,
);

fn drive(f: &Fixture, timeout: Option<Duration>) -> Result {
    const REQUESTS: usize = 300;
    let mut queue = f.queue()?;
    let mut model = Model::pair(f, Host, REQUESTS * BLOCK)?;
    let op = |n: usize| {
        let direction = if n.is_multiple_of(3) { Direction::Write } else { Direction::Read };
        let (skew, length) = if n.is_multiple_of(5) { (9, 1000) } else { (0, BLOCK) };
        Op::new(direction, n * 7 % REQUESTS * BLOCK + skew, n * BLOCK, length).with_checksum()
    };
    let (mut next, mut done) = (0, Vec::new());
    while done.len() < REQUESTS {
        while next < REQUESTS && queue.in_flight() < 32 {
            queue.push(model.request(&op(next)), next as u64)?;
            next += 1;
        }
        queue.poll(timeout, &mut done)?;
    }
    // With nothing in flight, this returns at once.
    queue.poll(None, &mut done)?;
    equal("the number of completions", done.len(), REQUESTS)?;
    done.sort_by_key(|completion| completion.tag);
    for (index, completion) in done.into_iter().enumerate() {
        equal("a tag", completion.tag, index as u64)?;
        completion.result?;
        equal("a checksum", completion.checksum, model.apply(&op(index)))?;
    }
    model.verify()
}

fn each_request_completes_once(f: &Fixture) -> Result {
    drive(f, None)
}

fn polling_without_blocking_makes_progress(f: &Fixture) -> Result {
    drive(f, Some(Duration::ZERO))
}

fn what_is_in_flight_is_busy(f: &Fixture) -> Result {
    let mut queue = f.queue()?;
    let mut model = Model::pair(f, Host, BLOCK)?;
    let read = Op::read(0, 0, BLOCK);
    queue.push(model.request(&read), 0)?;
    ensure!(model.targets[0].is_busy(), "a target with a request in flight is not busy");
    refused("viewing memory that a read fills", model.memories[0].bytes(), Code::Busy)?;
    refused("changing it", model.memories[0].bytes_mut(), Code::Busy)?;
    if f.supports(tutti::Capability::RESIZE) {
        refused("resizing during a read", model.targets[0].resize(1), Code::Busy)?;
    }
    queue.poll(None, &mut Vec::new())?;
    model.apply(&read);
    model.verify()
}

fn dropping_it_finishes_its_requests(f: &Fixture) -> Result {
    let mut queue = f.queue()?;
    let mut model = Model::pair(f, Host, 32 * BLOCK)?;
    for n in 0..16 {
        let write = Op::write(2 * n * BLOCK + n % 2, n * BLOCK, BLOCK);
        queue.push(model.request(&write), 0)?;
        model.apply(&write);
        if n == 8 {
            queue.poll(Some(Duration::ZERO), &mut Vec::new())?;
        }
    }
    drop(queue);
    model.verify()
}

fn the_last_one_stays_with_the_runtime(f: &Fixture) -> Result {
    if f.backend.queues > 256 {
        return skip("the backend has more than 256 queues");
    }
    let queues = (1..f.backend.queues).map(|_| f.queue()).collect::<Result<Vec<_>>>()?;
    refused("taking the last queue", f.runtime.queue(&f.backend.scheme), Code::ResourceExhausted)?;
    Model::pair(f, Host, 4 * BLOCK)?.run_and_verify(None, &[Op::write(1, 2, 3 * BLOCK)])?;
    drop(queues);
    Ok(())
}
