//! The runtime's threads, and the rule that I/O threads never wait for the application.
//!
//! Freeing CUDA memory waits for kernels, which may be waiting for I/O, and the owner of registered
//! memory may need a lock such as Python's. So an I/O thread leaves such drops to a [`DropThread`].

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
            && let Err(error) = set_affinity(cpus.iter().map(|cpu| cpu as usize))
        {
            tracing::warn!("an I/O thread is not on CPUs {cpus}: {error}");
        }
        body();
    })
}

fn set_affinity(cpus: impl Iterator<Item = usize>) -> io::Result<()> {
    let mut set = CpuSet::new();
    cpus.filter(|&cpu| cpu < CpuSet::MAX_CPU).for_each(|cpu| set.set(cpu));
    Ok(sched_setaffinity(None, &set)?)
}

/// The CPUs that a thread can be put on. These include isolated ones, which no thread inherits, so
/// a spare thread asks for all CPUs and sees what it gets.
pub(crate) fn usable_cpus() -> Result<CpuList> {
    let all = || 0..CpuSet::MAX_CPU;
    let probe = move || set_affinity(all()).and_then(|()| Ok(sched_getaffinity(None)?));
    let probed = thread::Builder::new().spawn(probe);
    let set = probed.and_then(|thread| thread.join().expect("the probe does not panic"));
    let set = set.map_err(|error| Error::io("cannot choose a thread's CPUs", &error))?;
    Ok(all().filter(|&cpu| set.is_set(cpu)).map(|cpu| cpu as u32).collect())
}

pub(crate) fn is_io_thread() -> bool {
    IS_IO_THREAD.get()
}

/// Marks this I/O thread as the GPU's poller, which must not even wait for a drive.
pub(crate) fn mark_as_poller() {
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

type Garbage = Box<dyn Send>;

/// Drops values on behalf of I/O threads. A `ThreadPool` of one would not do, as it starts its
/// thread on first use: on an I/O thread's CPU, and too late to report a failure.
pub(crate) struct DropThread(Mutex<Option<(Sender<Garbage>, JoinHandle<()>)>>);

impl DropThread {
    pub(crate) fn start() -> Result<Self> {
        let (sender, garbage) = crossbeam_channel::unbounded::<Garbage>();
        let thread = spawn("tutti-janitor", move || {
            garbage.into_iter().for_each(|value| catch_panic(|| drop(value)));
        })?;
        Ok(Self(Mutex::new(Some((sender, thread)))))
    }

    /// Drops `value`: on the drop thread if this is an I/O thread, and otherwise at once.
    pub(crate) fn dispose(&self, value: Garbage) {
        if is_io_thread()
            && let Some((sender, _)) = &*self.0.lock()
        {
            // The thread outlives its sender, so this cannot fail.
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
