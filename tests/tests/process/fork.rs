//! In a forked child, a parent's handles fail and dropping them does nothing.

use std::time::Duration;

use tutti::{Code, EventFd, MemoryKind, Request, Result, State, StorageRuntime};
use tutti_tests::Store;
use tutti_tests::scripted::{Hook, Script, TIMEOUT};

use crate::child::fork;

const BLOCK: usize = 4096;
const BLOCKS: usize = 256;

fn numbered() -> Vec<u8> {
    (0..BLOCKS).flat_map(|block| [block as u8 ^ 0x55; BLOCK]).collect()
}

#[track_caller]
fn assert_refused<T>(result: Result<T>) {
    let error = result.map(drop).unwrap_err();
    assert_eq!(error.code(), Code::InvalidArgument);
    assert!(error.message().contains("forked"), "{error}");
}

pub(crate) fn a_child_cannot_use_or_harm_its_parents_handles(store: &Store) {
    let (runtime, uri, bytes) = (store.start(), store.uri("object"), numbered());
    let target = runtime.create(&uri, bytes.len() as u64).unwrap();
    let source = runtime.register(bytes.clone()).unwrap();
    let write = Request::write(&target, 0, &source, ..);
    runtime.run(&[write]).unwrap().status().unwrap();

    let memories = [(); 2].map(|()| runtime.allocate(bytes.len(), MemoryKind::Host).unwrap());
    let (mut queue, mut done) = (runtime.queue(store.scheme).unwrap(), Vec::new());
    for block in 0..BLOCKS {
        let at = block * BLOCK;
        queue.push(Request::read(&target, at as u64, &memories[0], at..at + BLOCK), 0).unwrap();
        // Half are with the kernel when the process forks, and half have yet to start.
        if block == BLOCKS / 2 {
            queue.poll(Some(Duration::ZERO), &mut done).unwrap();
        }
    }
    let batch = runtime.submit(&[Request::read(&target, 0, &memories[1], ..)]).unwrap();
    let event_fd = EventFd::new().unwrap();
    batch.notify(&event_fd).unwrap();

    let handles = (queue, batch, memories, event_fd);
    let (child, handles) = fork(handles, |(mut queue, batch, [mut memory, _], event_fd)| {
        // A ring would keep its registered files open after the parent had been killed.
        let descriptors = std::fs::read_dir("/proc/self/fd").unwrap().flatten();
        let mut files = descriptors.filter_map(|entry| entry.path().read_link().ok());
        assert!(files.all(|file| file.as_os_str() != "anon_inode:[io_uring]"));
        assert_refused(runtime.open(&uri));
        assert_refused(runtime.open_batch(&[&uri]).remove(0));
        assert_refused(runtime.create(&store.uri("new"), 1));
        assert_refused(runtime.rename(&uri, &store.uri("new")));
        assert_refused(runtime.remove(&uri));
        assert_refused(runtime.list(&uri));
        assert_refused(runtime.allocate(1, MemoryKind::Host));
        assert_refused(runtime.submit(&[write]));
        assert_refused(runtime.try_submit(&[write]));
        assert_refused(runtime.run(&[write]));
        assert_refused(runtime.queue(store.scheme));
        assert_refused(runtime.statistics());
        assert_refused(runtime.shutdown(Duration::ZERO));
        assert_eq!(runtime.state(), State::Stopped);
        assert_refused(target.size());
        assert_refused(target.resize(0));
        assert_refused(target.discard(0, 1));
        assert_refused(target.flush());
        assert_refused(memory.bytes());
        assert_refused(memory.bytes_mut());
        assert_refused(memory.copy_to(0, &mut [0]));
        assert_refused(queue.push(write, 0));
        assert_refused(queue.poll(None, &mut Vec::new()));
        assert_refused(batch.wait().status());
        assert_refused(batch.notify(&event_fd));
        assert_refused(event_fd.take());
    });
    child.assert_succeeds();

    let (mut queue, batch, memories, event_fd) = handles;
    while queue.in_flight() > 0 {
        queue.poll(None, &mut done).unwrap();
    }
    assert_eq!(done.iter().filter(|end| end.result.is_ok()).count(), BLOCKS);
    drop(queue);
    batch.wait_timeout(TIMEOUT).unwrap().status().unwrap();
    assert!(memories.iter().all(|memory| *memory.bytes().unwrap() == bytes));

    let (child, (runtime, ..)) = fork((runtime, target, source, memories), drop);
    child.assert_succeeds();
    round_trip(&runtime, &store.uri("after"));
    runtime.shutdown(TIMEOUT).unwrap();
    assert_eq!(event_fd.take(), Ok(1));
}

pub(crate) fn a_child_never_calls_its_parents_plugin() {
    let (script, parent) = (Script::new(), std::process::id());
    use Hook::*;
    let only_in_parent =
        move || if std::process::id() == parent { Ok(()) } else { std::process::abort() };
    for hook in [Poll, ForgetRegion, DropQueue, DropTarget, DropResolver, DropDataPath, Shutdown] {
        script.on(hook, only_in_parent);
    }
    script.put("object", b"bytes");
    script.hold();
    let runtime = script.start();
    let [used, idle] = [(); 2].map(|()| {
        (runtime.open(&script.uri("object")).unwrap(), runtime.register(vec![0; 5]).unwrap())
    });
    let batch = runtime.submit(&[Request::read(&used.0, 0, &used.1, ..)]).unwrap();
    let held = script.take(1);

    let (child, (batch, used, _idle, _runtime)) = fork((batch, used, idle, runtime), drop);
    child.assert_succeeds();
    assert!(batch.try_wait().is_none());
    held.into_iter().for_each(tutti_tests::scripted::serve);
    batch.wait_timeout(TIMEOUT).unwrap().status().unwrap();
    assert_eq!(&*used.1.bytes().unwrap(), b"bytes");
}

/// Uses several of the runtime's threads, which then go to sleep.
fn round_trip(runtime: &StorageRuntime, uri: &str) {
    let bytes = &numbered()[..16 * BLOCK];
    let target = runtime.create(uri, bytes.len() as u64).unwrap();
    let mut memory = runtime.register(bytes.into()).unwrap();
    for direction in [tutti::Direction::Write, tutti::Direction::Read] {
        let request =
            |at: usize| Request::new(direction, &target, at as u64, &memory, at..at + BLOCK);
        let submit = |at| runtime.submit(&[request(at)]).unwrap();
        let batches: Vec<_> = (0..bytes.len()).step_by(BLOCK).map(submit).collect();
        batches.iter().for_each(|batch| batch.wait().status().unwrap());
        assert!(*memory.bytes().unwrap() == *bytes);
        memory.bytes_mut().unwrap().fill(0);
    }
    runtime.remove(uri).unwrap();
}

/// The child's threads get the stacks of the parent's, which were asleep on locks when it forked.
pub(crate) fn a_child_can_start_a_runtime_of_its_own(store: &Store) {
    let runtimes = [(); 8].map(|()| store.start());
    runtimes.iter().for_each(|runtime| round_trip(runtime, &store.uri("parent")));
    let (child, ()) = fork((), |()| {
        for _ in 0..4 {
            let own = [(); 8].map(|()| store.start());
            own.iter().for_each(|runtime| round_trip(runtime, &store.uri("child")));
            own.iter().for_each(|runtime| runtime.shutdown(TIMEOUT).unwrap());
        }
    });
    child.assert_succeeds();
    round_trip(&runtimes[0], &store.uri("parent"));
}
