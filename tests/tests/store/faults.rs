//! A backend that is full, failing or slow.

use std::sync::Arc;

use tutti::{Code, Direction, EventFd};
use tutti_store::{Options, Span};
use tutti_tests::scripted::{Hook, Script, serve};

use crate::cache::{Cache, KIB, MIB, bytes, key, scripted};

crate::tests! { fn();
    a_full_disk_fails_the_put_and_leaves_the_key_absent,
    deletes_work_on_a_full_disk,
    deletes_work_where_a_write_needs_space,
    running_out_of_descriptors_evicts_nothing,
    deletes_of_keys_that_were_never_stored_write_nothing,
    a_disk_that_stays_full_becomes_the_capacity,
    a_read_error_fails_the_open_and_loses_nothing,
    memory_of_another_runtime_is_refused_and_replaces_nothing,
    a_failed_write_leaves_the_key_absent,
    a_failed_read_is_an_error_and_keeps_the_value,
    a_failed_journal_write_fails_the_flush_and_is_retried,
    a_segment_that_cannot_be_flushed_does_not_stop_the_others,
    a_segment_left_by_a_failed_creation_is_replaced,
    a_segment_that_cannot_be_removed_still_counts,
    changes_apply_in_the_order_of_submission,
    gets_pass_queued_writes_and_the_queue_is_bounded,
    memory_is_kept_while_in_flight_and_free_after,
}

const CAPACITY: u64 = 4 * MIB;

fn fill_the_disk(script: &Script) {
    script.on(Hook::Create, || Err(Code::ResourceExhausted.error("no space left")));
}

pub(crate) fn fail(script: &Script, direction: Direction) {
    script.fail_if(Code::DeviceError, move |request| request.direction() == direction);
}

/// Holds requests for values, which are large in these tests, and serves those for the journal.
pub(crate) fn hold(script: &'static Script, direction: Direction) {
    script.hold_if(move |request| request.direction() == direction && request.len() > 16 * KIB);
}

fn a_full_disk_fails_the_put_and_leaves_the_key_absent() {
    let (script, cache) = scripted(CAPACITY);
    cache.fill(0..3, 100 * KIB);
    fill_the_disk(script);
    for name in [key(1), key(3)] {
        let error = cache.set(&name, &bytes(9, 100 * KIB)).unwrap_err();
        assert_eq!(error.code(), Code::ResourceExhausted);
    }
    assert_eq!(cache.hits(0..4, 100 * KIB), [0, 2]);
    cache.close().unwrap();
    let cache = Cache::on(script, CAPACITY);
    assert_eq!(cache.hits(0..4, 100 * KIB), [0, 2]);
    script.clear_faults();
    cache.fill(3..4, 100 * KIB);
    assert_eq!(cache.hits(0..4, 100 * KIB), [0, 2, 3]);
}

fn deletes_work_on_a_full_disk() {
    let (script, cache) = scripted(CAPACITY);
    cache.fill(0..3000, 100);
    fill_the_disk(script);
    let keys: Vec<_> = (0..3000).map(key).collect();
    for some in keys.rchunks(100) {
        cache.delete(some).and_then(|_| cache.flush()).unwrap();
    }
    drop(cache);
    assert_eq!(Cache::on(script, CAPACITY).statistics().unwrap().keys, 0);
}

/// As on erasure-coded drives, and on filesystems that copy on write.
fn deletes_work_where_a_write_needs_space() {
    let (script, cache) = scripted(CAPACITY);
    cache.fill(0..6, 100 * KIB);
    cache.flush().unwrap();
    let objects = script.objects().len();
    script.fail_if(Code::ResourceExhausted, move |request| {
        request.direction() == Direction::Write && script.objects().len() >= objects
    });
    cache.delete(&[key(3)]).and_then(|_| cache.close()).unwrap();
    assert_eq!(Cache::on(script, CAPACITY).hits(0..6, 100 * KIB), [1, 2, 4, 5]);
}

fn running_out_of_descriptors_evicts_nothing() {
    let (script, cache) = scripted(CAPACITY);
    cache.fill(0..3000, 100);
    script.on(Hook::Create, || Err(std::io::Error::from_raw_os_error(libc::EMFILE).into()));
    cache.delete(&(2000..3000).map(key).collect::<Vec<_>>()).unwrap();
    cache.delete(&(1000..2000).map(key).collect::<Vec<_>>()).unwrap();
    (0..20).for_each(|n| _ = cache.delete(&[key(999 - n)]).and_then(|_| cache.flush()));
    assert_eq!(cache.flush().unwrap_err().code(), Code::ResourceExhausted);
    script.clear_faults();
    cache.close().unwrap();
    assert_eq!(Cache::on(script, CAPACITY).statistics().unwrap().keys, 980);
}

