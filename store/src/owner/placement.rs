//! Dividing the capacity among the drives, and choosing a drive for each value.
//!
//! Each drive has a *share* of the capacity, and gets values in turn in proportion to it. So a long
//! prefix is read from all drives at once, and all evict values of about the same age.

use std::sync::Arc;

use tutti::{ByteSize, Code, Result};

use super::Logs;
use crate::backend::StoreBackend;
use crate::backend::space::Filesystems;
use crate::log::{Log, weight};
use crate::sizing::{self, CAPACITY_BYTES_MAX, Sizing};

pub(super) struct Placement {
    pub(super) capacity_bytes: u64,
    /// By drive.
    pub(super) shares: Vec<u64>,
    /// What the shares were worked out from.
    measures: Vec<Option<Measure>>,
    /// How many bytes each drive is owed. The one that is owed most gets the next value.
    credits: Vec<f64>,
}

/// What one drive's share is worked out from.
#[derive(Clone, Copy)]
pub(super) struct Measure {
    pub(super) used_bytes: u64,
    pub(super) filesystems: Option<Filesystems>,
    device: Option<u64>,
    least_bytes: u64,
}

impl Measure {
    pub(super) fn of(backend: &StoreBackend, used_bytes: u64) -> Self {
        let _watch = backend.monitor.watch(0);
        let first = backend.directories.first().and_then(|path| rustix::fs::stat(path).ok());
        Self {
            used_bytes,
            filesystems: Filesystems::of(&backend.directories),
            device: first.map(|found| found.st_dev),
            least_bytes: Sizing::capacity_bytes_min(&backend.space),
        }
    }
}

/// The smallest capacity that gives each drive enough. `measures` has `None` for a drive that is absent.
pub(super) fn capacity_bytes_min(measures: &[Option<Measure>]) -> u64 {
    let least = measures.iter().flatten().map(|measure| measure.least_bytes).max();
    least.unwrap_or(0).saturating_mul(measures.len() as u64)
}

impl Placement {
    pub(super) fn new(capacity_bytes: u64, measures: &[Option<Measure>]) -> Result<Self> {
        let least = capacity_bytes_min(measures);
        if !(least..=CAPACITY_BYTES_MAX).contains(&capacity_bytes) {
            return Err(Code::InvalidArgument.error(format!(
                "a store on this backend cannot have a capacity of {capacity_bytes} bytes; give it \
                 from {} to 2^60 bytes",
                ByteSize(least.min(CAPACITY_BYTES_MAX).next_multiple_of(1 << 20))
            )));
        }
        let floor = least / measures.len() as u64;
        // Directories on one filesystem split its free space. A twentieth of each drive stays free.
        let room = |measure: &Option<Measure>| {
            let Measure { used_bytes, filesystems, device, .. } = (*measure)?;
            let sharers = measures.iter().flatten().filter(|it| it.device == device).count() as u64;
            Some(
                (used_bytes.saturating_add(filesystems?.free_bytes / sharers) / 20 * 19)
                    .saturating_sub(floor),
            )
        };
        let rooms: Vec<_> = measures.iter().map(|it| room(it).unwrap_or(u64::MAX)).collect();
        let shares = divide(capacity_bytes - least, &rooms).into_iter().map(|more| floor + more);
        Ok(Self {
            capacity_bytes,
            shares: shares.collect(),
            measures: measures.into(),
            credits: vec![0.0; measures.len()],
        })
    }

    /// Divides the capacity again if the drives' free space has changed enough to matter.
    pub(super) fn follow_free_space(&mut self, logs: &Logs) {
        let mut measures = self.measures.clone();
        for (drive, log) in logs {
            if let (Some(measure), Some((used_bytes, disk))) =
                (&mut measures[*drive], log.state().disk)
            {
                (measure.used_bytes, measure.filesystems) = (used_bytes, Some(disk));
            }
        }
        let Ok(new) = Self::new(self.capacity_bytes, &measures) else { return };
        if self.shares.iter().zip(&new.shares).any(|(&old, &new)| old.abs_diff(new) > old / 8) {
            *self = new;
            self.apply(logs);
        }
    }

    /// Gives each log its share, and the limit that follows from it.
    pub(super) fn apply(&self, logs: &Logs) {
        let mut used = vec![0; self.shares.len()];
        logs.iter().for_each(|(drive, log)| used[*drive] = log.state().used_bytes);
        let limits = self.limits(&used);
        for (drive, log) in logs {
            let filesystems = self.measures[*drive].and_then(|measure| measure.filesystems);
            let sizing = Sizing::new(self.shares[*drive], log.backend.space.clone(), filesystems);
            let mut state = log.state();
            (state.sizing, state.limit_bytes) = (sizing.into(), limits[*drive]);
        }
    }

    /// The most that each drive may take, given what each has.
    ///
    /// After a drive joins, the others have more than their shares. They keep it for as long as the
    /// capacity allows, and the drives that have less wait for them to give it up.
    pub(super) fn limits(&self, used: &[u64]) -> Vec<u64> {
        let pairs = || used.iter().copied().zip(self.shares.iter().copied());
        let sum = |bytes: fn((u64, u64)) -> u64| pairs().map(bytes).fold(0, u64::saturating_add);
        let excess = sum(|(used, share)| used.saturating_sub(share));
        let slack = sum(|(used, share)| share.saturating_sub(used));
        let lent = u128::from(excess.min(slack));
        let limit = |(used, share): (u64, u64)| match used > share {
            true => share + (u128::from(used - share) * lent / u128::from(excess)) as u64,
            false => share - (u128::from(share - used) * lent).div_ceil(slack.max(1).into()) as u64,
        };
        pairs().map(limit).collect()
    }

