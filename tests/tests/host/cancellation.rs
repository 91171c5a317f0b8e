//! A caller can stop waiting for a slow backend, and keep the rest of its batch from starting.

use std::time::Duration;

use tutti::Code;
use tutti_tests::scripted::{TIMEOUT, serve};

use crate::support::{BYTES, Fixture, codes, finish};

#[test]
fn an_inline_batch_that_ends_in_time_needs_no_wait() {
    let fixture = Fixture::new();
    let memory = fixture.memory();
    let batch = fixture.runtime.submit_inline(&[fixture.request(&memory)], TIMEOUT).unwrap();
    batch.try_wait().unwrap().status().unwrap();
    assert_eq!(&*memory.bytes().unwrap(), BYTES);
}

#[test]
fn an_inline_batch_that_is_slow_goes_on_without_its_caller() {
    let fixture = Fixture::new();
    let memory = fixture.memory();
    fixture.script.hold();
    let batch = fixture
        .runtime
        .submit_inline(&[fixture.request(&memory)], Duration::from_millis(1))
        .unwrap();
    assert!(batch.try_wait().is_none() && memory.is_busy());
    fixture.script.release(1);
    finish(&batch).status().unwrap();
    assert_eq!(&*memory.bytes().unwrap(), BYTES);
    fixture.assert_recovers();
}

#[test]
fn cancelling_fails_only_the_requests_that_have_not_started() {
    let fixture = Fixture::with_limits(|limits| limits.queues = 1);
    fixture.script.hold();
    let memory = fixture.memory();
    let batch = fixture.runtime.submit(&vec![fixture.request(&memory); 5000]).unwrap();
    // A queue takes no more than this at once.
    let started = fixture.script.take(1024);
    batch.cancel();
    assert!(batch.try_wait().is_none());
    let expected: Vec<_> =
        (0..5000).map(|n| (n >= started.len()).then_some(Code::NotReady)).collect();
    started.into_iter().for_each(serve);
    assert_eq!(codes(&finish(&batch)), expected);
    fixture.assert_recovers();
}
