//! The threads that code, verify and move bytes. Each has one of the granted queues.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread::JoinHandle;

use crossbeam_channel::{Receiver, Sender, unbounded};
use rustix_futex_sync::Mutex;
use tutti_drives::Io;
use tutti_sdk::{Error, Result};

use super::files::Directories;
use super::queue::Task;
use crate::array::Workspace;

/// A thread waits for its task's I/O, so this is also how many tasks are at the drives.
const THREADS_MAX: usize = 16;

pub(super) struct Crew {
    pub(super) io: Io,
    /// `None` only while the crew is being dropped.
    sender: Option<Sender<Task>>,
    receiver: Receiver<Task>,
    unfinished: Arc<AtomicUsize>,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

impl Crew {
    pub(super) fn new(io: Io) -> Self {
        let (sender, receiver) = unbounded();
        let (unfinished, threads) = Default::default();
        Self { io, sender: Some(sender), receiver, unfinished, threads }
    }

    pub(super) fn threads_max(&self) -> usize {
        THREADS_MAX.min(self.io.limits().queues as usize)
    }

    /// Queues a task, and adds a thread if all are busy.
    pub(super) fn assign(&self, task: Task) {
        let mut threads = self.threads.lock();
        if threads.len() <= self.unfinished.load(Relaxed) && threads.len() < self.threads_max() {
            match self.hire() {
                Ok(thread) => threads.push(thread),
                Err(error) if threads.is_empty() => return task.fail(&error),
                Err(_) => {}
            }
        }
        drop(threads);
        self.unfinished.fetch_add(1, Relaxed);
        self.sender.iter().zip([task]).for_each(|(sender, task)| drop(sender.send(task)));
    }

    fn hire(&self) -> Result<JoinHandle<()>> {
        let mut workspace = Workspace::<Directories>::new(self.io.batcher()?);
        let (tasks, unfinished) = (self.receiver.clone(), self.unfinished.clone());
        let work = move || {
            for task in tasks {
                // After a panic, dropping the task fails its requests.
                let _ = catch_unwind(AssertUnwindSafe(|| task.run(&mut workspace)));
                unfinished.fetch_sub(1, Relaxed);
                drop(task);
            }
        };
        let thread = std::thread::Builder::new().name("tutti-erasure".into()).spawn(work);
        thread.map_err(|error| Error::io("cannot start an I/O thread", &error))
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        self.sender = None;
        self.threads.get_mut().drain(..).for_each(|thread| drop(thread.join()));
    }
}
