//! Runs a few blocking calls side by side, such as one sync for each drive.

use std::panic::resume_unwind;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

/// Returns `work(0)` to `work(count - 1)` in order. They run on up to `threads_max` threads, of which
/// the caller's is one. If a thread cannot start, the others do its share.
pub fn map<T: Send>(count: usize, threads_max: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let next = AtomicUsize::new(0);
    let run = || {
        let indices = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
        let indices = indices.take_while(|&index| index < count);
        indices.map(|index| (index, work(index))).collect::<Vec<_>>()
    };
    let mut results = thread::scope(|scope| {
        let spawn = |_| thread::Builder::new().spawn_scoped(scope, run).ok();
        let threads: Vec<_> = (1..count.min(threads_max)).map_while(spawn).collect();
        let mut results = run();
        for thread in threads {
            results.extend(thread.join().unwrap_or_else(|panic| resume_unwind(panic)));
        }
        results
    });
    results.sort_unstable_by_key(|&(index, _)| index);
    results.into_iter().map(|(_, result)| result).collect()
}

#[test]
fn results_keep_their_order_and_calls_overlap() {
    let all_started = std::sync::Barrier::new(4);
    let squares = map(4, 4, |index| (all_started.wait(), index * index).1);
    assert_eq!(squares, [0, 1, 4, 9]);
    assert_eq!(map(5, 2, |index| index), [0, 1, 2, 3, 4]);
    assert!(map(0, 2, |index| index).is_empty());
}
