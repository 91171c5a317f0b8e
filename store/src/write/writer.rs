//! The writer thread's state, and its loop over the queue.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix_futex_sync::Mutex;
use tutti::{Error, Result};

use super::group::{self, WriteGroup};
use super::removal::Removal;
use crate::backend::label_file::LabelFile;
use crate::backend::lock::StoreLock;
use crate::format::KeyHash;
use crate::queue::{Allocation, Put, PutItem, WriterJob};
use crate::state::StoreCore;
use crate::statistics::Statistics;

/// How long an entry may wait for others to share its journal page.
const JOURNAL_DELAY: Duration = Duration::from_millis(200);
/// How often to flush on a backend whose unflushed writes die with the process.
const FLUSH_DELAY: Duration = Duration::from_secs(5);
/// How often the writer checks that all the store's files still exist, even when it is idle.
const LISTING_PERIOD: Duration = Duration::from_secs(5);
/// How often the writer journals which values were hit. Each time takes a journal page.
const HITS_PERIOD: Duration = Duration::from_secs(5);
/// How often the writer drops expired values and finishes removals.
const UPKEEP_PERIOD: Duration = Duration::from_secs(1);
/// Enough writes in flight to keep several drives busy.
const WINDOW_BYTES: u64 = 64 << 20;
/// The most that one batch of writes carries, unless it is one value.
pub(super) const GROUP_BYTES: u64 = 16 << 20;
/// While gets are in flight, writes go one batch of this size at a time.
const YIELDING_GROUP_BYTES: u64 = 2 << 20;

/// Which segments to look for. The head is always among them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Scope {
    Head,
    Unflushed,
    All,
}

pub(crate) struct Writer {
    pub(super) core: Arc<StoreCore>,
    pub(super) lock: Arc<Mutex<StoreLock>>,
    pub(super) label: LabelFile,
    pub(super) next_segment: u64,
    /// The most bytes that the head could be given beyond its first value's, when it was created.
    pub(super) slack_bytes: u64,
    /// The [`room`](crate::sizing::room) of the head's first value.
    pub(super) first_room_bytes: u64,
    /// When the backend last listed the segments, and how long that took.
    pub(super) listed_at: Instant,
    pub(super) listing_time: Duration,
    upkeep_at: Instant,
    hits_logged_at: Instant,
    /// The head's number and the end of its values, when its file was last seen to exist.
    pub(super) seen_head: (u64, u64),
    /// Whether a segment has been evicted or lost since the label last listed them.
    pub(super) is_label_stale: bool,
    /// Set once another writer has taken over. Nothing may be written after that.
    pub(super) fenced_by: Option<Error>,
    /// Deleted keys whose tombstones are not in a journal yet. No later change is logged until they
    /// are.
    pub(super) pending_tombstones: Vec<KeyHash>,
    pub(super) removal: Removal,
    /// How many bytes eviction may still copy forward. Each byte put earns one, so rescues at most
    /// double the writes.
    pub(super) rescue_credit_bytes: u64,
    /// Since when the drives have had no space for a whole segment.
    pub(super) full_since: Option<Instant>,
    /// Since when a kill would lose some of the journal.
    pub(super) unflushed_since: Option<Instant>,
    /// Whether a failure has been logged since the last successful put. Further ones are then not
    /// logged.
    pub(super) is_failing: bool,
}

impl Writer {
    /// Evicts whatever does not fit the capacity, and writes `label`, which has this open's salt.
    pub(crate) fn new(
        core: Arc<StoreCore>,
        lock: Arc<Mutex<StoreLock>>,
        label: LabelFile,
        next_segment: u64,
    ) -> Result<Self> {
        let head = core.state().index.head().map(|head| (head.file.number, head.data_end));
        let mut writer = Self {
            removal: Removal::new(core.clone()),
            rescue_credit_bytes: core.sizing.rescue_credit_max(),
            slack_bytes: core.sizing.default_segment_bytes,
            core,
            first_room_bytes: 0,
            lock,
            label,
            next_segment,
            listed_at: Instant::now(),
            listing_time: Duration::ZERO,
            upkeep_at: Instant::now(),
            hits_logged_at: Instant::now(),
            seen_head: head.unwrap_or_default(),
            is_label_stale: false,
            fenced_by: None,
            pending_tombstones: Vec::new(),
            full_since: None,
            unflushed_since: None,
            is_failing: false,
        };
        writer.evict_excess()?;
        let old = &writer.label.label;
        let label = writer.list_segments(|segment| old.required_pages(segment.file.number));
        writer.label.stage(label);
        // A store on a full or failing drive still opens. The first change tries this again.
        let stored = writer.label.ensure_stored(&writer.core.backend);
        writer.report("cannot write the label", stored.err().as_ref());
        if let keys @ 1.. = writer.core.state().counts.evictions {
            let store = &writer.core.backend.uri_prefix;
            tracing::warn!("{store}: evicted {keys} values to fit a smaller capacity");
        }
        Ok(writer)
    }

