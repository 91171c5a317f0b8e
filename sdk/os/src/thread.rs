//! Starting named threads, and a thread that runs jobs one at a time.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread::{self, JoinHandle};

use crossbeam_channel::Sender;
use rustix_futex_sync::Mutex;
use tutti_sdk::{Error, Result, tracing};

/// Starts a thread. Linux shows the first 15 bytes of its name.
pub fn spawn<T: Send + 'static>(
    name: &str,
    body: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>> {
    // Boxed, so that std's large `spawn` is not compiled again for each closure.
    let body: Box<dyn FnOnce() -> T + Send> = Box::new(body);
    let spawned = thread::Builder::new().name(name.into()).spawn(body);
    spawned.map_err(|error| Error::io(format!("cannot start the thread {name}"), &error))
}

/// Runs `work`. If it panics, this logs that and returns `None`, so the calling thread lives on.
pub fn catch_panic<T>(work: impl FnOnce() -> T) -> Option<T> {
    let result = catch_unwind(AssertUnwindSafe(work)).ok();
    if result.is_none() {
        let thread = thread::current();
        tracing::error!("a job panicked on the thread {}", thread.name().unwrap_or("of a caller"));
    }
    result
}

type Job = Box<dyn FnOnce() + Send>;

/// One thread that runs jobs in order, for callers that must not block, such as I/O threads.
///
/// Unlike a [`ThreadPool`](crate::thread_pool::ThreadPool), it is started up front, so queueing never
/// fails, and a job may drop the last reference to it.
pub struct BackgroundThread(Mutex<Option<(Sender<Job>, JoinHandle<()>)>>);

impl BackgroundThread {
    /// Starts the thread. It ends when this is stopped or dropped.
    pub fn start(name: &str) -> Result<Self> {
        let (sender, jobs) = crossbeam_channel::unbounded::<Job>();
        let thread = spawn(name, move || jobs.into_iter().for_each(|job| _ = catch_panic(job)))?;
        Ok(Self(Mutex::new(Some((sender, thread)))))
    }

    /// Queues `job`. After [`stop`](Self::stop), it runs on the calling thread.
    pub fn run(&self, job: impl FnOnce() + Send + 'static) {
        let running = self.0.lock();
        let Some((sender, _)) = &*running else {
            drop(running);
            return job();
        };
        sender.send(Box::new(job)).expect("the thread outlives its sender");
    }

    /// Returns once every queued job has run, unless it is called from one of them.
    pub fn stop(&self) {
        let Some((sender, thread)) = self.0.lock().take() else { return };
        drop(sender);
        if thread.thread().id() != thread::current().id() {
            let _ = thread.join();
        }
    }
}

#[test]
fn jobs_run_in_order_and_outlive_a_panic() {
    let (thread, (sender, done)) =
        (BackgroundThread::start("test").unwrap(), crossbeam_channel::unbounded());
    for number in 0..4 {
        let sender = sender.clone();
        thread.run(
            move || if number == 1 { panic!("on purpose") } else { sender.send(number).unwrap() },
        );
    }
    thread.stop();
    thread.run(move || sender.send(4).unwrap());
    assert_eq!(done.try_iter().collect::<Vec<_>>(), [0, 2, 3, 4]);
}
