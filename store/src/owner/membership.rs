//! Which drives make up a store.
//!
//! A drive that is absent misses changes, so it must not bring its values back. Before the first change
//! that it misses counts, it is *expelled*: the other drives' labels get a roster without it. A drive
//! that some roster excludes is emptied, and then joins as a new member.
//!
//! Until such a change, an absence costs nothing. So a drive that hangs briefly keeps its values, and so
//! does one that is left out of an open which only reads.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use tutti::{Code, Error, Result};
use tutti_os::thread::spawn;

use super::stages::{Claim, Rebuilt, Started};
use super::witness::{Ownership, Witness};
use super::{Logs, Owner, is_own_fault};
use crate::backend::StoreBackend;
use crate::backend::directory::{self, path_hash};
use crate::backend::label_file::LabelFile;
use crate::drives::ListedDrive;
use crate::format::Stamp;
use crate::format::label::Settings;
use crate::format::roster::{DriveRecord, MemberId, RECORDS_MAX, Roster};
use crate::log::{Log, closed};
use crate::stepping;
use crate::watched::Job;

/// How often a drive that is not in use is tried again.
const READMISSION_PERIOD: Duration = Duration::from_secs(5);
/// How often the witness is written again, as machines remove files that are old from its directory.
const WITNESS_PERIOD: Duration = Duration::from_secs(24 * 3600);

pub(super) struct Membership {
    pub(super) roster: Roster,
    /// What the labels record.
    pub(super) settings: Settings,
    pub(super) is_closing: bool,
    pub(super) ownership: Option<Ownership>,
    pub(super) witnessed_at: Instant,
}

impl Roster {
    /// Joins what several labels say. A drive is a member if some roster has it and none excludes it.
    pub(crate) fn merge<'a>(rosters: impl Iterator<Item = &'a Self>) -> Self {
        let mut rosters: Vec<_> = rosters.collect();
        rosters.sort_by_key(|roster| std::cmp::Reverse(roster.epoch));
        let mut merged = rosters.first().map_or_else(Self::default, |&newest| newest.clone());
        for record in &mut merged.drives {
            record.member.take_if(|&mut member| rosters.iter().any(|it| it.excludes(member)));
        }
        merged
    }

    /// Starts a new epoch, and returns it as an id for a drive that joins.
    pub(super) fn advance(&mut self) -> MemberId {
        let Stamp(now) = Stamp::now();
        self.epoch = self.epoch.saturating_add(1).max(now).max(MemberId::FIRST.0 + 1);
        MemberId(self.epoch)
    }

    /// Records where a member is, in place of what is known of it or of expelled drives there.
    pub(super) fn record(&mut self, member: MemberId, path: u64, fingerprint: u64) {
        self.drives.retain(|other| match other.member {
            Some(other) => other != member,
            None => other.path != path && other.fingerprint != fingerprint,
        });
        self.drives.push(DriveRecord { member: Some(member), path, fingerprint });
        while self.drives.len() > RECORDS_MAX {
            self.drives.remove(self.drives.iter().position(|it| it.member.is_none()).unwrap_or(0));
        }
    }
}

/// Fails if a directory that has no label may be the bare mount point of a drive. `fingerprint` is
/// `None` if the directory does not exist.
pub(crate) fn may_join(roster: &Roster, path: &Path, fingerprint: Option<u64>) -> Result<()> {
    let hash = path_hash(path);
    if roster.drives.iter().any(|drive| Some(drive.fingerprint) == fingerprint) {
        return Ok(());
    }
    if roster.drives.iter().any(|drive| drive.path == hash) {
        let state = if fingerprint.is_some() {
            "is not the directory that it was"
        } else {
            "does not exist"
        };
        return Err(Code::NotReady.error(format!(
            "{} {state}; mount its drive, or to use a new directory there, make it and run \
             `tutti store rebuild` with `--replace`",
            path.display()
        )));
    }
    directory::check_mounted(path)
}

/// Returns a record for each of the directories with no label, if they may be bare mount points that
/// [`may_join`] would not notice: the store lacks a drive, and knows its drives by other paths.
pub(super) fn stand_ins(
    roster: &Roster,
    listed: &[ListedDrive],
    members: &[Option<MemberId>],
) -> Vec<DriveRecord> {
    let drives = || listed.iter().zip(members);
    let is_listed = |record: &DriveRecord| {
        let is_its = |backend: &StoreBackend| backend.fingerprint == record.fingerprint;
        record.member.is_some() && members.contains(&record.member)
            || listed
                .iter()
                .any(|it| it.path == record.path || it.backend.as_ref().is_ok_and(is_its))
    };
    let is_at_its_path = |record: &DriveRecord| {
        drives().any(|(drive, member)| member.is_some() && drive.path == record.path)
    };
    if roster.drives.iter().all(is_listed) || roster.drives.iter().any(is_at_its_path) {
        return Vec::new();
    }
    let unlabelled = drives().filter(|(_, member)| member.is_none());
    unlabelled.map(|(it, _)| DriveRecord { member: None, path: it.path, fingerprint: 0 }).collect()
}

