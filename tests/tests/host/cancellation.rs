//! A caller can stop waiting for a slow backend, and keep the rest of its batch from starting.

use std::time::Duration;

use tutti::{Code, Request};
use tutti_tests::scripted::{PATIENCE, serve};

use crate::support::{BYTES, Rig, codes, ended};

#[test]
fn an_inline_batch_that_ends_in_time_needs_no_wait() {
    let rig = Rig::new();
    let memory = rig.memory();
    let read = Request::read(&rig.target, 0, &memory, ..);
    let batch = rig.runtime.submit_inline(&[read], PATIENCE).unwrap();
    batch.try_wait().unwrap().status().unwrap();
    assert_eq!(&*memory.bytes().unwrap(), BYTES);
}

#[test]
fn an_inline_batch_that_is_slow_goes_on_without_its_caller() {
    let rig = Rig::new();
    let memory = rig.memory();
    rig.script.hold();
    let read = Request::read(&rig.target, 0, &memory, ..);
    let batch = rig.runtime.submit_inline(&[read], Duration::from_millis(1)).unwrap();
    assert!(batch.try_wait().is_none() && memory.is_busy());
    rig.script.release(1);
    ended(&batch).status().unwrap();
    assert_eq!(&*memory.bytes().unwrap(), BYTES);
    rig.assert_recovers();
}

#[test]
fn cancelling_fails_only_the_requests_that_have_not_started() {
    let script = tutti_tests::scripted::Script::new();
    script.limit(|limits| limits.queues = 1);
    script.hold();
    let rig = Rig::on(script);
    let memory = rig.memory();
    let batch =
        rig.runtime.submit(&vec![Request::read(&rig.target, 0, &memory, ..); 5000]).unwrap();
    // A queue takes no more than this at once.
    let started = script.take(1024);
    batch.cancel();
    assert!(batch.try_wait().is_none());
    let expected: Vec<_> =
        (0..5000).map(|n| (n >= started.len()).then_some(Code::NotReady)).collect();
    started.into_iter().for_each(serve);
    assert_eq!(codes(&ended(&batch)), expected);
    rig.assert_recovers();
}
