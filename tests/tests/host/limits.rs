//! `try_submit` keeps to a backend's limits, and `submit` queues past them.

use tutti::{Code, Submission};
use tutti_tests::scripted::serve;

use crate::support::{BYTES, Fixture, code, codes, finish};

const FULL: Option<Code> = Some(Code::ResourceExhausted);

fn fixture() -> Fixture {
    let fixture = Fixture::with_limits(|it| (it.batches_in_flight, it.batch_requests) = (2, 3));
    fixture.script.hold();
    fixture
}

fn states(submission: &Submission) -> Vec<Option<Code>> {
    submission.states.iter().cloned().map(code).collect()
}

#[test]
fn a_rejected_request_takes_no_room_and_holds_nothing() {
    let fixture = fixture();
    let (memory, spare) = (fixture.memory(), fixture.memory());
    let byte = |at: usize| fixture.byte(&memory, at);
    let requests = [byte(0), byte(16), byte(1), byte(2), fixture.request(&spare)];
    let submission = fixture.runtime.try_submit(&requests).unwrap();
    let expected = [None, Some(Code::OutOfRange), None, None, FULL];
    assert_eq!(states(&submission), expected);
    assert!(!spare.is_busy());
    fixture.script.release(3);
    assert_eq!(codes(&finish(&submission.batch.unwrap())), expected);
    assert_eq!(&memory.bytes().unwrap()[..4], b"012\0");
}

#[test]
fn a_full_backend_refuses_until_a_batch_ends() {
    let fixture = fixture();
    let memory = fixture.memory();
    let attempt = || fixture.runtime.try_submit(&[fixture.request(&memory); 2]).unwrap();
    let first = attempt().batch.unwrap();
    let first_requests = fixture.script.take(2);
    let second = attempt().batch.unwrap();
    let refused = attempt();
    assert_eq!(states(&refused), [FULL; 2]);
    assert!(refused.batch.is_none());

    first_requests.into_iter().for_each(serve);
    finish(&first).status().unwrap();
    let third = attempt().batch.unwrap();
    assert_eq!(states(&attempt()), [FULL; 2]);
    fixture.script.release(4);
    [second, third].iter().for_each(|batch| finish(batch).status().unwrap());
}

#[test]
fn threads_cannot_pass_the_batch_limit_together() {
    let fixture = fixture();
    let memory = fixture.memory();
    let start = std::sync::Barrier::new(4);
    let attempt = || {
        start.wait();
        fixture.runtime.try_submit(&[fixture.request(&memory)]).unwrap().batch
    };
    for _ in 0..200 {
        let batches: Vec<_> = std::thread::scope(|scope| {
            let threads = [(); 4].map(|()| scope.spawn(attempt));
            threads.into_iter().filter_map(|thread| thread.join().unwrap()).collect()
        });
        fixture.script.release(batches.len());
        batches.iter().for_each(|batch| finish(batch).status().unwrap());
        assert_eq!(batches.len(), 2);
    }
}

#[test]
fn submit_queues_what_try_submit_would_refuse() {
    let fixture = fixture();
    let memories = [(); 40].map(|()| fixture.memory());
    let reads = |memory| Vec::from_iter((0..16).map(|at| fixture.byte(memory, at)));
    let batches = memories.each_ref().map(|memory| fixture.runtime.submit(&reads(memory)).unwrap());
    let mut served = 0;
    while served < 40 * 16 {
        served += fixture.script.take(1).into_iter().map(serve).count();
    }
    for (batch, memory) in batches.iter().zip(&memories) {
        finish(batch).status().unwrap();
        assert_eq!(&*memory.bytes().unwrap(), BYTES);
    }
}

#[test]
fn a_stuck_request_does_not_hold_up_later_batches_on_its_queue() {
    let fixture = Fixture::with_limits(|limits| limits.queues = 1);
    fixture.script.hold();
    let stuck = fixture.read(&fixture.memory());
    let held = fixture.script.take(1);
    fixture.assert_recovers();
    assert!(stuck.try_wait().is_none());
    held.into_iter().for_each(serve);
    finish(&stuck).status().unwrap();
}
