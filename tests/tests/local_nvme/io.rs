//! Merging and splitting of commands, writes to partial blocks, and failures, on both engines.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::Duration;

use rustix::fs::{FlockOperation, fcntl_lock};
use tutti::{Code, Request, StorageRuntime};
use tutti_tests::Store;

use crate::support::*;

fn on_each_engine(test: impl Fn(&Store, &StorageRuntime)) {
    for engine in ENGINES {
        let store = Store::local(engine);
        test(&store, &store.start());
    }
}

#[test]
fn neighbours_merge_and_long_requests_split() {
    on_each_engine(|_, runtime| {
        let bytes = noise(1, 4 << 20);
        let target = put(runtime, "file://a", &bytes);
        assert_eq!(counter(runtime, "commands"), 2);

        // A virtio disk would get shorter blocks through a bounce buffer.
        const BLOCK: usize = 16 << 10;
        let into = memory(runtime, &vec![0; 64 * 2 * BLOCK]);
        let at = |n: usize| 2 * n * BLOCK..(2 * n + 1) * BLOCK;
        let block = |n: usize| Request::read(&target, (n * BLOCK) as u64, &into, at(n));
        run(runtime, &(0..64).rev().map(block).collect::<Vec<_>>());
        (0..64).for_each(|n| same(&into.bytes().unwrap()[at(n)], &bytes[n * BLOCK..][..BLOCK]));
        let counts = ["commands", "merged_requests", "bounced_bytes"].map(|n| counter(runtime, n));
        assert_eq!(counts, [3, 63, 0]);
    });
}

#[test]
fn more_commands_than_a_ring_or_the_bounce_pool_holds() {
    on_each_engine(|_, runtime| {
        let bytes = noise(2, 12 << 20);
        let target = runtime.create("file://a", bytes.len() as u64 + 1).unwrap();
        let from = memory(runtime, &bytes);
        run(runtime, &[Request::write(&target, 1, &from, ..)]);

        let into = memory(runtime, &vec![0; bytes.len()]);
        let (mut queue, mut done) = (runtime.queue("file").unwrap(), Vec::new());
        for at in (8192..bytes.len()).step_by(8192) {
            queue.push(Request::read(&target, at as u64, &into, at..at + 4096), 0).unwrap();
        }
        while queue.in_flight() > 0 {
            queue.poll(None, &mut done).unwrap();
        }
        for at in (8192..bytes.len()).step_by(8192) {
            same(&into.bytes().unwrap()[at..][..4096], &bytes[at - 1..][..4096]);
        }
    });
}

#[test]
fn writing_the_tail_keeps_the_size() {
    on_each_engine(|store, runtime| {
        for size in [1, 511, 513, 4095, 4097, 70_001] {
            let (name, bytes) = (size.to_string(), noise(3, size));
            put(runtime, &store.uri(&name), &bytes);
            same(&fs::read(store.drives[0].join(&name)).unwrap(), &bytes);
            same(&get(runtime, &store.uri(&name)).unwrap(), &bytes);
        }
    });
}

#[test]
fn runtimes_that_share_blocks_lose_nothing() {
    const WRITERS: usize = 4;
    const PART: usize = 173;
    on_each_engine(|store, first| {
        let bytes = noise(4, PART * WRITERS * 20);
        first.create("file://a", bytes.len() as u64).unwrap();
        let second = store.start();
        std::thread::scope(|scope| {
            for (writer, runtime) in [first, first, &second, &second].into_iter().enumerate() {
                let parts = bytes.chunks(PART).enumerate().skip(writer).step_by(WRITERS);
                scope.spawn(move || {
                    let target = runtime.open("file://a").unwrap();
                    for (index, part) in parts {
                        write(runtime, &target, (index * PART) as u64, part).unwrap();
                    }
                });
            }
        });
        same(&fs::read(store.drives[0].join("a")).unwrap(), &bytes);
    });
}

