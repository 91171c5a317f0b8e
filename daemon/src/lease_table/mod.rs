//! The live leases, and the queues that they reserve on each drive. It does no I/O: the caller
//! supplies the time, and says which processes are gone.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::id::LeaseId;
use crate::process::Owner;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Lease {
    pub(crate) id: LeaseId,
    pub(crate) owner: Owner,
    pub(crate) accel_id: i32,
    /// How many queues it holds on each of `devices`, which are distinct.
    pub(crate) queues: u32,
    pub(crate) devices: Vec<i32>,
}

/// Why the reaper ends a lease.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Expiry {
    TimedOut,
    ProcessGone,
}

pub(crate) struct LeaseTable {
    budgets: BTreeMap<i32, Budget>,
    /// Each lease, with the time of its last renewal.
    leases: BTreeMap<LeaseId, (Lease, Instant)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Budget {
    pub(crate) capacity: u32,
    /// Above `capacity` only if a restart lowered the capacity while leases were live.
    pub(crate) reserved: u32,
}

impl Budget {
    pub(crate) fn free(self) -> u32 {
        self.capacity.saturating_sub(self.reserved)
    }
}

impl LeaseTable {
    pub(crate) fn new(capacities: impl IntoIterator<Item = (i32, u32)>) -> Self {
        let budget = |(device, capacity)| (device, Budget { capacity, reserved: 0 });
        Self { budgets: capacities.into_iter().map(budget).collect(), leases: BTreeMap::new() }
    }

    pub(crate) fn budget(&self, device: i32) -> Budget {
        self.budgets.get(&device).copied().unwrap_or_default()
    }

    pub(crate) fn get(&self, id: LeaseId) -> Option<&Lease> {
        self.leases.get(&id).map(|(lease, _)| lease)
    }

    pub(crate) fn leases(&self) -> impl Iterator<Item = &Lease> {
        self.leases.values().map(|(lease, _)| lease)
    }

    /// Reserves a lease's queues. The caller has checked that they fit, or is restoring the lease.
    pub(crate) fn insert(&mut self, lease: Lease, now: Instant) {
        self.remove(lease.id);
        for &device in &lease.devices {
            self.budgets.entry(device).or_default().reserved += lease.queues;
        }
        self.leases.insert(lease.id, (lease, now));
    }

    pub(crate) fn remove(&mut self, id: LeaseId) -> Option<Lease> {
        let (lease, _) = self.leases.remove(&id)?;
        for &device in &lease.devices {
            self.budgets.entry(device).or_default().reserved -= lease.queues;
        }
        Some(lease)
    }

    pub(crate) fn renew(&mut self, id: LeaseId, now: Instant) {
        if let Some((_, renewed_at)) = self.leases.get_mut(&id) {
            *renewed_at = now;
        }
    }

    /// Extends every lease by `stall`, a time in which the daemon could not receive heartbeats.
    pub(crate) fn discount_stall(&mut self, stall: Duration, now: Instant) {
        self.leases
            .values_mut()
            .for_each(|(_, renewed_at)| *renewed_at = now.min(*renewed_at + stall));
    }

    pub(crate) fn expired(
        &self,
        now: Instant,
        timeout: Duration,
        is_gone: impl Fn(&Owner) -> bool,
    ) -> Vec<(LeaseId, Expiry)> {
        let expiry = |(lease, renewed_at): &(Lease, Instant)| match now.duration_since(*renewed_at)
        {
            _ if is_gone(&lease.owner) => Some((lease.id, Expiry::ProcessGone)),
            idle if idle > timeout => Some((lease.id, Expiry::TimedOut)),
            _ => None,
        };
        self.leases.values().filter_map(expiry).collect()
    }
}

#[cfg(test)]
pub(crate) mod tests;
