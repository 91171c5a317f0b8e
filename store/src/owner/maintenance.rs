//! What an operator asks of a store's owner.

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix_futex_sync::Mutex;
use tutti::{Code, DriveHealth, Health, Maintenance, Progress, Result};

use super::Owner;
use super::placement::{Measure, Placement};
use crate::backend::directory::path_hash;
use crate::format::Prefix;
use crate::log::{Log, Writer, read_only};
use crate::report::{DriveStatus, NamespaceStatus, ProcessStatus, Status, Verification};
use crate::statistics::Statistics;
use crate::watched::{self, Job};

impl Owner {
    pub(super) fn statistics(&self) -> Result<Statistics> {
        let (usable, drives) = (self.usable_logs()?, self.drive_statuses());
        let mut all = Statistics {
            capacity_bytes: self.capacity_bytes(),
            ..self.common.counts.lock().clone()
        };
        all.listed_drives = drives.len() as u64;
        all.failed_drives = drives.iter().filter(|drive| drive.problem.is_some()).count() as u64;
        all.open_processes =
            self.processes.lock().len() as u64 + u64::from(!self.common.is_read_only);
        all.keys = usable.iter().map(|(_, log)| log.state().index.len() as u64).sum();
        for (_, log) in self.logs() {
            let state = log.state();
            all.used_bytes = all.used_bytes.saturating_add(state.used_bytes);
            all.queued_bytes += state.queued_bytes;
        }
        Ok(all)
    }

    /// It does no I/O, so a backend with redundancy is as it was when last examined.
    pub(super) fn drive_statuses(&self) -> Vec<DriveStatus> {
        let (shares, mut all) = (self.placement.lock().shares.clone(), Vec::new());
        for (index, drive) in self.drives.iter().enumerate() {
            let mut problem = self.trouble(index).map(|error| error.message().to_string());
            let (name, mut keys, mut used_bytes) = (drive.listed.name.clone(), 0, 0);
            let log = drive.log.lock().clone();
            if let Ok(log) = log {
                let state = log.state();
                let paths = log.backend.directories.iter().map(|path| path.display().to_string());
                let mut parts: Vec<_> = paths.map(|name| DriveHealth::new(name, None)).collect();
                parts = state.health.as_ref().map_or(parts, |health| health.drives.clone());
                if parts.len() > 1 {
                    let is_located = parts.iter().any(|part| part.problem.is_some());
                    all.extend(parts.into_iter().map(|part| DriveStatus {
                        name: part.name,
                        problem: part.problem.or(problem.clone().filter(|_| !is_located)),
                        keys: None,
                        used_bytes: None,
                        capacity_bytes: None,
                    }));
                    continue;
                }
                (keys, used_bytes) = (state.index.len() as u64, state.used_bytes);
                if state.is_disk_full() {
                    problem.get_or_insert_with(|| {
                        format!("the filesystem of {name} is full; make room there")
                    });
                }
            }
            let [keys, used_bytes, capacity_bytes] = [keys, used_bytes, shares[index]].map(Some);
            all.push(DriveStatus { name, problem, keys, used_bytes, capacity_bytes });
        }
        all
    }

    pub(super) fn health(&self) -> Result<Health> {
        let mut health = match &self.usable_logs()?[..] {
            [(_, log)] if !self.is_set() => log.examine()?.unwrap_or_default(),
            _ => Health::default(),
        };
        let drives = self.drive_statuses().into_iter();
        health.drives = drives.map(|drive| DriveHealth::new(drive.name, drive.problem)).collect();
        Ok(health)
    }

    pub(super) fn status(&self) -> Result<Status> {
        let (healthy, statistics) = (self.health()?.is_healthy(), self.statistics()?);
        let mut namespaces: Vec<_> = self.namespaces()?.into_values().collect();
        namespaces.sort_by(|a, b| b.bytes.cmp(&a.bytes).then_with(|| a.name.cmp(&b.name)));
        let own = (!self.common.is_read_only).then(|| ProcessStatus::current("owner"));
        let unlisted_drives = self.unlisted_drives();
        let asked = statistics.hits.saturating_add(statistics.misses);
        Ok(Status {
            id: self.common.id.to_string(),
            bytes: namespaces.iter().map(|namespace| namespace.bytes).sum(),
            hit_rate: (asked > 0).then(|| statistics.hits as f64 / asked as f64),
            statistics,
            healthy,
            drives: self.drive_statuses(),
            unlisted_drives,
            remote: self.cutoffs.lock().url(),
            namespaces,
            processes: own.into_iter().chain(self.processes.lock().values().cloned()).collect(),
        })
    }

