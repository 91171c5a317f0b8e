//! The two ways into a host: a `.so` file's entry point, and the list of built-ins.
#![allow(missing_docs, unsafe_code)]

use abi_stable::library::{__call_root_module_loader, CheckTypeLayout};
use abi_stable::prefix_type::PrefixTypeTrait;
use abi_stable::sabi_trait::TD_Opaque;

use super::guard::answer;
use super::{LibHeader, Logger, PluginBox, RawResult, Root, RootModuleResult, RootRef};
use crate::Plugin;

/// The exported [`LibHeader`]. abi_stable's own attribute would export one too, but it makes every
/// plugin depend on abi_stable by name.
pub const ENTRY_SYMBOL: &str = "TUTTI_PLUGIN";

#[doc(hidden)]
#[macro_export]
macro_rules! __export_root_module {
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

/// A built-in shares the host's `tracing`, so it has no `logger`.
pub fn instantiate(plugin: fn() -> Plugin, logger: Option<Logger>) -> RawResult<PluginBox> {
    answer(|| {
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