fn deletes_of_keys_that_were_never_stored_write_nothing() {
    let (script, cache) = scripted(CAPACITY);
    cache.fill(0..3, KIB);
    cache.flush().unwrap();
    let before = script.objects();
    cache.delete(&[key(3)]).and_then(|_| cache.flush()).unwrap();
    assert!(script.objects() == before);
}

fn a_disk_that_stays_full_becomes_the_capacity() {
    let (script, cache) = scripted(CAPACITY);
    script.on(Hook::Create, || match script.objects().len() {
        ..5 => Ok(()),
        _ => Err(Code::ResourceExhausted.error("no space left")),
    });
    let set = |number| cache.set(&key(number), &bytes(number, 100 * KIB));
    assert_eq!((0..5).filter(|&number| set(number).is_ok()).count(), 4);
    // A segment with no keys left makes room at once.
    cache.delete(&[key(0)]).and_then(|_| set(4)).unwrap();
    assert_eq!(cache.hits(0..5, 100 * KIB), [1, 2, 3, 4]);
    while set(5).is_err() {
        std::thread::sleep(std::time::Duration::from_millis(100));
    }
    (6..8).try_for_each(set).unwrap();
    assert_eq!(cache.hits(0..8, 100 * KIB), [4, 5, 6, 7]);
}

fn a_read_error_fails_the_open_and_loses_nothing() {
    let script = Script::new();
    Cache::on(script, CAPACITY).fill(0..3, KIB);
    script.fail_if(Code::DeviceError, |request| request.offset() >= 32 << 10);
    let error = Cache::open(&script.start().into(), &Options::new(CAPACITY)).err().unwrap();
    assert!(error.message().contains("01.segment is readable or removed"), "{error}");
    script.clear_faults();
    assert_eq!(Cache::on(script, CAPACITY).hits(0..3, KIB), [0, 1, 2]);
}

fn memory_of_another_runtime_is_refused_and_replaces_nothing() {
    let [cache, other] = [(); 2].map(|()| Cache::on(Script::new(), CAPACITY));
    cache.fill(0..1, KIB);
    let error = cache.put(&[key(0)], vec![other.value(&bytes(1, 64 * KIB))]).unwrap_err();
    assert!(error.message().contains("another runtime"), "{error}");
    assert_eq!(cache.hits(0..1, KIB), [0]);
}

fn a_failed_write_leaves_the_key_absent() {
    let (script, cache) = scripted(CAPACITY);
    cache.fill(0..2, KIB);
    cache.flush().unwrap();
    fail(script, Direction::Write);
    assert_eq!(cache.set(&key(0), b"new").unwrap_err().code(), Code::DeviceError);
    script.clear_faults();
    assert_eq!(cache.hits(0..2, KIB), [1]);
    assert_eq!(cache.statistics().unwrap().failed_puts, 1);
    drop(cache);
    assert_eq!(Cache::on(script, CAPACITY).hits(0..2, KIB), [1]);
}

fn a_failed_read_is_an_error_and_keeps_the_value() {
    let (script, cache) = scripted(CAPACITY);
    cache.fill(0..1, KIB);
    fail(script, Direction::Read);
    assert_eq!(cache.try_fetch(&key(0), KIB).unwrap_err().code(), Code::DeviceError);
    script.clear_faults();
    assert_eq!(cache.hits(0..1, KIB), [0]);
}

fn a_failed_journal_write_fails_the_flush_and_is_retried() {
    let (script, cache) = scripted(CAPACITY);
    script.fail_if(Code::DeviceError, |request| request.offset() > 64 << 10);
    cache.fill(0..2, KIB);
    assert_eq!(cache.flush().unwrap_err().code(), Code::DeviceError);
    cache.fill(2..4, KIB);
    assert_eq!(cache.hits(0..4, KIB), [0, 1, 2, 3]);
    script.clear_faults();
    cache.close().unwrap();
    assert_eq!(Cache::on(script, CAPACITY).hits(0..4, KIB), [0, 1, 2, 3]);
}

