//! The I/O that one process has in flight. It bounds the puts, lets gets go first, and tells a flush
//! and a close what to wait for.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustix_futex_sync::{Condvar, Mutex, MutexGuard};
use tutti::{ByteSize, Code, Error, Result};

use crate::log::closed;
use crate::watched::POLL_PERIOD;

/// Enough writes in flight to keep a drive busy, even if it is a stripe of several.
const WINDOW_BYTES: u64 = 64 << 20;
/// The most that one batch of writes carries, unless it is one value.
const GROUP_BYTES: u64 = 16 << 20;
/// While gets are in flight, writes go one batch of this size at a time.
const YIELDING_GROUP_BYTES: u64 = 2 << 20;

#[derive(Clone)]
pub(crate) struct Traffic(Arc<(Mutex<State>, Condvar)>);

#[derive(Default)]
struct State {
    reads: usize,
    /// How many puts are between their checks and their drives.
    beginning: usize,
    queued_bytes: u64,
    /// By drive. Writes on a GPU stream may take any time, and do not count.
    writing_bytes: Vec<u64>,
    puts: BTreeMap<u64, OpenPut>,
    last_put: u64,
    /// Whether anything has been put or deleted since the last flush.
    has_changes: bool,
    is_closing: bool,
}

struct OpenPut {
    drive: usize,
    queued_bytes: u64,
    abandon: Box<dyn FnOnce(&Error) + Send>,
}

/// Undoes one count when it is dropped.
pub(crate) struct Counted(Traffic, Count);

enum Count {
    Read,
    Beginning(u64),
    Writing(usize, u64),
    Put(u64),
}

impl Traffic {
    pub(super) fn new(drives: usize) -> Self {
        let state = State { writing_bytes: vec![0; drives], ..State::default() };
        Self(Arc::new((Mutex::new(state), Condvar::new())))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.0.lock()
    }

    fn wait_until(&self, is_ready: impl Fn(&State) -> bool) -> MutexGuard<'_, State> {
        self.0.1.wait_while(self.state(), |state| !is_ready(state))
    }

    pub(crate) fn check_open(&self) -> Result<()> {
        if self.state().is_closing { Err(closed()) } else { Ok(()) }
    }

    pub(crate) fn start_read(&self) -> Result<Counted> {
        let mut state = Some(self.state()).filter(|state| !state.is_closing).ok_or_else(closed)?;
        state.reads += 1;
        Ok(Counted(self.clone(), Count::Read))
    }

    /// Takes room in a write queue of `limit_bytes`. An empty queue accepts any size.
    pub(super) fn start_put(&self, bytes: u64, limit_bytes: u64, waits: bool) -> Result<Counted> {
        let has_room =
            |state: &State| state.queued_bytes == 0 || state.queued_bytes + bytes <= limit_bytes;
        let mut state = self.wait_until(|state| !waits || state.is_closing || has_room(state));
        if state.is_closing {
            return Err(closed());
        }
        if !has_room(&state) {
            return Err(Code::Busy.error(format!(
                "the write queue of {} is full; wait for earlier puts, or raise its limit",
                ByteSize(limit_bytes)
            )));
        }
        state.queued_bytes += bytes;
        state.beginning += 1;
        Ok(Counted(self.clone(), Count::Beginning(bytes)))
    }

    /// Counts one drive's part of a put, which has `queued_bytes` of the write queue. If the drive
    /// fails first, `abandon` is called, and must end it.
    pub(crate) fn track_put(
        &self,
        drive: usize,
        queued_bytes: u64,
        abandon: impl FnOnce(&Error) + Send + 'static,
    ) -> Counted {
        let mut state = self.state();
        state.last_put += 1;
        state.queued_bytes += queued_bytes;
        state.has_changes = true;
        let id = state.last_put;
        state.puts.insert(id, OpenPut { drive, queued_bytes, abandon: Box::new(abandon) });
        Counted(self.clone(), Count::Put(id))
    }

    pub(super) fn abandon(&self, drive: usize, error: &Error) {
        let mut state = self.state();
        let puts: Vec<_> = state.puts.extract_if(.., |_, put| put.drive == drive).collect();
        state.queued_bytes -= puts.iter().map(|(_, put)| put.queued_bytes).sum::<u64>();
        drop(state);
        puts.into_iter().for_each(|(_, put)| (put.abandon)(error));
        self.0.1.notify_all();
    }

    /// Waits until the writes in flight on a drive leave room for another batch, and returns the most
    /// bytes that it may have.
    pub(super) fn wait_for_window(&self, drive: usize) -> u64 {
        let state = self.wait_until(|state| match state.reads {
            0 => state.writing_bytes[drive] < WINDOW_BYTES,
            _ => state.writing_bytes[drive] == 0,
        });
        if state.reads == 0 { GROUP_BYTES } else { YIELDING_GROUP_BYTES }
    }

    pub(super) fn start_write(&self, drive: usize, bytes: u64) -> Counted {
        self.state().writing_bytes[drive] += bytes;
        Counted(self.clone(), Count::Writing(drive, bytes))
    }

    pub(crate) fn set_has_changes(&self, has_changes: bool) -> bool {
        std::mem::replace(&mut self.state().has_changes, has_changes)
    }

    /// Waits for the puts that have been submitted so far.
    pub(crate) fn wait_for_puts(&self) {
        let last = self.state().last_put;
        drop(
            self.wait_until(|state| state.puts.first_key_value().is_none_or(|(&id, _)| id > last)),
        );
    }

    /// Refuses new work, and waits for the rest. Once a drive `hangs`, it waits for no get.
    pub(crate) fn close(&self, hangs: impl Fn() -> bool) {
        self.state().is_closing = true;
        self.0.1.notify_all();
        drop(self.wait_until(|state| state.beginning + state.puts.len() == 0));
        let is_reading = |state: &mut State| state.reads > 0;
        while self.0.1.wait_timeout_while(self.state(), POLL_PERIOD, is_reading).0.reads > 0
            && !hangs()
        {}
    }
}

impl Counted {
    /// Gives back a put's room in the write queue, ahead of its end.
    pub(super) fn leave_queue(&self) {
        let Count::Put(id) = &self.1 else { return };
        let state = &mut *self.0.state();
        state.queued_bytes -=
            state.puts.get_mut(id).map_or(0, |put| std::mem::take(&mut put.queued_bytes));
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.leave_queue();
        let (mut state, mut ended) = (self.0.state(), None);
        match self.1 {
            Count::Read => state.reads -= 1,
            Count::Beginning(bytes) => {
                state.beginning -= 1;
                state.queued_bytes -= bytes;
            }
            Count::Writing(drive, bytes) => state.writing_bytes[drive] -= bytes,
            Count::Put(id) => ended = state.puts.remove(&id),
        }
        // A wake is a system call, and only puts and a close wait for gets.
        let has_waiter =
            !matches!(self.1, Count::Read) || !state.puts.is_empty() || state.is_closing;
        drop((state, ended));
        if has_waiter {
            self.0.0.1.notify_all();
        }
    }
}