#[test]
fn a_locked_block_holds_up_only_its_own_write() {
    on_each_engine(|store, runtime| {
        let target = put(runtime, "file://a", &[1; 8192]);
        let holder = File::options().write(true).open(store.drives[0].join("a")).unwrap();
        fcntl_lock(&holder, FlockOperation::NonBlockingLockExclusive).unwrap();
        let from = memory(runtime, &[2; 4096]);
        let (mut queue, mut done) = (runtime.queue("file").unwrap(), Vec::new());
        queue.push(Request::write(&target, 10, &from, ..10), 0).unwrap();
        queue.push(Request::write(&target, 4096, &from, ..), 1).unwrap();
        while done.is_empty() {
            queue.poll(None, &mut done).unwrap();
        }
        queue.poll(Some(Duration::from_millis(5)), &mut done).unwrap();
        assert_eq!(done.iter().map(|done| done.tag).collect::<Vec<_>>(), [1]);

        drop(holder);
        // The poll that takes the lock also releases it, or the next write would wait.
        queue.poll(Some(Duration::ZERO), &mut done).unwrap();
        write(runtime, &target, 20, &[3]).unwrap();
        assert_eq!(read(runtime, &target, 18, 4).unwrap(), [2, 2, 3, 1]);
    });
}

#[test]
fn truncation_fails_only_the_requests_past_the_end() {
    on_each_engine(|store, runtime| {
        let bytes = noise(5, 16384);
        let target = put(runtime, "file://a", &bytes);
        let file = File::options().write(true).open(store.drives[0].join("a")).unwrap();
        file.set_len(9000).unwrap();
        let into = memory(runtime, &[0; 16384]);
        let block =
            |n: usize| Request::read(&target, n as u64 * 4096, &into, n * 4096..(n + 1) * 4096);
        let outcome = runtime.run(&[0, 1, 2, 3].map(block)).unwrap();
        let codes: Vec<_> = outcome.failures().map(|(n, error)| (n, error.code())).collect();
        assert_eq!(codes, [(2, Code::OutOfRange), (3, Code::OutOfRange)]);
        same(&into.bytes().unwrap()[..8192], &bytes[..8192]);

        file.set_len(100).unwrap();
        refused(write(runtime, &target, 0, &[0; 4096]), Code::OutOfRange, "shrunk to 100 bytes");
        same(&fs::read(store.drives[0].join("a")).unwrap(), &bytes[..100]);
    });
}

#[test]
#[allow(unsafe_code)]
fn a_failure_in_a_merged_command_fails_only_its_own_request() {
    on_each_engine(|_, runtime| {
        let page = rustix::param::page_size();
        let bytes = noise(6, 3 * page);
        let target = put(runtime, "file://a", &bytes);
        let into = memory(runtime, &vec![0; 3 * page]);
        // SAFETY: the page is ours, and only the kernel tries to write it until it is restored.
        let protect =
            |access| unsafe { libc::mprotect(into.as_ptr().add(page).cast(), page, access) };
        assert_eq!(protect(libc::PROT_READ), 0);
        let part =
            |n: usize| Request::read(&target, (n * page) as u64, &into, n * page..(n + 1) * page);
        let outcome = runtime.run(&[0, 1, 2].map(part)).unwrap();
        assert_eq!(protect(libc::PROT_READ | libc::PROT_WRITE), 0);
        assert_eq!(outcome.failures().map(|(n, _)| n).collect::<Vec<_>>(), [1]);
        same(&into.bytes().unwrap()[2 * page..], &bytes[2 * page..]);
        assert_eq!(counter(runtime, "retried_commands"), 1);
    });
}

#[test]
fn offsets_past_4_gib() {
    on_each_engine(|store, runtime| {
        let file = File::create_new(store.drives[0].join("a")).unwrap();
        file.set_len((9 << 30) + 1).unwrap();
        let (target, bytes) = (runtime.open("file://a").unwrap(), noise(7, 20_000));
        for offset in [(4 << 30) - 8192, (8 << 30) - 7, (9 << 30) + 1 - 20_000] {
            write(runtime, &target, offset, &bytes).unwrap();
            let mut stored = vec![0; bytes.len()];
            file.read_exact_at(&mut stored, offset).unwrap();
            same(&stored, &bytes);
            same(&read(runtime, &target, offset, bytes.len()).unwrap(), &bytes);
        }
        same(&read(runtime, &target, 0, 20_000).unwrap(), &[0; 20_000]);
    });
}

#[test]
fn create_reserves_space_and_discard_frees_it() {
    let store = Store::local("auto");
    let runtime = store.start();
    let reserved = || store.drives[0].join("a").metadata().unwrap().blocks() * 512;
    let target = runtime.create("file://a", 1 << 20).unwrap();
    assert!(reserved() >= 1 << 20);
    target.discard(1, (1 << 20) - 2).unwrap();
    assert!(reserved() <= 1 << 18);
}
