//! The log's background thread, which does what is due whether or not anything is put.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tutti::{Capability, Health, Result};
use tutti_os::thread::spawn;

use super::state::Log;
use super::writer::{Scope, Writer};
use crate::backend::space::Filesystems;
use crate::format::entry::{MARK_BYTES, Mark};
use crate::sizing::{self, SPARE_PAGES};
use crate::stepping;

/// How long an entry may wait for others to share its journal page.
const JOURNAL_DELAY: Duration = Duration::from_millis(200);
/// How often to flush on a backend whose unflushed writes die with the process.
const FLUSH_DELAY: Duration = Duration::from_secs(5);
/// How often a backend with redundancy is asked for its health, which looks at every object.
const HEALTH_PERIOD: Duration = Duration::from_secs(30);

/// Something that is due once in each period.
pub(super) struct Periodic {
    period: Duration,
    pub(super) done_at: Option<Instant>,
}

impl Periodic {
    fn every(period: Duration) -> Self {
        Self { period, done_at: Some(Instant::now()) }
    }

    fn due_now(period: Duration) -> Self {
        Self { period, done_at: None }
    }

    fn time_left(&self) -> Duration {
        self.done_at.map_or(Duration::ZERO, |at| self.period.saturating_sub(at.elapsed()))
    }

    /// Returns whether it is due, and if so starts the next period.
    fn take(&mut self) -> bool {
        let is_due = self.time_left().is_zero();
        is_due.then(|| self.done_at = Some(Instant::now())).is_some()
    }
}

pub(super) struct Timers {
    /// Checking that all the store's files still exist.
    pub(super) listing: Periodic,
    /// Journalling which values were hit. Each time takes a journal page.
    hits: Periodic,
    /// Dropping expired values, and finishing removals.
    sweep: Periodic,
    /// Probing a drive that is suspected, or has failed.
    probe: Periodic,
}

impl Timers {
    pub(super) fn new() -> Self {
        let [listing, hits, sweep] = [5, 5, 1].map(Duration::from_secs).map(Periodic::every);
        Self { listing, hits, sweep, probe: Periodic::due_now(Duration::from_secs(1)) }
    }
}

impl Log {
    pub(super) fn start_upkeep(self: &Arc<Self>) -> Result<()> {
        if !stepping::is_stepped() {
            let log = self.clone();
            *self.thread.lock() = Some(spawn("tutti-store", move || log.run_upkeep())?);
        }
        Ok(())
    }

    fn run_upkeep(&self) {
        let mut health = Periodic::due_now(HEALTH_PERIOD);
        while let Ok(timeout) = self.as_writer(|writer| Ok(writer.run_timers())) {
            let state = self.state();
            let (mut state, _) = self
                .work
                .wait_timeout_while(state, timeout, |state| !state.has_work && !state.is_closing);
            if state.is_closing {
                return;
            }
            state.has_work = false;
            drop(state);
            if health.take() {
                let _ = self.examine();
            }
        }
    }

    /// Asks a backend with redundancy for its health, and remembers the answer.
    pub(crate) fn examine(&self) -> Result<Option<Health>> {
        let (runtime, info) = (&self.backend.runtime, &self.backend.info);
        let asked = info.supports(Capability::HEALTH).then(|| runtime.health(&info.scheme));
        asked.transpose().inspect(|health| self.state().health = health.clone())
    }
}

impl Writer {
    /// Does what is due, and returns how long it is until more will be.
    fn run_timers(&mut self) -> Duration {
        let state = self.log.state();
        let (suspects_loss, wants_probe) =
            (state.suspects_loss, state.suspects_fault || state.problem.is_some());
        drop(state);
        if wants_probe && self.timers.probe.take() {
            self.probe();
        } else if suspects_loss || self.timers.listing.time_left().is_zero() {
            let checked = self.check_files(Scope::All);
            self.report("cannot look for the store's files", checked.as_ref().err());
        }
        let logged = self.log_tombstones();
        self.report("cannot record a delete", logged.as_ref().err());
        if self.timers.sweep.take() {
            let logs_hits = self.timers.hits.take();
            let done = self.sweep(logs_hits);
            self.report("cannot drop expired values or record hits", done.as_ref().err());
        }
        let state = self.log.state();
        let (since, has_tombstones) = (state.unjournalled_since, state.has_unsettled_tombstones());
        drop(state);
        if time_left(since, JOURNAL_DELAY).is_zero() {
            let committed = match has_tombstones {
                true => self.settle_tombstones(),
                false => self.evicting_if_full(Self::write_journals),
            };
            self.report("cannot write the journal", committed.as_ref().err());
        }
        let since = self.log.state().unflushed_since;
        if time_left(since, FLUSH_DELAY).is_zero() {
            let flushed = self.evicting_if_full(Self::flush_journals);
            self.report("cannot flush the journal", flushed.as_ref().err());
        }
        let state = self.log.state();
        let probe = state.suspects_fault.then(|| self.timers.probe.time_left());
        time_left(state.unjournalled_since, JOURNAL_DELAY)
            .min(time_left(state.unflushed_since, FLUSH_DELAY))
            .min(self.timers.listing.time_left())
            .min(self.timers.sweep.time_left())
            .min(probe.unwrap_or(Duration::MAX))
    }

