//! Finds and loads plugins. Start at `registry`, which takes the files that `search` lists, loads
//! each with `loader`, and looks up which plugin offers a type.

mod loader;
mod log;
mod plugin;
mod registry;
mod search;

pub use plugin::PluginInfo;
pub(crate) use plugin::{Plugin, plugin_message, plugin_result};
pub(crate) use registry::Registry;
pub use registry::{PluginReport, RefusedPlugin};
