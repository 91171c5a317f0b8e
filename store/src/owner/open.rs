//! Becoming a store's owner: taking each drive's lock, deciding which drives are current, and
//! rebuilding their logs.

use std::sync::Arc;

use rustix_futex_sync::Mutex;
use tutti::{ByteSize, Code, Error, Result};

use super::membership::{Membership, check_may_join, stand_ins};
use super::placement::{self, Measure, Placement};
use super::witness::Witness;
use super::{Drive, Owner, is_own_fault};
use crate::backend::StoreBackend;
use crate::backend::label_file::LabelFile;
use crate::backend::lock::{Presence, StoreLock};
use crate::drives::{self, ListedDrive};
use crate::format::StoreId;
use crate::format::label::{LABEL_BYTES, Label};
use crate::format::roster::{DriveRecord, MemberId, Roster};
use crate::log::{Common, Log};
use crate::options::Options;
use crate::recover::{self, Recovered};
use crate::sizing::Sizing;
use crate::stepping::{Bug, is_planted};
use crate::watched::{self, Job};

/// A drive whose lock this process has.
pub(super) struct Claim {
    lock: StoreLock,
    label: Option<LabelFile>,
    /// Whether some process has the store open, and is waiting for it to have an owner.
    is_in_use: bool,
}

/// A drive whose journals have been read.
pub(super) struct Rebuilt {
    lock: StoreLock,
    label: LabelFile,
    recovered: Recovered,
    measure: Measure,
}

/// A running log, which is closed unless it is kept. Nobody waits for the start of a drive that hangs.
pub(super) struct Started(Option<Arc<Log>>);

impl Started {
    pub(super) fn log(&self) -> Arc<Log> {
        self.0.clone().expect("only `keep` takes the log")
    }

    pub(super) fn keep(mut self) -> Arc<Log> {
        self.0.take().expect("only `keep` takes the log")
    }
}

impl Drop for Started {
    fn drop(&mut self) {
        let _ = self.0.take().map(|log| log.close(false));
    }
}

impl Claim {
    pub(super) fn take(backend: &StoreBackend, is_writer: bool) -> Result<Self> {
        let in_context = |error: Error| error.context(&backend.uri_prefix);
        let lock = StoreLock::take(backend, is_writer).map_err(in_context)?;
        Ok(Self { label: LabelFile::open(backend)?, is_in_use: Presence::is_any(backend), lock })
    }

    fn label(&self) -> Option<&Label> {
        self.label.as_ref().map(|file| &file.label)
    }

    pub(super) fn check_id(&self, backend: &StoreBackend, id: StoreId) -> Result<()> {
        if self.label().is_none_or(|label| label.id == id) {
            return Ok(());
        }
        Err(Code::InvalidArgument.error(format!(
            "{} has another store of the same name; leave it out, or delete its files `{}.*`",
            backend.drive_name(),
            backend.name
        )))
    }

    /// Makes the drive a new member with no values. One write of its label does both.
    pub(super) fn empty(
        &mut self,
        backend: &StoreBackend,
        id: StoreId,
        member: MemberId,
        roster: &Roster,
    ) -> Result<()> {
        if self.label.is_some() {
            self.lock.take_by_id(backend, id, true)?;
        }
        let mut file =
            self.label.take().map_or_else(|| LabelFile::create(backend, Label::new(id)), Ok)?;
        let last = backend.segments()?.into_keys().next_back();
        let next_segment =
            last.map_or(0, |last| last.saturating_add(1)).max(file.label.next_segment);
        let (roster, listings) = (roster.clone(), Vec::new());
        file.stage(Label { member, roster, next_segment, listings, ..file.label.clone() });
        self.label.insert(file).ensure_stored(backend)
    }
}

impl Rebuilt {
    pub(super) fn from(claim: Claim, backend: &StoreBackend, is_writer: bool) -> Result<Self> {
        let (mut lock, label) = (claim.lock, claim.label.ok_or_else(|| absent(backend))?);
        let locked = lock.take_by_id(backend, label.label.id, is_writer);
        locked.map_err(|error| error.context(&backend.uri_prefix))?;
        let recovered = recover::index(backend, &label.label)?;
        let segments = || recovered.index.segments.iter().map(|(_, segment)| &segment.file);
        if is_writer {
            recovered
                .stale_segments
                .iter()
                .try_for_each(|&number| backend.remove_segment(number))?;
            backend.tighten_modes(&Vec::from_iter(segments().map(|file| file.number)));
        }
        let sizes = segments().map(|file| file.bytes).chain([LABEL_BYTES]);
        let used_bytes =
            sizes.map(|bytes| backend.space.footprint(bytes)).fold(0, u64::saturating_add);
        Ok(Self { lock, label, recovered, measure: Measure::of(backend, used_bytes) })
    }

