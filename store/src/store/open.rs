//! Opening a store, on a runtime's backends or at a [`Location`].

use std::sync::Arc;

use rustix_futex_sync::Mutex;
use tutti::{Result, StorageRuntime};
use tutti_os::fork::ProcessLocal;

use super::Store;
use crate::client::{Client, Seeker};
use crate::drives::ListedDrive;
use crate::location::Location;
use crate::options::Options;
use crate::paged::Pools;

impl Store {
    /// Opens a store, or creates it. If another process has it open, they share it. On a backend that
    /// cannot be shared, [`Code::Busy`](tutti::Code::Busy) names that process.
    ///
    /// The memory of its values must come from `runtime`.
    pub fn open(runtime: Arc<StorageRuntime>, options: &Options) -> Result<Self> {
        options.check()?;
        let drives = ListedDrive::of_runtime(&runtime, options)?;
        Self::open_on(runtime, drives, options, false)
    }

    /// As [`open`](Self::open), with a [`runtime`](Self::runtime) of its own. Several directories are
    /// independent drives.
    pub fn open_at(location: &Location, options: &Options) -> Result<Self> {
        options.check()?;
        location.open(options, |runtime, drives| Self::open_on(runtime, drives, options, true))
    }

    fn open_on(
        runtime: Arc<StorageRuntime>,
        drives: Vec<ListedDrive>,
        options: &Options,
        owns_runtime: bool,
    ) -> Result<Self> {
        let seeker = Seeker::new(drives, options)?;
        let (addresses, client) = (seeker.addresses(), Client::open(seeker)?);
        Ok(Self {
            pools: Pools::new(runtime.clone(), client.clone(), options),
            client: ProcessLocal::new(client),
            runtime,
            owns_runtime,
            options: options.clone(),
            addresses,
            is_open: ProcessLocal::new(Mutex::new(true)),
        })
    }
}
