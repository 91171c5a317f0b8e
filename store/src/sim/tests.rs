//! Runs many histories. `TUTTI_SIM_HISTORIES` sets how many, and `TUTTI_SIM_SEED` the first seed.

use std::ops::Range;
use std::panic::catch_unwind;

use super::history::History;
use super::hooks::PLANTED;
use crate::stepping::Bug;

fn env_number(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().expect("a number"))
}

/// The seeds that fail, and why.
fn failures(seeds: Range<u64>) -> impl Iterator<Item = (u64, String)> {
    seeds.filter_map(|seed| {
        let panic = catch_unwind(|| History::run(seed)).err()?;
        let literal = panic.downcast_ref::<&str>().map(|text| text.to_string());
        Some((seed, literal.or_else(|| panic.downcast_ref().cloned()).unwrap_or_default()))
    })
}

#[test]
fn no_wrong_or_stale_value_and_nothing_flushed_is_lost() {
    let first = env_number("TUTTI_SIM_SEED", 0);
    let failed = failures(first..first + env_number("TUTTI_SIM_HISTORIES", 200)).take(10);
    let failed: Vec<_> = failed.map(|(seed, why)| format!("seed {seed}: {why}\n")).collect();
    let replay = "replay one with TUTTI_SIM_SEED and TUTTI_SIM_HISTORIES=1";
    assert!(failed.is_empty(), "{}{replay}", failed.concat());
}

/// In each, a flush that lacks a drive follows a kill, and a power cut follows that.
#[test]
fn a_flush_covers_what_a_killed_owner_left_on_an_absent_drive() {
    [49_489, 67_486, 68_331].into_iter().for_each(History::run);
}

/// Each search starts at the first seed that shows its bug, and goes on if the histories have changed.
#[test]
fn it_notices_planted_bugs() {
    for (bug, symptom, first) in [
        (Bug::NoChecksum, "wrong bytes", 0),
        (Bug::NoSync, "lost", 2),
        (Bug::NoTombstoneForReplace, "stale", 1),
        (Bug::NoWaitForTombstones, "stale", 4),
        (Bug::NoJournalBeforeCommit, "lost", 15),
        (Bug::NoReservationMark, "lost", 105),
        (Bug::ForgetsEvictedKeys, "stale", 730),
        (Bug::KeepsDuplicates, "stale", 0),
        (Bug::KeepsStaleDrive, "stale", 11),
        (Bug::NoQuorum, "stale", 2180),
    ] {
        PLANTED.set(Some(bug));
        let found = failures(first..10_000).find(|(_, why)| why.contains(symptom));
        println!("{bug:?}: {:?}", found.unwrap_or_else(|| panic!("{bug:?} went unnoticed")));
    }
}
