//! The first steps of an open: locking the listed drives, and deciding which of them are current.

use tutti::{Code, Error, Result};

use super::is_own_fault;
use super::membership::{check_may_join, stand_ins};
use super::placement::{Measure, Placement};
use super::stages::{Claim, absent};
use super::witness::{self, Ownership, Witness};
use crate::backend::StoreBackend;
use crate::backend::label_file::LabelFile;
use crate::drives::{self, ListedDrive};
use crate::format::StoreId;
use crate::format::label::Label;
use crate::format::roster::{DriveRecord, MemberId, Roster};
use crate::options::Options;
use crate::stepping::{Bug, is_planted};
use crate::watched::{self, Job};

/// One result for each listed drive. An error says why that drive is left out.
type ByDrive<T> = Vec<Result<T>>;

/// Runs `step` on every drive that is still in. It fails if none then is, or if a drive's error is
/// about the whole store.
pub(super) fn advance_each<T: Send + 'static, U: Send + 'static, F>(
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

/// Locks the drives that have a label or may get one. It leaves no file on any other, and none at all
/// if the capacity is bad or there is no store to open. It also returns the [`stand_ins`].
pub(super) fn claim_all(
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
                None if !is_writer || is_for_maintenance => {
                    check_may_join(&roster, &backend).and(Err(absent(&backend)))
                }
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
            if given_bytes.is_none() && claims.iter().flatten().all(|it| it.label().is_none()) =>
        {
            Err(absent(first))
        }
        _ => Ok((claims, stand_ins)),
    }
}

/// The id of the store that most of the drives have. A drive of any other store is left out.
pub(super) fn choose_id(listed: &[ListedDrive], claims: &mut ByDrive<Claim>) -> Result<StoreId> {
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
pub(super) fn read_witness(listed: &[ListedDrive], id: StoreId) -> Option<Roster> {
    let is_listed = |record: &DriveRecord| {
        listed.iter().any(|drive| drive.path == record.path)
            || drives::backends(listed).any(|backend| backend.fingerprint == record.fingerprint)
    };
    Witness::of(id).read().filter(|roster| roster.drives.iter().any(is_listed))
}

/// Whether the listed drives can be believed, though the store may have run on the others without them.
/// They can if they are most of its drives, or if the witness has seen every owner since their last one.
/// They never can if another user has run the store since then.
fn is_vouched_for(
    listed: &[ListedDrive],
    claims: &ByDrive<Claim>,
    witness: Option<&Roster>,
) -> bool {
    let (present, absent) = count_members(listed, claims, witness);
    let labels = || claims.iter().flatten().filter_map(Claim::label);
    let known = labels().map(|label| &label.roster).chain(witness).map(|roster| roster.epoch).max();
    if labels().next().is_some_and(|label| Some(Witness::newest_epoch(label.id)) > known) {
        return false;
    }
    // A process that is still attached was in touch with their last owner.
    absent < present.max(1)
        || claims.iter().flatten().any(|claim| claim.is_in_use)
        || witness.is_some_and(|roster| labels().all(|label| label.roster.epoch <= roster.epoch))
}

/// How many of the store's members are among the claimed drives, and how many are not.
fn count_members(
    listed: &[ListedDrive],
    claims: &ByDrive<Claim>,
    witness: Option<&Roster>,
) -> (usize, usize) {
    let claimed = claims.iter().zip(listed).filter_map(|(claim, drive)| {
        Some((claim.as_ref().ok()?.label(), drive.backend.as_ref().ok()?.fingerprint))
    });
    let rosters = claimed.clone().filter_map(|(label, _)| Some(&label?.roster));
    let roster = Roster::merge(rosters.chain(witness));
    // After a crash, a drive may have no label yet, or an id that the others do not know.
    let is_present = |record: &&DriveRecord| {
        claimed.clone().any(|(label, fingerprint)| {
            record.member == label.map(|it| it.member) || record.fingerprint == fingerprint
        })
    };
    let members = || roster.drives.iter().filter(|record| record.member.is_some());
    let present = members().filter(is_present).count();
    (present, members().count() - present)
}

/// Refuses drives whose values may have been replaced on the store's other drives. It returns `true` if
/// `options` say to start afresh on them instead.
pub(super) fn check_quorum(
    listed: &[ListedDrive],
    claims: &ByDrive<Claim>,
    (witness, ownership): (Option<&Roster>, Option<&Ownership>),
    options: &Options,
) -> Result<bool> {
    let (present, absent) = count_members(listed, claims, witness);
    if absent == 0 || options.is_read_only && options.is_for_maintenance {
        return Ok(false);
    }
    if ownership.is_some_and(|it| it.has_rival) {
        return Err(Code::Busy.error(
            "another process has the store open on its other drives; give both the same list",
        ));
    }
    match is_vouched_for(listed, claims, witness) || is_planted(Bug::NoQuorum) {
        true => Ok(false),
        false if options.gives_up_drives => Ok(true),
        false => Err(Code::NotReady.error(format!(
            "only {present} of the store's {} drives are here, and {} does not show that they are \
             current; mount and list the others, or start afresh without them with \
             `tutti store rebuild --force`",
            present + absent,
            witness::DIRECTORY
        ))),
    }
}

/// Returns the roster for this open, and the new id of each drive that must be emptied to join it. A
/// reader leaves such a drive out.
pub(super) fn enrol(
    listed: &[ListedDrive],
    claims: &mut ByDrive<Claim>,
    (witness, stand_ins): (Option<&Roster>, Vec<DriveRecord>),
    (is_writer, starts_afresh): (bool, bool),
) -> (Roster, Vec<Option<MemberId>>) {
    let labels: Vec<_> = claims.iter().map(|claim| claim.as_ref().ok()?.label().cloned()).collect();
    let mut roster =
        Roster::merge(labels.iter().flatten().map(|label| &label.roster).chain(witness));
    roster.drives.extend(stand_ins);
    if starts_afresh {
        roster.drives.iter_mut().for_each(|record| record.member = None);
    }
    let current = |index: usize| {
        let own = labels[index].as_ref().filter(|_| !starts_afresh)?;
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
                    "{} may have missed changes while it was away, so it is emptied",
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
