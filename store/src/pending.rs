//! A batch in flight, and the ways to learn that it has ended.

use std::pin::Pin;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};
use std::{fmt, process};

use tutti::{Code, EventFd, Result};

use crate::shared::{check_process, lock};

/// Submitted keys. Block on it, poll it, `.await` it on any executor, or have it signal an
/// [`EventFd`]. Its results are in the order of the keys.
///
/// Dropping it cancels nothing. Once it has ended, the store has let go of its memory. In a forked
/// child, it has ended and every key has failed.
#[must_use = "keys may fail or miss; wait for the results"]
pub struct Pending<T> {
    slot: Arc<Slot<T>>,
    keys: usize,
    process: u32,
    /// Cancels the reads of a get.
    pub(crate) canceller: Option<Box<dyn Fn() + Send + Sync>>,
}

struct Slot<T> {
    state: Mutex<State<T>>,
    ended: Condvar,
    start: Instant,
}

struct State<T> {
    /// `None` where a panic kept a key from being answered.
    results: Vec<Option<Result<T>>>,
    /// How long it took, once it has ended.
    took: Option<Duration>,
    task: Option<Waker>,
    event_fds: Vec<EventFd>,
}

/// The store's side of a [`Pending`], which ends when this is dropped.
pub(crate) struct Promise<T>(Arc<Slot<T>>);

pub(crate) fn pair<T: Clone>(keys: usize) -> (Promise<T>, Pending<T>) {
    let state = State { results: vec![None; keys], took: None, task: None, event_fds: vec![] };
    let slot =
        Arc::new(Slot { state: Mutex::new(state), ended: Condvar::new(), start: Instant::now() });
    (Promise(slot.clone()), Pending { slot, keys, process: process::id(), canceller: None })
}

impl<T> Promise<T> {
    pub(crate) fn set(&self, key: usize, result: Result<T>) {
        lock(&self.0.state).results[key] = Some(result);
    }
}

impl<T> Drop for Promise<T> {
    fn drop(&mut self) {
        let mut state = lock(&self.0.state);
        state.took = Some(self.0.start.elapsed());
        let (task, event_fds) = (state.task.take(), std::mem::take(&mut state.event_fds));
        drop(state);
        self.0.ended.notify_all();
        event_fds.iter().for_each(EventFd::signal);
        task.into_iter().for_each(Waker::wake);
    }
}

impl<T: Clone> Pending<T> {
    /// Blocks until every key has ended.
    pub fn wait(&self) -> Vec<Result<T>> {
        loop {
            if let Some(results) = self.results_within(Duration::from_secs(3600)) {
                return results;
            }
        }
    }

    /// Blocks for at most `timeout`. [`Code::Timeout`] cancels nothing, and waiting again is fine.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<Vec<Result<T>>> {
        self.results_within(timeout).ok_or_else(|| {
            Code::Timeout
                .error(format!("the keys are still in flight after {timeout:?}; wait again"))
        })
    }

    /// Keeps a get from starting more reads, so that it ends sooner and those keys fail.
    #[doc(hidden)]
    pub fn cancel_reads(&self) {
        self.canceller.iter().for_each(|cancel| cancel());
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        self.state().map_or(true, |state| state.took.is_some())
    }

    /// The time from its submission to its end, or to now.
    pub fn elapsed(&self) -> Duration {
        self.state().ok().and_then(|state| state.took).unwrap_or_else(|| self.slot.start.elapsed())
    }

    /// Adds 1 to `event_fd` when it ends, or now if it has.
    pub fn notify(&self, event_fd: &EventFd) -> Result<()> {
        let mut state = self.state()?;
        match state.took.is_some() {
            true => event_fd.signal(),
            false => state.event_fds.push(event_fd.clone()),
        }
        Ok(())
    }

    fn state(&self) -> Result<MutexGuard<'_, State<T>>> {
        check_process(self.process).map(|()| lock(&self.slot.state))
    }

    fn results_within(&self, timeout: Duration) -> Option<Vec<Result<T>>> {
        let state = match self.state() {
            Ok(state) => state,
            Err(error) => return Some(vec![Err(error); self.keys]),
        };
        let waited =
            self.slot.ended.wait_timeout_while(state, timeout, |state| state.took.is_none());
        let (state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        let lost = || Err(Code::Internal.error("a thread of the store panicked; open it again"));
        let results = state.results.iter().map(|result| result.clone().unwrap_or_else(lost));
        state.took.map(|_| results.collect())
    }
}

/// The waker is called on a thread of the store, so it must not block or close the store.
impl<T: Clone> Future for Pending<T> {
    type Output = Vec<Result<T>>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        if let Ok(mut state) = self.state()
            && state.took.is_none()
        {
            state.task = Some(context.waker().clone());
            return Poll::Pending;
        }
        Poll::Ready(self.wait())
    }
}

impl<T: Clone> fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").field("keys", &self.keys).field("done", &self.is_done()).finish()
    }
}
