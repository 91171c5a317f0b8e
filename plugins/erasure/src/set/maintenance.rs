//! Health, scrub and rebuild for the whole set. `object/repair.rs` does the work on each object.
//!
//! A run visits objects in order of id. Each call of `maintain` does one *step* of it.

use std::time::{Duration, Instant};

use tutti_sdk::{Code, DriveHealth, Health, Progress, Result};

use super::{Set, labels};
use crate::array::Counter;
use crate::format::CATALOG;
use crate::members::{LabelScan, Members};
use crate::object::Object;
use crate::object::headers::HeaderScan;
use crate::storage::{LockMode, Storage};

/// A step ends after this time or this many objects, and then commits its progress.
const STEP_TIME: Duration = Duration::from_secs(1);
const STEP_OBJECTS: usize = 1024;
/// How many leaves' rows are verified at once.
const LEAVES_AT_ONCE: usize = 4;

/// The position of a run. Between steps the caller keeps it as text, in `Progress::cursor`.
#[derive(Clone, Copy, Default)]
struct Cursor {
    object: u64,
    row: u64,
    /// The current object has already been reported as failed.
    failed: bool,
    /// The first object in which the run has found a loss, or 0.
    lost: u64,
}

impl Cursor {
    fn parse(text: &str) -> Option<Self> {
        let [object, row, failed, lost] = text.split(' ').collect::<Vec<_>>()[..] else {
            return None;
        };
        Some(Self {
            object: object.parse().ok()?,
            row: row.parse().ok()?,
            failed: failed == "true",
            lost: lost.parse().ok()?,
        })
    }

    fn at(self, object: u64) -> Self {
        Self { object, lost: self.lost, ..Self::default() }
    }
}

struct Step<'a, S: Storage> {
    members: Members<S>,
    is_scrub: bool,
    cursor: Cursor,
    progress: &'a mut Progress,
    deadline: Instant,
    leaves_left: usize,
}

impl<S: Storage> Set<S> {
    pub(crate) fn health(&self) -> Result<Health> {
        let labels = LabelScan::read(&self.array)?;
        let members = labels.members(self.catalog.set_id())?;
        let (mut health, mut degraded_counts) = (Health::default(), vec![0; members.drives.len()]);
        let catalog = self.scan(&members, CATALOG)?;
        let lost = self.catalog.with(LockMode::Shared, |catalog| Ok(catalog.scrub_state().lost))?;
        self.scan_objects("", |name, id, scan| {
            health.objects += 1;
            let problem = "the last scrub found a loss in it, and perhaps in others; scrub again";
            let scan = scan.and_then(|scan| {
                (id != lost).then_some(scan).ok_or_else(|| Code::DataLoss.error(problem))
            });
            match scan.map(|scan| self.degraded_drives(&members, id, scan)) {
                Ok(degraded) => {
                    health.degraded_objects += u64::from(!degraded.is_empty());
                    degraded.into_iter().for_each(|drive| degraded_counts[drive] += 1);
                }
                Err(error) => health.failed_objects.add(format!("{name}: {error}")),
            }
        })?;
        for (index, member) in labels.classify(self.catalog.set_id()).into_iter().enumerate() {
            let behind = match (degraded_counts[index], catalog.degraded.contains(&index)) {
                (0, false) => None,
                (0, true) => Some("the catalog of names".to_owned()),
                (count, _) => Some(format!("{count} of the objects")),
            };
            let behind = behind.map(|what| format!("is behind on {what}; run `tutti rebuild`"));
            let name = self.array.storage.drive_name(index);
            health.drives.push(DriveHealth::new(name, member.err().or(behind)));
        }
        Ok(health)
    }

    /// Logs a warning, with the cause and the remedy, for each drive that cannot be used.
    pub(crate) fn warn_if_degraded(&self) -> Result<()> {
        let drives = LabelScan::read(&self.array)?.classify(self.catalog.set_id());
        for (index, problem) in drives.iter().enumerate() {
            if let Err(problem) = problem {
                let drive = self.array.storage.drive_name(index);
                tracing::warn!("the erasure set is degraded: {drive} {problem}");
            }
        }
        Ok(())
    }