    /// Serves the queue until the store closes, and then flushes.
    pub(crate) fn run(mut self) -> Result<()> {
        while let Some(job) = self.next_job() {
            match job {
                WriterJob::Put(put) => self.put(put),
                WriterJob::Reserve(put, reply) => drop(reply.send(self.reserve(put))),
                WriterJob::Delete(hashes) => {
                    self.pending_tombstones.extend(hashes);
                    let logged = self.log_tombstones();
                    self.report("cannot record a delete", logged.err().as_ref());
                }
                WriterJob::Flush(promise) => promise.set(0, self.flush()),
            }
        }
        // Losing hit marks costs no value, so it does not fail the close.
        let _ = self.upkeep(true);
        self.flush()
    }

    fn next_job(&mut self) -> Option<WriterJob> {
        loop {
            self.run_timers();
            let mut state = self.core.state();
            if let Some(job) = state.queue.pop_front() {
                return Some(job);
            }
            // A get that is still in flight may find damage, which queues a delete.
            if state.is_closing {
                drop(state);
                return self.core.wait_until(|state| state.reads == 0).queue.pop_front();
            }
            let timeout = time_left(state.unjournalled_since, JOURNAL_DELAY)
                .min(time_left(self.unflushed_since, FLUSH_DELAY))
                .min(time_left(Some(self.listed_at), LISTING_PERIOD))
                .min(time_left(Some(self.upkeep_at), UPKEEP_PERIOD));
            let timeout = if state.suspects_loss { Duration::ZERO } else { timeout };
            drop(self.core.work.wait_timeout(state, timeout));
        }
    }

    fn run_timers(&mut self) {
        let is_suspicious = self.core.state().suspects_loss;
        if is_suspicious || self.listed_at.elapsed() >= LISTING_PERIOD {
            let checked = self.check_files(Scope::All);
            self.report("cannot look for the store's files", checked.err().as_ref());
        }
        if self.upkeep_at.elapsed() >= UPKEEP_PERIOD {
            self.upkeep_at = Instant::now();
            let done = self.upkeep(self.hits_logged_at.elapsed() >= HITS_PERIOD);
            self.report("cannot drop expired values or record hits", done.err().as_ref());
        }
        let since = self.core.state().unjournalled_since;
        if time_left(since, JOURNAL_DELAY).is_zero() {
            let committed = self.evicting_if_full(Self::write_journals);
            self.report("cannot write the journal", committed.err().as_ref());
        }
        if time_left(self.unflushed_since, FLUSH_DELAY).is_zero() {
            let flushed = self.evicting_if_full(Self::flush_journals);
            self.report("cannot flush the journal", flushed.err().as_ref());
        }
    }

    fn upkeep(&mut self, logs_hits: bool) -> Result<()> {
        if self.fenced_by.is_some() {
            return Ok(());
        }
        self.removal.remove_deferred(|| false)?;
        self.drop_expired()?;
        if logs_hits {
            self.hits_logged_at = Instant::now();
            self.log_hits()?;
        }
        Ok(())
    }

