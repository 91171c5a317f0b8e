//! [`Spec`] and [`SpecEntry`]: reading a config, or building one in code.

use std::path::{Path, PathBuf};

use serde::Serialize;
use serde_json::{Map, Value};
use tutti_sdk::config::parse;

use super::schema::{Accelerator, Directory, Entries, Root, Runtime, Storage};
use super::{cpus::CpuList, effective::EffectiveSpec, invalid, profile::Profile, validate};
use crate::plugins::PluginReport;
use crate::{Code, Error, Result};

/// A runtime's configuration, not yet validated. `docs/reference/configuration.md` describes every key.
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
    root: Root,
    /// The first error of a builder method, which `validate` reports.
    error: Option<Error>,
}

impl Spec {
    /// A spec with no backends. Its relative paths start at the working directory.
    pub fn new() -> Self {
        Self::default()
    }

    /// Reads a YAML file, in UTF-8 or in UTF-16 with a byte-order mark. Its relative paths start
    /// at the file's directory or, for a pipe, at the working directory.
    ///
    /// This checks only the keys that the host defines; [`validate`](Self::validate) checks the
    /// rest. An unreadable file may give [`Code::PermissionDenied`]. Every other failure, even a
    /// missing file, gives [`Code::InvalidArgument`].
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        let (document, dir) = tutti_yaml::read_file(path.as_ref())?;
        Self::from_document(&document, dir)
    }

    /// As [`from_file`](Self::from_file), for text. Relative paths start at the working directory.
    pub fn from_yaml(text: &str) -> Result<Self> {
        let document = tutti_yaml::read(text.as_bytes());
        let document = document.map_err(|error| error.context("cannot read the config"))?;
        Self::from_document(&document, None)
    }

    fn from_document(document: &Value, dir: Option<&Path>) -> Result<Self> {
        let mut root: Root = parse("", document)?;
        Entries::parse(&root.storage)?;
        let base_dir = base_dir(dir)?;
        for dir in root.plugins.iter_mut().flat_map(|plugins| &mut plugins.dirs).flatten() {
            dir.0 = base_dir.join(&dir.0);
        }
        Ok(Self { base_dir: Some(base_dir), root, error: None })
    }

    /// Sets `accelerator.profile`.
    pub fn profile(mut self, profile: Profile) -> Self {
        self.root.accelerator = Some(Accelerator { profile: Some(profile.to_string()) });
        self
    }

    /// Sets `runtime.accel_id`.
    pub fn accel_id(mut self, accel_id: i32) -> Self {
        self.root.runtime = Some(Runtime { accel_id: Some(accel_id) });
        self
    }

    /// Sets `placement.io_threads`: sets of CPUs, which I/O threads are given round-robin.
    pub fn io_threads(mut self, cpus: impl IntoIterator<Item = CpuList>) -> Self {
        self.root.placement.get_or_insert_default().io_threads = Some(cpus.into_iter().collect());
        self
    }

    /// Sets `placement.gpu_thread`: the CPUs of the thread that serves the GPU ring.
    pub fn gpu_thread(mut self, cpus: CpuList) -> Self {
        self.root.placement.get_or_insert_default().gpu_thread = Some(cpus);
        self
    }

    /// Appends to `plugins.dirs`. A relative `dir` starts at the working directory.
    pub fn plugin_dir(mut self, dir: impl Into<PathBuf>) -> Self {
        let dirs = &mut self.root.plugins.get_or_insert_default().dirs;
        dirs.get_or_insert_default().push(Directory(dir.into()));
        self
    }

    /// Sets `plugins.builtin`: whether to fall back on the plugins linked into the program.
    pub fn builtin_plugins(mut self, enabled: bool) -> Self {
        self.root.plugins.get_or_insert_default().builtin = Some(enabled);
        self
    }

    /// Appends to `storage.resources`.
    pub fn resource(self, entry: SpecEntry) -> Self {
        self.append(entry, "resources", "type", |storage| &mut storage.resources)
    }

    /// The entries of `storage.resources` as they were written, for the caller to edit.
    #[doc(hidden)]
    pub fn resources_mut(&mut self) -> &mut [Value] {
        &mut self.root.storage.resources
    }

    /// Appends to `storage.resolvers`.
    pub fn resolver(self, entry: SpecEntry) -> Self {
        self.append(entry, "resolvers", "type", |storage| &mut storage.resolvers)
    }

    /// Appends to `storage.datapaths`.
    pub fn datapath(self, entry: SpecEntry) -> Self {
        self.append(entry, "datapaths", "type", |storage| &mut storage.datapaths)
    }

    /// Appends to `storage.backends`.
    pub fn backend(self, entry: SpecEntry) -> Self {
        self.append(entry, "backends", "contract", |storage| &mut storage.backends)
    }

    /// Appends `entry`, in the form that YAML would give it, to `list`, which is `storage.<group>`.
    fn append(
        mut self,
        entry: SpecEntry,
        group: &str,
        type_key: &str,
        list: fn(&mut Storage) -> &mut Vec<Value>,
    ) -> Self {
        let list = list(&mut self.root.storage);
        if let Some((key, cause)) = entry.error {
            let path = format!("storage.{group}[{}].{key}", list.len());
            let error = invalid(path, format!("{cause}; pass a value that YAML can hold"));
            self.error.get_or_insert(error);
        } else {
            let head = [("id".into(), entry.id.into()), (type_key.into(), entry.type_name.into())];
            list.push(Value::Object(head.into_iter().chain(entry.keys).collect()));
        }
        self
    }

    /// Loads the plugins, checks every rule and fills in defaults. Touches no hardware.
    ///
    /// Stops at the first error, whose message starts with its YAML path.
    pub fn validate(&self) -> Result<EffectiveSpec> {
        self.error.clone().map_or(Ok(()), Err)?;
        validate::validate(&self.root, self.base_dir.as_deref())
    }

    /// Loads the plugins that this spec would choose from, and lists them. The spec need not be
    /// valid: `Spec::new().plugins()` shows what the default search finds.
    pub fn plugins(&self) -> PluginReport {
        self.root.find_plugins().report()
    }
}

