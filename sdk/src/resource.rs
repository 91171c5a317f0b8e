//! Resources: what a backend is granted.

use serde::{Serialize, de::DeserializeOwned};

use crate::config::Check;
use crate::{Parcel, Result, Revoker};

/// Who asks a [`Resource`] for a view.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Consumer {
    /// The backend's resolver.
    Resolver,
    /// The backend's datapath.
    DataPath,
}

/// Something granted to a runtime for its lifetime: memory, directories, a lease on drives.
///
/// The host owns it, and it outlives every component that was given a view of it.
pub trait Resource: Send + Sync + 'static {
    /// Describes the grant, showing `consumer` only what it needs.
    ///
    /// Called on the thread that builds the runtime. May block.
    fn view(&self, consumer: Consumer) -> Result<Parcel>;

    /// Gives the grant back. Use this and not `Drop` for steps whose failure the user should see.
    ///
    /// Called once, on any thread, just before the drop; also when assembly is rolled back.
    /// May block.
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

/// What a [`ResourceFactory`] knows of the runtime being built.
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
