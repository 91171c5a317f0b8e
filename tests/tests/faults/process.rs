//! A process that is limited, interrupted or ending.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;
use std::{fs, thread};

use rustix::process::{Pid, Resource, WaitOptions, waitpid};
use tutti::{Batch, Request, StorageRuntime};
use tutti_tests::Store;

use crate::MakeStore;
use crate::sandbox::{deny_io_uring, deny_o_direct, drop_root, limit};
use crate::support::{get, memory, noise, put, same, write};

/// Every kind of call on `count` objects that are all open at once, checked again after a restart.
fn exercise(store: &Store, count: u64, length: usize) {
    let runtime = store.start();
    let uri = |stem: &str, number: u64| store.uri(&format!("{stem}{number}"));
    let create = |number| put(&runtime, &uri("old", number), &noise(number, length));
    let targets: Vec<_> = (0..count).map(create).collect();
    let expected = |number| {
        let mut bytes = noise(number, length);
        bytes[4090..4100].fill(7);
        bytes[8000..length / 2].fill(0);
        [bytes, vec![0; 100]].concat()
    };
    for (target, number) in targets.iter().zip(0..) {
        write(&runtime, target, 4090, &[7; 10]).unwrap();
        target.discard(8000, length as u64 / 2 - 8000).unwrap();
        target.resize(length as u64 + 100).and_then(|()| target.flush()).unwrap();
        runtime.rename(&uri("old", number), &uri("new", number)).unwrap();
    }
    let check = |runtime: &StorageRuntime| {
        assert_eq!(runtime.list(&store.uri("")).unwrap().len() as u64, count);
        (0..count).for_each(|n| same(&get(runtime, &uri("new", n)).unwrap(), &expected(n)));
    };
    check(&runtime);
    drop((targets, runtime));
    let runtime = store.start();
    if !store.drives.is_empty() {
        check(&runtime);
        (0..count).for_each(|number| runtime.remove(&uri("new", number)).unwrap());
    }
}

pub(crate) fn signals_interrupt_nothing(make: MakeStore) {
    static CAUGHT: AtomicU64 = AtomicU64::new(0);
    extern "C" fn count(_: i32) {
        CAUGHT.fetch_add(1, Relaxed);
    }
    // SAFETY: the handler only changes an atomic. With no flags, calls fail and are not restarted.
    unsafe {
        let action =
            libc::sigaction { sa_sigaction: count as *const () as _, ..std::mem::zeroed() };
        libc::sigaction(libc::SIGUSR1, &action, std::ptr::null_mut());
    }
    static DONE: AtomicBool = AtomicBool::new(false);
    let store = make();
    thread::spawn(|| {
        while !DONE.load(Relaxed) {
            for task in fs::read_dir("/proc/self/task").unwrap().flatten() {
                let task: i32 = task.file_name().to_str().unwrap().parse().unwrap();
                // SAFETY: it signals a thread of this process, which has the handler.
                unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), task, libc::SIGUSR1) };
            }
            thread::sleep(Duration::from_micros(200));
        }
    });
    // Only signals that come during the work count.
    let mut caught = 0;
    while caught < 2000 {
        let before = CAUGHT.load(Relaxed);
        exercise(&store, 4, (2 << 20) + 77);
        caught += CAUGHT.load(Relaxed) - before;
    }
    DONE.store(true, Relaxed);
}

pub(crate) fn with_64_descriptors(make: MakeStore) {
    limit(Resource::Nofile, 64);
    exercise(&make(), 70, 200_001);
}

pub(crate) fn as_a_user_with_64_kib_of_memlock(make: MakeStore) {
    limit(Resource::Memlock, 64 << 10);
    drop_root(&make().spec);
    exercise(&make(), 2, (8 << 20) + 77);
}

pub(crate) fn without_io_uring(make: MakeStore) {
    deny_io_uring();
    exercise(&make(), 2, (2 << 20) + 77);
}

pub(crate) fn without_o_direct(make: MakeStore) {
    deny_o_direct();
    exercise(&make(), 2, (2 << 20) + 77);
}

const BUSY_BYTES: usize = 16 << 20;

/// Starts writing `noise(1)` over the zeros of a new object, while reading `kept`.
fn start_io(store: &Store, runtime: &StorageRuntime) -> Vec<Batch> {
    let kept = put(runtime, &store.uri("kept"), &noise(0, 1 << 20));
    let busy = runtime.create(&store.uri("busy"), BUSY_BYTES as u64).unwrap();
    kept.flush().and_then(|()| busy.flush()).unwrap();
    let (from, into) = (memory(runtime, &noise(1, BUSY_BYTES)), memory(runtime, &[0; 1 << 20]));
    let submit = |at: usize| {
        let write = Request::write(&busy, at as u64, &from, at..BUSY_BYTES.min(at + 100_000));
        runtime.submit(&[write, Request::read(&kept, 0, &into, ..)]).unwrap()
    };
    (0..BUSY_BYTES).step_by(100_000).map(submit).collect()
}

pub(crate) fn dropped_with_io_in_flight(make: MakeStore) {
    let store = make();
    let runtime = store.start();
    let batches = start_io(&store, &runtime);
    drop(runtime);
    batches.iter().for_each(|batch| batch.wait().status().unwrap());
    if !store.drives.is_empty() {
        same(&get(&store.start(), &store.uri("busy")).unwrap(), &noise(1, BUSY_BYTES));
    }
}

pub(crate) fn exit_with_io_in_flight(make: MakeStore) {
    let store = make();
    // SAFETY: this process has one thread.
    let Some(child) = Pid::from_raw(unsafe { libc::fork() }) else {
        let runtime = store.start();
        let _batches = start_io(&store, &runtime);
        std::process::exit(0)
    };
    let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
    assert_eq!(status.exit_status(), Some(0), "{status:?}");
    if !store.drives.is_empty() {
        let runtime = store.start();
        same(&get(&runtime, &store.uri("kept")).unwrap(), &noise(0, 1 << 20));
        let found = get(&runtime, &store.uri("busy")).unwrap();
        let mut pairs = found.iter().zip(noise(1, BUSY_BYTES));
        assert!(pairs.all(|(&byte, new)| byte == 0 || byte == new));
    }
}
