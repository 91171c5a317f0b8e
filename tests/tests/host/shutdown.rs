//! Shutdown frees nothing that is still in use.

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Wake, Waker};
use std::thread;
use std::time::Duration;

use tutti::{Code, MemoryKind, State, StorageRuntime};
use tutti_tests::scripted::{Hook, PATIENCE};

use crate::support::{BYTES, Rig, code, ended, gate};

const TEARDOWN: [Hook; 5] =
    [Hook::DropQueue, Hook::DropTarget, Hook::DropResolver, Hook::DropDataPath, Hook::Shutdown];

#[test]
fn a_timeout_frees_nothing_and_can_be_retried() {
    let rig = Rig::new();
    rig.script.hold();
    let memory = rig.memory();
    let batch = rig.read(&memory);
    for timeout in [Duration::ZERO, Duration::from_millis(5)] {
        assert_eq!(code(rig.runtime.shutdown(timeout)), Some(Code::Timeout));
        assert_eq!(rig.runtime.state(), State::Draining);
    }
    assert_eq!(TEARDOWN.map(|hook| rig.script.calls(hook)), [0; 5]);
    assert_eq!(code(rig.runtime.open(rig.target.uri())), Some(Code::NotReady));
    assert_eq!(code(rig.runtime.allocate(1, MemoryKind::Host)), Some(Code::NotReady));

    rig.script.release(1);
    rig.runtime.shutdown(PATIENCE).unwrap();
    batch.try_wait().expect("shutdown waits for the batch").status().unwrap();
    assert_eq!(&*memory.bytes().unwrap(), BYTES);
    assert_eq!(TEARDOWN.map(|hook| rig.script.calls(hook)), [1; 5]);
}

#[test]
fn components_go_in_the_documented_order_while_handles_remain() {
    let rig = Rig::new();
    let order = Arc::new(Mutex::new(Vec::new()));
    for hook in TEARDOWN {
        let order = order.clone();
        rig.script.on(hook, move || {
            order.lock().unwrap().push(hook);
            Ok(())
        });
    }
    rig.runtime.shutdown(PATIENCE).unwrap();
    assert_eq!(code(rig.target.flush()), Some(Code::NotFound));
    drop(rig);
    assert_eq!(*order.lock().unwrap(), TEARDOWN);
}

#[test]
fn it_waits_for_a_call_that_is_inside_the_plugin() {
    let rig = Rig::new();
    let (open, wait) = gate();
    rig.script.on(Hook::Flush, wait);
    thread::scope(|scope| {
        let flush = scope.spawn(|| rig.target.flush());
        rig.script.await_calls(Hook::Flush, 1);
        assert_eq!(code(rig.runtime.shutdown(Duration::ZERO)), Some(Code::Timeout));
        drop(open);
        rig.runtime.shutdown(PATIENCE).unwrap();
        flush.join().unwrap().unwrap();
    });
}

#[test]
fn a_short_timeout_holds_while_another_thread_waits_longer() {
    let rig = Rig::new();
    rig.script.hold();
    let batch = rig.read(&rig.memory());
    thread::scope(|scope| {
        let patient = scope.spawn(|| rig.runtime.shutdown(PATIENCE));
        while rig.runtime.state() == State::Running {
            thread::yield_now();
        }
        assert_eq!(code(rig.runtime.shutdown(Duration::ZERO)), Some(Code::Timeout));
        rig.script.release(1);
        patient.join().unwrap().unwrap();
    });
    ended(&batch).status().unwrap();
    assert_eq!(rig.script.calls(Hook::Shutdown), 1);
}

#[test]
fn a_failed_release_is_reported_once_and_the_runtime_stops() {
    let rig = Rig::new();
    rig.script.on(Hook::Shutdown, || Err(Code::DeviceError.error("the lease is stuck")));
    let error = rig.runtime.shutdown(PATIENCE).unwrap_err();
    assert!(error.message().contains("the lease is stuck"), "{error}");
    assert_eq!(rig.runtime.state(), State::Stopped);
    rig.runtime.shutdown(PATIENCE).unwrap();
}

#[test]
fn batches_that_race_with_it_are_refused_or_finished() {
    for _ in 0..20 {
        let rig = Rig::new();
        let submit = || {
            let memory = rig.runtime.allocate(BYTES.len(), MemoryKind::Host)?;
            let batch = rig.runtime.submit(&[tutti::Request::read(&rig.target, 0, &memory, ..)])?;
            ended(&batch).status().unwrap();
            assert_eq!(&*memory.bytes().unwrap(), BYTES);
            Ok(())
        };
        thread::scope(|scope| {
            let threads = [(); 3].map(|()| scope.spawn(|| (0..).find_map(|_| code(submit()))));
            rig.script.await_calls(Hook::Poll, 3);
            rig.runtime.shutdown(PATIENCE).unwrap();
            assert_eq!(threads.map(|thread| thread.join().unwrap()), [Some(Code::NotReady); 3]);
        });
    }
}

#[test]
fn a_waker_may_drop_the_runtime() {
    struct Dropper(Mutex<Option<StorageRuntime>>);
    impl Wake for Dropper {
        fn wake(self: Arc<Self>) {
            drop(self.0.lock().unwrap().take());
        }
    }
    let rig = Rig::new();
    rig.script.hold();
    let mut batch = rig.read(&rig.memory());
    let waker = Waker::from(Arc::new(Dropper(Mutex::new(Some(rig.runtime)))));
    assert!(Pin::new(&mut batch).poll(&mut Context::from_waker(&waker)).is_pending());
    rig.script.release(1);
    rig.script.await_calls(Hook::Shutdown, 1);
    ended(&batch).status().unwrap();
}