    /// Finds out whether the drive works, and records its problem if it does not.
    pub(crate) fn probe(&mut self) {
        self.log.state().suspects_fault = false;
        let probed =
            self.check_files(Scope::All).and_then(|()| self.label.probe(&self.log.backend));
        let problem = probed.err().filter(|error| error.code() != tutti::Code::ResourceExhausted);
        let had_problem =
            std::mem::replace(&mut self.log.state().problem, problem.clone()).is_some();
        let drive = self.log.backend.drive_name();
        match problem {
            Some(error) if !had_problem && self.log.backend.is_in_set => {
                tracing::warn!("{drive} has failed, and the store goes on without it: {error}");
            }
            None if had_problem => tracing::info!("{drive} works again"),
            _ => {}
        }
    }

    /// For a drive in a set, notes how far the log can grow. It then evicts before its filesystem is
    /// full, and other drives get the puts that it has no room for.
    pub(super) fn measure_disk(&self) {
        let backend = &self.log.backend;
        if backend.is_in_set {
            let _watch = backend.monitor.watch(0);
            let Some(disk) = Filesystems::of(&backend.directories) else { return };
            let mut state = self.log.state();
            state.disk = Some((state.used_bytes, disk));
        }
    }

    pub(crate) fn sweep(&mut self, logs_hits: bool) -> Result<()> {
        if self.fenced_by.is_some() {
            return Ok(());
        }
        self.check_in_place()?;
        self.removal.finish_if_ended().and_then(|()| self.removal.remove_deferred(|| false))?;
        self.measure_disk();
        self.drop_expired()?;
        if logs_hits { self.log_hits() } else { Ok(()) }
    }

    /// Deletes the values that have expired, and removes the oldest segments if that empties them.
    ///
    /// Lookups hide an expired value at once. It still gets a tombstone, so that setting the clock
    /// back cannot revive it after its key was put or deleted again.
    fn drop_expired(&mut self) -> Result<()> {
        let mut state = self.log.state();
        let expired = state.index.remove_expired();
        expired.iter().for_each(|&hash| self.log.queue_tombstone(&mut state, hash));
        drop(state);
        let mut counts = self.log.counts();
        counts.expired += expired.len() as u64;
        let has_any_expired = counts.expired > 0;
        drop(counts);
        // A delete can empty a segment whose other values expired earlier.
        if expired.is_empty() && !(has_any_expired && self.oldest_is_empty()) {
            return Ok(());
        }
        self.check_files(Scope::Head)?;
        while self.oldest_is_empty() && self.evict()? {}
        self.log_tombstones().and(self.removal.finish())
    }

    /// Journals a mark for each value that has had its first hit, so that eviction still keeps it
    /// after a restart. Marks are only hints: they never evict, and wait if there is no room.
    fn log_hits(&mut self) -> Result<()> {
        let marks = self.append_hit_marks();
        if marks == 0 {
            return Ok(());
        }
        let (room, sizing) = (sizing::room(0, marks * MARK_BYTES), self.log.sizing());
        let bytes = sizing.fitted_bytes(room.max(sizing.default_segment_bytes / 16));
        self.check_files(Scope::Head)?;
        // Most of the spare capacity stays free, or eviction would have nowhere to copy hit values.
        if self.has_room_for(self.footprint(bytes).saturating_add(self.spare_bytes() / 4 * 3)) {
            self.add_segment(bytes, bytes, false)?;
            self.append_hit_marks();
        }
        Ok(())
    }

    /// Appends as many marks as fit the head, and returns how many are left.
    fn append_hit_marks(&mut self) -> usize {
        let mut state = self.log.state();
        let mut hashes = state.index.take_new_hits();
        let offered = hashes.len();
        if let Some(head) = state.index.head() {
            while hashes.pop_if(|hash| head.try_mark(Mark::Hit(*hash), SPARE_PAGES)).is_some() {}
        }
        let left = hashes.len();
        state.index.new_hits = hashes;
        if left < offered {
            self.log.note_unjournalled(&mut state);
        }
        left
    }
}

fn time_left(since: Option<Instant>, delay: Duration) -> Duration {
    since.map_or(Duration::MAX, |since| delay.saturating_sub(since.elapsed()))
}
