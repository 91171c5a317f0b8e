//! [`Pending`], the caller's handle on submitted keys, and [`Promise`], the store's side of it. The
//! waiting is done by the same [`Latch`] as for the runtime's batches.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use rustix_futex_sync::Mutex;
use tutti::{Code, Error, EventFd, Latch, Result};
use tutti_os::fork::Process;

/// Submitted keys. Block on it, poll it, `.await` it on any executor, or have it signal an
/// [`EventFd`]. Its results are in the order of the keys.
///
/// Dropping it cancels nothing. Once it has ended, the store has let go of its memory. In a forked
/// child, it has ended and every key has failed.
#[must_use = "keys may fail or miss; wait for the results"]
pub struct Pending<T> {
    results: Arc<Results<T>>,
    keys: usize,
    pub(crate) process: Process,
    /// They cancel the reads of a get.
    pub(crate) cancellers: Vec<Box<dyn Fn() + Send + Sync>>,
}

struct Results<T> {
    /// `None` until a key has its result, and for good if a panic kept it from getting one.
    by_key: Mutex<Vec<Option<Result<T>>>>,
    submitted_at: Instant,
    /// What is dropped just before the keys end. `None` after that.
    kept: Mutex<Option<Vec<Box<dyn Send>>>>,
    /// Set to the time that the keys took, when they have ended.
    ended: Latch<Duration>,
}

/// Collects the results of a [`Pending`], which ends when this is dropped.
pub(crate) struct Promise<T>(Arc<Results<T>>);

pub(crate) fn pair<T: Clone>(keys: usize) -> (Promise<T>, Pending<T>) {
    pair_of(vec![None; keys])
}

/// Each key has `default` until it gets another result.
pub(crate) fn pair_with<T: Clone>(keys: usize, default: T) -> (Promise<T>, Pending<T>) {
    pair_of(vec![Some(Ok(default)); keys])
}

fn pair_of<T>(by_key: Vec<Option<Result<T>>>) -> (Promise<T>, Pending<T>) {
    let (keys, by_key, kept) = (by_key.len(), Mutex::new(by_key), Mutex::new(Some(Vec::new())));
    let (submitted_at, process) = (Instant::now(), Process::current());
    let results = Arc::new(Results { by_key, submitted_at, kept, ended: Latch::default() });
    (Promise(results.clone()), Pending { results, keys, process, cancellers: Vec::new() })
}

pub(crate) fn panicked() -> Error {
    Code::Internal.error("a thread of the store panicked; open it again")
}

impl<T> Promise<T> {
    pub(crate) fn set(&self, key: usize, result: Result<T>) {
        self.0.by_key.lock()[key] = Some(result);
    }

    /// Fails those of `keys` that have no result yet.
    pub(crate) fn fail_rest(&self, keys: &[usize], error: &Error) {
        let mut by_key = self.0.by_key.lock();
        keys.iter().for_each(|&key| _ = by_key[key].get_or_insert_with(|| Err(error.clone())));
    }
}

impl<T> Drop for Promise<T> {
    fn drop(&mut self) {
        let kept = self.0.kept.lock().take();
        drop(kept);
        self.0.ended.set(self.0.submitted_at.elapsed());
    }
}

impl<T: Clone> Pending<T> {
    /// Blocks until every key has ended.
    pub fn wait(&self) -> Vec<Result<T>> {
        self.results_within(Duration::MAX).expect("a wait with no limit does not time out")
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
        self.cancellers.iter().for_each(|cancel| cancel());
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        !self.process.is_current() || self.results.ended.get().is_some()
    }

    /// The time from its submission to its end, or to now.
    pub fn elapsed(&self) -> Duration {
        self.results.ended.get().copied().unwrap_or_else(|| self.results.submitted_at.elapsed())
    }

    /// Adds 1 to `event_fd` when it ends, or now if it has.
    pub fn notify(&self, event_fd: &EventFd) -> Result<()> {
        self.process.check().map(|()| self.results.ended.notify(event_fd))
    }

    /// Drops `guard` when the keys end, or now if they have.
    pub(crate) fn keep_until_ended(&self, guard: impl Send + 'static) {
        if let Some(kept) = &mut *self.results.kept.lock() {
            kept.push(Box::new(guard));
        }
    }

    fn results_within(&self, timeout: Duration) -> Option<Vec<Result<T>>> {
        if let Err(error) = self.process.check() {
            return Some(vec![Err(error); self.keys]);
        }
        self.results.ended.wait(timeout)?;
        let result = |set: &Option<Result<T>>| set.clone().unwrap_or_else(|| Err(panicked()));
        Some(self.results.by_key.lock().iter().map(result).collect())
    }
}

/// The waker is called on a thread of the store, so it must not block or close the store.
impl<T: Clone> Future for Pending<T> {
    type Output = Vec<Result<T>>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        if !self.is_done() {
            self.results.ended.register_waker(context.waker());
        }
        self.results_within(Duration::ZERO).map_or(Poll::Pending, Poll::Ready)
    }
}

impl<T: Clone> fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").field("keys", &self.keys).field("done", &self.is_done()).finish()
    }
}