/// `dir` made absolute, so that a later change of working directory does not affect the spec.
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

/// A resource, resolver, datapath or backend for the builder methods of [`Spec`].
#[derive(Clone, Debug)]
#[must_use]
pub struct SpecEntry {
    id: String,
    type_name: String,
    keys: Map<String, Value>,
    /// The first key whose value could not be serialized, and why.
    error: Option<(String, String)>,
}

impl SpecEntry {
    /// An entry with this `id` and `type`. For a backend, `type_name` is its `contract`.
    pub fn new(id: impl Into<String>, type_name: impl Into<String>) -> Self {
        Self { id: id.into(), type_name: type_name.into(), keys: Map::new(), error: None }
    }

    /// Sets a key, named by its YAML path inside the entry, such as `scheme` or `provider.paths`.
    /// It replaces what was there. [`Spec::validate`] reports any error.
    pub fn set(mut self, key: &str, value: impl Serialize) -> Self {
        match serde_json::to_value(value) {
            Ok(value) => insert_at_path(&mut self.keys, key, value),
            Err(error) => self.error = self.error.or(Some((key.into(), error.to_string()))),
        }
        self
    }
}

fn insert_at_path(map: &mut Map<String, Value>, key: &str, value: Value) {
    let Some((first, rest)) = key.split_once('.') else {
        map.insert(key.into(), value);
        return;
    };
    let slot = map.entry(first).or_insert(Value::Null);
    let mut inner = if let Value::Object(inner) = slot.take() { inner } else { Map::new() };
    insert_at_path(&mut inner, rest, value);
    *slot = Value::Object(inner);
}
