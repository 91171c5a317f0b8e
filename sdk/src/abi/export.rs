//! How a host finds a plugin: by a `.so` file's entry point, or in the list of built-in plugins.
#![allow(missing_docs, unsafe_code)]

use abi_stable::library::{
    __call_root_module_loader, CheckTypeLayout, LibHeader, RootModuleResult,
};
use abi_stable::prefix_type::PrefixTypeTrait;
use abi_stable::sabi_trait::TD_Opaque;

use super::adapter::guarded;
use super::interface::{Logger, PluginBox, RawResult, Root, RootRef};
use crate::plugin::Plugin;

/// The symbol of the exported [`LibHeader`]. abi_stable has an attribute that exports one, but
/// every plugin would then need abi_stable as a direct dependency.
pub const ENTRY_SYMBOL: &str = "TUTTI_PLUGIN";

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
        const _: () = {
            extern "C" fn __tutti_plugin(
                logger: $crate::abi::Logger,
            ) -> $crate::abi::RawResult<$crate::abi::PluginBox> {
                $crate::abi::instantiate($plugin, Some(logger))
            }
            extern "C" fn __tutti_root() -> $crate::abi::RootModuleResult {
                $crate::abi::construct(|| $crate::abi::root_module(__tutti_plugin))
            }
            #[unsafe(no_mangle)]
            // SAFETY: `construct` returns the `RootRef` that `root_module` made.
            static TUTTI_PLUGIN: $crate::abi::LibHeader =
                unsafe { $crate::abi::header(__tutti_root) };
        };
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

/// # Safety
///
/// `constructor` must return the result of [`construct`].
pub const unsafe fn header(constructor: extern "C" fn() -> RootModuleResult) -> LibHeader {
    // SAFETY: `construct` only ever yields a `RootRef`.
    unsafe { LibHeader::from_constructor::<RootRef>(constructor, CheckTypeLayout::Yes) }
}

pub fn construct(root: fn() -> RootRef) -> RootModuleResult {
    __call_root_module_loader(root)
}

pub fn root_module(plugin: extern "C" fn(Logger) -> RawResult<PluginBox>) -> RootRef {
    Root { plugin }.leak_into_prefix()
}

/// Calls `plugin`. A built-in plugin shares the host's `tracing`, so it needs no `logger`.
pub fn instantiate(plugin: fn() -> Plugin, logger: Option<Logger>) -> RawResult<PluginBox> {
    guarded(|| {
        if let Some(logger) = logger {
            super::log::forward_to(logger);
        }
        Ok(PluginBox::from_value(plugin().0, TD_Opaque))
    })
}

/// A plugin that [`link_plugin!`](crate::link_plugin) put into this program.
pub struct Builtin(fn() -> Plugin);

inventory::collect!(Builtin);

impl Builtin {
    pub const fn new(plugin: fn() -> Plugin) -> Self {
        Self(plugin)
    }

    /// Every built-in, in no particular order.
    pub fn all() -> impl Iterator<Item = RawResult<PluginBox>> {
        inventory::iter::<Self>().map(|builtin| instantiate(builtin.0, None))
    }
}
