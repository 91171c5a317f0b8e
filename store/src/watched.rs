//! Running a job on each of several drives, without waiting for one that hangs.

use std::sync::Arc;
use std::sync::mpsc::channel;
use std::time::Duration;

use tutti::{Code, Result};
use tutti_os::thread::{catch_panic, spawn};

use crate::backend::StoreBackend;
use crate::backend::monitor::{Monitor, STALL};
use crate::pending::panicked;
use crate::stepping;

/// How often a wait checks whether a drive has stalled.
pub(crate) const POLL_PERIOD: Duration = Duration::from_millis(200);

pub(crate) struct Job<T> {
    drive: String,
    monitor: Arc<Monitor>,
    /// Whether the caller can do without it.
    is_optional: bool,
    work: Box<dyn FnOnce() -> Result<T> + Send>,
}

impl<T: Send + 'static> Job<T> {
    pub(crate) fn on(
        backend: &StoreBackend,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Self {
        let (drive, monitor) = (backend.drive_name(), backend.monitor.clone());
        Self { drive, monitor, is_optional: backend.is_in_set, work: Box::new(work) }
    }

    /// A job on a drive that has no backend yet. The drive has stalled if the whole job is overdue.
    pub(crate) fn brief(drive: String, work: impl FnOnce() -> Result<T> + Send + 'static) -> Self {
        let monitor = Monitor::new();
        let watch = monitor.watch(0);
        let work = Box::new(move || (work(), drop(watch)).0);
        Self { drive, monitor, is_optional: true, work }
    }

    pub(crate) fn run(self) -> Result<T> {
        run_all(vec![self], || {}).remove(0)
    }
}

/// Runs the jobs side by side, and calls `on_wait` several times a second until all have ended. A job
/// whose drive stalls fails, and its thread is left behind.
pub(crate) fn run_all<T: Send + 'static>(
    jobs: Vec<Job<T>>,
    mut on_wait: impl FnMut(),
) -> Vec<Result<T>> {
    if stepping::is_stepped() {
        return jobs.into_iter().map(|job| (job.work)()).collect();
    }
    let (sender, ended) = channel();
    let (mut results, mut watched) = (Vec::new(), Vec::new());
    for (index, Job { drive, monitor, is_optional, work }) in jobs.into_iter().enumerate() {
        let sender = sender.clone();
        let body = move || {
            sender.send((index, catch_panic(work).unwrap_or_else(|| Err(panicked())))).is_ok()
        };
        results.push(match is_optional && monitor.is_stalled() {
            true => Some(Err(stalled(&drive))),
            false => spawn("tutti-store-job", body).err().map(Err),
        });
        watched.extend(is_optional.then_some((index, drive, monitor)));
    }
    while results.iter().any(Option::is_none) {
        if let Ok((index, result)) = ended.recv_timeout(POLL_PERIOD) {
            results[index].get_or_insert(result);
            continue;
        }
        on_wait();
        for (index, drive, _) in watched.iter().filter(|(.., monitor)| monitor.is_stalled()) {
            results[*index].get_or_insert_with(|| Err(stalled(drive)));
        }
    }
    results.into_iter().flatten().collect()
}

pub(crate) fn stalled(drive: &str) -> tutti::Error {
    let seconds = STALL.as_secs();
    Code::Timeout.error(format!("{drive} has not answered for {seconds} s; check the drive"))
}
