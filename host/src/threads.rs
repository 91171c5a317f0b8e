//! The runtime's threads, and the rule that I/O threads never wait for the application.
//!
//! Freeing CUDA memory waits for kernels, which may be waiting for I/O, and the owner of registered
//! memory may need a lock such as Python's. So an I/O thread passes such values to a janitor.

use std::cell::Cell;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread::{self, JoinHandle};

use crossbeam_channel::Sender;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use rustix_futex_sync::Mutex;

use crate::{CpuList, Error, Result};

thread_local! {
    static IS_IO_THREAD: Cell<bool> = const { Cell::new(false) };
    static IS_POLLER: Cell<bool> = const { Cell::new(false) };
}

pub(crate) fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let spawned = thread::Builder::new().name(name.into()).spawn(body);
    spawned.map_err(|error| Error::io("cannot start a thread", &error))
}

/// Starts an I/O thread, on `cpus` if there are any.
pub(crate) fn spawn_io(
    name: &str,
    cpus: Option<&CpuList>,
    body: impl FnOnce() + Send + 'static,
) -> Result<JoinHandle<()>> {
    let cpus = cpus.cloned();
    spawn(name, || {
        IS_IO_THREAD.set(true);
        // The CPUs were there when the runtime started. If they have gone, I/O must still go on.
        if let Some(cpus) = cpus
            && let Err(error) = move_to(cpus.iter().map(|cpu| cpu as usize))
        {
            tracing::warn!("an I/O thread is not on CPUs {cpus}: {error}");
        }
        body();
    })
}

fn move_to(cpus: impl Iterator<Item = usize>) -> io::Result<()> {
    let mut set = CpuSet::new();
    cpus.filter(|&cpu| cpu < CpuSet::MAX_CPU).for_each(|cpu| set.set(cpu));
    Ok(sched_setaffinity(None, &set)?)
}

/// The CPUs that a thread can be put on. These include isolated ones, which no thread inherits, so
/// a spare thread asks for all CPUs and sees what it gets.
pub(crate) fn usable_cpus() -> Result<CpuList> {
    let all = || 0..CpuSet::MAX_CPU;
    let probe = move || move_to(all()).and_then(|()| Ok(sched_getaffinity(None)?));
    let probed = thread::Builder::new().spawn(probe);
    let set = probed.and_then(|thread| thread.join().expect("the probe does not panic"));
    let set = set.map_err(|error| Error::io("cannot choose a thread's CPUs", &error))?;
    Ok(all().filter(|&cpu| set.is_set(cpu)).map(|cpu| cpu as u32).collect())
}

pub(crate) fn is_io_thread() -> bool {
    IS_IO_THREAD.get()
}

/// Marks this I/O thread as the GPU's poller, which does not wait even for drives.
pub(crate) fn become_poller() {
    IS_POLLER.set(true);
}

pub(crate) fn is_poller() -> bool {
    IS_POLLER.get()
}

/// Waits for a thread that was told to stop, unless it is the calling one.
pub(crate) fn join(thread: JoinHandle<()>) {
    if thread.thread().id() != thread::current().id() && thread.join().is_err() {
        tracing::error!("a runtime thread panicked");
    }
}

/// Runs the application's code, such as a waker, so that its panic spares the calling thread.
pub(crate) fn catch_panic(call: impl FnOnce()) {
    if catch_unwind(AssertUnwindSafe(call)).is_err() {
        tracing::error!("application code panicked on a runtime thread");
    }
}

type Litter = Box<dyn Send>;

pub(crate) struct Janitor(Mutex<Option<(Sender<Litter>, JoinHandle<()>)>>);

impl Janitor {
    pub(crate) fn start() -> Result<Self> {
        let (sender, litter) = crossbeam_channel::unbounded::<Litter>();
        let thread = spawn("tutti-janitor", move || {
            litter.into_iter().for_each(|value| catch_panic(|| drop(value)));
        })?;
        Ok(Self(Mutex::new(Some((sender, thread)))))
    }

    /// Drops `value`: at once, unless this is an I/O thread.
    pub(crate) fn dispose(&self, value: Litter) {
        if is_io_thread()
            && let Some((sender, _)) = &*self.0.lock()
        {
            // The janitor outlives its sender, so this cannot fail.
            let _ = sender.send(value);
        }
    }

    /// Returns once everything handed over has been dropped.
    pub(crate) fn stop(&self) {
        let running = self.0.lock().take();
        if let Some((sender, thread)) = running {
            drop(sender);
            join(thread);
        }
    }
}
