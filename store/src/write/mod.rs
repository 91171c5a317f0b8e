//! The writer: one thread that gives each change its place in the log, in the order of submission.
//!
//! It may block, to make room or to flush. Gets never wait for it.

mod budget;
mod group;
mod losses;
mod removal;
mod rescue;
mod room;
mod sync;
mod transfers;

use std::collections::VecDeque;
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

pub(crate) use budget::Budget;
pub(crate) use group::{Group, Item, Origin};
use losses::Scope;
use removal::Removal;
use tutti::{Error, Result};

use crate::Statistics;
use crate::format::KeyHash;
use crate::format::label::Label;
use crate::label::LabelFile;
use crate::lock::Lock;
use crate::pending::Promise;
use crate::shared::Shared;

/// How long an entry may wait for others to share its journal page.
const JOURNAL_DELAY: Duration = Duration::from_millis(200);
/// How long the journal may stay unflushed, where a kill would lose it.
const FLUSH_DELAY: Duration = Duration::from_secs(5);
/// How often the store looks for all its files, even when it is idle.
const LISTING_PERIOD: Duration = Duration::from_secs(5);
/// Enough writes in flight to keep several drives busy.
const WINDOW_BYTES: u64 = 64 << 20;
/// The most that one batch of writes carries, unless it is one value.
const GROUP_BYTES: u64 = 16 << 20;
/// While gets are in flight, writes go one batch of this size at a time.
const YIELDING_GROUP_BYTES: u64 = 2 << 20;

pub(crate) enum Job {
    Put(Put),
    /// Wants places for as many of the put's first items as fit one segment.
    Reserve(Put, Sender<Result<Group>>),
    Delete(Vec<KeyHash>),
    Flush(Promise<()>),
}

/// Fields drop in order, so the memory is free by the time that the promise ends.
pub(crate) struct Put {
    pub(crate) items: VecDeque<Item>,
    /// For a put on a stream: its caller, who launches each group.
    pub(crate) launcher: Option<Sender<Group>>,
    pub(crate) promise: Arc<Promise<()>>,
}

pub(crate) struct Writer {
    shared: Arc<Shared>,
    budget: Budget,
    lock: Arc<Mutex<Lock>>,
    label: LabelFile,
    next_segment: u64,
    /// How much a new segment could risk leaving empty, when the head was made.
    slack_bytes: u64,
    /// The room that the head's first value needed.
    first_room_bytes: u64,
    /// When the backend last listed the segments, and how long that took.
    listed_at: Instant,
    listing_time: Duration,
    /// The head's number and the end of its values, when its file was last seen.
    seen_head: (u64, u64),
    /// The label still lists a segment whose file has been removed.
    has_lost_segments: bool,
    /// Set once another writer has taken over. Nothing may be written after that.
    displaced: Option<Error>,
    /// Tombstones that have no place yet. Nothing later is logged until they have.
    owed: Vec<KeyHash>,
    removal: Removal,
    /// How many bytes eviction may still copy forward.
    rescue_bytes: u64,
    /// Since when the drives have had no space for a whole segment.
    full_since: Option<Instant>,
    /// Since when a kill would lose some of the journal.
    unflushed_since: Option<Instant>,
    /// The last failure was logged, so the next is not.
    is_failing: bool,
}

impl Writer {
    /// Evicts what a smaller capacity than the last has no room for, and records this open in the
    /// label, with its `salt` and the capacity that it was given.
    pub(crate) fn new(
        shared: Arc<Shared>,
        budget: Budget,
        (lock, label): (Arc<Mutex<Lock>>, LabelFile),
        next_segment: u64,
        (salt, capacity_bytes): (u32, Option<u64>),
    ) -> Result<Self> {
        let head = shared.state().index.head().map(|head| (head.object.number, head.data_end));
        let mut writer = Self {
            removal: Removal::new(shared.clone()),
            shared,
            rescue_bytes: budget.rescue_bytes_max(),
            slack_bytes: budget.usual_bytes,
            first_room_bytes: 0,
            budget,
            lock,
            label,
            next_segment,
            listed_at: Instant::now(),
            listing_time: Duration::ZERO,
            seen_head: head.unwrap_or_default(),
            has_lost_segments: false,
            displaced: None,
            owed: Vec::new(),
            full_since: None,
            unflushed_since: None,
            is_failing: false,
        };
        writer.evict_excess()?;
        let old = &writer.label.label;
        let label = writer.list_segments(|segment| old.marked_pages(segment.object.number));
        writer.label.stage(Label { salt, capacity_bytes, ..label });
        // A store on a full or failing drive still opens. The first change tries this again.
        let stored = writer.label.ensure_stored(&writer.shared.site);
        writer.report("cannot write the label", stored.err().as_ref());
        if let keys @ 1.. = writer.shared.state().counts.evictions {
            tracing::warn!(
                "{}: evicted {keys} values to fit a smaller capacity",
                writer.shared.site.stem
            );
        }
        Ok(writer)
    }

    /// Serves the queue until the store closes, and then flushes.
    pub(crate) fn run(mut self) -> Result<()> {
        while let Some(job) = self.next_job() {
            match job {
                Job::Put(put) => self.put(put),
                Job::Reserve(put, reply) => drop(reply.send(self.reserve(put))),
                Job::Delete(hashes) => {
                    self.owed.extend(hashes);
                    let settled = self.settle();
                    self.report("cannot record a delete", settled.err().as_ref());
                }
                Job::Flush(promise) => promise.set(0, self.flush()),
            }
        }
        self.flush()
    }