    /// The drives that may lack some of an object, counting an eviction that is not committed yet.
    fn degraded_drives(&self, members: &Members<S>, id: u64, scan: HeaderScan<S>) -> Vec<usize> {
        let mut degraded = scan.degraded;
        let evicted = self.objects.if_open(id, |object| object.evicted_member(members)).flatten();
        degraded.extend(evicted.filter(|drive| !degraded.contains(drive)));
        degraded
    }

    fn needs_rebuild(&self, members: &Members<S>, id: u64, scan: HeaderScan<S>) -> bool {
        self.degraded_drives(members, id, scan).iter().any(|&drive| members.contains(drive))
    }

    /// Does one step of a scrub or a rebuild, which verifies at most `leaves_max` leaves' rows.
    ///
    /// A rebuild saves its progress in each object's root, and a scrub in the catalog's.
    pub(crate) fn maintain(
        &self,
        is_scrub: bool,
        leaves_max: usize,
        progress: &mut Progress,
    ) -> Result<()> {
        let repaired = self.array.count(Counter::RepairedBytes);
        let cursor = Cursor::parse(&progress.cursor);
        let cursor = cursor.map_or_else(|| self.begin(is_scrub, progress), Ok)?;
        let (members, objects) = self.catalog.read(|names| {
            let objects = names.by_id.range(cursor.object..).take(STEP_OBJECTS);
            Vec::from_iter(objects.map(|(&id, name)| (id, name.clone())))
        })?;
        let deadline = Instant::now() + STEP_TIME;
        let mut step =
            Step { members, is_scrub, cursor, progress, deadline, leaves_left: leaves_max };
        for (id, name) in &objects {
            if step.is_over() {
                break;
            }
            if step.cursor.object != *id {
                step.cursor = step.cursor.at(*id);
            }
            // An error is not a failure if the object has been removed meanwhile.
            let is_done = self.repair_at_cursor(&mut step, name).or_else(|error| {
                self.catalog.may_be_named(*id)?.then(|| step.fail(name, &error));
                Result::<_>::Ok(true)
            })?;
            if is_done {
                step.cursor = step.cursor.at(id + 1);
            }
        }

        let Cursor { object, row, failed, lost } = step.cursor;
        progress.finished =
            objects.len() < STEP_OBJECTS && objects.last().is_none_or(|last| last.0 < object);
        progress.cursor = format!("{object} {row} {failed} {lost}");
        progress.bytes_repaired += self.array.count(Counter::RepairedBytes) - repaired;
        progress.bytes_total = progress.bytes_total.max(progress.bytes_done);
        if progress.finished {
            progress.bytes_done = progress.bytes_total;
        }
        if !is_scrub {
            return Ok(());
        }
        self.catalog.with(LockMode::Exclusive, |catalog| {
            let mut state = catalog.scrub_state();
            if progress.finished || lost != 0 {
                state.lost = lost;
            }
            // After a failure the saved position stays put, so that a resumed run meets it too.
            if progress.finished || progress.failed_objects.count == 0 {
                state.resume = if progress.finished { (0, 0) } else { (object, row) };
            }
            catalog.set_scrub_state(state)
        })
    }

