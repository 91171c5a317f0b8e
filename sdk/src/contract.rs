//! Contracts: which components make a backend together.

use std::ops::RangeInclusive;

use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use crate::config::{Check, parse};
use crate::error::{Code, Result};

/// Declares that a resource, a resolver and a datapath of given types work together as a backend.
///
/// The host checks each entry of `storage.backends` against the contract that it names, and never
/// makes a value of this type. The components may come from any loaded plugin.
pub trait Contract: 'static {
    /// The name that an entry of `storage.backends` gives as its `contract`.
    const NAME: &'static str;
    /// The resource's `type`.
    const RESOURCE: &'static str;
    /// How many *slices* the resource may have. A slice is one part of it, usually one drive.
    const SLICES: RangeInclusive<u32> = 1..=1;
    /// The resolver's `type`.
    const RESOLVER: &'static str;
    /// The resolver's `scheme`, to which a config may add a suffix such as `+fast`.
    const SCHEME: &'static str;
    /// The datapath's `type`.
    const DATAPATH: &'static str;
    /// Whether the backend can start with slices missing.
    const TOLERATES_MISSING: bool = false;

    /// The backend entry's `config`. See [`config`](crate::config).
    type Config: Serialize + DeserializeOwned;

    /// Validates the config and fills in derived values. Must touch no hardware.
    ///
    /// Called on any thread, any number of times. [`Check::slices`] is the resource's count.
    fn check(config: &mut Self::Config, check: &mut Check) -> Result<()> {
        let _ = (config, check);
        Ok(())
    }
}

/// What a resolver or datapath factory is told about the backend being built.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BackendContext {
    /// The runtime's accelerator, or -1 for none.
    pub accel_id: i32,
    /// The name of the backend's contract.
    pub contract: String,
    pub(crate) config: Value,
}

impl BackendContext {
    /// The backend entry's `config`, after [`Contract::check`]. Fails unless the contract is `C`.
    pub fn config<C: Contract>(&self) -> Result<C::Config> {
        if self.contract != C::NAME {
            return Err(Code::InvalidArgument.error(format!(
                "this component serves the contract `{}`, not `{}`; change the backend's contract",
                C::NAME,
                self.contract
            )));
        }
        parse("config", &self.config)
    }
}
