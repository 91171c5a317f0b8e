//! What a search for plugins found, for people and scripts.

use std::fmt;

use serde::Serialize;

/// The outcome of [`Spec::plugins`](crate::Spec::plugins).
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct PluginReport {
    /// The first plugin of each name, in search order.
    pub loaded: Vec<PluginInfo>,
    /// The files and directories that could not be used.
    pub refused: Vec<RefusedPlugin>,
    /// A message for each type or contract that several plugins offer. A spec that names one is
    /// invalid.
    pub conflicts: Vec<String>,
}

/// A loaded plugin.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct PluginInfo {
    /// The name that it declares.
    pub name: String,
    /// Its own version.
    pub version: String,
    /// The version of the SDK that it was built with.
    pub sdk_version: String,
    /// The absolute path of its file, or `built-in`.
    pub origin: String,
    /// The contracts that it offers.
    pub contracts: Vec<String>,
}

/// A plugin file, or a directory of them, that could not be used.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct RefusedPlugin {
    /// The absolute path, or `built-in`.
    pub path: String,
    /// The cause and the remedy.
    pub reason: String,
}

impl fmt::Display for RefusedPlugin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "refused {}: {}", self.path, self.reason)
    }
}
