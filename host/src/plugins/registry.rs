//! The plugins that one search found, and which of them offers each type or contract.

use std::{fmt, path::PathBuf, sync::Arc};

use serde::Serialize;
use tutti_sdk::abi::Builtin;
use tutti_sdk::abi::message::Kind;
use tutti_sdk::config::{nearest, suggest};

use super::plugin::{Plugin, PluginInfo, plugin_result};
use super::{loader, search};
use crate::{Code, Error, Result};

const BUILT_IN: &str = "built-in";

/// The outcome of one search for plugins.
#[derive(Default)]
pub(crate) struct Registry {
    /// In search order.
    plugins: Vec<Arc<Plugin>>,
    pub(crate) refused: Vec<RefusedPlugin>,
    /// The plugin names that a later file may not use. A refused file keeps its name, so that an
    /// operator who installs a broken plugin never unknowingly runs some other build of it.
    taken: Vec<String>,
}

impl Registry {
    /// Searches `dirs`, the standard directories, and then the built-ins if `builtin` is set.
    pub(crate) fn discover(dirs: &[PathBuf], builtin: bool) -> Self {
        let mut registry = Self::default();
        for dir in search::directories(dirs) {
            match search::plugin_files(&dir) {
                Ok(files) => files.into_iter().for_each(|file| registry.add_file(file)),
                Err(error) => registry.refuse(&dir.display().to_string(), &error),
            }
        }
        if builtin {
            registry.add_builtins();
        }
        registry
    }

    fn add_file(&mut self, search::PluginFile { path, name }: search::PluginFile) {
        // Loading runs a file's code, so do not open a file whose name is already taken.
        if self.taken.contains(&name) {
            return;
        }
        let origin = path.display().to_string();
        match loader::load(&path).and_then(|raw| Plugin::new(raw, &origin)) {
            Ok(plugin) => self.add(plugin),
            Err(error) => {
                self.refuse(&origin, &error);
                self.taken.push(name);
            }
        }
    }

    fn add_builtins(&mut self) {
        let mut plugins = Vec::new();
        for raw in Builtin::all() {
            match plugin_result(raw).and_then(|raw| Plugin::new(raw, BUILT_IN)) {
                Ok(plugin) => plugins.push(plugin),
                Err(error) => self.refuse(BUILT_IN, &error),
            }
        }
        // Sort them, as the linker's order varies from build to build.
        plugins.sort_by(|a, b| a.name().cmp(b.name()));
        plugins.into_iter().for_each(|plugin| self.add(plugin));
    }

    fn add(&mut self, plugin: Plugin) {
        let name = search::canonical_name(plugin.name());
        if !self.taken.contains(&name) {
            self.taken.push(name);
            self.plugins.push(Arc::new(plugin));
        }
    }

    fn refuse(&mut self, path: &str, error: &Error) {
        let refused = RefusedPlugin { path: path.into(), reason: error.message().into() };
        if !self.refused.contains(&refused) {
            self.refused.push(refused);
        }
    }

    /// The one plugin that offers the type or contract `name`.
    pub(crate) fn find(&self, kind: Kind, name: &str) -> Result<&Arc<Plugin>> {
        let mut offers = self.plugins.iter().filter(|plugin| plugin.names(kind).contains(&name));
        match (offers.next(), offers.next()) {
            (Some(plugin), None) => Ok(plugin),
            (Some(first), Some(second)) => Err(Code::InvalidArgument.error(format!(
                "the {} `{name}` is offered by both {first} and {second}; remove one of them",
                kind_name(kind)
            ))),
            (None, _) => Err(self.unknown_type(kind, name)),
        }
    }

    fn unknown_type(&self, kind: Kind, name: &str) -> Error {
        let known = self.names(kind);
        let install = format!(
            "put its libtutti_plugin_NAME.so in `plugins.dirs` or {}",
            search::PATH_VARIABLE
        );
        let remedy = match nearest(name, &known) {
            Some(_) => suggest(name, known),
            None if known.is_empty() => install,
            None => format!("{}, or {install}", suggest(name, known)),
        };
        let mut message = format!("unknown {} `{name}`; {remedy}", kind_name(kind));
        if !self.refused.is_empty() {
            message.push_str("\nIf its plugin is among these, fix that instead:");
            message.extend(self.refused.iter().map(|file| format!("\n  {file}")));
        }
        Code::InvalidArgument.error(message)
    }

    /// Every type or contract of a kind, sorted.
    fn names(&self, kind: Kind) -> Vec<&str> {
        let mut names: Vec<_> = self.plugins.iter().flat_map(|plugin| plugin.names(kind)).collect();
        names.sort_unstable();
        names.dedup();
        names
    }

    pub(crate) fn report(&self) -> PluginReport {
        let mut conflicts = Vec::new();
        for kind in [Kind::Resource, Kind::Resolver, Kind::DataPath, Kind::Contract] {
            let errors =
                self.names(kind).into_iter().filter_map(|name| self.find(kind, name).err());
            conflicts.extend(errors.map(|error| error.message().to_owned()));
        }
        let loaded = self.plugins.iter().map(|plugin| plugin.info()).collect();
        PluginReport { loaded, refused: self.refused.clone(), conflicts }
    }
}

fn kind_name(kind: Kind) -> &'static str {
    match kind {
        Kind::Resource => "resource type",
        Kind::Resolver => "resolver type",
        Kind::DataPath => "datapath type",
        Kind::Contract => "contract",
    }
}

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
