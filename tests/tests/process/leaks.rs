//! A runtime gives back everything that it took.

use std::time::{Duration, Instant};
use std::{fs, thread};

use tutti::{EventFd, MemoryKind, Request, StorageRuntime};
use tutti_tests::Store;
use tutti_tests::scripted::TIMEOUT;

/// Counts threads, descriptors, and mappings of io_uring rings or of `MADV_DONTFORK` memory.
fn resource_counts() -> [usize; 3] {
    let entries = |path| fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path());
    // The kernel's own io_uring workers belong to the thread that submitted, and go when idle.
    let ours = |name: &String| !name.starts_with("iou-");
    let names = entries("/proc/self/task").flat_map(|task| fs::read_to_string(task.join("comm")));
    let maps = fs::read_to_string("/proc/self/smaps").unwrap();
    let mappings = maps.lines().filter(|line| {
        line.contains("[io_uring]") || line.starts_with("VmFlags:") && line.contains(" dc")
    });
    [names.filter(ours).count(), entries("/proc/self/fd").count(), mappings.count()]
}

/// Writes and reads back many batches at once.
fn burst(store: &Store, runtime: &StorageRuntime, byte: u8) {
    let uri = store.uri("burst");
    let target = runtime.create(&uri, 8 << 20).unwrap();
    let from = runtime.register(vec![byte; 8 << 20]).unwrap();
    let into = runtime.register(vec![0; 8 << 20]).unwrap();
    for (request, memory) in
        [(Request::write as fn(_, _, _, _) -> _, &from), (Request::read, &into)]
    {
        let part = |at: usize| request(&target, at as u64, memory, at..at + (256 << 10));
        let batches = (0..32).map(|number| runtime.submit(&[part(number << 18)]).unwrap());
        Vec::from_iter(batches).into_iter().for_each(|batch| batch.wait().status().unwrap());
    }
    assert!(into.bytes().unwrap().iter().all(|&read| read == byte));
    runtime.remove(&uri).unwrap();
}

pub(crate) fn idle_runtimes_give_back_what_a_burst_took() {
    let stores = [Store::local("auto"), Store::local("threads"), Store::erasure(2, 1, 64 << 10)];
    let runtimes = stores.each_ref().map(Store::start);
    let all = |byte| stores.iter().zip(&runtimes).for_each(|(store, one)| burst(store, one, byte));
    // One thread of each pool stays, with its ring, and pools start empty.
    let [threads, _, mappings] = resource_counts();
    let is_small = || resource_counts()[0] <= threads + 3 && resource_counts()[2] <= mappings + 3;
    all(1);
    assert!(!is_small(), "the burst took nothing");
    let start = Instant::now();
    while !is_small() {
        let now = resource_counts();
        assert!(start.elapsed() < 2 * TIMEOUT, "{threads} threads, {mappings} mappings: {now:?}");
        thread::sleep(Duration::from_millis(200));
    }
    all(2);
}

pub(crate) fn teardown_leaves_no_thread_descriptor_or_mapping(store: &Store) {
    let before = resource_counts();
    for round in 0..12 {
        let runtime = store.start();
        let target = runtime.create(&store.uri(&format!("round-{round}")), 1 << 20).unwrap();
        let memory = runtime.allocate(1 << 20, MemoryKind::Host).unwrap();
        let write = |at: usize| Request::write(&target, at as u64, &memory, at..at + 5000);
        let event_fd = EventFd::new().unwrap();
        for at in (0..16).map(|n| n << 16) {
            runtime.submit(&[write(at)]).unwrap().notify(&event_fd).unwrap();
        }
        if let Ok(mut queue) = runtime.queue(store.scheme) {
            queue.push(write(8192), 0).unwrap();
        }
        let counts = resource_counts();
        assert!(counts.iter().zip(before).all(|(&now, before)| now > before), "{counts:?}");
        // With and without a shutdown, and with the handles dropped before and after the runtime.
        if round % 2 == 0 {
            runtime.shutdown(TIMEOUT).unwrap();
        }
        if round % 4 < 2 {
            drop(runtime);
        }
    }
    // A thread that has been joined stays in `/proc` a moment longer.
    let (start, leaked) =
        (Instant::now(), || resource_counts().iter().zip(before).any(|(&now, then)| now > then));
    while leaked() && start.elapsed() < TIMEOUT / 10 {
        thread::sleep(Duration::from_millis(1));
    }
    let after = resource_counts();
    assert!(!leaked(), "threads, descriptors and mappings went from {before:?} to {after:?}");
}
