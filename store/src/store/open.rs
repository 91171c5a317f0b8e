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
use crate::remote::Remote;
use crate::remote::bucket::Bucket;

/// Checks the options, and prepares their remote level. It touches no drive.
fn prepare(options: &Options) -> Result<(Options, Option<Bucket>)> {
    options.check()?;
    let mut options = options.clone();
    let bucket = options.remote.as_ref().map(|url| Bucket::open(url, &options.name)).transpose()?;
    options.remote = bucket.as_ref().map(|bucket| bucket.url().into());
    Ok((options, bucket))
}

impl Store {
    /// Opens a store, or creates it. If another process has it open, they share it. On a backend that
    /// cannot be shared, [`Code::Busy`](tutti::Code::Busy) names that process.
    ///
    /// The memory of its values must come from `runtime`.
    pub fn open(runtime: Arc<StorageRuntime>, options: &Options) -> Result<Self> {
        let (options, bucket) = prepare(options)?;
        let drives = ListedDrive::of_runtime(&runtime, &options)?;
        Self::open_on(runtime, (drives, bucket), &options, false)
    }

    /// As [`open`](Self::open), with a [`runtime`](Self::runtime) of its own. Several directories are
    /// independent drives.
    pub fn open_at(location: &Location, options: &Options) -> Result<Self> {
        let (options, bucket) = prepare(options)?;
        let open = |runtime, drives| Self::open_on(runtime, (drives, bucket), &options, true);
        location.open(&options, open)
    }

    fn open_on(
        runtime: Arc<StorageRuntime>,
        (drives, bucket): (Vec<ListedDrive>, Option<Bucket>),
        options: &Options,
        owns_runtime: bool,
    ) -> Result<Self> {
        let seeker = Seeker::new(drives, options)?;
        let (addresses, client) = (seeker.addresses(), Client::open(seeker)?);
        let remote = bucket.map(|it| Remote::new(it, client.clone(), runtime.clone(), options));
        let for_pages = remote.clone().filter(|_| options.uses_remote_unasked);
        Ok(Self {
            pools: Pools::new(runtime.clone(), client.clone(), for_pages, options),
            remote: ProcessLocal::new(remote),
            client: ProcessLocal::new(client),
            runtime,
            owns_runtime,
            options: options.clone(),
            addresses,
            is_open: ProcessLocal::new(Mutex::new(true)),
        })
    }
}
