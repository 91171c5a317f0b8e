//! Health, scrubbing and rebuilding, over the whole set.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tutti_sdk::{Code, DriveHealth, Health, Progress, Result};

use super::{Census, Members, Set, labelling};
use crate::array::Counter;
use crate::disk::{Disk, LockMode};
use crate::object::{CATALOG, Object, Survey};

/// A step ends with the first of these. Each is followed by a commit.
const STEP_TIME: Duration = Duration::from_secs(1);
const STEP_OBJECTS: usize = 1024;
/// How many leaves' rows are verified at once.
const LEAVES_AT_ONCE: usize = 4;

/// Where a run has got to.
#[derive(Clone, Copy, Default)]
struct Cursor {
    object: u64,
    row: u64,
    /// The object has been reported as failed.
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

/// One call's share of a run.
struct Step<'a, D: Disk> {
    members: Members<D>,
    is_scrub: bool,
    cursor: Cursor,
    progress: &'a mut Progress,
    deadline: Instant,
    leaves_left: usize,
}

impl<D: Disk> Set<D> {
    pub(crate) fn health(&self) -> Result<Health> {
        let census = Census::take(&self.array)?;
        let members = census.members(self.id())?;
        let (mut health, mut lacks) = (Health::default(), vec![0; members.drives.len()]);
        let catalog = self.array.work(|workspace| Survey::take(&members, CATALOG, workspace))?;
        let lost = self.catalog(LockMode::Shared, |catalog| Ok(catalog.scrub_note().lost))?;
        self.survey_all("", |name, id, survey| {
            health.objects += 1;
            let fault = "the last scrub found a loss in it, and perhaps in others; scrub again";
            let survey = survey.and_then(|survey| {
                (id != lost).then_some(survey).ok_or_else(|| Code::DataLoss.error(fault))
            });
            match survey.map(|survey| self.lacking(&members, id, survey)) {
                Ok(lacking) => {
                    health.degraded_objects += u64::from(!lacking.is_empty());
                    lacking.into_iter().for_each(|drive| lacks[drive] += 1);
                }
                Err(error) => health.failed_objects.add(format!("{name}: {error}")),
            }
        })?;
        for (index, verdict) in census.verdicts(self.id()).into_iter().enumerate() {
            let behind = match (lacks[index], catalog.lacking.contains(&index)) {
                (0, false) => None,
                (0, true) => Some("the catalog of names".to_owned()),
                (count, _) => Some(format!("{count} of the objects")),
            };
            let behind = behind.map(|what| format!("is behind on {what}; run `tutti rebuild`"));
            health
                .drives
                .push(DriveHealth::new(self.array.disk.name(index), verdict.err().or(behind)));
        }
        Ok(health)
    }

    /// The names of the drives that cannot be used, each with the cause and the remedy.
    pub(crate) fn absentees(&self) -> Result<Vec<(String, String)>> {
        let verdicts = Census::take(&self.array)?.verdicts(self.id()).into_iter().enumerate();
        Ok(verdicts
            .filter_map(|(index, one)| Some((self.array.disk.name(index), one.err()?)))
            .collect())
    }

    /// The drives that lack something, counting an eviction that has not been committed yet.
    fn lacking(&self, members: &Members<D>, id: u64, survey: Survey<D>) -> Vec<usize> {
        let mut lacking = survey.lacking;
        let evicted = self.seats.peek(id, |object| object.left_out(members)).flatten();
        lacking.extend(evicted.filter(|drive| !lacking.contains(drive)));
        lacking
    }

    fn needs_rebuild(&self, members: &Members<D>, id: u64, survey: Survey<D>) -> bool {
        self.lacking(members, id, survey).iter().any(|&drive| members.drives[drive].is_some())
    }

    pub(crate) fn replace(&self, drives: &[usize]) -> Result<()> {
        let _turn = self.names.lock();
        labelling::replace(&self.array, self.id(), drives)
    }

