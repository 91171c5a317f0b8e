//! Becoming a store's owner: settling its capacity, and starting a log on each current drive.

use std::sync::Arc;
use std::time::Instant;

use rustix_futex_sync::Mutex;
use tutti::{ByteSize, Code, Error, Result};

use super::cutoffs::Cutoffs;
use super::enrolment::{advance_each, check_quorum, choose_id, claim_all, enrol, read_witness};
use super::membership::Membership;
use super::placement::{self, Measure, Placement};
use super::stages::{Claim, Rebuilt, Started};
use super::witness::{Ownership, Witness};
use super::{Drive, Owner};
use crate::backend::StoreBackend;
use crate::drives::ListedDrive;
use crate::format::label::Settings;
use crate::log::{Common, Log};
use crate::options::Options;
use crate::stepping::{Bug, is_planted};

impl Owner {
    /// Opens a store, or creates it. [`Code::Busy`] names the process that has it open.
    /// `unlocks` is called once it has the locks, and returns whether to let go of them.
    pub(crate) fn open(
        listed: &[ListedDrive],
        options: &Options,
        unlocks: impl FnOnce() -> bool,
    ) -> Result<Arc<Self>> {
        let is_writer = !options.is_read_only;
        let given_bytes = options.capacity_bytes.filter(|_| is_writer);
        let (mut claims, stand_ins) = claim_all(listed, given_bytes, options)?;
        if unlocks() {
            claims.iter_mut().flatten().for_each(Claim::unlock);
        }
        let id = choose_id(listed, &mut claims)?;
        let labels = || claims.iter().flatten().filter_map(Claim::label);
        let newest = labels().max_by_key(|label| label.roster.epoch);
        let Settings { capacity_bytes: recorded_bytes, remote } =
            newest.map(|label| label.settings.clone()).unwrap_or_default();
        let is_in_use = claims.iter().flatten().any(|claim| claim.is_in_use);
        let known_bytes = match options.keeps_capacity || is_in_use {
            true => recorded_bytes.or(given_bytes),
            false => given_bytes.or(recorded_bytes),
        };
        let mut ownership = Ownership::announce(id);
        let witness = read_witness(listed, id);
        let starts_afresh =
            check_quorum(listed, &claims, (witness.as_ref(), ownership.as_ref()), options)?;
        ownership.take_if(|_| !is_writer);
        let (roster, joiners) =
            enrol(listed, &mut claims, (witness.as_ref(), stand_ins), (is_writer, starts_afresh));
        let mut cutoffs = Cutoffs::new(remote);
        // Drives that are all stale have missed cutoffs too.
        if claims.iter().zip(&joiners).all(|(claim, joiner)| claim.is_err() || joiner.is_some()) {
            cutoffs.cut_namespace(None);
        }
        if is_writer {
            Witness::of(id).update(&roster);
            options.remote.iter().for_each(|url| cutoffs.set_url(url));
        }
        let settings = Settings { capacity_bytes: known_bytes, remote: cutoffs.record() };

        let rebuilt = advance_each(listed, claims, |index| {
            let (joiner, roster) = (joiners[index], roster.clone());
            move |backend: &StoreBackend, mut claim: Claim| {
                joiner.map_or(Ok(()), |member| claim.empty(backend, id, member, &roster))?;
                Rebuilt::from(claim, backend, is_writer)
            }
        })?;
        let measures: Vec<_> = rebuilt.iter().map(|it| Some(it.as_ref().ok()?.measure)).collect();
        let used: Vec<_> = measures.iter().map(|it| it.map_or(0, |it| it.used_bytes)).collect();
        let used_bytes = used.iter().copied().fold(0, u64::saturating_add);
        let least = placement::capacity_bytes_min(&measures);
        let capacity_bytes = match known_bytes {
            Some(bytes) if is_writer && (given_bytes == known_bytes || bytes >= least) => bytes,
            known => known.unwrap_or(0).max(used_bytes).max(least),
        };
        let placement = Placement::new(capacity_bytes, &measures)?;
        let (limits, (counts, gate)) = (placement.limits(&used), Default::default());
        let is_shared = is_in_use.into();
        let common = Arc::new(Common { id, is_read_only: !is_writer, is_shared, counts, gate });

        let logs = advance_each(listed, rebuilt, |index| {
            let (common, sizes) = (common.clone(), (placement.shares[index], limits[index]));
            let recorded = (roster.clone(), settings.clone());
            move |backend: &StoreBackend, rebuilt: Rebuilt| {
                // Only a failure of this drive is possible now, so no error may undo the open.
                let as_own = |error: Error| match backend.is_in_set {
                    true => Code::DeviceError.error(error.message()),
                    false => error,
                };
                rebuilt.start(backend, &common, sizes, recorded).map_err(as_own)
            }
        })?;
        let logs: Vec<_> = logs.into_iter().map(|log| log.map(Started::keep)).collect();
        for (drive, log) in listed.iter().zip(&logs) {
            if let Err(error) = log {
                tracing::warn!("going on without {}: {error}", drive.name);
            }
        }
        // A thread that is stuck on a drive may have its lock. The next owner can do without that only
        // if the drive has been expelled.
        let has_hung =
            logs.iter().any(|log| log.as_ref().is_err_and(|it| it.code() == Code::Timeout));
        let has_absent = logs.iter().any(Result::is_err)
            || roster.drives.iter().filter(|record| record.member.is_some()).count() > logs.len();
        let drive = |(listed, log): (&ListedDrive, _)| Drive {
            listed: listed.clone(),
            log: Mutex::new(log),
            readmission: Default::default(),
        };
        let owner = Arc::new(Self {
            common,
            drives: listed.iter().zip(logs).map(drive).collect(),
            placement: Mutex::new(placement),
            membership: Mutex::new(Membership {
                roster,
                settings,
                is_closing: false,
                ownership,
                witnessed_at: Instant::now(),
            }),
            cutoffs: Mutex::new(cutoffs),
            absences: u64::from(has_absent).into(),
            recorded_absences: 0.into(),
            has_diverged: false.into(),
            troubled: 0.into(),
            gives_up_drives: options.gives_up_drives,
            takes_new_drives: !options.is_for_maintenance,
            processes: Mutex::default(),
        });
        owner.drop_duplicates();
        if is_writer {
            owner.warn_of_capacity(known_bytes.is_some());
            if known_bytes.is_some() && !options.is_for_maintenance {
                owner.warn_of_room(&measures);
            }
        }
        if is_writer && has_hung {
            let _ = owner.prepare_change();
        }
        Ok(owner)
    }