pub(super) fn check_may_join(roster: &Roster, backend: &StoreBackend) -> Result<()> {
    backend
        .directories
        .first()
        .map_or(Ok(()), |path| may_join(roster, path, Some(backend.fingerprint)))
}

impl Owner {
    /// Runs `work` on each of `logs`, and expels those that are in trouble or on which it fails. It fails
    /// only if that would leave no drive, or the fault is this process's own.
    pub(super) fn run_or_expel(
        self: &Arc<Self>,
        logs: &Logs,
        work: impl Fn(&Log) -> Result<()> + Clone + Send + 'static,
    ) -> Result<()> {
        let results = self.on_each(logs, work);
        self.expel_failed(logs, results)?;
        // Another thread may have expelled a drive before `logs` was listed, and not recorded it yet.
        self.record_divergence()
    }

    /// Expels the drives that are absent, if they have missed anything.
    pub(super) fn record_divergence(self: &Arc<Self>) -> Result<()> {
        if self.has_diverged.load(SeqCst) { self.record_absences() } else { Ok(()) }
    }

    fn expel_failed(&self, logs: &Logs, results: Vec<Result<()>>) -> Result<()> {
        let failures =
            logs.iter().zip(results).filter_map(|(log, result)| Some((log, result.err()?)));
        let failures: Vec<_> = failures.collect();
        let Some((_, first)) = failures.first() else { return Ok(()) };
        if let Some((_, error)) = failures.iter().find(|(_, error)| is_own_fault(error)) {
            return Err(error.clone());
        }
        let _one_step = self.placement.lock();
        let has_failed = |drive: usize| failures.iter().any(|((failed, _), _)| *failed == drive);
        if self.logs().iter().all(|(drive, log)| has_failed(*drive) || log.trouble().is_some()) {
            return Err(first.clone());
        }
        failures.into_iter().for_each(|((drive, log), error)| self.expel(*drive, log, error));
        Ok(())
    }

    fn expel(&self, drive: usize, log: &Arc<Log>, cause: Error) {
        let (drive, log) = (&self.drives[drive], log.clone());
        let mut slot = drive.log.lock();
        if !slot.as_ref().is_ok_and(|current| Arc::ptr_eq(current, &log)) {
            return;
        }
        tracing::warn!(
            "dropped the values on {}, and going on without it: {cause}",
            drive.listed.name
        );
        self.note_absence();
        *slot = Err(cause);
        drop(slot);
        log.stop();
        let state = log.state();
        self.common.gate.lock().note_loss(state.index.hashes());
        drop(state);
        // The log keeps the drive's lock until its last call has returned, and so keeps it from joining.
        in_background(move || drop(log.close(false)));
    }

    fn note_absence(&self) {
        self.has_diverged.store(true, SeqCst);
        self.absences.fetch_add(1, SeqCst);
    }

    /// Expels the drives that are absent, unless the labels say so already.
    pub(super) fn record_absences(self: &Arc<Self>) -> Result<()> {
        if !self.has_unrecorded_absence() {
            return Ok(());
        }
        let mut membership = self.membership.lock();
        while self.has_unrecorded_absence() {
            let (absences, logs) = (self.absences.load(SeqCst), self.logs());
            for record in &mut membership.roster.drives {
                record.member.take_if(|member| logs.iter().all(|(_, log)| log.member != *member));
            }
            self.store_roster(&mut membership, &logs)?;
            self.recorded_absences.store(absences, SeqCst);
        }
        Ok(())
    }

    /// Writes the roster to `logs`, in a new epoch. A drive on which that fails becomes absent.
    pub(super) fn store_roster(&self, membership: &mut Membership, logs: &Logs) -> Result<()> {
        membership.roster.advance();
        self.update_witness(membership);
        let (roster, settings) = (membership.roster.clone(), membership.settings.clone());
        let store =
            move |log: &Log| log.as_writer(|it| it.store_roster(roster.clone(), settings.clone()));
        self.expel_failed(logs, self.on_each(logs, store))
    }

    fn update_witness(&self, membership: &mut Membership) {
        Witness::of(self.common.id).update(&membership.roster);
        membership.witnessed_at = Instant::now();
    }

