//! Runs many histories. `TUTTI_SIM_HISTORIES` sets how many, and `TUTTI_SIM_SEED` the first seed.

use std::panic::catch_unwind;

use super::history::History;
use crate::storage::{SABOTAGE, Sabotage};

fn env_number(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().expect("a number"))
}

/// The seeds that fail, and why.
fn failures(seeds: std::ops::Range<u64>) -> impl Iterator<Item = (u64, String)> {
    seeds.filter_map(|seed| {
        let panic = catch_unwind(|| History::run(seed)).err()?;
        let literal = panic.downcast_ref::<&str>().map(|text| text.to_string());
        Some((seed, literal.or_else(|| panic.downcast_ref().cloned()).unwrap_or_default()))
    })
}

#[test]
fn no_wrong_byte_and_no_loss_within_k_faults() {
    let first = env_number("TUTTI_SIM_SEED", 0);
    let failed = failures(first..first + env_number("TUTTI_SIM_HISTORIES", 1000)).take(10);
    let failed: Vec<_> = failed.map(|(seed, why)| format!("seed {seed}: {why}\n")).collect();
    let replay = "replay one with TUTTI_SIM_SEED and TUTTI_SIM_HISTORIES=1";
    assert!(failed.is_empty(), "{}{replay}", failed.concat());
}

/// Each seed fails if one rule is removed: marking stale a drive that fails during a create,
/// committing after a scrub, or verifying a row before a dead drive misses a change to it.
#[test]
fn rare_histories() {
    for seed in [150, 1391, 5042, 18206, 22251, 12717, 20166, 20909] {
        History::run(seed);
    }
}

#[test]
fn it_notices_a_missing_barrier() {
    SABOTAGE.set(Some(Sabotage::NoBarrier));
    assert!(failures(0..1000).any(|(_, why)| why.contains("DATA_LOSS")));
}

#[test]
fn it_notices_a_missing_checksum() {
    SABOTAGE.set(Some(Sabotage::NoChecksum));
    assert!(failures(0..1000).any(|(_, why)| why.contains("wrong byte")));
}
