//! Shutdown, and what outlives it.

use std::time::Duration;

use tutti::{Capability, Code, MemoryKind::Host, Request, State};

use crate::assert::{Result, Stop, ensure, equal, refused, same_bytes};
use crate::case::cases;
use crate::fixture::{BLOCK, FOREVER, Fixture, KIB, MIB};
use crate::model::{Model, Op};

cases!(&[];
    a_stopped_runtime_refuses_work,
    shutdown_waits_for_batches[CREATE, READ, WRITE],
    shutdown_times_out_and_can_be_repeated[CREATE, READ, WRITE],
    handles_of_another_runtime_are_refused[CREATE, READ, WRITE],
    runtimes_start_and_stop_repeatedly[CREATE, READ, WRITE],
    flushed_objects_outlive_the_runtime[CREATE, READ, WRITE, DURABLE],
);

fn a_stopped_runtime_refuses_work(f: &Fixture) -> Result {
    equal("the state of a new runtime", f.runtime.state(), State::Running)?;
    f.runtime.shutdown(FOREVER)?;
    equal("the state after shutdown", f.runtime.state(), State::Stopped)?;
    ensure!(f.runtime.resources().is_empty(), "a stopped runtime holds resources");
    refused("opening", f.runtime.open(&f.uri("object")), Code::NotReady)?;
    refused("allocating", f.runtime.allocate(1, Host), Code::NotReady)?;
    refused("registering", f.runtime.register(vec![0]), Code::NotReady)?;
    refused("submitting", f.runtime.submit(&[]), Code::NotReady)?;
    refused("taking a queue", f.runtime.queue(&f.backend.scheme), Code::NotReady)?;
    Ok(f.runtime.shutdown(Duration::ZERO)?)
}

fn shutdown_waits_for_batches(f: &Fixture) -> Result {
    let model = Model::pair(f, Host, 2 * MIB)?;
    let read = |n: usize| {
        f.runtime.submit(&model.requests(&[Op::read(n * 64 * KIB, n * 64 * KIB, 64 * KIB)]))
    };
    let batches = (0..32).map(read).collect::<tutti::Result<Vec<_>>>()?;
    f.runtime.shutdown(FOREVER)?;
    for batch in batches {
        let outcome = batch.wait_timeout(Duration::from_secs(1));
        outcome.map_err(|_| Stop::failed("a batch outlived the shutdown"))?.status()?;
    }
    refused("a target of a stopped runtime", model.targets[0].size(), Code::NotFound)?;
    same_bytes("the memory", &model.memories[0].bytes()?, &model.object_bytes[0])
}

fn shutdown_times_out_and_can_be_repeated(f: &Fixture) -> Result {
    let mut queue = f.queue()?;
    let model = Model::pair(f, Host, BLOCK)?;
    let read = model.request(&Op::read(0, 0, BLOCK));
    queue.push(read, 0)?;
    refused("a shutdown during a read", f.runtime.shutdown(Duration::ZERO), Code::Timeout)?;
    equal("the state after the timeout", f.runtime.state(), State::Draining)?;
    refused("submitting while draining", f.runtime.submit(&[read]), Code::NotReady)?;
    let mut done = Vec::new();
    queue.poll(None, &mut done)?;
    equal("the results", done.into_iter().map(|end| end.result).collect(), vec![Ok(())])?;
    drop(queue);
    f.runtime.shutdown(FOREVER)?;
    same_bytes("the memory", &model.memories[0].bytes()?, &model.object_bytes[0])
}

fn handles_of_another_runtime_are_refused(f: &Fixture) -> Result {
    let old = Model::pair(f, Host, BLOCK)?;
    let next = f.restart()?;
    let (target, memory) = (next.create("new", BLOCK)?, next.runtime.allocate(BLOCK, Host)?);
    for (what, target, memory) in
        [("a stale target", &old.targets[0], &memory), ("stale memory", &target, &old.memories[0])]
    {
        let batch = next.runtime.submit(&[Request::write(target, 0, memory, ..)]);
        refused(what, batch, Code::InvalidArgument)?;
    }
    next.verify(&target, &[0; BLOCK])
}

fn runtimes_start_and_stop_repeatedly(f: &Fixture) -> Result {
    let mut stale = Vec::new();
    for round in 0..5 {
        let (next, bytes) = (f.restart()?, f.random_bytes(3 * BLOCK + round));
        let target = next.object_with(&format!("round-{round}"), &bytes)?;
        next.verify(&target, &bytes)?;
        next.runtime.shutdown(FOREVER)?;
        // A handle that outlives its runtime must not keep the backend from starting again.
        stale.push(target);
    }
    Ok(())
}

fn flushed_objects_outlive_the_runtime(f: &Fixture) -> Result {
    let mut bytes = f.random_bytes(MIB + 5);
    let target = f.object_with("kept", &bytes)?;
    if f.supports(Capability::DISCARD) {
        target.discard(100, 3 * BLOCK as u64)?;
        bytes[100..][..3 * BLOCK].fill(0);
    }
    if f.supports(Capability::RESIZE) {
        bytes.truncate(MIB - 7);
        target.resize(bytes.len() as u64)?;
    }
    target.flush()?;
    f.create("empty", 0)?.flush()?;
    f.create("removed", 1)?.flush()?;
    f.runtime.remove(&f.uri("removed"))?;

    let next = f.restart()?;
    next.verify(&next.runtime.open(target.uri())?, &bytes)?;
    next.verify(&next.runtime.open(target.long_uri())?, &bytes)?;
    next.verify(&next.runtime.open(&f.uri("empty"))?, &[])?;
    refused("opening a removed object", next.runtime.open(&f.uri("removed")), Code::NotFound)
}