    /// Sets each log's limit. One that is over its share gives up a segment for each one that it adds.
    pub(super) fn rebalance(&self, logs: &Logs) {
        let mut used = vec![0; self.shares.len()];
        logs.iter().for_each(|(drive, log)| used[*drive] = log.state().used_bytes);
        let limits = self.limits(&used);
        for (drive, log) in logs {
            let (mut state, limit, share) = (log.state(), limits[*drive], self.shares[*drive]);
            let step = state.sizing.default_segment_bytes.min(limit.saturating_sub(share));
            state.limit_bytes = limit - step;
        }
    }

    /// Chooses among `candidates`, and returns the index of the one that is to get a value.
    pub(super) fn choose(
        &mut self,
        candidates: &mut [Candidate],
        bytes: u64,
        entry_bytes: usize,
    ) -> Option<usize> {
        let room = sizing::room(bytes, entry_bytes);
        let best = candidates.iter().map(|candidate| candidate.fitness(room)).max().flatten()?;
        let eligible =
            || candidates.iter().enumerate().filter(|(_, it)| it.fitness(room) == Some(best));
        let total: f64 = eligible().map(|(_, candidate)| candidate.weight()).sum();
        let credits = &mut self.credits;
        for (_, candidate) in eligible() {
            credits[candidate.drive] += weight(bytes) as f64 * candidate.weight() / total;
        }
        let (chosen, _) =
            eligible().max_by(|a, b| credits[a.1.drive].total_cmp(&credits[b.1.drive]))?;
        credits[candidates[chosen].drive] -= weight(bytes) as f64;
        candidates[chosen].taken_bytes += bytes;
        Some(chosen)
    }
}

/// A drive that may get values of one put.
pub(super) struct Candidate {
    pub(super) drive: usize,
    pub(super) sizing: Arc<Sizing>,
    limit_bytes: u64,
    allowed_bytes: u64,
    taken_bytes: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fitness {
    /// Its filesystem is full, or other drives still have most of its share.
    Cramped,
    Evicts,
    HasRoom,
}

impl Candidate {
    pub(super) fn new(drive: usize, log: &Log) -> Self {
        let state = log.state();
        Self {
            drive,
            sizing: state.sizing.clone(),
            limit_bytes: state.limit_bytes,
            allowed_bytes: state.allowed_bytes(),
            taken_bytes: state.used_bytes.saturating_add(state.queued_bytes),
        }
    }

    fn weight(&self) -> f64 {
        self.allowed_bytes.clamp(1, self.sizing.capacity_bytes) as f64
    }

    /// Returns `None` if it cannot hold a value that needs `room`.
    fn fitness(&self, room: u64) -> Option<Fitness> {
        let segment_bytes = self.sizing.default_segment_bytes;
        if room > self.sizing.segment_bytes_max.min(self.limit_bytes) {
            None
        } else if self.allowed_bytes < room.max(self.sizing.working_bytes()) {
            Some(Fitness::Cramped)
        } else if self.taken_bytes.saturating_add(room + 3 * segment_bytes) <= self.allowed_bytes {
            // A full log has under three segments free: its spare, and less than a new head.
            Some(Fitness::HasRoom)
        } else {
            Some(Fitness::Evicts)
        }
    }
}

/// Divides `bytes` equally, except that no part exceeds its room. What is left when every room is full
/// is divided in proportion to them.
fn divide(bytes: u64, rooms: &[u64]) -> Vec<u64> {
    let mut order: Vec<_> = (0..rooms.len()).collect();
    order.sort_by_key(|&index| rooms[index]);
    let (mut parts, mut left) = (vec![0; rooms.len()], bytes);
    for (done, &index) in order.iter().enumerate() {
        parts[index] = rooms[index].min(left / (rooms.len() - done) as u64);
        left -= parts[index];
    }
    let total = u128::from(bytes - left) + rooms.len() as u128;
    let scale = |part: u64| part + (u128::from(left) * (u128::from(part) + 1) / total) as u64;
    parts.into_iter().map(scale).collect()
}

#[test]
fn small_drives_get_what_they_hold_and_the_rest_is_equal() {
    assert_eq!(divide(1000, &[u64::MAX]), [1000]);
    assert_eq!(divide(1000, &[0]), [1000]);
    assert_eq!(divide(1000, &[900, 100, 5000]), [450, 100, 450]);
    assert_eq!(divide(1000, &[99, 399]), [199, 800]);
}

#[test]
fn limits_keep_what_fits_the_capacity_and_never_exceed_it() {
    let placement = Placement {
        capacity_bytes: 400,
        shares: vec![100; 4],
        measures: Vec::new(),
        credits: Vec::new(),
    };
    assert_eq!(placement.limits(&[50, 100, 0, 0]), [100; 4]);
    assert_eq!(placement.limits(&[130, 130, 130, 0]), [130, 130, 130, 10]);
    assert_eq!(placement.limits(&[300, 300, 0, 0]), [200, 200, 0, 0]);
    assert_eq!(placement.limits(&[300; 4]), [100; 4]);
}
