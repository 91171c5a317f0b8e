//! A request in flight keeps alive what it uses, and no longer than that.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use tutti::{Code, EventFd, Request};
use tutti_tests::scripted::{Hook, TIMEOUT, serve};

use crate::support::{BYTES, Fixture, code, codes, finish};

#[test]
fn dropped_handles_live_until_their_request_ends() {
    let fixture = Fixture::holding();
    let target = fixture.runtime.create(&fixture.script.uri("new"), BYTES.len() as u64).unwrap();
    let (memory, freed) = fixture.watched_memory();
    drop(fixture.runtime.submit(&[Request::write(&target, 0, &memory, ..)]).unwrap());
    drop((target, memory));
    let held = fixture.script.take(1);
    assert!(freed.try_recv().is_err());
    let calls = [Hook::DropTarget, Hook::ForgetRegion].map(|hook| fixture.script.calls(hook));
    assert_eq!(calls, [0, 0]);

    held.into_iter().for_each(serve);
    let thread = freed.recv_timeout(TIMEOUT).unwrap();
    assert_ne!(thread.name(), Some("tutti-io"), "an owner may block, so no I/O thread drops it");
    assert_eq!(fixture.script.calls(Hook::ForgetRegion), 1);
    fixture.script.await_calls(Hook::DropTarget, 1);
    assert_eq!(fixture.script.objects()["new"], BYTES);
}

#[test]
fn the_backend_forgets_a_region_before_its_last_part_is_freed() {
    let fixture = Fixture::new();
    let (mut head, freed) = fixture.watched_memory();
    let freed = Arc::new(std::sync::Mutex::new(freed));
    let (seen, (report, reports)) = (freed.clone(), std::sync::mpsc::channel());
    fixture.script.on(Hook::ForgetRegion, move || {
        report.send(seen.lock().unwrap().try_recv().is_ok()).unwrap();
        Ok(())
    });
    let tail = head.split_off(4).unwrap();
    drop(head);
    assert_eq!(fixture.script.calls(Hook::ForgetRegion), 0);
    drop(tail);
    assert_eq!(reports.try_iter().collect::<Vec<_>>(), [false]);
    assert!(freed.lock().unwrap().try_recv().is_ok());
}

#[test]
fn memory_outlives_its_runtime() {
    let fixture = Fixture::new();
    let (memory, freed) = fixture.watched_memory();
    drop(fixture);
    assert_eq!(&*memory.bytes().unwrap(), BYTES);
    assert!(freed.try_recv().is_err());
    drop(memory);
    assert!(freed.try_recv().is_ok());
}

#[test]
fn a_batch_ends_with_its_last_request_in_any_order() {
    let fixture = Fixture::holding();
    let memory = fixture.memory();
    let reads =
        [0, 1, 2].map(|n| Request::read(&fixture.target, 4 * n as u64, &memory, 4 * n..4 * n + 4));
    let (batch, event_fd) = (fixture.runtime.submit(&reads).unwrap(), EventFd::new().unwrap());
    batch.notify(&event_fd).unwrap();
    let mut held = fixture.script.take(3);
    held.sort_by_key(|request| request.offset());
    serve(held.pop().unwrap());
    held.pop().unwrap().complete(Err(Code::DataLoss.error("a bad sector")));
    assert_eq!(code(batch.wait_timeout(Duration::from_millis(10))), Some(Code::Timeout));
    assert_eq!(event_fd.take(), Ok(0));

    serve(held.pop().unwrap());
    let outcome = finish(&batch);
    assert_eq!(codes(&outcome), [None, Some(Code::DataLoss), None]);
    assert_eq!(outcome.status().unwrap_err().message(), "request 1: a bad sector");
    assert_eq!(&memory.bytes().unwrap()[..12], b"0123\0\0\0\089ab");
    fixture.runtime.shutdown(TIMEOUT).unwrap();
    assert_eq!(event_fd.take(), Ok(1));
}

#[test]
fn a_waker_that_panics_does_not_harm_the_runtime() {
    struct Panics;
    impl Wake for Panics {
        fn wake(self: Arc<Self>) {
            panic!("the executor is gone");
        }
    }
    let fixture = Fixture::with_limits(|limits| limits.queues = 1);
    fixture.script.hold();
    let mut batch = fixture.read(&fixture.memory());
    let waker = Waker::from(Arc::new(Panics));
    assert!(Pin::new(&mut batch).poll(&mut Context::from_waker(&waker)).is_pending());
    fixture.script.release(1);
    finish(&batch).status().unwrap();
    fixture.assert_recovers();
}

#[test]
fn an_object_that_cannot_be_opened_is_not_left_created() {
    for hook in [Hook::Open, Hook::Size] {
        let fixture = Fixture::new();
        fixture.script.on(hook, || Err(Code::DeviceError.error("no")));
        let created = fixture.runtime.create(&fixture.script.uri("new"), 1);
        assert_eq!(code(created), Some(Code::DeviceError));
        assert_eq!(fixture.script.objects().into_keys().collect::<Vec<_>>(), ["object"]);
    }
}
