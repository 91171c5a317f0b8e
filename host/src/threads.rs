//! The runtime's threads, and the rule that I/O threads never wait for the application.
//!
//! Freeing CUDA memory waits for kernels, which may be waiting for I/O, and the owner of registered
//! memory may need a lock such as Python's. So an I/O thread passes such values to a janitor.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread::{self, JoinHandle};

use crossbeam_channel::Sender;
use rustix_futex_sync::Mutex;

use crate::{Error, Result};

thread_local! {
    static IS_IO_THREAD: Cell<bool> = const { Cell::new(false) };
}

pub(crate) fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let spawned = thread::Builder::new().name(name.into()).spawn(body);
    spawned.map_err(|error| Error::io("cannot start a thread", &error))
}

pub(crate) fn spawn_io(name: &str, body: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    spawn(name, || {
        IS_IO_THREAD.set(true);
        body();
    })
}

pub(crate) fn is_io_thread() -> bool {
    IS_IO_THREAD.get()
}

/// Waits for a thread that was told to stop, unless it is the calling one.
pub(crate) fn join(thread: JoinHandle<()>) {
    if thread.thread().id() != thread::current().id() && thread.join().is_err() {
        tracing::error!("a runtime thread panicked");
    }
}

/// Runs the application's code, such as a waker, so that its panic spares the calling thread.
pub(crate) fn contain(call: impl FnOnce()) {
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
            litter.into_iter().for_each(|value| contain(|| drop(value)));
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
