//! The owner's side of the protocol, for one client.

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustix_futex_sync::Mutex;
use tutti::{Code, Error, Result};

use super::changes::Tombstones;
use super::{Logs, Owner, listing};
use crate::backend::SegmentFile;
use crate::expiry::Expiry;
use crate::format::KeyHash;
use crate::format::entry::Part;
use crate::format::remote_record::URL_BYTES_MAX;
use crate::index::{Extent, Index, RecordId};
use crate::log::{Allocation, Lease, Log, Put};
use crate::protocol::message::{
    Assigned, Begin, ClientDrives, Counts, Failure, Hello, HoldId, Json, Located, Reply, Request,
    Reserved, SegmentRef, Welcome, unexpected,
};

/// All that the owner holds for a client ends with its session.
pub(crate) struct Session {
    owner: Arc<Owner>,
    pub(crate) welcome: Welcome,
    is_remote: bool,
    /// For each of the owner's drives, its index in the client's list, if the client can reach it.
    drives: Vec<Option<u8>>,
    /// Has a bit for each of the client's drives on which its own I/O hangs.
    stalled: AtomicU64,
    /// `None` once the session has ended.
    holds: Mutex<Option<HashMap<HoldId, Held>>>,
    last_hold: AtomicU64,
}

enum Held {
    Reads(#[expect(dead_code, reason = "it holds the segments")] Vec<Reads>),
    Put(u8, Put, Tombstones),
    Space(Lease),
}

/// What a reader holds of one log.
struct Reads {
    log: Arc<Log>,
    files: Vec<Arc<SegmentFile>>,
    pinned: Vec<KeyHash>,
}

impl Drop for Reads {
    fn drop(&mut self) {
        self.files.clear();
        let mut state = self.log.state();
        self.pinned.iter().for_each(|&hash| state.index.unpin(hash));
        if state.awaits_readers {
            self.log.progress.notify_all();
        }
    }
}

/// Is given the replies that come before a long request's last, and may stop it.
pub(crate) type OnProgress<'a> = &'a mut dyn FnMut(Reply) -> ControlFlow<()>;

impl Session {
    /// The session of the owner's own process.
    pub(crate) fn local(owner: &Arc<Owner>) -> Self {
        Self::new(owner, 0, false, (0..).take(owner.drives.len()).map(Some).collect(), 0)
    }

    pub(crate) fn attach(owner: &Arc<Owner>, hello: Hello) -> Result<Self> {
        let (mut drives, mut unknown): (Vec<_>, u64) =
            ((0..).take(owner.drives.len()).map(Some).collect(), 0);
        if let Some(client) = &hello.drives {
            drives = match_drives(owner, client)?;
            let listed = (0..64).zip(&client.fingerprints).filter(|(_, it)| it.is_some());
            unknown = listed.filter(|it| !drives.contains(&Some(it.0))).map(|it| 1 << it.0).sum();
            // The client may now see changes, and outlive this process.
            owner.common.is_shared.store(true, Relaxed);
            owner.settle(&owner.tombstones().unsettled())?;
        }
        if let Some(url) = hello.remote.filter(|url| url.len() <= URL_BYTES_MAX) {
            owner.cutoffs.lock().set_url(&url);
            owner.record_cutoffs()?;
        }
        let token = tutti_os::random()?;
        owner.processes.lock().extend(hello.process.0.map(|process| (token, process)));
        Ok(Self::new(owner, token, true, drives, unknown))
    }

    fn new(
        owner: &Arc<Owner>,
        token: u64,
        is_remote: bool,
        drives: Vec<Option<u8>>,
        unknown_drives: u64,
    ) -> Self {
        let (id, capacity_bytes) = (owner.common.id, owner.capacity_bytes());
        let lacks_drives = owner.logs().iter().any(|(drive, _)| drives[*drive].is_none());
        Self {
            owner: owner.clone(),
            welcome: Welcome { id, token, capacity_bytes, unknown_drives, lacks_drives },
            is_remote,
            drives,
            stalled: 0.into(),
            holds: Mutex::new(Some(HashMap::new())),
            last_hold: 0.into(),
        }
    }

    /// Releases all that it holds, and refuses to hold more.
    pub(crate) fn end(&self) {
        let holds = self.holds.lock().take();
        drop(holds);
        self.owner.processes.lock().remove(&self.welcome.token);
    }

