//! What lets the simulation run a store on one thread, a step at a time, and plant bugs in it.
//! Outside this crate's tests, every function here is a constant.

/// A rule that the simulation can break, to show that it would notice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Bug {
    NoChecksum,
    NoSync,
    NoTombstoneForReplace,
    NoWaitForTombstones,
    NoJournalBeforeCommit,
    NoReservationMark,
    ForgetsEvictedKeys,
    KeepsDuplicates,
    KeepsStaleDrive,
    NoQuorum,
}

#[cfg(test)]
pub(crate) use crate::sim::hooks::{is_killed, is_planted, is_stepped};

#[cfg(not(test))]
pub(crate) fn is_planted(_: Bug) -> bool {
    false
}

/// Whether to start no thread, and leave background work to the caller.
#[cfg(not(test))]
pub(crate) fn is_stepped() -> bool {
    false
}

/// Whether the simulated process is dead, and so must change nothing outside its drives either.
#[cfg(not(test))]
pub(crate) fn is_killed() -> bool {
    false
}
