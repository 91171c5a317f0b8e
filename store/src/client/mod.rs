//! One process's use of a store, whether or not that process is the owner.
//!
//! | File | Job |
//! |---|---|
//! | `link.rs` | Carries requests to one owner |
//! | `watcher.rs` | Finds the owner or becomes it, and does so again whenever that link breaks |
//! | `locate.rs`, `reserve.rs` | Ask where values are, and where they may go |
//! | `get.rs`, `put.rs` | Move values between the drives and the caller's memory |
//! | `traffic.rs` | Counts the I/O in flight, for limits, flushes and closing |
//! | `lookups.rs` | [`Lookups`](crate::Lookups), a client that moves no bytes |

pub(crate) mod get;
pub(crate) mod link;
pub(crate) mod locate;
pub(crate) mod lookups;
pub(crate) mod put;
pub(crate) mod reserve;
pub(crate) mod traffic;
mod watcher;

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use link::Link;
use rustix_futex_sync::{Condvar, Mutex};
use traffic::Traffic;
use tutti::{Batch, Code, Error, Outcome, Result};
use tutti_os::thread::BackgroundThread;
pub(crate) use watcher::Seeker;

use crate::backend::StoreBackend;
use crate::backend::monitor::Watch;
use crate::drives::ListedDrive;
use crate::log::closed;

/// How long gets and puts wait for a new owner, from when the last one ended.
const HANDOVER_WAIT: Duration = Duration::from_secs(3);
/// How long a call that has no way to miss waits for an owner.
const OWNER_WAIT: Duration = Duration::from_secs(10);

pub(crate) struct Client {
    pub(crate) drives: Vec<ListedDrive>,
    /// For each drive, the threads of its puts. A drive that hangs then holds up no other.
    lanes: Vec<Option<Lane>>,
    /// Finishes gets. An I/O thread must not, as freeing a caller's memory may block.
    completions: Option<Arc<BackgroundThread>>,
    pub(crate) traffic: Traffic,
    connection: Mutex<Connection>,
    relinked: Condvar,
    watcher: Mutex<Option<JoinHandle<Result<()>>>>,
}

struct Lane {
    /// Reserves space and submits writes, one put at a time.
    submitter: BackgroundThread,
    /// Commits the writes that have ended.
    committer: Arc<BackgroundThread>,
}

struct Connection {
    /// The latest link, which may be broken.
    link: Arc<Link>,
    /// Why the last try to make another failed.
    failure: Option<Error>,
    is_closing: bool,
}

/// How long a call waits while the store has no owner that answers.
#[derive(Clone, Copy)]
pub(crate) enum Patience {
    None,
    /// For a handover, but not for an owner that is stopped.
    Handover,
    Long,
}

/// Why a call failed.
pub(crate) enum CallError {
    /// No owner answered, which for a get is a miss.
    NoOwner(Error),
    Other(Error),
}

impl From<CallError> for Error {
    fn from(error: CallError) -> Self {
        let (CallError::NoOwner(error) | CallError::Other(error)) = error;
        error
    }
}

/// Gives `absent` in place of [`CallError::NoOwner`].
pub(crate) fn or_miss<T>(result: Result<T, CallError>, absent: impl FnOnce() -> T) -> Result<T> {
    match result {
        Err(CallError::NoOwner(_)) => Ok(absent()),
        result => Ok(result?),
    }
}

impl Client {
    /// Returns once it owns the store or is attached to the owner, or knows that the owner is stopped.
    pub(crate) fn open(seeker: Seeker) -> Result<Arc<Self>> {
        let drives = seeker.drives.clone();
        let lane = |drive: &ListedDrive| {
            let start = || {
                let submitter = BackgroundThread::start("tutti-store-put")?;
                Ok(Lane {
                    submitter,
                    committer: BackgroundThread::start("tutti-store-end")?.into(),
                })
            };
            (drive.backend.is_ok() && seeker.puts_values()).then(start).transpose()
        };
        let lanes = drives.iter().map(lane).collect::<Result<_>>()?;
        let completions = (!drives.is_empty()).then(|| BackgroundThread::start("tutti-store-get"));
        let completions = completions.transpose()?.map(Arc::new);
        seeker.start(|link| {
            let connection = Mutex::new(Connection { link, failure: None, is_closing: false });
            let (traffic, (relinked, watcher)) = (Traffic::new(drives.len()), Default::default());
            Self { drives, lanes, completions, traffic, connection, relinked, watcher }
        })
    }

    pub(crate) fn backend(&self, drive: usize) -> Result<&StoreBackend> {
        backend(&self.drives, drive)
    }

    /// A drive's backend, unless the drive hangs. Another thread would only hang with it.
    pub(crate) fn working_backend(&self, drive: usize) -> Result<&StoreBackend> {
        match self.hangs(drive) {
            true => Err(crate::watched::stalled(&self.drives[drive].name)),
            false => self.backend(drive),
        }
    }

