//! Safe code cannot race with I/O on memory, nor a resize with I/O on a target.

use std::thread;

use tutti::{Code, Request};
use tutti_tests::scripted::Hook;

use crate::support::{BYTES, Fixture, blocking_action, code, finish};

const BUSY: Option<Code> = Some(Code::Busy);

#[test]
fn memory_that_a_read_fills_cannot_be_seen_or_changed() {
    let fixture = Fixture::holding();
    let mut memory = fixture.memory();
    let batches = [fixture.read(&memory), fixture.read(&memory)];
    let mut held = fixture.script.take(2);
    while let Some(request) = held.pop() {
        assert!(memory.is_busy());
        assert_eq!(code(memory.bytes()), BUSY);
        assert_eq!(code(memory.copy_to(0, &mut [0])), BUSY);
        assert_eq!(code(memory.bytes_mut()), BUSY);
        assert_eq!(code(memory.copy_from(0, &[0])), BUSY);
        assert_eq!(code(memory.split_off(1)), BUSY);
        tutti_tests::scripted::serve(request);
    }
    batches.iter().for_each(|batch| finish(batch).status().unwrap());
    assert_eq!(memory.bytes_mut().unwrap(), BYTES);
}

#[test]
fn memory_that_a_write_uses_can_be_seen_and_not_changed() {
    let fixture = Fixture::holding();
    let mut memory = fixture.runtime.register(b"new".into()).unwrap();
    let before = memory.bytes().unwrap();
    let batch = fixture.runtime.submit(&[Request::write(&fixture.target, 0, &memory, ..)]).unwrap();
    assert_eq!([&*before, &*memory.bytes().unwrap()], [b"new"; 2]);
    drop(before);
    assert_eq!(code(memory.bytes_mut()), BUSY);
    fixture.script.release(1);
    finish(&batch).status().unwrap();
    memory.bytes_mut().unwrap().fill(0);
    assert_eq!(fixture.script.objects()["object"], b"new3456789abcdef");
}

#[test]
fn a_view_refuses_reads_by_every_method_and_leaves_no_borrow() {
    let fixture = Fixture::new();
    let (free, viewed) = (fixture.memory(), fixture.memory());
    let view = viewed.bytes().unwrap();
    let reads = [&free, &viewed].map(|memory| fixture.request(memory));
    assert_eq!(code(fixture.runtime.submit(&reads)), BUSY);
    assert_eq!(code(fixture.runtime.run(&reads)), BUSY);
    assert_eq!(code(fixture.runtime.try_submit(&reads[1..]).unwrap().states.remove(0)), BUSY);
    assert_eq!(code(fixture.queue().unwrap().push(reads[1], 0)), BUSY);
    assert!(!free.is_busy() && !viewed.is_busy() && !fixture.target.is_busy());
    assert_eq!(*view, [0; 16]);
    drop(view);
    fixture.runtime.run(&reads).unwrap().status().unwrap();
}

#[test]
fn split_parts_are_borrowed_independently() {
    let fixture = Fixture::holding();
    let mut head = fixture.memory();
    assert_eq!([0, 16].map(|at| code(head.split_off(at))), [Some(Code::OutOfRange); 2]);
    let tail = head.split_off(10).unwrap();
    let past = fixture.runtime.submit(&[Request::read(&fixture.target, 0, &head, ..11)]);
    assert_eq!(code(past), Some(Code::OutOfRange));
    let batch = fixture.read(&tail);
    head.bytes_mut().unwrap().fill(b'h');
    fixture.script.release(1);
    finish(&batch).status().unwrap();
    assert_eq!(&*head.bytes().unwrap(), b"hhhhhhhhhh");
    assert_eq!(&*tail.bytes().unwrap(), b"012345");
}

#[test]
fn a_resize_and_requests_exclude_each_other() {
    let fixture = Fixture::holding();
    let memory = fixture.memory();
    let batch = fixture.read(&memory);
    assert_eq!(code(fixture.target.clone().resize(1)), BUSY);
    fixture.script.release(1);
    finish(&batch).status().unwrap();

    let (unblock, wait) = blocking_action();
    fixture.script.on(Hook::Resize, wait);
    let read = [fixture.request(&memory)];
    thread::scope(|scope| {
        let resize = scope.spawn(|| fixture.target.resize(1));
        fixture.script.await_calls(Hook::Resize, 1);
        assert_eq!(code(fixture.runtime.submit(&read)), BUSY);
        assert_eq!(code(fixture.target.discard(0, 1)), BUSY);
        assert_eq!(code(fixture.target.resize(2)), BUSY);
        drop(unblock);
        resize.join().unwrap().unwrap();
    });
    assert!(!fixture.target.is_busy() && !memory.is_busy());
    assert_eq!(code(fixture.runtime.submit(&read)), Some(Code::OutOfRange));
}

#[test]
fn a_backend_may_pin_only_memory_that_is_ours_or_promised() {
    let fixture = Fixture::new();
    let (mut bytes, runtime) = (BYTES.to_vec(), &fixture.runtime);
    let (address, kind) = (bytes.as_mut_ptr(), tutti::MemoryKind::Host);
    #[allow(unsafe_code)]
    // SAFETY: the vector is the owner, and nothing else can reach its bytes.
    let promised = unsafe { runtime.register_raw_pinned(address, BYTES.len(), kind, bytes) };
    fixture.script.hold();
    for (memory, may_pin) in [
        (fixture.memory(), true),
        (runtime.register(BYTES.into()).unwrap(), true),
        (promised.unwrap(), true),
        (fixture.watched_memory().0, false),
    ] {
        for direction in [tutti::Direction::Read, tutti::Direction::Write] {
            let batch = runtime.submit(&[Request::new(direction, &fixture.target, 0, &memory, ..)]);
            let request = fixture.script.take(1).remove(0);
            assert_eq!((request.direction(), request.region().may_pin), (direction, may_pin));
            request.complete(Ok(()));
            finish(&batch.unwrap()).status().unwrap();
        }
    }
}
