//! Several backends in one runtime, and in one batch.

use std::time::Duration;

use tutti::{Code, MemoryKind, Request, StorageRuntime, Target};
use tutti_tests::scripted::{Hook, Script};

use crate::support::{BYTES, code, codes, finish};

/// A runtime with `script` and memfs, and an object of [`BYTES`] in each.
pub(crate) fn pair(script: &Script) -> (StorageRuntime, [Target; 2]) {
    script.put("object", BYTES);
    let spec = script.add_to(tutti_tests::memfs(tutti_tests::spec(), 1 << 20));
    let runtime = StorageRuntime::new(&spec).unwrap();
    let other = runtime.create("memfs://object", BYTES.len() as u64).unwrap();
    let bytes = runtime.register(BYTES.into()).unwrap();
    runtime.run(&[Request::write(&other, 0, &bytes, ..)]).unwrap().status().unwrap();
    let targets = [runtime.open(&script.uri("object")).unwrap(), other];
    (runtime, targets)
}

#[test]
fn one_batch_spans_backends_and_ends_with_the_slower() {
    let script = Script::new();
    let (runtime, targets) = pair(script);
    script.hold();
    let memory = runtime.allocate(16, MemoryKind::Host).unwrap();
    let read = |n: usize| Request::read(&targets[n % 2], 4 * n as u64, &memory, 4 * n..4 * n + 4);
    let batch = runtime.submit(&[read(0), read(1), read(2), read(3).with_checksum()]).unwrap();
    let mut held = script.take(2);
    assert_eq!(code(batch.wait_timeout(Duration::from_millis(10))), Some(Code::Timeout));
    held.sort_by_key(|request| request.offset());
    held.pop().unwrap().complete(Err(Code::DeviceError.error("unplugged")));
    tutti_tests::scripted::serve(held.remove(0));

    let outcome = finish(&batch);
    assert_eq!(codes(&outcome), [None, None, Some(Code::DeviceError), None]);
    assert_eq!([0, 1, 2, 3].map(|n| outcome.checksum(n).is_some()), [false, false, false, true]);
    assert_eq!(&*memory.bytes().unwrap(), b"01234567\0\0\0\0cdef");
    let statistics = runtime.statistics().unwrap();
    let counts = statistics.iter().map(|of| (of.requests, of.failed_requests, of.read_bytes));
    assert_eq!(counts.collect::<Vec<_>>(), [(3, 0, 8), (2, 1, 4)]);
}

#[test]
fn a_full_backend_leaves_room_in_the_other() {
    let script = Script::new();
    script.limit(|limits| limits.batches_in_flight = 1);
    let (runtime, targets) = pair(script);
    script.hold();
    let memory = runtime.allocate(16, MemoryKind::Host).unwrap();
    let reads = targets.each_ref().map(|target| Request::read(target, 0, &memory, ..));
    let stuck = runtime.submit(&reads[..1]).unwrap();
    let batch = runtime.try_submit(&reads).unwrap().batch.unwrap();
    assert_eq!(codes(&finish(&batch)), [Some(Code::ResourceExhausted), None]);
    script.release(1);
    finish(&stuck).status().unwrap();
}

#[test]
fn renames_and_queues_stay_within_one_backend() {
    let script = Script::new();
    let (runtime, [ours, theirs]) = pair(script);
    assert_eq!(code(runtime.rename(ours.uri(), theirs.uri())), Some(Code::InvalidArgument));
    assert_eq!(script.calls(Hook::Rename), 0);
    let memory = runtime.allocate(16, MemoryKind::Host).unwrap();
    let mut queue = runtime.queue(&script.scheme()).unwrap();
    let pushed = queue.push(Request::read(&theirs, 0, &memory, ..), 0);
    assert_eq!(code(pushed), Some(Code::InvalidArgument));
    assert_eq!(queue.in_flight(), 0);
}