    pub(super) fn has_ended(&self) -> bool {
        self.holds.lock().is_none()
    }

    pub(crate) fn answer(&self, request: Request, on_progress: OnProgress<'_>) -> Result<Reply> {
        let owner = &self.owner;
        if matches!(request, Request::Clear(_) | Request::Resize(_)) && !self.is_remote {
            owner.check_lists_all_drives()?;
        }
        Ok(match request {
            Request::Attach(_) | Request::Join(_) => return Err(unexpected()),
            Request::Ping(stalled) => Reply::Pong(self.ping(stalled)),
            Request::Contains(hashes) => Reply::Present(
                self.find(&hashes, |_, _, _| ())?.iter().map(Option::is_some).collect(),
            ),
            Request::Shapes(hashes) => Reply::Shapes(self.find(&hashes, |_, index, id| {
                let (segment, record) = index.at(id);
                segment.shape(record)
            })?),
            Request::Touch { hashes, pin } => self.touch(&hashes, pin)?,
            Request::Locate(hashes) => {
                Reply::Located(self.locate(&hashes, |index, _, hash| index.locate(hash))?)
            }
            Request::Peek(hashes) => self.peek(&hashes)?,
            Request::Recheck(hashes) => self.recheck(&hashes).map(|()| Reply::Done)?,
            Request::Begin(begin) => Reply::Begun(self.begin(begin)?),
            Request::Reserve { hold, limit_bytes } => {
                Reply::Reserved(self.reserve(hold, limit_bytes)?)
            }
            Request::Commit { hold, written } => {
                self.commit(hold, written).map(|()| Reply::Done)?
            }
            Request::Release(hold, counts) => {
                self.release(hold, counts);
                Reply::Done
            }
            Request::Delete { hashes, cuts } => Reply::Present(owner.delete(&hashes, cuts)?),
            Request::Cutoffs(namespace, hashes) => {
                Reply::Cutoffs(owner.cutoffs_of(&namespace, &hashes))
            }
            Request::Report(report) => {
                owner.note_report(report);
                Reply::Done
            }
            Request::Flush => owner.flush_or_expel().map(|()| Reply::Done)?,
            Request::Statistics => Reply::Statistics(Json(owner.statistics()?)),
            Request::Drives => Reply::Drives(Json(owner.drive_statuses())),
            Request::Status => Reply::Status(Json(owner.status()?)),
            Request::Health => Reply::Health(Json(owner.health()?)),
            Request::Clear(namespace) => owner.clear(namespace).map(|()| Reply::Done)?,
            Request::Forget(namespace) => {
                owner.delete_all(Some(owner.common.id.prefix(&namespace))).map(|()| Reply::Done)?
            }
            Request::Resize(bytes) => owner.resize(bytes).map(|()| Reply::Done)?,
            Request::List(request) => Reply::Listed(listing::answer(&self.logs()?, request)),
            Request::Verify => {
                let on_step =
                    |so_far: &_| on_progress(Reply::Verifying(Json(Clone::clone(so_far))));
                Reply::Verified(Json(owner.verify(on_step)?))
            }
            Request::Maintain(Json(task)) => {
                let on_step =
                    |so_far: &_| on_progress(Reply::Maintaining(Json(Clone::clone(so_far))));
                Reply::Maintained(Json(owner.maintain(&task, on_step)?))
            }
        })
    }

    /// It takes no lock, so that a busy owner never seems stopped.
    fn ping(&self, stalled: u64) -> u64 {
        self.stalled.store(stalled, Relaxed);
        let troubled = self.owner.troubled.load(Relaxed);
        let own = self.drives.iter().enumerate().filter(|(drive, _)| troubled >> drive & 1 == 1);
        own.filter_map(|(_, own)| Some(1 << (*own)?)).fold(0, |all, bit| all | bit)
    }

    /// The logs that both the owner and the client can use.
    fn logs(&self) -> Result<Logs> {
        let (mut logs, stalled) = (self.owner.usable_logs()?, self.stalled.load(Relaxed));
        logs.retain(|(drive, _)| self.drives[*drive].is_some_and(|own| stalled >> own & 1 == 0));
        Ok(logs)
    }

    fn own_index(&self, drive: usize) -> u8 {
        self.drives[drive].expect("`logs` has only drives that the client lists")
    }

