//! Shutdown frees nothing that is still in use.

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Wake, Waker};
use std::thread;
use std::time::Duration;

use tutti::{Code, MemoryKind, State, StorageRuntime};
use tutti_tests::scripted::{Hook, TIMEOUT};

use crate::support::{BYTES, Fixture, blocking_action, code, finish};

const TEARDOWN: [Hook; 5] =
    [Hook::DropQueue, Hook::DropTarget, Hook::DropResolver, Hook::DropDataPath, Hook::Shutdown];

#[test]
fn a_timeout_frees_nothing_and_can_be_retried() {
    let fixture = Fixture::holding();
    let memory = fixture.memory();
    let batch = fixture.read(&memory);
    for timeout in [Duration::ZERO, Duration::from_millis(5)] {
        assert_eq!(code(fixture.runtime.shutdown(timeout)), Some(Code::Timeout));
        assert_eq!(fixture.runtime.state(), State::Draining);
    }
    assert_eq!(TEARDOWN.map(|hook| fixture.script.calls(hook)), [0; 5]);
    assert_eq!(code(fixture.runtime.open(fixture.target.uri())), Some(Code::NotReady));
    assert_eq!(code(fixture.runtime.allocate(1, MemoryKind::Host)), Some(Code::NotReady));

    fixture.script.release(1);
    fixture.runtime.shutdown(TIMEOUT).unwrap();
    batch.try_wait().expect("shutdown waits for the batch").status().unwrap();
    assert_eq!(&*memory.bytes().unwrap(), BYTES);
    assert_eq!(TEARDOWN.map(|hook| fixture.script.calls(hook)), [1; 5]);
}

#[test]
fn components_go_in_the_documented_order_while_handles_remain() {
    let fixture = Fixture::new();
    let order = Arc::new(Mutex::new(Vec::new()));
    for hook in TEARDOWN {
        let order = order.clone();
        fixture.script.on(hook, move || {
            order.lock().unwrap().push(hook);
            Ok(())
        });
    }
    fixture.runtime.shutdown(TIMEOUT).unwrap();
    assert_eq!(code(fixture.target.flush()), Some(Code::NotFound));
    drop(fixture);
    assert_eq!(*order.lock().unwrap(), TEARDOWN);
}

#[test]
fn shutdown_waits_for_a_call_that_is_inside_the_plugin() {
    let fixture = Fixture::new();
    let (unblock, wait) = blocking_action();
    fixture.script.on(Hook::Flush, wait);
    thread::scope(|scope| {
        let flush = scope.spawn(|| fixture.target.flush());
        fixture.script.await_calls(Hook::Flush, 1);
        assert_eq!(code(fixture.runtime.shutdown(Duration::ZERO)), Some(Code::Timeout));
        drop(unblock);
        fixture.runtime.shutdown(TIMEOUT).unwrap();
        flush.join().unwrap().unwrap();
    });
}

#[test]
fn a_short_timeout_expires_while_another_thread_waits_longer() {
    let fixture = Fixture::holding();
    let batch = fixture.read(&fixture.memory());
    thread::scope(|scope| {
        let waiting = scope.spawn(|| fixture.runtime.shutdown(TIMEOUT));
        while fixture.runtime.state() == State::Running {
            thread::yield_now();
        }
        assert_eq!(code(fixture.runtime.shutdown(Duration::ZERO)), Some(Code::Timeout));
        fixture.script.release(1);
        waiting.join().unwrap().unwrap();
    });
    finish(&batch).status().unwrap();
    assert_eq!(fixture.script.calls(Hook::Shutdown), 1);
}

#[test]
fn a_failed_release_is_reported_once_and_the_runtime_stops() {
    let fixture = Fixture::new();
    fixture.script.on(Hook::Shutdown, || Err(Code::DeviceError.error("the lease is stuck")));
    let error = fixture.runtime.shutdown(TIMEOUT).unwrap_err();
    assert!(error.message().contains("the lease is stuck"), "{error}");
    assert_eq!(fixture.runtime.state(), State::Stopped);
    fixture.runtime.shutdown(TIMEOUT).unwrap();
}

#[test]
fn batches_that_race_with_shutdown_are_refused_or_finished() {
    for _ in 0..20 {
        let fixture = Fixture::new();
        let submit = || {
            let memory = fixture.runtime.allocate(BYTES.len(), MemoryKind::Host)?;
            let batch = fixture.runtime.submit(&[fixture.request(&memory)])?;
            finish(&batch).status().unwrap();
            assert_eq!(&*memory.bytes().unwrap(), BYTES);
            Ok(())
        };
        thread::scope(|scope| {
            let threads = [(); 3].map(|()| scope.spawn(|| (0..).find_map(|_| code(submit()))));
            fixture.script.await_calls(Hook::Poll, 3);
            fixture.runtime.shutdown(TIMEOUT).unwrap();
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
    let fixture = Fixture::holding();
    let mut batch = fixture.read(&fixture.memory());
    let waker = Waker::from(Arc::new(Dropper(Mutex::new(Some(fixture.runtime)))));
    assert!(Pin::new(&mut batch).poll(&mut Context::from_waker(&waker)).is_pending());
    fixture.script.release(1);
    fixture.script.await_calls(Hook::Shutdown, 1);
    finish(&batch).status().unwrap();
}