    /// Runs `job` after the earlier puts of a drive have been submitted.
    pub(crate) fn queue_put(&self, drive: usize, job: impl FnOnce() + Send + 'static) {
        self.lanes[drive].iter().zip([job]).for_each(|(lane, job)| lane.submitter.run(job));
    }

    /// The latest link, even if it is broken.
    pub(crate) fn last_link(&self) -> Arc<Link> {
        self.connection.lock().link.clone()
    }

    /// Runs `call` on the link to the owner. If that owner ends meanwhile, it runs again on the next.
    pub(crate) fn with_link<T>(
        &self,
        patience: Patience,
        mut call: impl FnMut(&Arc<Link>) -> Result<T>,
    ) -> Result<T, CallError> {
        let mut first_failure = None;
        loop {
            let link = self.link(patience, &mut first_failure)?;
            match call(&link) {
                Err(_) if link.breakage().is_some() => self.relinked.notify_all(),
                result => return result.map_err(CallError::Other),
            }
        }
    }

    fn link(
        &self,
        patience: Patience,
        waiting_since: &mut Option<Instant>,
    ) -> Result<Arc<Link>, CallError> {
        let mut connection = self.connection.lock();
        loop {
            if connection.is_closing {
                return Err(CallError::Other(closed()));
            }
            let Some((broken_at, cause)) = connection.link.breakage() else {
                return Ok(connection.link.clone());
            };
            let deadline = match patience {
                Patience::Long => *waiting_since.get_or_insert_with(Instant::now) + OWNER_WAIT,
                Patience::Handover if cause.code() != Code::Timeout => {
                    *waiting_since.get_or_insert(*broken_at) + HANDOVER_WAIT
                }
                _ => *broken_at,
            };
            let left = deadline.saturating_duration_since(Instant::now());
            if left.is_zero() {
                return Err(CallError::NoOwner(
                    connection.failure.as_ref().unwrap_or(cause).clone(),
                ));
            }
            connection = self.relinked.wait_timeout(connection, left).0;
        }
    }

    /// Detaches or, in the owner, flushes and lets another process take over. No I/O may be in flight,
    /// except on drives that hang.
    pub(crate) fn close(&self) -> Result<()> {
        let mut connection = self.connection.lock();
        connection.is_closing = true;
        connection.link.detach(closed());
        drop(connection);
        self.relinked.notify_all();
        let watcher = self.watcher.lock().take();
        let closed = watcher.map_or(Ok(Ok(())), JoinHandle::join);
        for (drive, lane) in self.lanes.iter().enumerate() {
            if let Some(lane) = lane.as_ref().filter(|_| !self.hangs(drive)) {
                lane.submitter.stop();
                lane.committer.stop();
            }
        }
        self.completions.iter().for_each(|thread| thread.stop());
        closed.unwrap_or_else(|_| Err(crate::pending::panicked()))
    }

    /// Whether this process has a call to a drive of a set that is overdue.
    pub(crate) fn hangs(&self, drive: usize) -> bool {
        self.backend(drive).is_ok_and(|backend| backend.monitor.is_stalled() && backend.is_in_set)
    }
}

/// The backend of a drive that the owner has named.
pub(crate) fn backend(drives: &[ListedDrive], drive: usize) -> Result<&StoreBackend> {
    let listed = drives.get(drive).ok_or_else(crate::protocol::message::unexpected)?;
    listed.backend.as_ref().map_err(Error::clone)
}

/// Runs `action` on `thread` once `batch` has ended, whether or not anyone waits. `watch` ends with the
/// batch, as `thread` may be held up by another drive.
fn when_ended(
    thread: &Arc<BackgroundThread>,
    batch: Batch,
    watch: Option<Watch>,
    action: impl FnOnce(Outcome) + Send + 'static,
) {
    let callback = Arc::new(Callback(Mutex::new(None)));
    let waker = Waker::from(callback.clone());
    let mut slot = callback.0.lock();
    let Waiting { batch, .. } =
        slot.insert(Waiting { thread: thread.clone(), batch, watch, action });
    let has_ended = Pin::new(batch).poll(&mut Context::from_waker(&waker)).is_ready();
    drop(slot);
    if has_ended {
        waker.wake();
    }
}

/// The waker of a batch, which hands the batch and its action to a thread.
struct Callback<F>(Mutex<Option<Waiting<F>>>);

struct Waiting<F> {
    thread: Arc<BackgroundThread>,
    batch: Batch,
    watch: Option<Watch>,
    action: F,
}

impl<F: FnOnce(Outcome) + Send + 'static> Wake for Callback<F> {
    fn wake(self: Arc<Self>) {
        let Some(Waiting { thread, batch, watch, action }) = self.0.lock().take() else { return };
        drop(watch);
        thread.run(move || action(batch.wait()));
    }
}