    /// Starts a run: repairs the catalog and the labels, deletes orphans, and totals the work.
    fn begin(&self, is_scrub: bool, progress: &mut Progress) -> Result<Cursor> {
        let (members, (object, row)) = self.catalog.with(LockMode::Exclusive, |catalog| {
            let (members, cursor) = (catalog.members.clone(), Cursor::default());
            let (deadline, leaves_left) = (Instant::now() + STEP_TIME, usize::MAX);
            let mut step =
                Step { members, is_scrub: true, cursor, progress, deadline, leaves_left };
            while !step.repair(&catalog.object, "the catalog of names")? {}
            // This fails on a full drive, and the next run tries again.
            let _ = catalog.object.committer(catalog.workspace).reserve_for_catalog();
            // Commit a closed root, so that the next open of the catalog has nothing to recover.
            let state = catalog.scrub_state();
            catalog.set_scrub_state(state)?;
            labels::repair(&step.members)
                .unwrap_or_else(|error| tracing::warn!("a label could not be checked: {error}"));
            Ok((step.members, if is_scrub { state.resume } else { (0, 0) }))
        })?;
        self.objects.delete_orphans()?;
        progress.bytes_done = 0;
        self.scan_objects("", |_, id, scan| {
            let Ok(scan) = scan else { return };
            let size = scan.root.size;
            if id >= object && (is_scrub || self.needs_rebuild(&members, id, scan)) {
                progress.bytes_total += size;
            }
        })?;
        Ok(Cursor { object, row, ..Cursor::default() })
    }

    /// Works on the object at the cursor, and returns whether it is done.
    fn repair_at_cursor(&self, step: &mut Step<'_, S>, name: &str) -> Result<bool> {
        let (members, id) = (&step.members, step.cursor.object);
        if !step.is_scrub && !self.needs_rebuild(members, id, self.scan(members, id)?) {
            return Ok(true);
        }
        let handle = self.open_id(members, id)?;
        step.repair(&handle, name)
    }
}

impl<S: Storage> Step<'_, S> {
    fn is_over(&self) -> bool {
        self.leaves_left == 0 || Instant::now() >= self.deadline
    }

    fn fail(&mut self, name: &str, error: &tutti_sdk::Error) {
        if self.cursor.lost == 0 && error.code() == Code::DataLoss {
            self.cursor.lost = self.cursor.object;
        }
        if !std::mem::replace(&mut self.cursor.failed, true) {
            self.progress.failed_objects.add(format!("{name}: {error}"));
        }
    }

    /// Repairs from the cursor until the step is over, and returns whether the object is done.
    fn repair(&mut self, object: &Object<S>, name: &str) -> Result<bool> {
        let array = &object.array;
        let rebuild_from =
            object.with_committer(|committer| committer.rejoin_drives(&self.members))?;
        let (before, end) = (self.cursor.row, object.mapped_rows());
        if !self.is_scrub {
            self.cursor.row = before.max(rebuild_from.unwrap_or(end));
        }
        // Only the rows before the first failure count as rebuilt.
        let mut verified = self.cursor.row..end;
        loop {
            let mut leaves = Vec::<std::ops::Range<u64>>::new();
            while leaves.len() < LEAVES_AT_ONCE.min(self.leaves_left) && self.cursor.row < end {
                let rest = self.cursor.row..end;
                let leaf =
                    array.with_workspace(|workspace| object.row_io(workspace).next_stored(rest))?;
                self.cursor.row = leaf.as_ref().map_or(end, |leaf| leaf.end);
                leaves.extend(leaf);
            }
            let verify = |index: usize| {
                let rows = leaves[index].clone();
                array.with_workspace(|workspace| object.row_io(workspace).verify(rows))
            };
            for (rows, result) in leaves.iter().zip(S::map_parallel(leaves.len(), &verify)) {
                if let Err(error) = result {
                    verified.end = verified.end.min(rows.start);
                    self.fail(name, &error);
                }
            }
            self.leaves_left -= leaves.len();
            if self.cursor.row >= end || self.is_over() {
                break;
            }
        }
        verified.end = verified.end.min(self.cursor.row);
        object.with_committer(|committer| committer.record_verified(verified))?;
        if let Some(drive) = object.evicted_member(&self.members) {
            let drive = array.storage.drive_name(drive);
            let problem = format!("{drive} fails to store it; check the drive, or replace it");
            self.fail(name, &Code::DeviceError.error(problem));
        }
        let bytes = |row: u64| {
            (array.geometry.bytes(row.min(end)) * array.geometry.data as u64).min(object.size())
        };
        self.progress.bytes_done += bytes(self.cursor.row) - bytes(before);
        Ok(self.cursor.row >= end)
    }
}