    /// Describes segments of a log, whose state must not be locked.
    fn segment_of(&self, drive: u8, log: &Log) -> impl Fn(&Arc<SegmentFile>) -> SegmentRef + use<> {
        let (is_local, member, index) = (!self.is_remote, log.member.0, &log.state().index);
        let oldest = index.order.front().map_or(0, |&slot| index.segments[slot].file.number);
        move |file| {
            let own = is_local.then(|| file.clone());
            SegmentRef { drive, member, number: file.number, oldest, file: own }
        }
    }

    fn hold(&self, held: Held) -> Result<HoldId> {
        let id = self.last_hold.fetch_add(1, Relaxed);
        self.put_back(id, held).map(|()| id)
    }

    fn put_back(&self, id: HoldId, held: Held) -> Result<()> {
        self.holds.lock().as_mut().map(|holds| drop(holds.insert(id, held))).ok_or_else(expired)
    }

    fn take(&self, id: HoldId) -> Option<Held> {
        self.holds.lock().as_mut()?.remove(&id)
    }

    /// Maps each key that is present.
    fn find<T>(
        &self,
        hashes: &[KeyHash],
        mut map: impl FnMut(&Arc<Log>, &mut Index, RecordId) -> T,
    ) -> Result<Vec<Option<T>>> {
        let mut found: Vec<_> = hashes.iter().map(|_| None).collect();
        for (_, log) in self.logs()? {
            let index = &mut log.state().index;
            for (found, &hash) in found.iter_mut().zip(hashes).filter(|it| it.0.is_none()) {
                *found = index.find(hash).map(|id| map(&log, index, id));
            }
        }
        Ok(found)
    }

    fn touch(&self, hashes: &[KeyHash], pin: bool) -> Result<Reply> {
        let mut held = Vec::<Reads>::new();
        let found = self.find(hashes, |log, index, id| {
            index.note_hit(id);
            if pin {
                index.pin(id);
                if held.last().is_none_or(|last| !Arc::ptr_eq(&last.log, log)) {
                    held.push(Reads { log: log.clone(), files: Vec::new(), pinned: Vec::new() });
                }
                held.last_mut().into_iter().for_each(|last| last.pinned.push(index.at(id).1.hash));
            }
        })?;
        let hold = (!held.is_empty()).then(|| self.hold(Held::Reads(held))).transpose()?;
        Ok(Reply::Touched(found.iter().map(Option::is_some).collect(), hold))
    }

    fn peek(&self, hashes: &[KeyHash]) -> Result<Reply> {
        let mut expiries = vec![Expiry::NEVER; hashes.len()];
        let located = self.locate(hashes, |index, key, hash| {
            let (segment, record) = index.at(index.find(hash)?);
            expiries[key] = segment.attributes(record).expiry;
            Some((&segment.file, segment.extent(record)))
        })?;
        Ok(Reply::Peeked(located, expiries))
    }

    /// `find` is given each key's position in `hashes`, and its hash.
    fn locate(
        &self,
        hashes: &[KeyHash],
        mut find: impl FnMut(&mut Index, usize, KeyHash) -> Option<(&Arc<SegmentFile>, Extent)>,
    ) -> Result<Located> {
        let (mut values, mut segments, mut held) =
            (vec![None; hashes.len()], Vec::new(), Vec::new());
        for (drive, log) in self.logs()? {
            let (mut files, mut known, mut state) = (Vec::new(), HashMap::new(), log.state());
            for (key, value) in values.iter_mut().enumerate().filter(|it| it.1.is_none()) {
                let Some((file, extent)) = find(&mut state.index, key, hashes[key]) else {
                    continue;
                };
                let segment = *known.entry(file.number).or_insert_with(|| {
                    files.push(file.clone());
                    (segments.len() + files.len()) as u32 - 1
                });
                *value = Some((segment, extent));
            }
            drop(state);
            if !files.is_empty() {
                segments.extend(files.iter().map(self.segment_of(self.own_index(drive), &log)));
                held.push(Reads { log, files, pinned: Vec::new() });
            }
        }
        let hold = (!held.is_empty()).then(|| self.hold(Held::Reads(held))).transpose()?;
        Ok(Located { hold, segments, values })
    }