    pub(super) fn start(
        self,
        backend: &StoreBackend,
        common: &Arc<Common>,
        (share_bytes, limit_bytes): (u64, u64),
        (roster, capacity_bytes): (Roster, Option<u64>),
    ) -> Result<Started> {
        let Self { lock, mut label, recovered, measure } = self;
        let Recovered { index, next_segment, salt, .. } = recovered;
        let sizing = Sizing::new(share_bytes, backend.space.clone(), measure.filesystems);
        let (member, contents) = (label.label.member, (index, measure.used_bytes));
        let log =
            Log::new(backend.clone(), common.clone(), member, lock, contents, sizing, limit_bytes);
        if common.is_read_only {
            return Ok(Started(Some(log)));
        }
        label.stage(Label { salt, roster, capacity_bytes, ..label.label.clone() });
        log.start(label, next_segment).map(|()| Started(Some(log)))
    }
}

/// One result for each listed drive. An error says why that drive is left out.
type ByDrive<T> = Vec<Result<T>>;

/// Runs `step` on every drive that is still in. It fails if none then is, or if a drive's error is
/// about the whole store.
fn advance_each<T: Send + 'static, U: Send + 'static, F>(
    listed: &[ListedDrive],
    inputs: ByDrive<T>,
    mut step: impl FnMut(usize) -> F,
) -> Result<ByDrive<U>>
where
    F: FnOnce(&StoreBackend, T) -> Result<U> + Send + 'static,
{
    let (mut jobs, mut left_out) = (Vec::new(), Vec::new());
    for (index, (drive, input)) in listed.iter().zip(inputs).enumerate() {
        let job = drive.backend.as_ref().map_err(Error::clone).and_then(|backend| {
            let (own, input, step) = (backend.clone(), input?, step(index));
            Ok(Job::on(backend, move || step(&own, input)))
        });
        left_out.push(job.map(|job| jobs.push(job)).err());
    }
    let mut results = watched::run_all(jobs, || {}).into_iter();
    let result =
        |error: Option<Error>| error.map_or_else(|| results.next().expect("it had a job"), Err);
    check_some_are_in(left_out.into_iter().map(result).collect())
}

fn check_some_are_in<T>(results: ByDrive<T>) -> Result<ByDrive<T>> {
    let mut errors = results.iter().filter_map(|result| result.as_ref().err());
    let first = errors.clone().next().filter(|_| results.iter().all(Result::is_err));
    let fatal =
        errors.find(|it| matches!(it.code(), Code::Busy | Code::Unsupported) || is_own_fault(it));
    match fatal.or(first) {
        Some(error) => Err(error.clone()),
        None => Ok(results),
    }
}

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
            claims.iter_mut().flatten().for_each(|claim| claim.lock = StoreLock::default());
        }
        let id = choose_id(listed, &mut claims)?;
        let labels = || claims.iter().flatten().filter_map(Claim::label);
        let newest = labels().max_by_key(|label| label.roster.epoch);
        let recorded_bytes = newest.and_then(|label| label.capacity_bytes);
        let is_in_use = claims.iter().flatten().any(|claim| claim.is_in_use);
        let known_bytes = match options.keeps_capacity || is_in_use {
            true => recorded_bytes.or(given_bytes),
            false => given_bytes.or(recorded_bytes),
        };
        let witness = read_witness(listed, id);
        let (roster, joiners) =
            enrol(listed, &mut claims, (witness.as_ref(), stand_ins), is_writer);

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
            let recorded = (roster.clone(), known_bytes);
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
        let has_joiners = joiners.iter().any(Option::is_some);
        if has_joiners && witness.is_some() && logs.iter().all(Result::is_ok) {
            Witness::of(id).update(&roster);
        }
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
                capacity_bytes: known_bytes,
                is_closing: false,
            }),
            absences: u64::from(has_absent).into(),
            recorded_absences: 0.into(),
            has_diverged: false.into(),
            troubled: 0.into(),
            takes_new_drives: !options.is_for_maintenance,
            processes: Mutex::default(),
        });
        owner.drop_duplicates();
        if is_writer {
            owner.warn_of_capacity(known_bytes.is_some(), &measures);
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

    fn warn_of_capacity(&self, is_known: bool, measures: &[Option<Measure>]) {
        let (placement, logs) = (self.placement.lock(), self.logs());
        let (store, capacity) =
            (&self.drives[logs[0].0].listed.name, ByteSize(placement.capacity_bytes));
        if let keys @ 1.. = self.common.counts.lock().evictions {
            tracing::warn!("{store}: evicted {keys} values to fit a smaller capacity");
        }
        let lacks_room = |(drive, log): &(usize, Arc<Log>)| {
            let free_bytes = measures[*drive]?.filesystems?.free_bytes;
            let missing_bytes = placement.shares[*drive].saturating_sub(log.state().used_bytes);
            (free_bytes < missing_bytes).then(|| (log.backend.drive_name(), ByteSize(free_bytes)))
        };
        if !is_known {
            tracing::warn!(
                "{store}: the store has no capacity on record, so it stays at {capacity}; open it once \
                 with a capacity"
            );
        } else if let Some((drive, free)) = logs.iter().find_map(lacks_room) {
            tracing::warn!(
                "the capacity is {capacity}, and {drive} has only {free} free, so the store will fill \
                 it; lower the capacity, or make room"
            );
        }
    }
}

