//! Declaring a plugin, and exporting it to hosts.

use crate::abi::catalog::Catalog;
use crate::{Contract, DataPathFactory, ResolverFactory, ResourceFactory};

/// The factories and contracts that one `.so` offers.
///
/// Write a `fn() -> Plugin` that only lists them, and pass it to
/// [`export_plugin!`](crate::export_plugin). Hosts call it from any thread, any number of times.
#[must_use]
pub struct Plugin(pub(crate) Catalog);

impl Plugin {
    /// An empty plugin. The file for the name `my-store` is `libtutti_plugin_my_store.so`.
    pub fn new(name: &str, version: &str) -> Self {
        Self(Catalog::new(name, version))
    }

    /// Offers a resource type.
    pub fn resource<F: ResourceFactory>(mut self) -> Self {
        self.0.add_resource::<F>();
        self
    }

    /// Offers a resolver type.
    pub fn resolver<F: ResolverFactory>(mut self) -> Self {
        self.0.add_resolver::<F>();
        self
    }

    /// Offers a datapath type.
    pub fn datapath<F: DataPathFactory>(mut self) -> Self {
        self.0.add_datapath::<F>();
        self
    }

    /// Offers a contract.
    pub fn contract<C: Contract>(mut self) -> Self {
        self.0.add_contract::<C>();
        self
    }
}

/// Makes a `fn() -> Plugin` the entry point of a `cdylib`. Use it once per `.so`.
///
/// ```
/// fn plugin() -> tutti_sdk::Plugin {
///     tutti_sdk::Plugin::new("my-store", env!("CARGO_PKG_VERSION"))
/// }
/// tutti_sdk::export_plugin!(plugin);
/// ```
#[macro_export]
macro_rules! export_plugin {
    ($plugin:path) => {
        $crate::__export_root_module!($plugin);
    };
}

/// Links a `fn() -> Plugin` into a program, as a built-in that hosts use when no `.so` of that name
/// is found. Use it any number of times.
#[macro_export]
macro_rules! link_plugin {
    ($plugin:path) => {
        $crate::abi::inventory::submit! { $crate::abi::Builtin::new($plugin) }
    };
}
