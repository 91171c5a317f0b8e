//! A pool of threads for blocking work. Threads start as they are needed, and all but one end when idle.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, bounded, unbounded};
use rustix_futex_sync::Mutex;
use tutti_sdk::{Error, Result};

/// How long a spare thread waits for work before it ends.
pub const KEEP_ALIVE: Duration = Duration::from_secs(10);

/// Work for a [`ThreadPool`].
pub trait Task: Send + 'static {
    /// The name of the pool's threads.
    const THREAD_NAME: &str;
    /// The size of their stacks.
    const STACK_BYTES: usize;
    /// What each thread keeps between tasks, such as a buffer.
    type WorkerState: Send;

    /// Does the work. It must call `mark_idle` once, before it reports its result: a caller that
    /// answers with another task then reuses this thread, where it would otherwise start a new one.
    fn run(self, state: &mut Self::WorkerState, mark_idle: impl FnOnce());
}

#[derive(Default)]
struct Counts {
    unfinished: AtomicUsize,
    threads: AtomicUsize,
}

/// The threads, and the tasks that wait for them. Dropping it waits for every task.
pub struct ThreadPool<T> {
    threads_max: usize,
    sender: Sender<T>,
    backlog: Receiver<T>,
    counts: Arc<Counts>,
    handles: Mutex<Vec<JoinHandle<()>>>,
}

impl<T: Task> ThreadPool<T> {
    /// Makes a pool with no threads yet. With a `backlog_max`, queueing allocates nothing, and
    /// [`submit`](Self::submit) blocks while that many tasks wait.
    pub fn new(threads_max: usize, backlog_max: Option<usize>) -> Self {
        let (sender, backlog) = backlog_max.map_or_else(unbounded, bounded);
        Self { threads_max, sender, backlog, counts: Arc::default(), handles: Mutex::default() }
    }

    /// The most tasks that run at once.
    pub fn threads_max(&self) -> usize {
        self.threads_max
    }

    /// Queues `task`. If it would have to wait, this starts a thread with the state from `new_state`.
    /// If the pool has no thread and cannot start one, the task comes back with the reason.
    pub fn submit(
        &self,
        task: T,
        new_state: impl FnOnce() -> Result<T::WorkerState>,
    ) -> std::result::Result<(), (T, Error)> {
        let Counts { unfinished, threads } = &*self.counts;
        let wanted = (unfinished.load(Relaxed) + 1).min(self.threads_max);
        if threads.load(Relaxed) < wanted {
            let mut handles = self.handles.lock();
            if threads.load(Relaxed) < wanted {
                handles.extract_if(.., |handle| handle.is_finished()).for_each(join);
                match new_state().and_then(|state| self.start_thread(state)) {
                    Ok(handle) => handles.push(handle),
                    Err(error) if threads.load(Relaxed) == 0 => return Err((task, error)),
                    Err(_) => {}
                }
            }
        }
        unfinished.fetch_add(1, Relaxed);
        self.sender.send(task).expect("the pool keeps a receiver");
        Ok(())
    }

    fn start_thread(&self, mut state: T::WorkerState) -> Result<JoinHandle<()>> {
        let (backlog, counts) = (self.backlog.clone(), self.counts.clone());
        let work = move || {
            let one_fewer = |threads| (threads > 1).then(|| threads - 1);
            let try_retire = || counts.threads.fetch_update(Relaxed, Relaxed, one_fewer).is_ok();
            let mark_idle = || _ = counts.unfinished.fetch_sub(1, Relaxed);
            loop {
                match backlog.recv_timeout(KEEP_ALIVE) {
                    Ok(task) => task.run(&mut state, mark_idle),
                    Err(RecvTimeoutError::Timeout) if !try_retire() => {}
                    Err(_) => return,
                }
            }
        };
        let builder = thread::Builder::new().name(T::THREAD_NAME.into()).stack_size(T::STACK_BYTES);
        let spawned = builder.spawn(work);
        let handle = spawned.map_err(|error| Error::io("cannot start an I/O thread", &error))?;
        self.counts.threads.fetch_add(1, Relaxed);
        Ok(handle)
    }
}

fn join(handle: JoinHandle<()>) {
    let _ = handle.join();
}

impl<T> Drop for ThreadPool<T> {
    fn drop(&mut self) {
        // Dropping the only sender ends each thread once the backlog is empty.
        self.sender = bounded(0).0;
        self.handles.get_mut().drain(..).for_each(join);
    }
}
