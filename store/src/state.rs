//! What the callers and the threads of an open store share. Nobody does I/O while holding its lock.

use std::collections::{HashSet, VecDeque};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::time::Instant;

use rustix_futex_sync::{Condvar, Mutex, MutexGuard};
use tutti::{Batch, Code, Error, Outcome, Result};
use tutti_os::thread::BackgroundThread;

use crate::admission::AdmissionGate;
use crate::backend::{StoreBackend, may_be_loss};
use crate::format::entry::check_keys;
use crate::format::{KeyHash, Prefix, StoreId};
use crate::index::Index;
use crate::pending::{self, Pending};
use crate::queue::WriterJob;
use crate::sizing::Sizing;
use crate::statistics::Statistics;

pub(crate) struct StoreCore {
    pub(crate) backend: StoreBackend,
    pub(crate) id: StoreId,
    /// If set, there is no writer thread, and nothing may be queued for one.
    pub(crate) is_read_only: bool,
    pub(crate) sizing: Sizing,
    /// Acts on batches as they end. An I/O thread must not, as freeing a caller's memory may block.
    pub(crate) completions: Arc<BackgroundThread>,
    pub(crate) state: Mutex<State>,
    /// Wakes the writer when it has nothing to do.
    pub(crate) work: Condvar,
    /// Signalled whenever I/O ends.
    pub(crate) progress: Condvar,
}

#[derive(Default)]
pub(crate) struct State {
    pub(crate) index: Index,
    /// The changes that wait for the writer, in the order in which they apply.
    pub(crate) queue: VecDeque<WriterJob>,
    /// How many batches of reads are in flight. Closing waits for them, and puts yield to them.
    pub(crate) reads: usize,
    /// The bytes of the writes in flight, not counting those that a stream or a client makes.
    pub(crate) writing_bytes: u64,
    /// Since when some journal has had entries that are not written.
    pub(crate) unjournalled_since: Option<Instant>,
    /// An error has hinted that files are gone, so the writer should look for them all.
    pub(crate) suspects_loss: bool,
    pub(crate) is_closing: bool,
    pub(crate) gate: AdmissionGate,
    pub(crate) counts: Statistics,
}

impl StoreCore {
    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Locks the state in order to start new work. Fails if the store is closing.
    pub(crate) fn open_state(&self) -> Result<MutexGuard<'_, State>> {
        let state = self.state();
        state.check_open().map(|()| state)
    }

    pub(crate) fn check_writable(&self) -> Result<()> {
        if self.is_read_only { Err(read_only()) } else { Ok(()) }
    }

    /// Locks the state in order to start a change. Fails if the store is closing or read-only.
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

    /// Blocks until `is_ready`, which is tried again each time that some I/O ends.
    pub(crate) fn wait_until(
        &self,
        mut is_ready: impl FnMut(&mut State) -> bool,
    ) -> MutexGuard<'_, State> {
        self.progress.wait_while(self.state(), |state| !is_ready(state))
    }

    /// Runs `action` on the completion thread once `batch` has ended, whether or not anyone waits.
    pub(crate) fn when_ended(&self, batch: Batch, action: impl FnOnce(&Outcome) + Send + 'static) {
        let callback = Arc::new(Callback(Mutex::new(None)));
        let waker = Waker::from(callback.clone());
        let mut slot = callback.0.lock();
        let (_, batch, _) = slot.insert((self.completions.clone(), batch, action));
        let has_ended = Pin::new(batch).poll(&mut Context::from_waker(&waker)).is_ready();
        drop(slot);
        if has_ended {
            waker.wake();
        }
    }

    /// Checks the keys' lengths, and hashes them.
    pub(crate) fn hashes(
        &self,
        prefix: &Prefix,
        keys: &[impl AsRef<[u8]>],
    ) -> Result<Vec<KeyHash>> {
        check_keys(keys)?;
        Ok(keys.iter().map(|key| self.id.hash(prefix, key.as_ref())).collect())
    }

    pub(crate) fn contains(&self, hashes: &[KeyHash]) -> Result<Vec<bool>> {
        let state = self.open_state()?;
        Ok(hashes.iter().map(|&hash| state.index.contains(hash)).collect())
    }

    pub(crate) fn enqueue(&self, state: &mut State, job: WriterJob) {
        state.queue.push_back(job);
        self.work.notify_one();
    }

    /// Makes keys absent at once, and queues their tombstones. Returns whether each key was present.
    pub(crate) fn delete(&self, state: &mut State, hashes: &[KeyHash]) -> Vec<bool> {
        let (mut present, mut stored) = (Vec::with_capacity(hashes.len()), Vec::new());
        for &hash in hashes {
            present.push(state.index.contains(hash));
            stored.extend(state.index.remove_key(hash).then_some(hash));
        }
        if !stored.is_empty() && !self.is_read_only {
            self.enqueue(state, WriterJob::Delete(stored));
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
            false => self.enqueue(&mut state, WriterJob::Flush(promise)),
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

/// The waker of a batch, which hands the batch and its action to the completion thread.
struct Callback<F>(Mutex<Option<(Arc<BackgroundThread>, Batch, F)>>);

impl<F: FnOnce(&Outcome) + Send + 'static> Wake for Callback<F> {
    fn wake(self: Arc<Self>) {
        let Some((thread, batch, action)) = self.0.lock().take() else { return };
        thread.run(move || action(&batch.wait()));
    }
}

impl State {
    /// Says for each key whether a gated put goes ahead. The gate is asked only about new keys, as one
    /// that has a value must lose it.
    pub(crate) fn admit(&mut self, hashes: &[KeyHash]) -> Vec<bool> {
        let mut admitted = vec![true; hashes.len()];
        let is_new = |&position: &usize| !self.index.would_replace(hashes[position]);
        let new: Vec<_> = (0..hashes.len()).filter(is_new).collect();
        let offered: Vec<_> = new.iter().map(|&position| hashes[position]).collect();
        let decisions = self.gate.admit(&offered, self.index.len(), self.counts.hits);
        // A key that is in the batch twice gets one decision, so that its last value wins.
        let stored = offered.iter().zip(decisions).filter_map(|(hash, is)| is.then_some(hash));
        let stored: HashSet<_> = stored.collect();
        for position in new.into_iter().filter(|&at| !stored.contains(&hashes[at])) {
            admitted[position] = false;
            self.counts.refused_puts += 1;
        }
        admitted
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