/// Locks the drives that have a label or may get one. It leaves no file on any other, and none at all
/// if the capacity is bad or there is no store to open. It also returns the [`stand_ins`].
fn claim_all(
    listed: &[ListedDrive],
    given_bytes: Option<u64>,
    options: &Options,
) -> Result<(ByDrive<Claim>, Vec<DriveRecord>)> {
    let (is_writer, is_for_maintenance) = (!options.is_read_only, options.is_for_maintenance);
    let everything = listed.iter().map(|_| Ok(())).collect();
    let seen = advance_each(listed, everything, |_| {
        |backend: &StoreBackend, ()| {
            // Another process may have a backend's objects to itself, so only a set reads them yet.
            let label = match backend.is_in_set {
                true => backend
                    .check_in_place()
                    .and_then(|()| LabelFile::open(backend))?
                    .map(|file| (file.label.member, file.label.roster)),
                false => backend.has_label().then(|| (MemberId::FIRST, Roster::default())),
            };
            Ok((label, Measure::of(backend, 0)))
        }
    })?;
    let rosters = || seen.iter().flatten().filter_map(|(label, _)| Some(&label.as_ref()?.1));
    match given_bytes {
        Some(bytes) => {
            let measures = seen.iter().map(|it| Some(it.as_ref().ok()?.1));
            Placement::new(bytes, &Vec::from_iter(measures))?;
        }
        None if rosters().next().is_none() => {
            return Err(drives::backends(listed)
                .map(absent)
                .next()
                .expect("a drive has been read"));
        }
        None => {}
    }
    let mut roster = Roster::merge(rosters());
    let members: Vec<_> = seen.iter().map(|it| Some(it.as_ref().ok()?.0.as_ref()?.0)).collect();
    let stand_ins = stand_ins(&roster, listed, &members);
    roster.drives.extend(&stand_ins);
    // Every process takes the locks in the same order, so that of two that race, one gets them all.
    let mut order: Vec<_> = listed.iter().zip(seen).enumerate().collect();
    order.sort_by_key(|(_, (drive, _))| drive.backend.as_ref().ok().map(|it| it.fingerprint));
    let mut claims = Vec::new();
    for (index, (drive, seen)) in order {
        let claim = seen.and_then(|(own, _)| {
            let (backend, roster) = (drive.backend.clone()?, roster.clone());
            let claim = move |backend: StoreBackend| match own {
                None if !is_writer || is_for_maintenance => Err(absent(&backend)),
                None => {
                    check_may_join(&roster, &backend).and_then(|()| Claim::take(&backend, true))
                }
                // A process that is stuck on a drive keeps its lock, even after it has expelled it.
                Some((member, _)) => Claim::take(&backend, is_writer).map_err(|error| {
                    let is_stuck = error.code() == Code::Busy && roster.excludes(member);
                    if is_stuck { Code::DeviceError.error(error.message()) } else { error }
                }),
            };
            Job::on(&backend.clone(), move || claim(backend)).run()
        });
        match claim {
            Err(busy) if busy.code() == Code::Busy => return Err(busy),
            claim => claims.push((index, claim)),
        }
    }
    claims.sort_by_key(|(index, _)| *index);
    let claims = check_some_are_in(claims.into_iter().map(|(_, claim)| claim).collect())?;
    match drives::backends(listed).next() {
        Some(first)
            if given_bytes.is_none() && claims.iter().flatten().all(|it| it.label.is_none()) =>
        {
            Err(absent(first))
        }
        _ => Ok((claims, stand_ins)),
    }
}

