//! The store's owner: the process that has its locks, and a [`Log`] for each of its drives.
//!
//! A key has a value on at most one drive. A put may go to any, so a lookup asks them all, and a put or
//! a delete removes the key from them all.
//!
//! Its locks are taken in this order: a drive's readmission, the membership, a log's writer or the
//! placement, a drive's log slot, and a log's state or the cutoffs.
//!
//! | File | Job |
//! |---|---|
//! | `open.rs`, `enrolment.rs`, `stages.rs` | Take the locks, find the current drives, and rebuild their logs |
//! | `session.rs`, `server.rs` | Answer one client's requests, and listen for clients |
//! | `changes.rs` | Begins puts, deletes and flushes |
//! | `cutoffs.rs` | Keeps what they removed from coming back from the remote level |
//! | `placement.rs` | Divides the capacity among the drives, and picks a drive for each value |
//! | `membership.rs`, `witness.rs` | Expel drives that fail, and admit those that are new or return |
//! | `maintenance.rs` | Status, health, verify, clear and resize |
//! | `listing.rs` | Lists keys |

mod changes;
mod cutoffs;
mod enrolment;
mod listing;
mod maintenance;
mod membership;
mod open;
mod placement;
pub(crate) mod server;
pub(crate) mod session;
mod stages;
pub(crate) mod witness;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Instant;

use cutoffs::Cutoffs;
use membership::Membership;
pub(crate) use membership::may_join;
use placement::Placement;
use rustix_futex_sync::Mutex;
use tutti::{Code, Error, Result};

use crate::drives::ListedDrive;
use crate::log::{Common, Log};
use crate::report::ProcessStatus;
use crate::watched::{self, Job};

pub(crate) struct Owner {
    pub(crate) common: Arc<Common>,
    drives: Vec<Drive>,
    /// Held while a change is applied to the logs, so that it is one step for all of them.
    placement: Mutex<Placement>,
    /// Held while the roster is written.
    membership: Mutex<Membership>,
    cutoffs: Mutex<Cutoffs>,
    /// Counts the times that a drive has been found absent, and how many of those the labels record.
    absences: AtomicU64,
    recorded_absences: AtomicU64,
    /// Whether an absent drive has missed anything: a change has begun, or a log has been dropped.
    has_diverged: AtomicBool,
    /// Has a bit for each drive of a set that could not be used at the last [`tick`](Self::tick).
    troubled: AtomicU64,
    /// Whether drives join unasked. They do not in a process that is there for maintenance.
    takes_new_drives: bool,
    /// Whether a clear or a resize may expel drives that are only left out of the list.
    gives_up_drives: bool,
    /// The attached processes, by the tokens of their sessions.
    processes: Mutex<BTreeMap<u64, ProcessStatus>>,
}

struct Drive {
    listed: ListedDrive,
    /// Its log, or why it is not in use.
    log: Mutex<Result<Arc<Log>>>,
    /// When it was last tried again. It is held during a try.
    readmission: Mutex<Option<Instant>>,
}

/// Logs, each with the index of its drive.
type Logs = Vec<(usize, Arc<Log>)>;

/// Whether this process has run out of descriptors, threads or memory, which is no drive's fault.
fn is_own_fault(error: &Error) -> bool {
    error.code() == Code::ResourceExhausted && !error.is_out_of_space()
}

impl Owner {
    /// Whether the store has several drives, and so can do without one.
    fn is_set(&self) -> bool {
        self.drives.len() > 1
    }

    fn logs(&self) -> Logs {
        let log = |(index, drive): (usize, &Drive)| {
            Some((index, drive.log.lock().as_ref().ok()?.clone()))
        };
        self.drives.iter().enumerate().filter_map(log).collect()
    }

    /// Why a drive cannot be used now.
    fn trouble(&self, drive: usize) -> Option<Error> {
        let log = self.drives[drive].log.lock().clone();
        log.map_or_else(Some, |log| log.trouble())
    }

    /// The logs that gets and puts may use. A store's only drive is used whatever its state.
    fn usable_logs(&self) -> Result<Logs> {
        let mut logs = self.logs();
        match self.is_set() {
            true => logs.retain(|(_, log)| log.trouble().is_none()),
            false => logs.iter().try_for_each(|(_, log)| log.state().check_open())?,
        }
        Ok(logs)
    }

    /// Runs `work` on each of `logs`. In a set, it fails at once on a drive that is in trouble.
    fn on_each(
        &self,
        logs: &Logs,
        work: impl Fn(&Log) -> Result<()> + Clone + Send + 'static,
    ) -> Vec<Result<()>> {
        if !self.is_set() {
            return logs.iter().map(|(_, log)| work(log)).collect();
        }
        let job = |(_, log): &(usize, Arc<Log>)| {
            let (own, work) = (log.clone(), work.clone());
            Job::on(&log.backend, move || own.trouble().map_or_else(|| work(&own), Err))
        };
        watched::run_all(logs.iter().map(job).collect(), || {})
    }

    pub(crate) fn capacity_bytes(&self) -> u64 {
        self.placement.lock().capacity_bytes
    }

    /// Whether every log has stopped by itself, after a panic or because another owner has its drive.
    pub(crate) fn has_stopped(&self) -> bool {
        self.logs().iter().all(|(_, log)| log.state().is_closing)
    }

    /// Flushes, and lets others open the store. Its sessions must have ended.
    pub(crate) fn close(self: &Arc<Self>) -> Result<()> {
        self.membership.lock().is_closing = true;
        // A set flushes first, as it can expel a drive that fails only while the other logs are open.
        let flushed = if self.is_set() { self.flush() } else { self.record_cutoffs() };
        self.membership.lock().ownership = None;
        let job =
            |(_, log): (usize, Arc<Log>)| Job::on(&log.backend.clone(), move || log.close(true));
        let closed = watched::run_all(self.logs().into_iter().map(job).collect(), || {});
        if self.is_set() { flushed } else { closed.into_iter().chain([flushed]).collect() }
    }

    /// Ends it as a kill would.
    #[cfg(test)]
    pub(crate) fn abandon(&self) {
        self.membership.lock().ownership = None;
        self.logs().iter().for_each(|(_, log)| drop(log.close(false)));
    }

    #[cfg(test)]
    pub(crate) fn each_log(&self) -> impl Iterator<Item = Arc<Log>> {
        self.logs().into_iter().map(|(_, log)| log)
    }

    pub(crate) fn has_unrecorded_absence(&self) -> bool {
        self.recorded_absences.load(SeqCst) < self.absences.load(SeqCst)
    }
}
