//! How many queues a backend gets, and what happens when one cannot be made or fails.

use std::time::{Duration, Instant};

use tutti::{Code, Memory, Spec, StorageRuntime};
use tutti_tests::scripted::{Hook, Script, TIMEOUT, serve};

use crate::support::{BYTES, Fixture, code, codes, finish};

fn refuse_queues(script: &Script) {
    script.on(Hook::Queue, || Err(Code::ResourceExhausted.error("no more rings")));
}

#[test]
fn a_backend_with_no_queue_does_not_start_and_is_rolled_back() {
    let (good, bad) = (Script::new(), Script::new());
    refuse_queues(bad);
    let error = StorageRuntime::new(&bad.add_to(good.add_to(Spec::new()))).unwrap_err();
    assert_eq!(error, Code::ResourceExhausted.error("storage.backends[1]: no more rings"));
    assert_eq!([good, bad].map(|script| script.calls(Hook::Shutdown)), [1, 1]);
    assert_eq!(good.calls(Hook::DropQueue), good.calls(Hook::Queue));
}

/// Has a read into each memory at the backend at once, and then serves them. The script must hold.
fn read_at_once(fixture: &Fixture, memories: &[Memory]) {
    let start = |memory| (fixture.read(memory), fixture.script.take(1));
    let (batches, held): (Vec<_>, Vec<_>) = memories.iter().map(start).unzip();
    held.into_iter().flatten().for_each(serve);
    batches.iter().for_each(|batch| finish(batch).status().unwrap());
}

#[test]
fn batches_share_the_queue_that_exists_when_no_more_can_be_made() {
    let fixture = Fixture::new();
    refuse_queues(fixture.script);
    fixture.script.hold();
    let memories = [(); 8].map(|()| fixture.memory());
    read_at_once(&fixture, &memories);
    memories.iter().for_each(|memory| assert_eq!(&*memory.bytes().unwrap(), BYTES));
}

#[test]
fn more_queues_are_made_once_they_can_be() {
    let (fixture, start) = (Fixture::new(), Instant::now());
    // Runs two batches at once, and returns how many queues the host has asked for so far.
    let two_at_once = || {
        read_at_once(&fixture, &[fixture.memory(), fixture.memory()]);
        fixture.script.calls(Hook::Queue)
    };
    refuse_queues(fixture.script);
    fixture.script.hold();
    while two_at_once() < 2 {}
    fixture.script.clear_faults();
    fixture.script.hold();
    let asked = fixture.script.calls(Hook::Queue);
    while two_at_once() == asked {
        assert!(start.elapsed() < TIMEOUT, "the backend stays at one queue");
    }
}

#[test]
fn requests_fail_with_the_reason_when_no_queue_is_left_for_them() {
    let fixture = Fixture::new();
    refuse_queues(fixture.script);
    let only = fixture.queue().unwrap();
    assert_eq!(code(fixture.queue()), Some(Code::ResourceExhausted));
    let memory = fixture.memory();
    let ran = fixture.runtime.run(&[fixture.request(&memory)]).unwrap();
    for outcome in [ran, finish(&fixture.read(&memory))] {
        assert_eq!(outcome.status().unwrap_err().message(), "request 0: no more rings");
    }
    assert!(!memory.is_busy());
    fixture.assert_recovers();
    drop(only);
}

#[test]
fn a_queue_whose_poll_fails_is_replaced() {
    let fixture = Fixture::holding();
    fixture.script.on(Hook::Poll, || Err(Code::DeviceError.error("the ring is gone")));
    assert_eq!(codes(&finish(&fixture.read(&fixture.memory()))), [Some(Code::DeviceError)]);
    assert_eq!(fixture.script.calls(Hook::DropQueue), 1);
    fixture.assert_recovers();
}

#[test]
fn no_more_queues_exist_than_the_limit() {
    let fixture = Fixture::with_limits(|limits| limits.queues = 3);
    let script = fixture.script;
    let kept = fixture.queue().unwrap();
    std::thread::scope(|scope| {
        for _ in 0..6 {
            scope.spawn(|| (0..50).for_each(|_| fixture.assert_recovers()));
        }
    });
    assert!(script.calls(Hook::Queue) <= 3, "{} queues", script.calls(Hook::Queue));
    drop(kept);
    fixture.runtime.shutdown(TIMEOUT).unwrap();
    assert_eq!(script.calls(Hook::DropQueue), script.calls(Hook::Queue));
}

#[test]
fn a_callers_queue_is_bounded_and_times_out() {
    let fixture = Fixture::holding();
    let memory = fixture.memory();
    let read = fixture.request(&memory);
    let (mut queue, mut done) = (fixture.queue().unwrap(), Vec::new());
    let pushed = (0..).take_while(|&tag| queue.push(read, tag).is_ok()).count();
    assert_eq!((pushed, code(queue.push(read, 0))), (4096, Some(Code::Busy)));
    queue.poll(Some(Duration::from_millis(2)), &mut done).unwrap();
    assert!(done.is_empty());
    fixture.script.release(4096);
    queue.poll(None, &mut done).unwrap();
    assert!(done.iter().map(|end| end.tag).eq(0..4096));
    assert_eq!(&*memory.bytes().unwrap(), BYTES);
}