    fn put(&mut self, mut put: Put) {
        let mut left_bytes: u64 = put.items.iter().map(|item| item.bytes).sum();
        while !put.items.is_empty() {
            self.run_timers();
            let limit = if put.stream_caller.is_some() { u64::MAX } else { self.wait_for_window() };
            let Ok(allocation) = self.allocate(&mut put, limit, left_bytes) else {
                // If this fails, the tombstones stay pending, and the next change or flush reports
                // why.
                return drop(self.log_tombstones());
            };
            left_bytes -= allocation.value_bytes();
            match &put.stream_caller {
                // If the caller has gone, fail the group's keys.
                Some(caller) => {
                    if let Err(unsent) = caller.send(allocation) {
                        drop(WriteGroup::new(&self.core, unsent.0));
                    }
                }
                None => WriteGroup::new(&self.core, allocation).submit(None),
            }
        }
    }

    /// Reserves space for a put's first items. The rest are abandoned, and the caller asks for them
    /// again.
    fn reserve(&mut self, mut put: Put) -> Result<Allocation> {
        let bytes = put.items.iter().map(|item| item.bytes).sum();
        let allocation = self.allocate(&mut put, u64::MAX, bytes)?;
        self.abandon_items(&mut put, |item, counts| {
            counts.queued_bytes -= PutItem::weight(item.bytes)
        });
        Ok(allocation)
    }

    /// Makes room for the first item, and allocates as many items as then fit. A failure ends the
    /// whole put.
    fn allocate(&mut self, put: &mut Put, limit_bytes: u64, left_bytes: u64) -> Result<Allocation> {
        let (bytes, entry_bytes) = (put.items[0].bytes, put.items[0].entry_bytes());
        loop {
            let can_skip_file_check =
                self.fenced_by.is_none() && self.head_fits(bytes, entry_bytes);
            let checked = if can_skip_file_check { Ok(()) } else { self.check_files(Scope::Head) };
            let logged = checked.and_then(|()| self.log_tombstones());
            if let Err(error) = logged.and_then(|()| self.make_room(bytes, entry_bytes)) {
                self.fail_items(put, &error);
                return Err(error);
            }
            if let Some(allocation) = group::allocate(&self.core, put, limit_bytes, left_bytes) {
                self.is_failing = false;
                let credit = self.rescue_credit_bytes + allocation.value_bytes();
                self.rescue_credit_bytes = credit.min(self.core.sizing.rescue_credit_max());
                return Ok(allocation);
            }
        }
    }

    /// Waits until the writes in flight leave room for another group, and returns the most bytes that
    /// it may have.
    fn wait_for_window(&self) -> u64 {
        let state = self.core.wait_until(|state| match state.reads {
            0 => state.writing_bytes < WINDOW_BYTES,
            _ => state.writing_bytes == 0,
        });
        if state.reads == 0 { GROUP_BYTES } else { YIELDING_GROUP_BYTES }
    }

    /// Fails the items of a put that have no space yet.
    fn fail_items(&mut self, put: &mut Put, error: &Error) {
        put.items.iter().for_each(|item| put.promise.set(item.position, Err(error.clone())));
        self.report("cannot store values", Some(error));
        self.abandon_items(put, |item, counts| item.count(counts, false));
    }

    /// Ends the writes of the items that are left, and queues tombstones for the values that they
    /// replaced.
    fn abandon_items(&mut self, put: &mut Put, count: impl Fn(&PutItem, &mut Statistics)) {
        let items = std::mem::take(&mut put.items);
        let mut state = self.core.state();
        for item in &items {
            state.index.end_write(item.hash, item.write_id);
            self.pending_tombstones.extend(item.replaces.then_some(item.hash));
            count(item, &mut state.counts);
        }
        drop(state);
        self.core.progress.notify_all();
    }

    /// Logs an error, unless the writer has been failing since the last one.
    pub(super) fn report(&mut self, action: &str, error: Option<&Error>) {
        if let Some(error) = error
            && !std::mem::replace(&mut self.is_failing, true)
        {
            tracing::warn!("{}: {action}: {error}", self.core.backend.uri_prefix);
        }
    }
}

fn time_left(since: Option<Instant>, delay: Duration) -> Duration {
    since.map_or(Duration::MAX, |since| delay.saturating_sub(since.elapsed()))
}

/// Wakes everyone who waits for the writer, even after a panic.
impl Drop for Writer {
    fn drop(&mut self) {
        let mut state = self.core.state();
        state.is_closing = true;
        let abandoned = std::mem::take(&mut state.queue);
        drop(state);
        drop(abandoned);
        self.core.progress.notify_all();
    }
}
