//! The real protocol on simulated drives.
//!
//! `TUTTI_SIM_HISTORIES` sets how many histories run, and `TUTTI_SIM_SEED` the first one's seed.

mod disk;
mod history;
mod model;

use std::cell::Cell;
use std::panic::catch_unwind;

use history::History;

/// A safeguard that a test takes away, to show that the simulation would miss it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sabotage {
    NoBarrier,
    NoChecksum,
}

thread_local!(static SABOTAGE: Cell<Option<Sabotage>> = const { Cell::new(None) });

impl Sabotage {
    pub(crate) fn is_on(self) -> bool {
        SABOTAGE.get() == Some(self)
    }
}

fn variable(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().expect("a number"))
}

/// The first seed that fails, and why.
fn first_failure(mut seeds: std::ops::Range<u64>) -> Option<(u64, String)> {
    seeds.find_map(|seed| {
        let panic = catch_unwind(|| History::run(seed)).err()?;
        Some((seed, panic.downcast_ref::<String>().cloned().unwrap_or_default()))
    })
}

#[test]
fn no_wrong_byte_and_no_loss_within_k_faults() {
    let first = variable("TUTTI_SIM_SEED", 0);
    if let Some((seed, why)) = first_failure(first..first + variable("TUTTI_SIM_HISTORIES", 1000)) {
        panic!("{why}; replay it with TUTTI_SIM_SEED={seed} TUTTI_SIM_HISTORIES=1");
    }
}

#[test]
fn it_notices_a_missing_barrier() {
    SABOTAGE.set(Some(Sabotage::NoBarrier));
    let (_, why) = first_failure(0..1000).expect("a history that fails");
    assert!(why.contains("loss") || why.contains("wrong"), "{why}");
}

#[test]
fn it_notices_a_missing_checksum() {
    SABOTAGE.set(Some(Sabotage::NoChecksum));
    let is_wrong = |seed| first_failure(seed..seed + 1).is_some_and(|(_, why)| why.contains("wrong byte"));
    assert!((0..1000).any(is_wrong));
}
