//! The checks that need no GPU. Each module is a group, and each function a check.

mod batches;
pub(crate) mod blocks;
pub(crate) mod bytes;
mod capabilities;
mod lifecycle;
mod maintenance;
mod memory;
mod names;
mod queue;
mod random;
mod sizes;
mod threads;
mod waiting;
mod whole_objects;

use crate::case::Case;

pub(crate) const GROUPS: &[&[Case]] = &[
    capabilities::CASES,
    names::CASES,
    whole_objects::CASES,
    bytes::CASES,
    sizes::CASES,
    batches::CASES,
    blocks::CASES,
    memory::CASES,
    waiting::CASES,
    queue::CASES,
    threads::CASES,
    lifecycle::CASES,
    maintenance::CASES,
    random::CASES,
];
