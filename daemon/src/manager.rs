//! Grants, renews and ends leases. One lock keeps the lease table and the state file in step.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rustix_futex_sync::Mutex;
use tutti_daemon_protocol::wire::AcquireNvmeSlicesRequest;
use tutti_sdk::Result;

use crate::config::Config;
use crate::drives::Drives;
use crate::id::{IdKey, LeaseId};
use crate::lease_table::{Budget, Expiry, Lease, LeaseTable};
use crate::process::Peer;
use crate::select::{Refusal, Selection, select};
use crate::state_file::{Record, Saved, StateFile};

/// How many revocations' causes are kept, to answer their clients' next heartbeats.
const CAUSES_MAX: usize = 1024;
const NEVER_ISSUED: &str = "this daemon never issued that allocation id; check the id and endpoint";
const NOT_YOURS: &str = "the lease belongs to another user; act as that user, or as root";

pub(crate) struct LeaseManager {
    pub(crate) config: Config,
    pub(crate) drives: Drives,
    key: IdKey,
    state: Mutex<State>,
}

struct State {
    table: LeaseTable,
    state_file: StateFile,
    /// The latest revocations, oldest first.
    causes: VecDeque<(LeaseId, String)>,
}

pub(crate) enum Renewal {
    Renewed,
    Revoked(String),
    Denied(&'static str),
}

impl LeaseManager {
    /// Takes over the `saved` leases, except those on drives that `config` has moved or forbidden.
    pub(crate) fn new(config: Config, drives: Drives, state_file: StateFile, saved: Saved) -> Self {
        let table = LeaseTable::new(config.drives.iter().map(|(&id, d)| (id, d.queue_capacity)));
        let key = state_file.key();
        let mut state = State { table, state_file, causes: VecDeque::new() };
        for lease in saved.leases.into_values() {
            let is_unchanged = |id: &i32| {
                config.drives.get(id).is_some_and(|drive| {
                    saved.drives.get(id) == Some(&drive.backing)
                        && drive.allowed.contains(&lease.accel_id)
                })
            };
            match lease.devices.iter().find(|id| !is_unchanged(id)) {
                // No heartbeat could arrive while the daemon was down, so the timeout starts again.
                None => state.table.insert(lease, Instant::now()),
                Some(id) => {
                    state.note_revocation(&lease, format!("a new config took device {id} away"))
                }
            }
        }
        Self { config, drives, key, state: Mutex::new(state) }
    }

    /// Writes the whole state file.
    pub(crate) fn save(&self) -> Result<()> {
        let State { table, state_file, .. } = &mut *self.state.lock();
        let paths = self.config.drives.iter().map(|(&id, drive)| (id, drive.backing.clone()));
        state_file.set_drives(paths.collect(), self.drives.owned_mounts());
        state_file.rewrite(table.leases())
    }

    pub(crate) fn budget(&self, device: i32) -> Budget {
        self.state.lock().table.budget(device)
    }

    pub(crate) fn acquire(
        &self,
        request: &AcquireNvmeSlicesRequest,
        peer: Peer,
    ) -> Result<(LeaseId, Selection), Refusal> {
        let (accel_id, owner) = (request.accel_id, peer.owner(request.client_pid));
        let id = self.key.issue().map_err(|error| error.message().to_owned())?;
        let State { table, state_file, .. } = &mut *self.state.lock();
        let fault = |device| self.drives.view(device, accel_id).err();
        let selection = select(&self.config, table, request, fault)?;
        let present = selection.drives.iter().filter(|(_, missing)| missing.is_none());
        let devices = present.map(|&(device, _)| device).collect();
        let lease = Lease { id, owner, accel_id, queues: selection.queues, devices };
        table.insert(lease.clone(), Instant::now());
        if let Err(error) = state_file.record(Record::Grant(&lease), table.leases()) {
            table.remove(id);
            tracing::error!("{error}");
            return Err(error.message().into());
        }
        let Lease { queues, devices, .. } = lease;
        tracing::debug!("granted {id} to PID {}: {queues} queues on {devices:?}", owner.pid);
        Ok((id, selection))
    }

    /// Returns whether the lease had already ended. With `claimed_pid`, that process must own it.
    pub(crate) fn release(
        &self,
        id: &str,
        peer: Peer,
        claimed_pid: Option<u32>,
    ) -> Result<bool, Refusal> {
        let id = self.key.verify(id).ok_or(NEVER_ISSUED)?;
        let mut state = self.state.lock();
        let Some(&Lease { owner, .. }) = state.table.get(id) else { return Ok(true) };
        if !owner.allows(peer) {
            return Err(NOT_YOURS.into());
        }
        if let Some(pid) = claimed_pid.map(|pid| peer.pid(pid)).filter(|&pid| pid != owner.pid) {
            return Err(format!("the lease belongs to PID {}, not {pid}; use Release", owner.pid));
        }
        state.end(id);
        tracing::debug!("released {id}");
        Ok(false)
    }

    pub(crate) fn renew(&self, id: &str, peer: Peer) -> Renewal {
        let Some(id) = self.key.verify(id) else {
            return Renewal::Revoked("it has no record of that allocation id".into());
        };
        let State { table, causes, .. } = &mut *self.state.lock();
        match table.get(id) {
            Some(lease) if !lease.owner.allows(peer) => Renewal::Denied(NOT_YOURS),
            Some(_) => {
                table.renew(id, Instant::now());
                Renewal::Renewed
            }
            None => Renewal::Revoked(match causes.iter().find(|(ended, _)| *ended == id) {
                Some((_, cause)) => cause.clone(),
                None => "it was released, or it expired".into(),
            }),
        }
    }

    /// Ends the leases of clients that have timed out or exited. `stall` is how late this call is, which
    /// does not count towards a timeout.
    pub(crate) fn reap(&self, stall: Duration) {
        let (now, seconds) = (Instant::now(), self.config.timeout_sec);
        let mut state = self.state.lock();
        state.table.discount_stall(stall, now);
        let timeout = Duration::from_secs(seconds.into());
        for (id, expiry) in state.table.expired(now, timeout, |owner| owner.is_gone()) {
            let Some(lease) = state.end(id) else { continue };
            let cause = match expiry {
                Expiry::TimedOut => format!("no heartbeat came for over {seconds} seconds"),
                Expiry::ProcessGone => format!(
                    "its process, PID {}, is gone (from a container, use a Unix socket)",
                    lease.owner.pid
                ),
            };
            state.note_revocation(&lease, cause);
        }
    }

    pub(crate) fn take_down(&self, give_up: &mut dyn FnMut() -> bool) {
        let is_leased = |device, accel_id| {
            let state = self.state.lock();
            state.table.leases().any(|l| l.accel_id == accel_id && l.devices.contains(&device))
        };
        self.drives.take_down(&self.config, &is_leased, give_up);
        self.save().unwrap_or_else(|error| tracing::error!("{error}"));
    }
}

impl State {
    fn end(&mut self, id: LeaseId) -> Option<Lease> {
        let lease = self.table.remove(id)?;
        // If the end is not recorded, a restart revives the lease, which then expires again.
        if let Err(error) = self.state_file.record(Record::End(id), self.table.leases()) {
            tracing::error!("{error}");
        }
        Some(lease)
    }

    fn note_revocation(&mut self, lease: &Lease, cause: String) {
        tracing::warn!("revoked the lease {} of PID {}: {cause}", lease.id, lease.owner.pid);
        if self.causes.len() == CAUSES_MAX {
            self.causes.pop_front();
        }
        self.causes.push_back((lease.id, cause));
    }
}