    fn next_job(&mut self) -> Option<Job> {
        loop {
            self.do_what_is_due();
            let mut state = self.shared.state();
            if let Some(job) = state.queue.pop_front() {
                return Some(job);
            }
            // A get that is still in flight may find damage, which queues a delete.
            if state.is_closing {
                drop(state);
                return self.shared.wait_until(|state| state.reads == 0).queue.pop_front();
            }
            let patience = time_left(state.unjournalled_since, JOURNAL_DELAY)
                .min(time_left(self.unflushed_since, FLUSH_DELAY))
                .min(time_left(Some(self.listed_at), LISTING_PERIOD));
            let patience = if state.suspects_loss { Duration::ZERO } else { patience };
            drop(
                self.shared
                    .work
                    .wait_timeout(state, patience)
                    .unwrap_or_else(PoisonError::into_inner),
            );
        }
    }

    fn do_what_is_due(&mut self) {
        let is_suspicious = self.shared.state().suspects_loss;
        if is_suspicious || self.listed_at.elapsed() >= LISTING_PERIOD {
            let checked = self.check_files(Scope::All);
            self.report("cannot look for the store's files", checked.err().as_ref());
        }
        let since = self.shared.state().unjournalled_since;
        if time_left(since, JOURNAL_DELAY).is_zero() {
            let committed = self.despite_full_disk(Self::write_journals);
            self.report("cannot write the journal", committed.err().as_ref());
        }
        if time_left(self.unflushed_since, FLUSH_DELAY).is_zero() {
            let flushed = self.despite_full_disk(Self::flush_journals);
            self.report("cannot flush the journal", flushed.err().as_ref());
        }
    }

    fn put(&mut self, mut put: Put) {
        let mut left_bytes: u64 = put.items.iter().map(|item| item.bytes).sum();
        while !put.items.is_empty() {
            self.do_what_is_due();
            let limit = if put.launcher.is_some() { u64::MAX } else { self.await_turn() };
            let Ok(group) = self.place(&mut put, limit, left_bytes) else {
                // If this fails the tombstones stay owed, and the next change or flush says why.
                return drop(self.settle());
            };
            left_bytes -= group.value_bytes();
            match &put.launcher {
                // If the caller has gone, dropping the group fails its keys.
                Some(launcher) => drop(launcher.send(group)),
                None => group.launch(None),
            }
        }
    }

    /// The items that get no place are given up, for the caller to ask again.
    fn reserve(&mut self, mut put: Put) -> Result<Group> {
        let bytes = put.items.iter().map(|item| item.bytes).sum();
        let group = self.place(&mut put, u64::MAX, bytes)?;
        self.give_up(&mut put, |item, counts| counts.queued_bytes -= Item::weight(item.bytes));
        Ok(group)
    }

    /// Makes room for the first item, and takes as many as then fit. A failure ends the whole put.
    fn place(&mut self, put: &mut Put, limit_bytes: u64, left_bytes: u64) -> Result<Group> {
        let (bytes, entry_bytes) = (put.items[0].bytes, put.items[0].entry_bytes());
        loop {
            let is_usual = self.displaced.is_none() && self.head_fits(bytes, entry_bytes);
            let checked = if is_usual { Ok(()) } else { self.check_files(Scope::Head) };
            let settled = checked.and_then(|()| self.settle());
            if let Err(error) = settled.and_then(|()| self.make_room(bytes, entry_bytes)) {
                self.refuse(put, &error);
                return Err(error);
            }
            if let Some(group) = Group::place(&self.shared, put, limit_bytes, left_bytes) {
                self.is_failing = false;
                self.rescue_bytes =
                    self.budget.rescue_bytes_max().min(self.rescue_bytes + group.value_bytes());
                return Ok(group);
            }
        }
    }

    /// Waits until more may be written, and gives how much.
    fn await_turn(&self) -> u64 {
        let state = self.shared.wait_until(|state| match state.reads {
            0 => state.writing_bytes < WINDOW_BYTES,
            _ => state.writing_bytes == 0,
        });
        if state.reads == 0 { GROUP_BYTES } else { YIELDING_GROUP_BYTES }
    }

    /// Fails the rest of a put, which has no place in the log.
    fn refuse(&mut self, put: &mut Put, error: &Error) {
        put.items.iter().for_each(|item| put.promise.set(item.index, Err(error.clone())));
        self.report("cannot store values", Some(error));
        self.give_up(put, |item, counts| item.count(counts, false));
    }

    /// Ends the claims of the items that are left, and cancels the values that they replaced.
    fn give_up(&mut self, put: &mut Put, count: impl Fn(&Item, &mut Statistics)) {
        let items = std::mem::take(&mut put.items);
        let mut state = self.shared.state();
        for item in &items {
            state.index.release(item.hash, item.ticket);
            self.owed.extend(item.replaces.then_some(item.hash));
            count(item, &mut state.counts);
        }
        drop(state);
        self.shared.progress.notify_all();
    }

    /// Logs the first failure of a run.
    fn report(&mut self, action: &str, error: Option<&Error>) {
        if let Some(error) = error
            && !std::mem::replace(&mut self.is_failing, true)
        {
            tracing::warn!("{}: {action}: {error}", self.shared.site.stem);
        }
    }
}

fn time_left(since: Option<Instant>, delay: Duration) -> Duration {
    since.map_or(Duration::MAX, |since| delay.saturating_sub(since.elapsed()))
}

/// After a panic too, nobody may be left waiting for the writer.
impl Drop for Writer {
    fn drop(&mut self) {
        let mut state = self.shared.state();
        state.is_closing = true;
        let abandoned = std::mem::take(&mut state.queue);
        drop(state);
        drop(abandoned);
        self.shared.progress.notify_all();
    }
}
