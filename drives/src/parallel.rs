//! Work that waits for each drive, such as a sync.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

use tutti_sdk::Result;

const THREADS_MAX: usize = 32;

/// Runs `work` for every drive at once, and gives the failure of the first drive that had one.
pub fn on_each(drives: usize, work: impl Fn(usize) -> Result<()> + Sync) -> Result<()> {
    let next = AtomicUsize::new(0);
    let take_turns = || {
        let turns = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
        let turns = turns.take_while(|&drive| drive < drives);
        turns.filter_map(|drive| Some((drive, work(drive).err()?))).collect::<Vec<_>>()
    };
    let failures = thread::scope(|scope| {
        // If a thread cannot start, the others do its share.
        let start = |_| thread::Builder::new().spawn_scoped(scope, take_turns).ok();
        let threads: Vec<_> = (1..drives.min(THREADS_MAX)).map_while(start).collect();
        let mut failures = take_turns();
        for thread in threads {
            failures.extend(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        }
        failures
    });
    let first = failures.into_iter().min_by_key(|(drive, _)| *drive);
    first.map_or(Ok(()), |(drive, error)| Err(on_drive(drive)(error)))
}

/// Puts the drive's number in front of an error.
pub fn on_drive(drive: usize) -> impl Fn(tutti_sdk::Error) -> tutti_sdk::Error {
    move |error| error.context(format_args!("drive {drive}"))
}