    fn recheck(&self, hashes: &[KeyHash]) -> Result<()> {
        let logs = self.find(hashes, |log, _, _| log.clone())?;
        for (log, &hash) in logs.iter().zip(hashes) {
            if log.as_ref().is_some_and(|log| log.drop_if_damaged(hash) == Ok(false)) {
                tracing::warn!(
                    "a value failed a get's check, and is intact; make sure that nothing else writes \
                     to a buffer until its get has ended"
                );
            }
        }
        Ok(())
    }

    fn begin(&self, begin: Begin) -> Result<Vec<Assigned>> {
        let puts = self.owner.begin(begin, || self.logs(), self.is_remote)?.into_iter();
        let assigned = puts.map(|one| {
            let drive = self.own_index(one.drive);
            Ok(Assigned {
                drive,
                hold: self.hold(Held::Put(drive, one.put, one.tombstones))?,
                positions: one.positions,
            })
        });
        assigned.collect()
    }

    fn reserve(&self, hold: HoldId, limit_bytes: u64) -> Result<Reserved> {
        let Some(Held::Put(drive, mut put, tombstones)) = self.take(hold) else {
            return Err(expired());
        };
        let unsettled = tombstones.unsettled();
        if !unsettled.is_empty() {
            put.make_room_for_tombstones();
            self.owner.settle(&unsettled)?;
        }
        let Allocation { offsets, reservation } = put.reserve(limit_bytes)?;
        if !put.is_empty() {
            self.put_back(hold, Held::Put(drive, put, tombstones))?;
        }
        let space = reservation.map(|reservation| {
            let segment = self.segment_of(drive, &reservation.log)(reservation.file());
            let extent = reservation.extent.clone();
            self.hold(Held::Space(Lease::new(reservation))).map(|hold| (hold, segment, extent))
        });
        Ok(Reserved { offsets, space: space.transpose()? })
    }

    fn commit(&self, hold: HoldId, written: Vec<Result<Vec<Part>, Failure>>) -> Result<()> {
        let Some(Held::Space(lease)) = self.take(hold) else { return Err(expired()) };
        let reservation = lease.redeem().ok_or_else(expired)?;
        let mut failure = None;
        let parts = written.into_iter().map(|parts| parts.map_err(|it| failure = Some(it)).ok());
        let parts = parts.collect();
        let failure = failure.map(Error::from).filter(|error| error.code() != Code::NotReady);
        failure.inspect(|error| reservation.log.suspect(error));
        reservation.commit(parts)
    }

    fn release(&self, hold: Option<HoldId>, more: Counts) {
        drop(hold.and_then(|hold| self.take(hold)));
        let mut guard = self.owner.common.counts.lock();
        let counts = &mut *guard;
        for (total, more) in [
            (&mut counts.hits, more.hits),
            (&mut counts.misses, more.misses),
            (&mut counts.failed_gets, more.failures),
            (&mut counts.read_bytes, more.read_bytes),
        ] {
            *total = total.saturating_add(more);
        }
        drop(guard);
        for (own, failure) in more.errors {
            let (logs, error) = (self.owner.logs().into_iter(), failure.into());
            logs.filter(|(drive, _)| self.drives[*drive] == Some(own))
                .for_each(|it| it.1.suspect(&error));
        }
    }
}

/// Finds the owner's drives in the client's list. Their paths may differ between containers.
fn match_drives(owner: &Owner, client: &ClientDrives) -> Result<Vec<Option<u8>>> {
    let backends = || owner.drives.iter().map(|drive| drive.listed.backend.as_ref().ok());
    if backends().flatten().any(|it| !it.is_shareable || it.info.contract != client.contract) {
        return Err(Code::Busy.error(format!(
            "the store is open in process {}, on a backend that this one cannot share; close it \
             there, or give this one another `name`",
            std::process::id()
        )));
    }
    if (owner.drives.len(), client.fingerprints.len()) == (1, 1) {
        // They met at this directory, whose fingerprint changes if it is deleted and made again.
        return Ok(vec![Some(0)]);
    }
    let find =
        |fingerprint| (0..64).zip(&client.fingerprints).find(|it| *it.1 == Some(fingerprint));
    Ok(backends().map(|backend| Some(find(backend?.fingerprint)?.0)).collect())
}

fn expired() -> Error {
    Code::Timeout.error("the put took so long that it lost its space; try again")
}

impl Drop for Session {
    fn drop(&mut self) {
        self.end();
    }
}
