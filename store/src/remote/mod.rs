//! The remote level: a bucket that several nodes' stores share.
//!
//! Each process talks to the bucket by itself. No failure of the bucket reaches a caller: it is a miss,
//! or a value that is not uploaded.
//!
//! An object is named after its first key. A plain put gives each value an object. An engine that knows
//! a request's whole *chain* of keys cuts it into *spans* of equal length, and an object then holds a run
//! of keys within one span. A reader starts at each span's first key, and goes on from the first key
//! that this object lacks, so all spans are read at once and requests that diverge share their start.
//!
//! | File | Job |
//! |---|---|
//! | `download.rs`, `walk.rs` | Find keys in the bucket, and read and verify their values |
//! | `sinks.rs` | Deliver them to the caller |
//! | `upload.rs`, `pack.rs` | Queue values, and read them from the drives into objects |
//! | `bucket.rs` | Names objects, and removes them |
//! | `backoff.rs`, `budget.rs`, `names.rs` | Rest a bucket that fails, bound the memory, and take turns at an object |

mod backoff;
pub(crate) mod bucket;
mod budget;
pub(crate) mod download;
mod names;
mod pack;
pub(crate) mod sinks;
pub(crate) mod upload;
mod walk;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use backoff::{Backoff, Warning};
use bucket::Bucket;
use budget::Budget;
use names::NameLocks;
use rustix_futex_sync::Mutex;
use sinks::Deliverer;
use tutti::{Error, Result, StorageRuntime};
use tutti_os::thread::{catch_panic, spawn};
use tutti_os::thread_pool::{Task, ThreadPool};
use upload::Uploads;
use walk::{Knowledge, Progress};

use crate::client::{Client, Patience};
use crate::format::Stamp;
use crate::options::Options;
use crate::protocol::message::{Reply, Request, expect_reply};
use crate::protocol::remote::RemoteReport;

/// Each thread has one request in flight. They start as they are needed.
const DOWNLOAD_THREADS_MAX: usize = 256;
const UPLOAD_THREADS_MAX: usize = 32;
const DOWNLOAD_BYTES_MAX: u64 = 1 << 30;
/// How long a close waits for uploads that are moving.
pub(crate) const CLOSE_WAIT: Duration = Duration::from_secs(30);

pub(crate) struct Remote {
    bucket: Bucket,
    client: Arc<Client>,
    /// The store's runtime. The bucket has its own.
    runtime: Arc<StorageRuntime>,
    options: Options,
    /// Reads and writes back off separately, as a bucket that is full can still be read.
    reads: Backoff,
    writes: Backoff,
    warning: Warning,
    download_budget: Budget,
    /// By the first key of a read of values, so that calls which share a prefix fetch it once.
    fetching: NameLocks,
    /// The values that are being put on the drives. Its holders wait for no download's memory.
    storing: NameLocks,
    progress: Mutex<Progress>,
    /// The size of the last object of one value, which is the first guess for the next.
    last_object_bytes: AtomicU64,
    deliverer: Deliverer,
    knowledge: Mutex<Knowledge>,
    uploads: Uploads,
    /// By [`Lane`]. `None` once it is closed.
    pools: Mutex<Option<[ThreadPool<Job>; 3]>>,
    is_closing: AtomicBool,
}

#[derive(Clone, Copy)]
enum Lane {
    Download,
    /// One thread reads values for uploads, ahead of them and in the order of their puts.
    ReadBack,
    Upload,
}

struct Job(Box<dyn FnOnce() + Send>);

impl Task for Job {
    const THREAD_NAME: &str = "tutti-remote";
    const STACK_BYTES: usize = 1 << 20;
    type WorkerState = ();

    fn run(self, (): &mut (), mark_idle: impl FnOnce()) {
        catch_panic(self.0);
        mark_idle();
    }
}

impl Remote {
    pub(crate) fn new(
        bucket: Bucket,
        client: Arc<Client>,
        runtime: Arc<StorageRuntime>,
        options: &Options,
    ) -> Arc<Self> {
        let pools = [DOWNLOAD_THREADS_MAX, 1, UPLOAD_THREADS_MAX];
        Arc::new(Self {
            bucket,
            client,
            runtime,
            options: options.clone(),
            reads: Backoff::default(),
            writes: Backoff::default(),
            warning: Warning::default(),
            download_budget: Budget::new(DOWNLOAD_BYTES_MAX),
            fetching: NameLocks::default(),
            storing: NameLocks::default(),
            progress: Mutex::default(),
            last_object_bytes: 0.into(),
            deliverer: Deliverer::default(),
            knowledge: Mutex::default(),
            uploads: Uploads::default(),
            pools: Mutex::new(Some(pools.map(|threads| ThreadPool::new(threads, None)))),
            is_closing: false.into(),
        })
    }

    /// Runs `work` in the background. If it cannot, `work` is dropped.
    fn run(self: &Arc<Self>, lane: Lane, work: impl FnOnce(&Arc<Self>) + Send + 'static) {
        let own = self.clone();
        let job = Job(Box::new(move || work(&own)));
        let refused = match &*self.pools.lock() {
            Some(pools) => pools[lane as usize].submit(job, || Ok(())).err().map(|(job, _)| job),
            None => Some(job),
        };
        drop(refused);
    }

    fn is_closing(&self) -> bool {
        self.is_closing.load(SeqCst)
    }

    /// Each key's cutoff. It fails while the store has no owner, and nothing may then be used.
    fn cutoffs(&self, namespace: &str, keys: &[impl AsRef<[u8]>]) -> Result<Vec<Stamp>> {
        Ok(self.client.with_link(Patience::Handover, |link| {
            let (namespace, hashes) = (link.id().prefix(namespace), link.hashes(namespace, keys)?);
            let reply = link.call(Request::Cutoffs(namespace, hashes))?;
            expect_reply!(reply, Reply::Cutoffs(all) if all.len() == keys.len() => all)
        })?)
    }

    fn report(&self, report: RemoteReport) {
        let _ = self.client.last_link().call(Request::Report(report));
    }

    fn note_error(&self, consequence: &str, error: &Error) {
        self.report(RemoteReport { errors: 1, ..RemoteReport::default() });
        if self.warning.is_due() {
            tracing::warn!("{}: {consequence}: {error}", self.bucket.url());
        }
    }

    /// Removes the objects of one namespace or of all, for every node.
    pub(crate) fn clear(&self, namespace: Option<&str>) -> Result<()> {
        self.uploads.wait_for_writes();
        self.knowledge.lock().forget();
        self.bucket.clear(namespace).map(drop)
    }

    /// Gives the uploads some time, and then ends all work. It stops waiting if some drive `hangs`.
    pub(crate) fn close(&self, hangs: &dyn Fn() -> bool) {
        self.flush(Some(CLOSE_WAIT));
        self.is_closing.store(true, SeqCst);
        [&self.reads, &self.writes].into_iter().for_each(Backoff::close);
        let pools = self.pools.lock().take();
        let Ok(ending) = spawn("tutti-remote-end", move || drop(pools)) else { return };
        while !ending.is_finished() && !hangs() {
            std::thread::sleep(Duration::from_millis(1));
        }
        self.deliverer.release();
    }
}