/// The id of the store that most of the drives have. A drive of any other store is left out.
fn choose_id(listed: &[ListedDrive], claims: &mut ByDrive<Claim>) -> Result<StoreId> {
    let ids = claims
        .iter()
        .zip(listed)
        .filter_map(|(claim, it)| Some((claim.as_ref().ok()?.label()?.id, it)));
    let ids: Vec<_> = ids.collect();
    let votes = |id: StoreId| ids.iter().filter(|(other, _)| *other == id).count();
    let Some(&(id, drive)) = ids.iter().max_by_key(|(id, _)| votes(*id)) else {
        return StoreId::random();
    };
    if let Some((_, rival)) =
        ids.iter().find(|(other, _)| *other != id && votes(*other) == votes(id))
    {
        return Err(Code::InvalidArgument.error(format!(
            "{} and {} have different stores of the same name; leave one out, or delete its files",
            rival.name, drive.name
        )));
    }
    for (slot, drive) in claims.iter_mut().zip(listed) {
        if let (Ok(claim), Ok(backend)) = (&slot, &drive.backend)
            && let Err(error) = claim.check_id(backend, id)
        {
            *slot = Err(error);
        }
    }
    Ok(id)
}

/// A copy of a store has the same id, so a witness counts only if it knows one of the drives.
fn read_witness(listed: &[ListedDrive], id: StoreId) -> Option<Roster> {
    let is_listed = |record: &DriveRecord| {
        listed.iter().any(|drive| drive.path == record.path)
            || drives::backends(listed).any(|backend| backend.fingerprint == record.fingerprint)
    };
    Witness::of(id).read().filter(|roster| roster.drives.iter().any(is_listed))
}

/// Returns the roster for this open, and the new id of each drive that must be emptied to join it. A
/// reader leaves such a drive out.
fn enrol(
    listed: &[ListedDrive],
    claims: &mut ByDrive<Claim>,
    (witness, stand_ins): (Option<&Roster>, Vec<DriveRecord>),
    is_writer: bool,
) -> (Roster, Vec<Option<MemberId>>) {
    let labels: Vec<_> = claims.iter().map(|claim| claim.as_ref().ok()?.label().cloned()).collect();
    let mut roster =
        Roster::merge(labels.iter().flatten().map(|label| &label.roster).chain(witness));
    roster.drives.extend(stand_ins);
    let current = |index: usize| {
        let own = labels[index].as_ref()?;
        // Of two copies of one drive, only the newer can be current.
        let is_newer_copy = |at: usize, other: &Label| {
            other.member == own.member && (other.generation, at) > (own.generation, index)
        };
        let is_outdated = |(at, other): (usize, &Option<Label>)| {
            other.as_ref().is_some_and(|it| it.roster.excludes(own.member) || is_newer_copy(at, it))
        };
        let is_stale = labels.iter().enumerate().any(is_outdated)
            || witness.is_some_and(|roster| roster.excludes(own.member));
        (!is_stale || is_planted(Bug::KeepsStaleDrive)).then_some(own.member)
    };
    let members: Vec<_> = (0..listed.len()).map(current).collect();
    let mut joiners = vec![None; listed.len()];
    for (index, drive) in listed.iter().enumerate() {
        let (Ok(_), Ok(backend)) = (&claims[index], &drive.backend) else { continue };
        if members[index].is_none() && !is_writer {
            let cause = format!(
                "{} has missed changes; open the store for writing to empty it",
                drive.name
            );
            claims[index] = Err(Code::NotReady.error(cause));
            continue;
        }
        if members[index].is_none() {
            let old = labels[index].as_ref().map(|label| label.member);
            if old.is_some() {
                tracing::warn!(
                    "{} has missed changes while it was away, so it is emptied",
                    drive.name
                );
            }
            let was_here = |it: &DriveRecord| {
                old.is_some() && it.member == old || it.fingerprint == backend.fingerprint
            };
            roster
                .drives
                .retain(|it| !was_here(it) || it.member.is_some() && members.contains(&it.member));
            joiners[index] = Some(roster.advance());
        }
        let member = members[index].or(joiners[index]).expect("it is one or the other");
        roster.record(member, drive.path, backend.fingerprint);
    }
    roster.advance();
    (roster, joiners)
}

fn absent(backend: &StoreBackend) -> Error {
    let place = backend.directories.first().map(|path| format!(" in {}", path.display()));
    Code::NotFound.error(format!(
        "there is no store {}{}; check its location and `name`, or create it by giving a capacity \
         and no `read_only`",
        backend.uri_prefix,
        place.unwrap_or_default()
    ))
}
