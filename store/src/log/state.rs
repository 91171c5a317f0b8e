//! [`Log`], and what its users share. Nobody does I/O while holding the lock on its [`State`].
//!
//! Locks are taken in this order: the writer, the journals, the state, and then those of [`Common`].

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::thread::JoinHandle;
use std::time::Instant;

use rustix_futex_sync::{Condvar, Mutex, MutexGuard};
use tutti::{Code, Error, Health, Result};
use tutti_os::thread::catch_panic;

use super::Writer;
use super::lease::Leases;
use crate::admission::AdmissionGate;
use crate::backend::lock::StoreLock;
use crate::backend::space::Filesystems;
use crate::backend::{SegmentFile, StoreBackend, may_be_loss};
use crate::format::entry::Mark;
use crate::format::roster::MemberId;
use crate::format::{KeyHash, StoreId};
use crate::index::Index;
use crate::pending::panicked;
use crate::sizing::Sizing;
use crate::statistics::Statistics;

/// What a drive in a set leaves free of its filesystem, for its label and its lock.
const DISK_MARGIN_BYTES: u64 = 256 << 10;

/// What the logs of one store have in common.
pub(crate) struct Common {
    pub(crate) id: StoreId,
    /// If set, no log has a writer.
    pub(crate) is_read_only: bool,
    /// Whether another process that moves bytes has had the store open along with this owner.
    pub(crate) is_shared: AtomicBool,
    pub(crate) counts: Mutex<Statistics>,
    pub(crate) gate: Mutex<AdmissionGate>,
}

pub(crate) struct Log {
    pub(crate) backend: StoreBackend,
    pub(crate) common: Arc<Common>,
    pub(crate) member: MemberId,
    pub(super) lock: Mutex<StoreLock>,
    /// `None` if the log is read-only or closed.
    pub(super) writer: Mutex<Option<Writer>>,
    /// Held while journal pages are written, which any thread may do.
    pub(super) journals: Mutex<()>,
    pub(super) state: Mutex<State>,
    pub(super) leases: Leases,
    /// Wakes the background thread.
    pub(super) work: Condvar,
    /// Signalled whenever a reservation or a read ends.
    pub(crate) progress: Condvar,
    pub(super) thread: Mutex<Option<JoinHandle<()>>>,
}

pub(crate) struct State {
    pub(crate) index: Index,
    /// The sizes that suit this drive's share of the capacity.
    pub(crate) sizing: Arc<Sizing>,
    /// What it may take now. It differs from the share while capacity moves between drives.
    pub(crate) limit_bytes: u64,
    /// For a drive in a set, what it took and what its filesystem had when they were last measured.
    pub(crate) disk: Option<(u64, Filesystems)>,
    pub(crate) used_bytes: u64,
    /// The [`weight`](super::weight) of the puts that have begun and not ended.
    pub(crate) queued_bytes: u64,
    /// Deleted keys whose tombstones are not in a journal yet. No space is reserved until they are.
    pub(super) pending_tombstones: Vec<KeyHash>,
    /// How many tombstones there have been, and how many of those are known to survive a kill.
    pub(crate) tombstones: u64,
    pub(crate) settled_tombstones: u64,
    /// Since when some journal has had entries that are not written.
    pub(super) unjournalled_since: Option<Instant>,
    /// Since when a kill would lose some of the journal, on a backend that buffers writes.
    pub(super) unflushed_since: Option<Instant>,
    /// An error has hinted that files are gone, so the writer should look for them all.
    pub(super) suspects_loss: bool,
    /// An error has hinted that the drive has failed, so the writer should probe it.
    pub(super) suspects_fault: bool,
    /// Why the last probe failed.
    pub(crate) problem: Option<Error>,
    /// What a backend with redundancy last said of itself.
    pub(crate) health: Option<Health>,
    /// Whether the background thread has been woken since it last looked.
    pub(super) has_work: bool,
    /// Whether the writer is waiting for the reads of an evicted segment.
    pub(crate) awaits_readers: bool,
    pub(crate) is_closing: bool,
}

impl Log {
    pub(crate) fn new(
        backend: StoreBackend,
        common: Arc<Common>,
        member: MemberId,
        lock: StoreLock,
        (index, used_bytes): (Index, u64),
        sizing: Sizing,
        limit_bytes: u64,
    ) -> Arc<Self> {
        let state = State {
            index,
            sizing: sizing.into(),
            limit_bytes,
            disk: None,
            used_bytes,
            queued_bytes: 0,
            pending_tombstones: Vec::new(),
            tombstones: 0,
            settled_tombstones: 0,
            unjournalled_since: None,
            unflushed_since: None,
            suspects_loss: false,
            suspects_fault: false,
            problem: None,
            health: None,
            has_work: false,
            awaits_readers: false,
            is_closing: false,
        };
        let (writer, journals, leases, work, progress, thread) = Default::default();
        let (lock, state) = (Mutex::new(lock), Mutex::new(state));
        Self {
            backend,
            common,
            member,
            lock,
            writer,
            journals,
            state,
            leases,
            work,
            progress,
            thread,
        }
        .into()
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    pub(super) fn sizing(&self) -> Arc<Sizing> {
        self.state().sizing.clone()
    }

    pub(super) fn counts(&self) -> MutexGuard<'_, Statistics> {
        self.common.counts.lock()
    }

