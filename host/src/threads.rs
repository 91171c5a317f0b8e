//! Starts the runtime's I/O threads on their CPUs, and tells them from other threads.

use std::cell::Cell;
use std::io;
use std::thread::{self, JoinHandle};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use tutti_os::thread::spawn;

use crate::{CpuList, Error, Result};

thread_local! {
    static IS_IO_THREAD: Cell<bool> = const { Cell::new(false) };
    static IS_POLLER: Cell<bool> = const { Cell::new(false) };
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