fn a_segment_that_cannot_be_flushed_does_not_stop_the_others() {
    let (script, cache) = scripted(CAPACITY);
    cache.fill(0..6, 100 * KIB);
    let before = script.calls(Hook::Flush);
    script.on(Hook::Flush, || Err(Code::DeviceError.error("EIO")));
    assert_eq!(cache.flush().unwrap_err().code(), Code::DeviceError);
    assert_eq!(script.calls(Hook::Flush) - before, 6);
}

fn a_segment_left_by_a_failed_creation_is_replaced() {
    let (script, cache) = scripted(CAPACITY);
    script.put("kv.0000000001.segment", &[]);
    cache.fill(0..1, KIB);
    assert_eq!(cache.hits(0..1, KIB), [0]);
}

fn a_segment_that_cannot_be_removed_still_counts() {
    let (script, cache) = scripted(CAPACITY);
    script.on(Hook::Remove, || Err(Code::DeviceError.error("EIO")));
    let stored = (0..60).filter(|&n| cache.set(&key(n), &bytes(n, 100 * KIB)).is_ok()).count();
    assert!((20..40).contains(&stored), "{stored}");
    assert!(script.objects().values().map(Vec::len).sum::<usize>() as u64 <= CAPACITY);
    // The evicted keys are still on the drive, and would come back after a crash.
    assert_eq!(cache.flush().unwrap_err().code(), Code::DeviceError);
    script.clear_faults();
    cache.fill(60..100, 100 * KIB);
    assert_eq!(cache.hits(99..100, 100 * KIB), [99]);
}

fn changes_apply_in_the_order_of_submission() {
    let (script, cache) = scripted(64 * MIB);
    hold(script, Direction::Write);
    let slow = ["replaced", "deleted"].map(|name| {
        let put = cache.submit_put(&[name], vec![cache.value(&bytes(0, 64 * KIB))]).unwrap();
        (put, script.take(1))
    });
    cache.set("replaced", b"new").unwrap();
    assert_eq!(cache.delete(&["deleted"]).unwrap(), [false]);
    for (put, requests) in slow {
        requests.into_iter().for_each(serve);
        assert_eq!(put.wait(), [Ok(())]);
    }
    script.clear_faults();
    let found = |cache: Cache| [cache.fetch("replaced"), cache.fetch("deleted")];
    assert_eq!(found(cache), [Some(b"new".into()), None]);
    assert_eq!(found(Cache::on(script, 64 * MIB)), [Some(b"new".into()), None]);
}

fn gets_pass_queued_writes_and_the_queue_is_bounded() {
    let script = Script::new();
    let options = Options::new(64 * MIB).write_queue_bytes(MIB);
    let cache = Cache::open(&script.start().into(), &options).unwrap();
    cache.fill(0..1, KIB);
    hold(script, Direction::Write);
    let large = || vec![cache.value(&bytes(1, 2048 * KIB))];
    let put = cache.submit_put(&["large"], large()).unwrap();
    assert_eq!(cache.submit_put(&[key(0)], large()).unwrap_err().code(), Code::Busy);
    assert_eq!(cache.hits(0..1, KIB), [0]);
    assert_eq!(cache.statistics().unwrap().queued_bytes, 2 * MIB);
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| cache.set("small", b"value"));
        script.release(1);
        waiting.join().unwrap().unwrap();
    });
    assert_eq!(put.wait(), [Ok(())]);
    script.clear_faults();
}

fn memory_is_kept_while_in_flight_and_free_after() {
    let script = Script::new();
    let (cache, event_fd) = (Cache::on(script, CAPACITY), EventFd::new().unwrap());
    hold(script, Direction::Write);
    let memory = cache.memory(&bytes(0, 64 * KIB));
    let put = cache.submit_put(&[key(0)], vec![Span::new(&memory, 0..64 * KIB).into()]).unwrap();
    put.notify(&event_fd).unwrap();
    let weak = Arc::downgrade(&memory);
    drop(memory);
    let requests = script.take(1);
    assert!(weak.upgrade().is_some() && !put.is_done() && event_fd.take() == Ok(0));
    requests.into_iter().for_each(serve);
    while event_fd.take() == Ok(0) {
        std::thread::yield_now();
    }
    assert!(weak.upgrade().is_none() && put.is_done());
    assert_eq!(cache.hits(0..1, 64 * KIB), [0]);
}
