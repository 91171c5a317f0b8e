//! One call's transfer: how far its blocks have got, and whether the cache's memory may still be
//! touched.

use std::fmt;
use std::ops::{Deref, Range};
use std::sync::Arc;
use std::time::Duration;

use rustix_futex_sync::{Condvar, Mutex, MutexGuard};
use tutti::{BorrowedMemory, Code, Copier, CopyRange, Error, Result, Staging, StreamMark};

use super::layout::Layout;
use crate::pending::{self, Pending, Promise};

/// Blocks on their way to or from a [`PagedCache`](crate::PagedCache). It is a [`Pending`] with a
/// result for each key, and dropping it cancels nothing.
#[must_use = "keys may fail or miss; wait for the results"]
pub struct Transfer {
    pending: Pending<bool>,
    state: Arc<TransferState>,
}

pub(super) struct TransferSpec {
    pub(super) layout: Arc<Layout>,
    pub(super) namespace: Arc<str>,
    pub(super) keys: Vec<Vec<u8>>,
    pub(super) blocks: Vec<u32>,
    /// A *step* is a range of layers whose pages move together.
    pub(super) steps: Vec<Range<usize>>,
    pub(super) after: Option<StreamMark>,
}

pub(super) struct TransferState {
    pub(super) spec: TransferSpec,
    progress: Mutex<Progress>,
    advanced: Condvar,
}

struct Progress {
    /// For each key, its first failure or miss so far, and how many of its steps are left.
    keys: Vec<(Result<bool>, usize)>,
    /// For each step, how many keys have yet to get through it.
    keys_left: Vec<usize>,
    all_hit: bool,
    moved_bytes: u64,
    /// How many threads are touching the cache's memory.
    copies: usize,
    is_cancelled: bool,
    /// The borrowed cache memory and the promise. `None` once the transfer has ended.
    open: Option<(Arc<BorrowedMemory>, Promise<bool>)>,
}

pub(super) fn cancelled() -> Error {
    Code::NotReady.error("the transfer was cancelled")
}

impl TransferState {
    pub(super) fn start(spec: TransferSpec, borrowed: BorrowedMemory) -> (Arc<Self>, Transfer) {
        let (keys, steps) = (spec.keys.len(), spec.steps.len());
        let (promise, pending) = pending::pair(keys);
        let progress = Mutex::new(Progress {
            keys: vec![(Ok(true), steps); keys],
            keys_left: vec![keys; steps],
            all_hit: true,
            moved_bytes: 0,
            copies: 0,
            is_cancelled: false,
            open: Some((borrowed.into(), promise)),
        });
        let state = Arc::new(Self { spec, progress, advanced: Condvar::new() });
        state.end_if_done(state.progress.lock());
        (state.clone(), Transfer { pending, state })
    }

    pub(super) fn is_cancelled(&self) -> bool {
        self.progress.lock().is_cancelled
    }

    pub(super) fn cancel(&self) {
        let mut progress = self.progress.lock();
        progress.is_cancelled = true;
        self.end_if_done(progress);
    }

    pub(super) fn wait_for_stream(&self) -> Result<()> {
        self.spec.after.as_ref().map_or(Ok(()), StreamMark::wait)
    }