    /// Does one step of a scrub or a rebuild, which verifies at most `leaves_max` leaves' rows.
    ///
    /// A rebuild notes its progress in each object's root, and a scrub in the catalog's.
    pub(crate) fn maintain(
        self: &Arc<Self>,
        is_scrub: bool,
        leaves_max: usize,
        progress: &mut Progress,
    ) -> Result<()> {
        let repaired = self.array.count(Counter::RepairedBytes);
        let cursor = match Cursor::parse(&progress.cursor) {
            Some(cursor) => cursor,
            None => self.begin(is_scrub, progress)?,
        };
        let (members, objects) = self.catalog(LockMode::Shared, |catalog| {
            let objects = catalog.names.by_id.range(cursor.object..).take(STEP_OBJECTS);
            let objects: Vec<_> = objects.map(|(&id, name)| (id, name.clone())).collect();
            Ok((catalog.members.clone(), objects))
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
            let is_done = self.mend(&mut step, name).or_else(|error| {
                self.is_named(*id)?.then(|| step.fail(name, &error));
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
        self.catalog(LockMode::Exclusive, |catalog| {
            let mut note = catalog.scrub_note();
            if progress.finished || lost != 0 {
                note.lost = lost;
            }
            // A run that takes over from this one must come across its failures too.
            if progress.finished || progress.failed_objects.count == 0 {
                note.resume = if progress.finished { (0, 0) } else { (object, row) };
            }
            catalog.set_scrub_note(note)
        })
    }

    /// Mends the catalog, deletes what has no name, and measures the work.
    fn begin(&self, is_scrub: bool, progress: &mut Progress) -> Result<Cursor> {
        let (members, (object, row)) = self.catalog(LockMode::Exclusive, |catalog| {
            let mut step = Step {
                members: catalog.members.clone(),
                is_scrub: true,
                cursor: Cursor::default(),
                progress,
                deadline: Instant::now() + STEP_TIME,
                leaves_left: usize::MAX,
            };
            while !step.mend(&catalog.object, "the catalog of names")? {}
            // A full drive only puts off a guarantee for when it is full.
            let _ = catalog.object.reserve_for_catalog();
            let note = catalog.scrub_note();
            catalog.set_scrub_note(note)?;
            labelling::mend(&step.members)
                .unwrap_or_else(|error| tracing::warn!("a label could not be checked: {error}"));
            Ok((step.members, if is_scrub { note.resume } else { (0, 0) }))
        })?;
        self.sweep()?;
        progress.bytes_done = 0;
        self.survey_all("", |_, id, survey| {
            let Ok(survey) = survey else { return };
            let size = survey.root.size;
            if id >= object && (is_scrub || self.needs_rebuild(&members, id, survey)) {
                progress.bytes_total += size;
            }
        })?;
        Ok(Cursor { object, row, ..Cursor::default() })
    }

    /// Says whether the object at the cursor is done.
    fn mend(self: &Arc<Self>, step: &mut Step<'_, D>, name: &str) -> Result<bool> {
        let (members, id) = (&step.members, step.cursor.object);
        if !step.is_scrub {
            let survey = self.array.work(|workspace| Survey::take(members, id, workspace))?;
            if !self.needs_rebuild(members, id, survey) {
                return Ok(true);
            }
        }
        let handle = self.open_id(members, id)?;
        step.mend(&handle, name)
    }
}

impl<D: Disk> Step<'_, D> {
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

    /// Goes on from the cursor until the step is over, and says whether the object is done.
    fn mend(&mut self, object: &Object<D>, name: &str) -> Result<bool> {
        let array = &object.array;
        let first_lacking = array.work(|workspace| object.rejoin(&self.members, workspace))?;
        let (before, end) = (self.cursor.row, object.rows());
        if !self.is_scrub {
            self.cursor.row = before.max(first_lacking.unwrap_or(end));
        }
        let mut whole = self.cursor.row..end;
        loop {
            let mut leaves = Vec::new();
            while leaves.len() < LEAVES_AT_ONCE.min(self.leaves_left) && self.cursor.row < end {
                let leaf = array.work(|space| object.next_stored(space, self.cursor.row..end))?;
                self.cursor.row = leaf.as_ref().map_or(end, |leaf| leaf.end);
                leaves.extend(leaf);
            }
            let verify = |rows: &std::ops::Range<u64>| {
                array.work(|space| object.verify(space, rows.clone()))
            };
            for (rows, result) in leaves.iter().zip(array.disk.each(&leaves, verify)) {
                if let Err(error) = result {
                    whole.end = whole.end.min(rows.start);
                    self.fail(name, &error);
                }
            }
            self.leaves_left -= leaves.len();
            if self.cursor.row >= end || self.is_over() {
                break;
            }
        }
        whole.end = whole.end.min(self.cursor.row);
        array.work(|workspace| object.mended(workspace, whole))?;
        if let Some(drive) = object.left_out(&self.members) {
            let drive = array.disk.name(drive);
            let fault = format!("{drive} fails to store it; check the drive, or replace it");
            self.fail(name, &Code::DeviceError.error(fault));
        }
        let bytes = |row: u64| {
            (array.geometry.bytes(row.min(end)) * array.geometry.data as u64).min(object.size())
        };
        self.progress.bytes_done += bytes(self.cursor.row) - bytes(before);
        Ok(self.cursor.row >= end)
    }
}
