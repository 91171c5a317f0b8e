//! Runs the real protocol on simulated drives. `history.rs` makes a random run from a seed,
//! `storage.rs` injects the faults, and `model.rs` says which bytes a read may return.

#[cfg(test)]
mod history;
#[cfg(test)]
mod model;
#[cfg_attr(not(test), expect(dead_code, reason = "fuzzing needs no crashes or faults"))]
pub(crate) mod storage;
#[cfg(test)]
mod tests;
