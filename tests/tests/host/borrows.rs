//! Safe code cannot race with I/O on memory, nor a resize with I/O on a target.

use std::thread;

use tutti::{Code, Request};
use tutti_tests::scripted::Hook;

use crate::support::{BYTES, Rig, code, ended, gate};

const BUSY: Option<Code> = Some(Code::Busy);

#[test]
fn memory_that_a_read_fills_cannot_be_seen_or_changed() {
    let rig = Rig::new();
    rig.script.hold();
    let mut memory = rig.memory();
    let batches = [rig.read(&memory), rig.read(&memory)];
    let mut held = rig.script.take(2);
    while let Some(request) = held.pop() {
        assert!(memory.is_busy());
        assert_eq!(code(memory.bytes()), BUSY);
        assert_eq!(code(memory.copy_to(0, &mut [0])), BUSY);
        assert_eq!(code(memory.bytes_mut()), BUSY);
        assert_eq!(code(memory.copy_from(0, &[0])), BUSY);
        assert_eq!(code(memory.split_off(1)), BUSY);
        tutti_tests::scripted::serve(request);
    }
    batches.iter().for_each(|batch| ended(batch).status().unwrap());
    assert_eq!(memory.bytes_mut().unwrap(), BYTES);
}

#[test]
fn memory_that_a_write_drains_can_be_seen_and_not_changed() {
    let rig = Rig::new();
    rig.script.hold();
    let mut memory = rig.runtime.register(b"new".into()).unwrap();
    let before = memory.bytes().unwrap();
    let batch = rig.runtime.submit(&[Request::write(&rig.target, 0, &memory, ..)]).unwrap();
    assert_eq!([&*before, &*memory.bytes().unwrap()], [b"new"; 2]);
    drop(before);
    assert_eq!(code(memory.bytes_mut()), BUSY);
    rig.script.release(1);
    ended(&batch).status().unwrap();
    memory.bytes_mut().unwrap().fill(0);
    assert_eq!(rig.script.objects()["object"], b"new3456789abcdef");
}

#[test]
fn a_view_refuses_reads_on_every_route_and_leaves_no_loan() {
    let rig = Rig::new();
    let (free, viewed) = (rig.memory(), rig.memory());
    let view = viewed.bytes().unwrap();
    let reads = [&free, &viewed].map(|memory| Request::read(&rig.target, 0, memory, ..));
    assert_eq!(code(rig.runtime.submit(&reads)), BUSY);
    assert_eq!(code(rig.runtime.run(&reads)), BUSY);
    assert_eq!(code(rig.runtime.try_submit(&reads[1..]).unwrap().states.remove(0)), BUSY);
    assert_eq!(code(rig.runtime.queue(&rig.script.scheme()).unwrap().push(reads[1], 0)), BUSY);
    assert!(!free.is_busy() && !viewed.is_busy() && !rig.target.is_busy());
    assert_eq!(*view, [0; 16]);
    drop(view);
    rig.runtime.run(&reads).unwrap().status().unwrap();
}

#[test]
fn split_parts_are_lent_independently() {
    let rig = Rig::new();
    rig.script.hold();
    let mut head = rig.memory();
    assert_eq!([0, 16].map(|at| code(head.split_off(at))), [Some(Code::OutOfRange); 2]);
    let tail = head.split_off(10).unwrap();
    let past = rig.runtime.submit(&[Request::read(&rig.target, 0, &head, ..11)]);
    assert_eq!(code(past), Some(Code::OutOfRange));
    let batch = rig.read(&tail);
    head.bytes_mut().unwrap().fill(b'h');
    rig.script.release(1);
    ended(&batch).status().unwrap();
    assert_eq!(&*head.bytes().unwrap(), b"hhhhhhhhhh");
    assert_eq!(&*tail.bytes().unwrap(), b"012345");
}

#[test]
fn a_resize_and_requests_exclude_each_other() {
    let rig = Rig::new();
    rig.script.hold();
    let memory = rig.memory();
    let batch = rig.read(&memory);
    assert_eq!(code(rig.target.clone().resize(1)), BUSY);
    rig.script.release(1);
    ended(&batch).status().unwrap();

    let (open, wait) = gate();
    rig.script.on(Hook::Resize, wait);
    let read = [Request::read(&rig.target, 0, &memory, ..)];
    thread::scope(|scope| {
        let resize = scope.spawn(|| rig.target.resize(1));
        rig.script.await_calls(Hook::Resize, 1);
        assert_eq!(code(rig.runtime.submit(&read)), BUSY);
        assert_eq!(code(rig.target.discard(0, 1)), BUSY);
        assert_eq!(code(rig.target.resize(2)), BUSY);
        drop(open);
        resize.join().unwrap().unwrap();
    });
    assert!(!rig.target.is_busy() && !memory.is_busy());
    assert_eq!(code(rig.runtime.submit(&read)), Some(Code::OutOfRange));
}

#[test]
fn a_backend_may_pin_only_memory_that_is_ours_or_promised() {
    let rig = Rig::new();
    let (mut bytes, runtime) = (BYTES.to_vec(), &rig.runtime);
    let (address, kind) = (bytes.as_mut_ptr(), tutti::MemoryKind::Host);
    #[allow(unsafe_code)]
    // SAFETY: the vector is the owner, and nothing else can reach its bytes.
    let promised = unsafe { runtime.register_raw_pinned(address, BYTES.len(), kind, bytes) };
    rig.script.hold();
    for (memory, may_pin) in [
        (rig.memory(), true),
        (runtime.register(BYTES.into()).unwrap(), true),
        (promised.unwrap(), true),
        (rig.watched_memory().0, false),
    ] {
        for direction in [tutti::Direction::Read, tutti::Direction::Write] {
            let batch = runtime.submit(&[Request::new(direction, &rig.target, 0, &memory, ..)]);
            let request = rig.script.take(1).remove(0);
            assert_eq!((request.direction(), request.region().may_pin), (direction, may_pin));
            request.complete(Ok(()));
            ended(&batch.unwrap()).status().unwrap();
        }
    }
}
