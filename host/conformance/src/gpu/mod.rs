//! The checks that need a GPU. They also pass with `CUDA_LAUNCH_BLOCKING=1`. Read `app` first.

mod app;
mod bytes;
mod order;
mod pending;
mod prepared;
mod refusals;
mod shortcuts;
mod threads;

use crate::case::Case;

pub(crate) const GROUPS: &[&[Case]] = &[
    bytes::CASES,
    order::CASES,
    pending::CASES,
    threads::CASES,
    refusals::CASES,
    shortcuts::CASES,
    prepared::CASES,
];