    /// Waits for the writer, and runs `work` as it. A panic closes the log.
    pub(crate) fn as_writer<T>(&self, work: impl FnOnce(&mut Writer) -> Result<T>) -> Result<T> {
        let mut slot = self.writer.lock();
        let absent = || if self.common.is_read_only { read_only() } else { closed() };
        let writer = slot.as_mut().ok_or_else(absent)?;
        catch_panic(|| work(writer)).unwrap_or_else(|| {
            self.stop();
            *slot = None;
            Err(panicked())
        })
    }

    /// Refuses new work, and ends every wait.
    pub(crate) fn stop(&self) {
        self.state().is_closing = true;
        self.work.notify_one();
        self.progress.notify_all();
    }

    /// Stops the log, flushes it if it `is_kept`, and lets others open the drive.
    pub(crate) fn close(&self, is_kept: bool) -> Result<()> {
        self.stop();
        let thread = self.thread.lock().take();
        drop(thread.map(JoinHandle::join));
        let flushes = is_kept && !self.common.is_read_only;
        let flushed = if flushes { self.as_writer(Writer::flush_at_close) } else { Ok(()) };
        drop(self.writer.lock().take());
        let _journals = self.journals.lock();
        let index = std::mem::take(&mut self.state().index);
        *self.lock.lock() = StoreLock::default();
        drop(index);
        flushed
    }

    pub(super) fn wake(&self, state: &mut State) {
        state.has_work = true;
        self.work.notify_one();
    }

    /// Has the writer look for whatever could have caused `error`.
    pub(crate) fn suspect(&self, error: &Error) {
        let mut state = self.state();
        state.suspects_loss |= may_be_loss(error);
        state.suspects_fault = true;
        self.wake(&mut state);
    }

    /// Why the drive cannot be used now.
    pub(crate) fn trouble(&self) -> Option<Error> {
        if self.backend.monitor.is_stalled() {
            return Some(crate::watched::stalled(&self.backend.drive_name()));
        }
        let state = self.state();
        state.problem.clone().or_else(|| state.is_closing.then(closed))
    }

    /// Lets go of a segment, whose removal may be waiting for that.
    pub(super) fn release(&self, file: Arc<SegmentFile>) {
        drop(file);
        // A waiter that has seen the file in use is asleep once the lock is free.
        drop(self.state());
        self.progress.notify_all();
    }

    /// Makes a key absent at once, and queues its tombstone. Returns whether it was present.
    pub(crate) fn delete(&self, state: &mut State, hash: KeyHash) -> bool {
        let was_present = state.index.contains(hash);
        if state.index.remove_key(hash) {
            self.queue_tombstone(state, hash);
        }
        was_present
    }

    pub(super) fn queue_tombstone(&self, state: &mut State, hash: KeyHash) {
        if !self.common.is_read_only {
            state.tombstones += 1;
            state.pending_tombstones.push(hash);
            if !state.has_work {
                self.wake(state);
            }
        }
    }

    /// Appends pending tombstones to the head's journal, and returns whether all have fitted. Only the
    /// writer may call it.
    pub(super) fn append_tombstones(&self, state: &mut State) -> bool {
        let (pending, left) = (state.pending_tombstones.len(), &mut state.pending_tombstones);
        if let Some(head) = state.index.head() {
            while left.pop_if(|hash| head.try_mark(Mark::Tombstone(*hash), 0)).is_some() {}
        }
        if state.pending_tombstones.len() < pending {
            self.note_unjournalled(state);
        }
        state.pending_tombstones.is_empty()
    }

    pub(super) fn note_unjournalled(&self, state: &mut State) {
        if state.unjournalled_since.is_none() {
            state.unjournalled_since = Some(Instant::now());
            self.wake(state);
        }
    }
}

impl State {
    /// The most that the log may take of its drive now.
    pub(crate) fn allowed_bytes(&self) -> u64 {
        let room =
            |(used_bytes, disk): (u64, Filesystems)| used_bytes.saturating_add(disk.free_bytes);
        self.limit_bytes.min(self.disk.map_or(u64::MAX, room).saturating_sub(DISK_MARGIN_BYTES))
    }

    /// Whether the filesystem of a drive in a set has no space left, or too little for a log.
    pub(crate) fn is_disk_full(&self) -> bool {
        self.disk.is_some_and(|(used_bytes, Filesystems { free_bytes, .. })| {
            let room = used_bytes.saturating_add(free_bytes).saturating_sub(DISK_MARGIN_BYTES);
            free_bytes < DISK_MARGIN_BYTES || room < self.sizing.working_bytes()
        })
    }

    /// Whether a kill could still bring back a value that has been deleted or replaced.
    pub(crate) fn has_unsettled_tombstones(&self) -> bool {
        self.settled_tombstones < self.tombstones
    }

    pub(crate) fn check_open(&self) -> Result<()> {
        if self.is_closing { Err(closed()) } else { Ok(()) }
    }
}

pub(crate) fn closed() -> Error {
    Code::NotReady.error("the store is closed; open it again")
}

pub(crate) fn read_only() -> Error {
    Code::PermissionDenied.error("the store is read-only; open it without `read_only` to change it")
}
