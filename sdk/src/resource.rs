//! Resources acquire and release the drives or memory that a backend runs on.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use abi_stable::std_types::RArc;
use serde::{Serialize, de::DeserializeOwned};

use crate::error::{Error, Result};
use crate::{config::Check, parcel::Parcel};

/// Who asks a [`Resource`] for a view.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Consumer {
    /// The backend's resolver.
    Resolver,
    /// The backend's datapath.
    DataPath,
}

/// What a backend runs on, such as memory, directories or leased drives. This is its *grant*.
///
/// The host owns it, and it outlives every component that was given a view of it.
pub trait Resource: Send + Sync + 'static {
    /// Describes the grant, showing `consumer` only what it needs.
    ///
    /// Called on the thread that builds the runtime. May block.
    fn view(&self, consumer: Consumer) -> Result<Parcel>;

    /// Releases the grant. Use this and not `Drop` for steps whose failure the user should see.
    ///
    /// Called once, on any thread, just before the drop, even after a failed start. May block.
    fn shutdown(&mut self) -> Result<()> {
        Ok(())
    }
}

/// Makes a [`Resource`] from an entry of `storage.resources`.
pub trait ResourceFactory: Resource + Sized {
    /// The entry's `type`.
    const TYPE: &'static str;

    /// Every key of the entry except `id` and `type`. See [`config`](crate::config).
    type Config: Serialize + DeserializeOwned;

    /// Validates the config and fills in derived values. Must touch no hardware.
    ///
    /// Called on any thread, any number of times, and always before [`build`](Self::build).
    fn check(config: &mut Self::Config, check: &mut Check) -> Result<()> {
        let _ = (config, check);
        Ok(())
    }

    /// Acquires the grant. On failure, nothing may stay acquired.
    ///
    /// Called on the thread that builds the runtime. May block.
    fn build(config: Self::Config, context: &ResourceContext) -> Result<Self>;
}

/// What a [`ResourceFactory`] is told about the runtime being built.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ResourceContext {
    /// The runtime's accelerator, or -1 for none.
    pub accel_id: i32,
    /// Whether the backend's contract can start with slices missing.
    pub allow_missing: bool,
    /// Keep a clone if the grant can be lost while the runtime is running.
    pub revoker: Revoker,
}

/// Withdraws a [`Resource`] from its runtime, as when a lease is lost.
///
/// Clones are the same handle, and any thread may use them.
#[derive(Clone, Debug, Default)]
pub struct Revoker {
    /// The host reads this on every submission, and asks for the cause only once it is set.
    pub(crate) flag: RArc<AtomicBool>,
    cause: Arc<OnceLock<Error>>,
}

impl Revoker {
    /// Makes every later submission to the resource's backend fail with `cause`, permanently.
    ///
    /// I/O in flight finishes, and targets can still be flushed. The first cause is kept.
    pub fn revoke(&self, cause: Error) {
        self.cause.get_or_init(|| cause);
        self.flag.store(true, Ordering::Release);
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.cause.get().cloned().map_or(Ok(()), Err)
    }
}