    fn unlisted_drives(&self) -> u64 {
        let membership = self.membership.lock();
        let members = membership.roster.drives.iter().filter(|record| record.member.is_some());
        members.filter(|it| self.drives.iter().all(|drive| drive.listed.path != it.path)).count()
            as u64
    }

    /// Refuses a command that would cost the values of drives which were only left out of the list.
    pub(super) fn check_lists_all_drives(&self) -> Result<()> {
        match self.unlisted_drives() {
            drives @ 1.. if !self.gives_up_drives => Err(Code::InvalidArgument.error(format!(
                "the store was opened without {drives} of its drives, whose values this would drop; \
                 list them all"
            ))),
            _ => Ok(()),
        }
    }

    /// It locks a log for one segment at a time, so that lookups go on.
    fn namespaces(&self) -> Result<HashMap<Prefix, NamespaceStatus>> {
        let (mut all, unnamed) = (HashMap::new(), self.common.id.prefix(""));
        for (_, log) in self.usable_logs()? {
            for number in log.segment_numbers() {
                let index = &log.state().index;
                let Some(segment) = index.slot_of(number).map(|slot| &index.segments[slot]) else {
                    continue;
                };
                for record in segment.live() {
                    let prefix = segment.attributes(record).namespace;
                    let name = (prefix == unnamed).then(String::new);
                    let one =
                        all.entry(prefix).or_insert(NamespaceStatus { name, keys: 0, bytes: 0 });
                    (one.keys, one.bytes) =
                        (one.keys + 1, one.bytes + segment.shape(record).bytes());
                    if one.name.is_none() {
                        let name =
                            segment.namespaces.get(&prefix).and_then(|it| it.get(prefix.len()..));
                        one.name = name.map(|name| String::from_utf8_lossy(name).into());
                    }
                }
            }
        }
        Ok(all)
    }

    pub(super) fn verify(
        &self,
        mut on_step: impl FnMut(&Verification) -> ControlFlow<()>,
    ) -> Result<Verification> {
        let bytes_total = self.namespaces()?.values().map(|namespace| namespace.bytes).sum();
        let shared = Arc::new((
            Mutex::new(Verification { bytes_total, ..Default::default() }),
            AtomicBool::new(false),
        ));
        let job = |(_, log): &(usize, Arc<Log>)| {
            let (own, shared) = (log.clone(), shared.clone());
            let add = move |more: &Verification| {
                let mut all = shared.0.lock();
                (all.keys, all.bytes_done) =
                    (all.keys + more.keys, all.bytes_done + more.bytes_done);
                (all.damaged, all.unreadable) =
                    (all.damaged + more.damaged, all.unreadable + more.unreadable);
                if shared.1.load(Relaxed) {
                    ControlFlow::Break(())
                } else {
                    ControlFlow::Continue(())
                }
            };
            Job::on(&log.backend, move || own.verify(&add))
        };
        let (logs, (so_far, is_stopped)) = (self.usable_logs()?, &*shared);
        let results = watched::run_all(logs.iter().map(job).collect(), || {
            let so_far = so_far.lock().clone();
            is_stopped.fetch_or(on_step(&so_far).is_break(), Relaxed);
        });
        let left_out = (0..self.drives.len()).filter(|drive| logs.iter().all(|it| it.0 != *drive));
        let errors = left_out.filter_map(|drive| self.trouble(drive));
        let errors = errors.chain(results.into_iter().filter_map(Result::err));
        let unchecked_drives = errors.map(|error| error.message().into()).collect();
        Ok(Verification {
            unchecked_drives,
            finished: !is_stopped.load(Relaxed),
            ..so_far.lock().clone()
        })
    }

    pub(super) fn clear(self: &Arc<Self>, namespace: Option<String>) -> Result<()> {
        let prefix = namespace.map(|name| self.common.id.prefix(&name));
        self.delete_all(prefix)?;
        self.on_each(&self.logs(), move |log| log.erase(prefix))
            .into_iter()
            .collect::<Result<()>>()?;
        match (0..self.drives.len()).find_map(|drive| self.trouble(drive)) {
            None => Ok(()),
            Some(error) => Err(error.context(
                "the values are deleted, but one drive keeps their bytes until it returns",
            )),
        }
    }