    /// Copies between buffers and the cache. It fails if a cancel came before the copy's end, as the
    /// caller may have changed the blocks since.
    pub(super) fn copy<'a>(
        &self,
        copier: &mut Copier,
        batch: impl Iterator<Item = (&'a mut Staging, &'a [CopyRange])>,
    ) -> Result<()> {
        let mut progress = self.progress.lock();
        let open = progress.open.as_ref().filter(|_| !progress.is_cancelled);
        let borrowed = open.ok_or_else(cancelled)?.0.clone();
        progress.copies += 1;
        drop(progress);
        let copied = copier.copy(&borrowed, batch);
        drop(borrowed);
        let mut progress = self.progress.lock();
        progress.copies -= 1;
        let is_cancelled = progress.is_cancelled;
        if is_cancelled || progress.keys_left.iter().all(|&left| left == 0) {
            self.end_if_done(progress);
        }
        if is_cancelled { Err(cancelled()) } else { copied }
    }

    /// Records the results of `steps` for some keys.
    pub(super) fn record(
        &self,
        steps: Range<usize>,
        moved_bytes: usize,
        results: impl Iterator<Item = (usize, Result<bool>)>,
    ) {
        let (mut progress, mut count) = (self.progress.lock(), 0);
        for (key, result) in results {
            progress.all_hit &= result == Ok(true);
            let (so_far, steps_left) = &mut progress.keys[key];
            // A key that was abandoned has had its result.
            if *steps_left > 0 {
                (*steps_left, count) = (*steps_left - steps.len(), count + 1);
                if *so_far == Ok(true) {
                    *so_far = result;
                }
            }
        }
        progress.moved_bytes += moved_bytes as u64;
        let keys_left = &mut progress.keys_left[steps];
        keys_left.iter_mut().for_each(|left| *left -= count);
        if keys_left.contains(&0) {
            self.end_if_done(progress);
        }
    }

    /// Records the final results of keys that need no I/O.
    pub(super) fn finish_keys(&self, results: impl Iterator<Item = (usize, Result<bool>)>) {
        self.record(0..self.spec.steps.len(), 0, results);
    }

    /// Fails those of a put's `keys` that have no result yet, as their drive may never answer.
    pub(super) fn abandon(&self, keys: &[usize], error: &Error) {
        self.finish_keys(keys.iter().map(|&key| (key, Err(error.clone()))));
    }

    /// Each key's result so far.
    pub(super) fn results(&self, keys: Range<usize>) -> Vec<Result<bool>> {
        self.progress.lock().keys[keys].iter().map(outcome).collect()
    }

    pub(super) fn wait(&self) {
        drop(self.advanced.wait_while(self.progress.lock(), |it| it.open.is_some()));
    }

    pub(super) fn has_ended(&self) -> bool {
        self.progress.lock().open.is_none()
    }

    fn end_if_done(&self, mut progress: MutexGuard<'_, Progress>) {
        let is_due = match progress.is_cancelled {
            true => progress.copies == 0,
            false => progress.copies == 0 && progress.keys_left.iter().all(|&left| left == 0),
        };
        let ending = progress.open.take_if(|_| is_due);
        if let Some((_, promise)) = &ending {
            progress.keys.iter().enumerate().for_each(|(key, it)| promise.set(key, outcome(it)));
            progress.all_hit &= progress.keys_left.iter().all(|&left| left == 0);
        }
        drop(progress);
        // This ends the borrow of the memory first, and then the promise.
        drop(ending);
        self.advanced.notify_all();
    }
}

fn outcome((so_far, steps_left): &(Result<bool>, usize)) -> Result<bool> {
    if *steps_left > 0 && *so_far == Ok(true) { Err(cancelled()) } else { so_far.clone() }
}

impl Transfer {
    /// Blocks until a get has dealt with this layer and all before it, for every key. `true` says
    /// that their pages are in the cache, and `false` that some key has missed or failed.
    ///
    /// [`Code::Timeout`] cancels nothing, and waiting again is fine.
    pub fn wait_for_layer(&self, layer: usize, timeout: Duration) -> Result<bool> {
        self.pending.process.check()?;
        let TransferState { spec, progress, advanced } = &*self.state;
        let Some(step) = spec.steps.iter().position(|layers| layers.contains(&layer)) else {
            let last = spec.layout.layers.len() - 1;
            return Err(Code::OutOfRange
                .error(format!("there is no layer {layer}; choose from 0 to {last}")));
        };
        let is_behind = |progress: &mut Progress| {
            progress.open.is_some() && progress.keys_left[..=step].iter().any(|&left| left > 0)
        };
        let (mut progress, _) = advanced.wait_timeout_while(progress.lock(), timeout, is_behind);
        if is_behind(&mut progress) {
            let message = format!("layer {layer} is still in flight after {timeout:?}; wait again");
            return Err(Code::Timeout.error(message));
        }
        Ok(progress.all_hit)
    }

    /// Ends it as soon as no copy is touching the cache, even if a drive hangs. Keys that are not done
    /// fail with [`Code::NotReady`].
    ///
    /// The blocks of a put may be changed as soon as this returns. One of its keys that fails may
    /// still be stored, and then has what its block held before the cancel.
    pub fn cancel(&self) {
        if self.pending.process.is_current() {
            self.state.cancel();
        }
    }

    /// The bytes that have been read or written so far.
    pub fn moved_bytes(&self) -> u64 {
        self.pending.process.check().map_or(0, |()| self.state.progress.lock().moved_bytes)
    }
}

impl Deref for Transfer {
    type Target = Pending<bool>;

    fn deref(&self) -> &Pending<bool> {
        &self.pending
    }
}

impl fmt::Debug for Transfer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Transfer").field(&self.pending).finish()
    }
}
