//! The thread that runs a client's calls and heartbeats.
//!
//! Callers only wait on a channel, so they may themselves be inside an async runtime.

use std::sync::mpsc;
use std::thread::{self, JoinHandle};

use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;
use tutti_sdk::{Code, Error, Result};

pub(crate) struct ClientThread {
    pub(crate) handle: Handle,
    /// Dropping the sender ends the thread.
    thread: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl ClientThread {
    pub(crate) fn start() -> Result<Self> {
        let failed = |error| Error::io("cannot start the daemon's client", &error);
        let (stop, stopped) = oneshot::channel();
        let (ready, started) = mpsc::channel();
        let run = move || match Builder::new_current_thread().enable_all().build() {
            Err(error) => _ = ready.send(Err(error)),
            Ok(runtime) => {
                _ = ready.send(Ok(runtime.handle().clone()));
                _ = runtime.block_on(stopped);
                // A name lookup may still be blocked, and must not hold up the caller.
                runtime.shutdown_background();
            }
        };
        let thread = tutti_os::thread::spawn("tutti-lease", run)?;
        let handle = started.recv().map_err(|_| crashed())?.map_err(failed)?;
        Ok(Self { handle, thread: Some((stop, thread)) })
    }

    pub(crate) fn run<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> Result<T> {
        let (done, reply) = mpsc::sync_channel(1);
        self.handle.spawn(async move { _ = done.send(work.await) });
        reply.recv().map_err(|_| crashed())
    }
}

fn crashed() -> Error {
    Code::Internal.error("the daemon's client panicked; report this as a bug")
}

impl Drop for ClientThread {
    fn drop(&mut self) {
        let Some((stop, thread)) = self.thread.take() else { return };
        drop(stop);
        if thread.thread().id() != thread::current().id() {
            _ = thread.join();
        }
    }
}