    pub(super) fn resize(self: &Arc<Self>, capacity_bytes: u64) -> Result<()> {
        if self.common.is_read_only {
            return Err(read_only());
        }
        let (mut membership, mut measures) =
            (self.membership.lock(), vec![None; self.drives.len()]);
        for (drive, log) in self.usable_logs()? {
            let measure = move |log: Arc<Log>| {
                let used_bytes = log.state().used_bytes;
                Ok(Measure::of(&log.backend, used_bytes))
            };
            measures[drive] = Job::on(&log.backend.clone(), move || measure(log)).run().ok();
        }
        let resized = Placement::new(capacity_bytes, &measures)?;
        // The labels go first, so that after a crash the next open finishes the eviction.
        let before = membership.settings.capacity_bytes.replace(capacity_bytes);
        let stored = self.store_roster(&mut membership, &self.logs());
        stored.inspect_err(|_| membership.settings.capacity_bytes = before)?;
        let (mut placement, logs) = (self.placement.lock(), self.logs());
        resized.apply(&logs);
        *placement = resized;
        drop((placement, membership));
        self.warn_of_room(&measures);
        let evict = |log: &Log| {
            log.as_writer(Writer::evict_excess).and_then(|()| log.as_writer(Writer::flush))
        };
        self.run_or_expel(&logs, evict)
    }

    pub(super) fn maintain(
        self: &Arc<Self>,
        task: &Maintenance,
        mut on_step: impl FnMut(&Progress) -> ControlFlow<()>,
    ) -> Result<Progress> {
        if self.common.is_read_only {
            return Err(read_only());
        }
        if let ([(_, log)], false) = (&self.usable_logs()?[..], self.is_set())
            && log.backend.info.supports(task.capability())
        {
            let progress = log.backend.runtime.maintain(&log.backend.info.scheme, task, on_step);
            let _ = log.examine();
            return progress;
        }
        match task {
            Maintenance::Scrub => {
                self.verify(|so_far| on_step(&as_progress(so_far))).map(|it| as_progress(&it))
            }
            Maintenance::Replace(paths) => self.readmit_all(paths),
            _ => self.readmit_all(&[]),
        }
    }

    /// Tries every drive that is not in use now, and takes whatever is at the `replaced` paths as new.
    fn readmit_all(self: &Arc<Self>, replaced: &[PathBuf]) -> Result<Progress> {
        let listed = |path: &PathBuf| self.drive_at(path);
        let replaced = replaced.iter().map(listed).collect::<Result<Vec<_>>>()?;
        let mut troubled = self.logs();
        troubled
            .retain(|(_, log)| log.backend.check_in_place().is_err() || log.trouble().is_some());
        self.run_or_expel(&troubled, |log| log.backend.check_in_place())?;
        self.record_absences()?;
        if !replaced.is_empty() {
            let mut membership = self.membership.lock();
            let is_replaced =
                |path| replaced.iter().any(|&drive| self.drives[drive].listed.path == path);
            membership.roster.drives.retain(|it| it.member.is_some() || !is_replaced(it.path));
            self.store_roster(&mut membership, &self.logs())?;
        }
        let mut progress = Progress::default();
        for (index, drive) in self.drives.iter().enumerate() {
            let owner = self.clone();
            let job =
                drive.listed.backend.as_ref().map(|it| Job::on(it, move || owner.readmit(index)));
            match job.map_err(Clone::clone).and_then(Job::run) {
                Err(_) if replaced.contains(&index) => tracing::warn!(
                    "{} joins when the store next gets an owner that started with it in place",
                    drive.listed.name
                ),
                _ => {}
            }
        }
        progress.finished = true;
        Ok(progress)
    }

    fn drive_at(&self, path: &Path) -> Result<usize> {
        let found = self.drives.iter().position(|drive| drive.listed.path == path_hash(path));
        found.ok_or_else(|| {
            let names: Vec<_> =
                self.drives.iter().map(|drive| drive.listed.name.as_str()).collect();
            let (path, names) = (path.display(), names.join(", "));
            Code::InvalidArgument
                .error(format!("{path} is not a drive of the store; name one of {names}"))
        })
    }
}

fn as_progress(verification: &Verification) -> Progress {
    let mut progress = Progress::default();
    (progress.bytes_total, progress.bytes_done) =
        (verification.bytes_total, verification.bytes_done);
    progress.finished = verification.finished;
    let counts = [
        (verification.damaged, "were damaged, and dropped"),
        (verification.unreadable, "cannot be read"),
    ];
    for (count, state) in counts.into_iter().filter(|(count, _)| *count > 0) {
        progress.failed_objects.add(format!("{count} values {state}; check the drives"));
    }
    verification.unchecked_drives.iter().for_each(|problem| progress.failed_objects.add(problem));
    progress
}
