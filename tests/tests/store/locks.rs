//! One owner at a time, whatever happens to the lock's file.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::sync::{Barrier, mpsc};
use std::thread;

use tutti::Code;
use tutti_store::Options;
use tutti_tests::scripted::{Hook, Script};
use tutti_tests::{Store as Backend, code};

use crate::cache::{Cache, KIB, MIB, key, restore};

crate::tests! { fn();
    reading_or_removing_the_lock_file_makes_no_second_owner,
    of_two_that_open_at_once_one_is_the_owner,
    with_no_directories_the_label_is_made_under_a_lock,
    a_second_writer_that_the_locks_missed_stops_the_first,
}

fn open(backend: &Backend) -> tutti::Result<Cache> {
    Cache::at(backend, &Options::new(16 * MIB))
}

/// Whether any process has a write lock on the file, as the kernel lists them.
fn is_locked(path: &std::path::Path) -> bool {
    let inode = format!(":{} ", path.metadata().unwrap().ino());
    let locks = fs::read_to_string("/proc/locks").unwrap();
    locks.lines().any(|line| line.contains("WRITE") && line.contains(&inode))
}

fn reading_or_removing_the_lock_file_makes_no_second_owner() {
    for backend in [Backend::local("auto"), Backend::striped(2, 4096), Backend::erasure(2, 1, 4096)]
    {
        let cache = open(&backend).unwrap();
        let files: Vec<_> = backend.drives.iter().map(|drive| drive.join("kv.lock")).collect();
        assert!(files.iter().all(|file| fs::read(file).is_ok() && is_locked(file)));
        for _ in 0..2 {
            files.iter().for_each(|file| fs::remove_file(file).unwrap());
            let second = open(&backend).map(|second| second.status().unwrap().processes.len());
            let expected = if backend.scheme == "ec" { Err(Code::Busy) } else { Ok(true) };
            assert_eq!(second.map(|count| count > 1).map_err(|error| error.code()), expected);
            cache.flush().unwrap();
            assert!(files.iter().all(|file| is_locked(file)));
        }
        drop(cache);
        open(&backend).unwrap();
    }
}

fn of_two_that_open_at_once_one_is_the_owner() {
    for _ in 0..10 {
        let (backend, barrier) = (Backend::local("auto"), Barrier::new(2));
        let open = || {
            let runtime = backend.start().into();
            barrier.wait();
            Cache::open(&runtime, &Options::new(16 * MIB))
        };
        let both =
            thread::scope(|scope| [scope.spawn(open), scope.spawn(open)].map(|it| it.join()));
        let [first, second] = both.map(|opened| opened.unwrap().unwrap());
        first.set("k", b"value").unwrap();
        assert_eq!(second.fetch("k").unwrap(), b"value");
    }
}

fn with_no_directories_the_label_is_made_under_a_lock() {
    let (script, (sender, creating)) = (Script::new(), mpsc::channel());
    // The first opener pauses when it has made its label and not yet written it.
    script.on(Hook::Open, move || {
        if sender.send(()).is_ok() {
            thread::sleep(std::time::Duration::from_millis(200));
        }
        Ok(())
    });
    let open = || Cache::open(&script.start().into(), &Options::new(4 * MIB));
    let first = thread::scope(|scope| {
        let first = scope.spawn(open);
        creating.recv().unwrap();
        drop(creating);
        assert_eq!(code(open()), Some(Code::Busy));
        first.join().unwrap().unwrap()
    });
    first.fill(0..1, KIB);
    drop(first);
    assert_eq!(open().unwrap().hits(0..1, KIB), [0]);
}

/// Containers that share no `/dev/shm` cannot see each other's lock on such a backend.
fn a_second_writer_that_the_locks_missed_stops_the_first() {
    let (script, other) = (Script::new(), Script::new());
    other.undeclare(tutti::Capability::DURABLE);
    let first = Cache::on(script, 4 * MIB);
    first.fill(0..2, KIB);
    first.flush().unwrap();
    restore(other, &script.objects());
    Cache::on(other, 4 * MIB).delete(&[key(0)]).unwrap();
    let theirs = other.objects();
    restore(script, &theirs);
    first.delete(&[key(1)]).unwrap();
    assert_eq!(first.flush().unwrap_err().code(), Code::NotReady);
    assert_eq!(first.contains(&[key(0)]).unwrap_err().code(), Code::NotReady);
    drop(first);
    assert!(script.objects() == theirs);
}
