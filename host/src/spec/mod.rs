//! Specs: which backends a runtime has, as read from YAML or built in code.

mod cpp;
mod cpus;
mod dump;
mod effective;
mod entry;
mod placement;
mod profile;
mod relations;
mod schema;
mod validate;

use std::path::{Path, PathBuf};

pub use cpus::CpuList;
pub use effective::EffectiveSpec;
pub(crate) use effective::{BackendPlan, Plan};
pub use entry::SpecEntry;
pub(crate) use placement::Placement;
pub use profile::Profile;
use schema::{Entries, Root, Storage};
use tutti_sdk::config::parse;
use tutti_yaml as yaml;

use crate::plugins::{PluginReport, Registry};
use crate::{Code, Error, Result};

/// A runtime's configuration, not yet validated. `docs/configuration.md` describes every key.
///
/// The builder methods write what the YAML keys do, and the same rules apply to both.
///
/// ```
/// use tutti::{Spec, SpecEntry};
///
/// let spec = Spec::new()
///     .resource(SpecEntry::new("ram", "memory").set("config.capacity_bytes", "64MiB"))
///     .resolver(SpecEntry::new("names", "memfs").set("scheme", "memfs"))
///     .datapath(SpecEntry::new("copy", "memfs"))
///     .backend(
///         SpecEntry::new("scratch", "memfs")
///             .set("resource", "ram")
///             .set("resolver", "names")
///             .set("datapath", "copy"),
///     );
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Spec {
    /// Where relative paths start; `None` for a spec built in code.
    base_dir: Option<PathBuf>,
    profile: Option<String>,
    accel_id: Option<i32>,
    placement: Placement,
    plugin_dirs: Vec<PathBuf>,
    builtin_plugins: Option<bool>,
    storage: Storage,
    /// The first fault of a builder method, which `validate` reports.
    fault: Option<Error>,
}

impl Spec {
    /// A spec with no backends. Its relative paths start at the working directory.
    pub fn new() -> Self {
        Self::default()
    }

    /// Reads a YAML file, in UTF-8 or in UTF-16 with a byte-order mark. Its relative paths start
    /// at the file's directory or, for a pipe, at the working directory.
    ///
    /// This checks the keys that the host owns; [`validate`](Self::validate) checks the rest.
    /// Every failure but [`Code::PermissionDenied`], a missing file too, is [`Code::InvalidArgument`].
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        let (document, dir) = yaml::read_file(path.as_ref())?;
        Self::from_document(&document, dir)
    }

    /// As [`from_file`](Self::from_file), for text. Relative paths start at the working directory.
    pub fn from_yaml(text: &str) -> Result<Self> {
        let document = yaml::read(text.as_bytes());
        Self::from_document(
            &document.map_err(|error| error.context("cannot read the config"))?,
            None,
        )
    }

    fn from_document(document: &serde_json::Value, dir: Option<&Path>) -> Result<Self> {
        let root: Root = parse("", document)?;
        Entries::parse(&root.storage)?;
        let base_dir = base_dir(dir)?;
        let plugins = root.plugins.unwrap_or_default();
        let dirs = plugins.dirs.iter().flatten();
        Ok(Self {
            profile: root.accelerator.and_then(|section| section.profile),
            accel_id: root.runtime.and_then(|section| section.accel_id),
            placement: root.placement.unwrap_or_default(),
            plugin_dirs: dirs.map(|dir| base_dir.join(&dir.0)).collect(),
            builtin_plugins: plugins.builtin,
            storage: root.storage,
            base_dir: Some(base_dir),
            fault: None,
        })
    }

    /// Sets `accelerator.profile`.
    pub fn profile(mut self, profile: Profile) -> Self {
        self.profile = Some(profile.to_string());
        self
    }

    /// Sets `runtime.accel_id`.
    pub fn accel_id(mut self, accel_id: i32) -> Self {
        self.accel_id = Some(accel_id);
        self
    }

    /// Sets `placement.io_threads`: the CPUs of each I/O thread, in turn.
    pub fn io_threads(mut self, cpus: impl IntoIterator<Item = CpuList>) -> Self {
        self.placement.io_threads = Some(cpus.into_iter().collect());
        self
    }

    /// Sets `placement.gpu_thread`: the CPUs of the thread that serves the GPU ring.
    pub fn gpu_thread(mut self, cpus: CpuList) -> Self {
        self.placement.gpu_thread = Some(cpus);
        self
    }

    /// Appends to `plugins.dirs`. A relative `dir` starts at the working directory.
    pub fn plugin_dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.plugin_dirs.push(dir.into());
        self
    }

    /// Sets `plugins.builtin`: whether plugins linked into the program are a last resort.
    pub fn builtin_plugins(mut self, enabled: bool) -> Self {
        self.builtin_plugins = Some(enabled);
        self
    }

    /// Appends to `storage.resources`.
    pub fn resource(mut self, entry: SpecEntry) -> Self {
        let added = entry.append_to(&mut self.storage.resources, "resources", "type");
        self.remember(added)
    }

    /// The entries of `storage.resources` as they were written, for changing.
    #[doc(hidden)]
    pub fn resources_mut(&mut self) -> &mut [serde_json::Value] {
        &mut self.storage.resources
    }

    /// Appends to `storage.resolvers`.
    pub fn resolver(mut self, entry: SpecEntry) -> Self {
        let added = entry.append_to(&mut self.storage.resolvers, "resolvers", "type");
        self.remember(added)
    }

    /// Appends to `storage.datapaths`.
    pub fn datapath(mut self, entry: SpecEntry) -> Self {
        let added = entry.append_to(&mut self.storage.datapaths, "datapaths", "type");
        self.remember(added)
    }

    /// Appends to `storage.backends`.
    pub fn backend(mut self, entry: SpecEntry) -> Self {
        let added = entry.append_to(&mut self.storage.backends, "backends", "contract");
        self.remember(added)
    }

    fn remember(mut self, result: Result<()>) -> Self {
        self.fault = self.fault.or(result.err());
        self
    }

    /// Loads the plugins, checks every rule and fills in defaults. Touches no hardware.
    ///
    /// Stops at the first fault, whose message starts with its YAML path.
    pub fn validate(&self) -> Result<EffectiveSpec> {
        self.fault.clone().map_or_else(|| validate::validate(self), Err)
    }

    /// Loads the plugins that this spec would choose from, and lists them. The spec need not be
    /// valid: `Spec::new().plugins()` shows what the default search finds.
    pub fn plugins(&self) -> PluginReport {
        self.registry().report()
    }

    fn registry(&self) -> Registry {
        Registry::discover(&self.plugin_dirs, self.builtin_plugins.unwrap_or(true))
    }
}

/// `dir` made absolute, so that a later change of working directory moves nothing.
fn base_dir(dir: Option<&Path>) -> Result<PathBuf> {
    let dir = dir.filter(|dir| *dir != "").unwrap_or(Path::new("."));
    let dir = std::path::absolute(dir).map_err(|error| {
        Code::InvalidArgument.error(format!(
            "cannot find the working directory: {error}; change to a directory that exists"
        ))
    })?;
    // Plugins receive the directory as text.
    if dir.to_str().is_none() {
        return Err(Code::InvalidArgument.error(format!(
            "the name of the config's directory, {}, is not UTF-8; rename it or move the config",
            dir.display()
        )));
    }
    Ok(dir)
}

/// The error for a rule that is broken at the YAML path `path`.
fn invalid(path: impl std::fmt::Display, cause_and_remedy: impl std::fmt::Display) -> Error {
    Code::InvalidArgument.error(format!("{path}: {cause_and_remedy}"))
}
