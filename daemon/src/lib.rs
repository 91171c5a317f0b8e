//! The lease daemon: it owns drives, and leases queues on them to any number of processes.
//!
//! It moves no data and never touches a GPU. `docs/reference/daemon.md` is the manual. Start with
//! `manager.rs`, which grants and ends leases for the RPCs in `service.rs`. `drives/` finds and mounts
//! the drives.
//!
//! Its Rust API is internal to Tutti, and may change in any release.

mod config;
mod drives;
mod id;
mod lease_table;
mod listen;
mod manager;
mod process;
mod responses;
mod select;
mod server;
mod service;
mod state_file;

use std::sync::Arc;

pub use config::Config;
use drives::Drives;
use drives::system::Linux;
use manager::LeaseManager;
use server::Server;
use state_file::StateFile;
use tutti_daemon_protocol::Endpoint;
use tutti_sdk::Result;

/// A running daemon. Dropping it stops it, with one attempt at each unmount.
pub struct Daemon {
    endpoint: Endpoint,
    manager: Arc<LeaseManager>,
    /// `None` once stopped.
    server: Option<Server>,
}

impl Daemon {
    /// Brings up the drives, takes over the leases of the previous run, and starts serving on a
    /// thread of its own. A drive that fails stays listed as unavailable.
    pub fn start(config: Config) -> Result<Self> {
        config.notes().iter().for_each(|note| tracing::warn!("{note}"));
        // Both fail if another daemon is running, so they come before any mount or link changes.
        let (socket, endpoint) = listen::bind(&config)?;
        let (state_file, saved) = StateFile::open(&config.state_file, &process::boot_id()?)?;
        let drives = Drives::bring_up(&config, Box::new(Linux), &saved.mounts);
        let manager = Arc::new(LeaseManager::new(config, drives, state_file, saved));
        let mut daemon = Self { endpoint, manager, server: None };
        let started = daemon.manager.save().and_then(|()| Server::start(socket, &daemon.manager));
        daemon.server = Some(started.inspect_err(|_| daemon.manager.take_down(&mut || true))?);
        Ok(daemon)
    }

    /// Where it listens, with the port that the kernel chose if the config says 0.
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// The logical block size of its NVMe drives, or 4096 if it has none.
    pub fn block_size(&self) -> u32 {
        self.manager.drives.block_size()
    }

    /// Stops serving, removes the views and unmounts what it mounted. Leases stay in the state file.
    ///
    /// A busy mount is retried as the config says, or until `give_up` returns true.
    pub fn stop(mut self, mut give_up: impl FnMut() -> bool) {
        self.take_down(&mut give_up);
    }

    fn take_down(&mut self, give_up: &mut dyn FnMut() -> bool) {
        if let Some(server) = self.server.take() {
            server.stop();
            self.manager.take_down(give_up);
        }
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.take_down(&mut || true);
    }
}
