//! What callers, the writer and the finisher share. Nobody does I/O while holding its lock.

use std::collections::VecDeque;
use std::process;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use tutti::{Code, Error, Result};

use crate::damage::may_be_loss;
use crate::finisher::Finisher;
use crate::format::{KeyHash, StoreId};
use crate::index::Index;
use crate::site::Site;
use crate::write::Job;
use crate::{Pending, Statistics, pending};

pub(crate) struct Shared {
    pub(crate) site: Site,
    pub(crate) id: StoreId,
    /// There is no writer, and nothing may be queued for one.
    pub(crate) is_read_only: bool,
    pub(crate) finisher: Finisher,
    pub(crate) state: Mutex<State>,
    /// Wakes the writer when it has nothing to do.
    pub(crate) work: Condvar,
    /// Signalled whenever I/O ends.
    pub(crate) progress: Condvar,
}

#[derive(Default)]
pub(crate) struct State {
    pub(crate) index: Index,
    /// Changes, in the order in which they apply.
    pub(crate) queue: VecDeque<Job>,
    /// Batches of reads in flight.
    pub(crate) reads: usize,
    /// Bytes of the writes in flight that wait for no stream.
    pub(crate) writing_bytes: u64,
    /// Since when some journal has had entries that are not written.
    pub(crate) unjournalled_since: Option<Instant>,
    /// An error has hinted that files are gone, so the writer should look for them all.
    pub(crate) suspects_loss: bool,
    pub(crate) is_closing: bool,
    pub(crate) counts: Statistics,
}

impl Shared {
    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// The state, for starting new work.
    pub(crate) fn open_state(&self) -> Result<MutexGuard<'_, State>> {
        let state = self.state();
        state.check_open().map(|()| state)
    }

    pub(crate) fn check_writable(&self) -> Result<()> {
        if self.is_read_only { Err(read_only()) } else { Ok(()) }
    }

    /// The state, for starting a change.
    pub(crate) fn writable_state(&self) -> Result<MutexGuard<'_, State>> {
        self.check_writable().and_then(|()| self.open_state())
    }

    /// Has the writer look for its files, if `error` could come from their removal.
    pub(crate) fn suspect_loss(&self, state: &mut State, error: &Error) {
        if may_be_loss(error) {
            state.suspects_loss = true;
            self.work.notify_one();
        }
    }

    /// Waits for I/O to end until `is_ready`.
    pub(crate) fn wait_until(
        &self,
        mut is_ready: impl FnMut(&mut State) -> bool,
    ) -> MutexGuard<'_, State> {
        let waited = self.progress.wait_while(self.state(), |state| !is_ready(state));
        waited.unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn enqueue(&self, state: &mut State, job: Job) {
        state.queue.push_back(job);
        self.work.notify_one();
    }

    /// Makes keys absent now, and on the drives after the changes already queued. Says whether each
    /// was present.
    pub(crate) fn delete(&self, state: &mut State, hashes: &[KeyHash]) -> Vec<bool> {
        let (mut present, mut stored) = (Vec::with_capacity(hashes.len()), Vec::new());
        for &hash in hashes {
            present.push(state.index.find(hash).is_some());
            stored.extend(state.index.forget(hash).then_some(hash));
        }
        if !stored.is_empty() && !self.is_read_only {
            self.enqueue(state, Job::Delete(stored));
        }
        present
    }

    /// A [`delete`](Self::delete) that the statistics count.
    pub(crate) fn delete_for_caller(&self, state: &mut State, hashes: &[KeyHash]) -> Vec<bool> {
        let present = self.delete(state, hashes);
        state.counts.deletes += present.iter().filter(|&&present| present).count() as u64;
        present
    }

    pub(crate) fn flush(&self) -> Result<Pending<()>> {
        let (promise, flushed) = pending::pair(1);
        let mut state = self.open_state()?;
        match self.is_read_only {
            true => promise.set(0, Ok(())),
            false => self.enqueue(&mut state, Job::Flush(promise)),
        }
        Ok(flushed)
    }

    pub(crate) fn statistics(&self) -> Result<Statistics> {
        let state = self.open_state()?;
        Ok(Statistics { keys: state.index.len() as u64, ..state.counts.clone() })
    }

    pub(crate) fn note_unjournalled(&self, state: &mut State) {
        if state.unjournalled_since.is_none() {
            state.unjournalled_since = Some(Instant::now());
            self.work.notify_one();
        }
    }
}

impl State {
    pub(crate) fn check_open(&self) -> Result<()> {
        if self.is_closing {
            return Err(closed());
        }
        Ok(())
    }
}

pub(crate) fn closed() -> Error {
    Code::NotReady.error("the store is closed; open it again")
}

pub(crate) fn read_only() -> Error {
    Code::PermissionDenied.error("the store is read-only; open it without `read_only` to change it")
}

/// A panic under one of these locks must not make every later call panic too.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn spawn<T: Send + 'static>(
    name: &str,
    body: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>> {
    let spawned = thread::Builder::new().name(name.into()).spawn(body);
    spawned.map_err(|error| Error::io("cannot start a thread for the store", &error))
}

/// A forked child has none of the store's threads, and its locks may be held for ever.
pub(crate) fn check_process(owner: u32) -> Result<()> {
    if owner == process::id() {
        return Ok(());
    }
    Err(Code::InvalidArgument.error(format!(
        "the store belongs to process {owner}, of which this is a fork; open one in this process"
    )))
}