    /// A crash can keep a key's new value on one drive, and lose its old value's tombstone on another.
    /// The key has then changed since the last flush, so it may be absent.
    fn drop_duplicates(&self) {
        let logs = self.logs();
        for (later, (_, log)) in
            logs.iter().enumerate().filter(|_| !is_planted(Bug::KeepsDuplicates))
        {
            let mut shared = Vec::new();
            for (_, earlier) in &logs[..later] {
                let (earlier, own) = (earlier.state(), log.state());
                shared.extend(own.index.hashes().filter(|&hash| earlier.index.would_replace(hash)));
            }
            for (_, log) in logs.iter().filter(|_| !shared.is_empty()) {
                let mut state = log.state();
                shared.iter().for_each(|&hash| _ = log.delete(&mut state, hash));
            }
        }
    }

    fn warn_of_capacity(&self, is_known: bool) {
        let (placement, logs) = (self.placement.lock(), self.logs());
        let (store, capacity) =
            (&self.drives[logs[0].0].listed.name, ByteSize(placement.capacity_bytes));
        if let keys @ 1.. = self.common.counts.lock().evictions {
            tracing::warn!("{store}: evicted {keys} values to fit a smaller capacity");
        }
        if !is_known {
            tracing::warn!(
                "{store}: the store has no capacity on record, so it stays at {capacity}; open it once \
                 with a capacity"
            );
        }
    }

    pub(super) fn warn_of_room(&self, measures: &[Option<Measure>]) {
        let (placement, logs) = (self.placement.lock(), self.logs());
        let lacks_room = |(drive, log): &(usize, Arc<Log>)| {
            let free_bytes = measures[*drive]?.filesystems?.free_bytes;
            let missing_bytes = placement.shares[*drive].saturating_sub(log.state().used_bytes);
            (free_bytes < missing_bytes).then(|| (log.backend.drive_name(), ByteSize(free_bytes)))
        };
        if let Some((drive, free)) = logs.iter().find_map(lacks_room) {
            let capacity = ByteSize(placement.capacity_bytes);
            tracing::warn!(
                "the capacity is {capacity}, and {drive} has only {free} free, so the store will fill \
                 it; lower the capacity, or make room"
            );
        }
    }
}