    /// Does what is due. It is called several times a second.
    pub(crate) fn tick(self: &Arc<Self>) {
        let troubled =
            (0..self.drives.len()).filter(|&drive| self.trouble(drive).is_some() && self.is_set());
        self.troubled.store(troubled.map(|drive| 1 << drive).sum(), SeqCst);
        if self.cutoffs.lock().is_quiet() && self.membership.try_lock().is_some() {
            let owner = self.clone();
            in_background(move || drop(owner.record_cutoffs()));
        }
        if !self.is_set() || self.common.is_read_only {
            return;
        }
        if let Some(mut membership) = self.membership.try_lock()
            && membership.witnessed_at.elapsed() >= WITNESS_PERIOD
        {
            self.update_witness(&mut membership);
        }
        self.placement.lock().follow_free_space(&self.logs());
        let mut behind = self.logs();
        behind.retain(|(_, log)| log.trouble().is_some() && log.state().has_unsettled_tombstones());
        if !behind.is_empty() {
            let _ = self.run_or_expel(&behind, |_| Ok(()));
        }
        for (index, drive) in self.drives.iter().enumerate() {
            let is_due = |tried: &Option<Instant>| {
                stepping::is_stepped() || tried.is_none_or(|at| at.elapsed() >= READMISSION_PERIOD)
            };
            if drive.listed.backend.is_ok()
                && self.takes_new_drives
                && drive.log.lock().is_err()
                && !self.has_unrecorded_absence()
                && let Some(mut tried) = drive.readmission.try_lock().filter(|tried| is_due(tried))
            {
                *tried = Some(Instant::now());
                drop(tried);
                let owner = self.clone();
                in_background(move || drop(owner.readmit(index)));
            }
        }
    }

    /// Empties a drive that has been expelled or has never been used, and lets it join.
    pub(super) fn readmit(self: &Arc<Self>, index: usize) -> Result<()> {
        let drive = &self.drives[index];
        let _alone = drive.readmission.lock();
        if drive.log.lock().is_ok() {
            return Ok(());
        }
        let admitted = self.try_to_readmit(index, &drive.listed);
        if let (Err(error), Err(cause)) = (&admitted, &mut *drive.log.lock())
            && error.code() != Code::Busy
        {
            *cause = error.clone();
        }
        admitted
    }

    fn try_to_readmit(self: &Arc<Self>, index: usize, listed: &ListedDrive) -> Result<()> {
        let (backend, id) = (listed.backend.clone()?, self.common.id);
        backend.check_in_place()?;
        if LabelFile::open(&backend)?.is_none() {
            let roster = self.membership.lock().roster.clone();
            check_may_join(&roster, &backend)?;
        }
        let mut claim = Claim::take(&backend, true)?;
        claim.check_id(&backend, id)?;
        // The calls above may have hung for long. An epoch from after the close would outrank the next
        // owner's.
        let mut membership =
            Some(self.membership.lock()).filter(|it| !it.is_closing).ok_or_else(closed)?;
        let member = membership.roster.advance();
        self.update_witness(&mut membership);
        let (mut roster, settings) = (membership.roster.clone(), membership.settings.clone());
        drop(membership);
        roster.record(member, listed.path, backend.fingerprint);
        claim.empty(&backend, id, member, &roster)?;
        let rebuilt = Rebuilt::from(claim, &backend, true)?;
        let share_bytes = self.placement.lock().shares[index];
        let started = rebuilt.start(
            &backend,
            &self.common,
            (share_bytes, share_bytes),
            (roster, settings),
        )?;
        self.install(index, started)
    }

    /// Puts a new log to use, once every other drive has it in its roster.
    fn install(self: &Arc<Self>, index: usize, started: Started) -> Result<()> {
        let (drive, log, mut membership) =
            (&self.drives[index], started.log(), self.membership.lock());
        if membership.is_closing {
            return Err(closed());
        }
        // If this goes wrong, the roster has a member that is absent.
        self.note_absence();
        membership.roster.record(log.member, drive.listed.path, log.backend.fingerprint);
        self.store_roster(&mut membership, &self.logs())?;
        let (own, roster, settings) =
            (log.clone(), membership.roster.clone(), membership.settings.clone());
        Job::on(&log.backend, move || own.as_writer(|it| it.store_roster(roster, settings)))
            .run()?;
        let placement = self.placement.lock();
        self.troubled.fetch_and(!(1 << index), SeqCst);
        *drive.log.lock() = Ok(started.keep());
        drop((placement, membership));
        tracing::warn!("{} is in use again, and starts empty", drive.listed.name);
        let _ = self.record_absences();
        Ok(())
    }
}

fn in_background(work: impl FnOnce() + Send + 'static) {
    if stepping::is_stepped() {
        work();
    } else if let Err(error) = spawn("tutti-store-drv", work) {
        tracing::warn!("cannot attend to a drive: {error}");
    }
}
