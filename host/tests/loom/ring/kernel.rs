//! The GPU primitives that `block.rs` needs, on loom's types.
#![allow(unsafe_code)]

pub(super) use loom::sync::atomic::fence;
pub(super) use loom::thread::yield_now as pause;

use super::control_block::Launch;
use super::pool::Words;
use crate::sync::{AtomicU32, AtomicU64, Bytes};

fn at<T>(address: usize) -> &'static T {
    // SAFETY: each address is that of a `T`, which the model keeps until its threads have ended.
    unsafe { &*(address as *const T) }
}

pub(super) fn word(base: usize, index: usize) -> &'static AtomicU64 {
    &at::<Words>(base).whole[index]
}

pub(super) fn statuses(launch: &Launch) -> &'static [AtomicU32] {
    &at::<Words>(launch.control).statuses[..launch.status_count as usize]
}

pub(super) fn copy(from: usize, to: usize, _: usize) {
    at::<Bytes>(to).set(at::<Bytes>(from).get());
}
