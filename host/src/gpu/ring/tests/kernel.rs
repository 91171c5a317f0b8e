//! A kernel with a thread for each block.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::SeqCst;
pub(super) use std::sync::atomic::fence;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::thread;
use std::time::Duration;

use super::block::{ARRIVALS, WAITING, block};
use super::control_block::{GAVE_UP, Launch};
pub(super) use super::fixture::copy;

pub(super) fn word(base: usize, index: usize) -> &'static AtomicU64 {
    // SAFETY: every base comes from a control block or the tables, which the test keeps alive.
    unsafe { AtomicU64::from_ptr((base + 8 * index) as _) }
}

pub(super) fn statuses(launch: &Launch) -> &'static [AtomicU32] {
    // SAFETY: as for `word`.
    unsafe { std::slice::from_raw_parts(launch.statuses as _, launch.status_count as usize) }
}

pub(super) fn pause() {
    thread::sleep(Duration::from_micros(50));
}

pub(super) fn arrivals(launch: &Launch) -> u64 {
    word(launch.control, ARRIVALS).load(SeqCst)
}

pub(super) fn waiting(launch: &Launch) -> u64 {
    word(launch.control, WAITING).load(SeqCst)
}

pub(super) fn give_up(launch: &Launch) {
    word(launch.control, GAVE_UP).store(1, SeqCst);
}

/// Runs the kernel, and returns the statuses that the next kernel on its stream would see.
pub(super) fn run(launch: &Launch, blocks: u32) -> Vec<u32> {
    thread::scope(|scope| {
        (0..blocks).for_each(|_| _ = scope.spawn(|| block(launch, blocks.into())))
    });
    statuses(launch).iter().map(|status| status.load(SeqCst)).collect()
}
