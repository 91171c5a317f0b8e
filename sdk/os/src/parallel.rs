//! Runs a few blocking calls side by side, such as one sync for each drive.

use std::panic::resume_unwind;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

use rustix_futex_sync::Mutex;

/// Returns `work(0)` to `work(count - 1)` in order. They run on up to `threads_max` threads, of which
/// the caller's is one. If a thread cannot start, the others do its share.
pub fn map<T: Send>(count: usize, threads_max: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let results: Vec<_> = (0..count).map(|_| Mutex::new(None)).collect();
    for_each(count, threads_max, &|index| *results[index].lock() = Some(work(index)));
    results.into_iter().filter_map(Mutex::into_inner).collect()
}

/// Not generic, so that the code to start threads is compiled once.
fn for_each(count: usize, threads_max: usize, work: &(dyn Fn(usize) + Sync)) {
    let next = AtomicUsize::new(0);
    let run = || {
        let indices = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
        indices.take_while(|&index| index < count).for_each(work);
    };
    thread::scope(|scope| {
        let spawn = |_| thread::Builder::new().spawn_scoped(scope, run).ok();
        let threads: Vec<_> = (1..count.min(threads_max)).map_while(spawn).collect();
        run();
        for thread in threads {
            thread.join().unwrap_or_else(|panic| resume_unwind(panic));
        }
    });
}

#[test]
fn results_keep_their_order_and_calls_overlap() {
    let all_started = std::sync::Barrier::new(4);
    let squares = map(4, 4, |index| (all_started.wait(), index * index).1);
    assert_eq!(squares, [0, 1, 4, 9]);
    assert_eq!(map(5, 2, |index| index), [0, 1, 2, 3, 4]);
    assert!(map(0, 2, |index| index).is_empty());
}
