//! Turns a `location` argument, which is directories or a YAML file, into a running runtime.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};
use serde_json::json;
use tutti::{Code, Error, Result, Spec, SpecEntry, StorageRuntime};
use tutti_sdk::config;

use crate::convert::{OrRaise, invalid, wrong_type};
use crate::exit::guard_against_exit;

const LOCATION_FORMS: &str = "a directory, a list of directories or a YAML file";

pub(crate) enum Location {
    Config(PathBuf),
    Directories(Vec<PathBuf>),
}

/// What a runtime may do to its directories.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    /// Write, and create any directory that is missing.
    Create,
    Write,
    Read,
}

fn raw_path(what: &str, object: &Bound<'_, PyAny>, wanted: &str) -> PyResult<PathBuf> {
    guard_against_exit();
    let text = object.py().import("os")?.call_method1("fsdecode", (object,));
    let text = text.map_err(|_| wrong_type(what, object, wanted))?;
    if !text.is_truthy()? {
        return Err(invalid(object.py(), format!("{what} is empty; pass {wanted}")));
    }
    text.extract()
}

/// A location's paths as the caller wrote them, before `~`, `file://` and commas are parsed.
pub(crate) fn raw_paths(location: &Bound<'_, PyAny>) -> PyResult<Vec<PathBuf>> {
    let path = |object: &Bound<'_, PyAny>| raw_path("the location", object, LOCATION_FORMS);
    if !(location.is_instance_of::<PyList>() || location.is_instance_of::<PyTuple>()) {
        return Ok(vec![path(location)?]);
    }
    if location.is_empty()? {
        return Err(invalid(location.py(), "the list is empty; name a directory for each drive"));
    }
    location.try_iter()?.map(|item| path(&item?)).collect()
}

/// The directories that `location` names, or its YAML file. `what` names it in errors.
#[pyfunction]
pub(crate) fn parse_location(what: &str, location: &Bound<'_, PyAny>) -> PyResult<Vec<OsString>> {
    let parsed = Location::parse(&raw_paths(location)?).map_err(|error| error.context(what));
    Ok(match parsed.or_raise(location.py())? {
        Location::Config(path) => vec![path.into()],
        Location::Directories(paths) => paths.into_iter().map(Into::into).collect(),
    })
}

/// Parses the path of one file or directory, as a config would.
#[pyfunction]
pub(crate) fn parse_path(path: &Bound<'_, PyAny>) -> PyResult<PathBuf> {
    let raw = raw_path("the path", path, "text or a `Path`")?;
    config::parse_path(&raw, Path::new("")).map_err(|message| invalid(path.py(), message))
}

fn is_config(path: &Path) -> bool {
    let name = path.as_os_str().as_encoded_bytes().to_ascii_lowercase();
    !path.is_dir() && (path.exists() || name.ends_with(b".yaml") || name.ends_with(b".yml"))
}

impl Location {
    pub(crate) fn parse(raw: &[PathBuf]) -> Result<Self> {
        if let [one] = raw
            && let Ok(path) = config::parse_path(one, Path::new(""))
            && is_config(&path)
        {
            return Ok(Self::Config(path));
        }
        let mut paths = Vec::new();
        for item in raw {
            let parsed = config::parse_directories(item);
            paths.extend(parsed.map_err(|message| Code::InvalidArgument.error(message))?);
        }
        Ok(Self::Directories(paths))
    }

    pub(crate) fn missing_directories(&self) -> Vec<&PathBuf> {
        match self {
            Self::Config(_) => Vec::new(),
            Self::Directories(paths) => paths.iter().filter(|path| !path.exists()).collect(),
        }
    }

    /// Refuses a location whose directories are missing or empty, and so hold no store. Call it
    /// before `start`, which may write labels to the drives.
    pub(crate) fn check_has_data(&self) -> Result<()> {
        let path = match self {
            Self::Directories(paths) => return check_has_data(paths, true),
            Self::Config(path) => path,
        };
        let spec = Spec::from_file(path).and_then(|spec| spec.validate());
        let fields = json!(spec.map_err(|error| self.add_context(error))?);
        let provider = |key| &fields[format!("storage.resources[0].provider.{key}")];
        // With several backends, the first may be empty because another holds the store.
        if provider("type") != "directory" || !fields["storage.backends[1].id"].is_null() {
            return Ok(());
        }
        let paths: Vec<_> = serde_json::from_value(provider("paths").clone()).unwrap_or_default();
        check_has_data(&paths, false)
    }

    pub(crate) fn start(&self, access: Access) -> Result<Arc<StorageRuntime>> {
        let runtime = self.spec(access).and_then(|spec| StorageRuntime::new(&spec));
        runtime.map(Arc::new).map_err(|error| self.add_context(error))
    }

    /// Names the config file in `error`, since the caller may have meant the path as a directory.
    fn add_context(&self, error: Error) -> Error {
        match self {
            Self::Config(path) if !error.message().starts_with("cannot read the config") => {
                error.context(format_args!("the config {}", path.display()))
            }
            _ => error,
        }
    }

    fn spec(&self, access: Access) -> Result<Spec> {
        let paths = match self {
            Self::Config(path) => return Spec::from_file(path).map(|spec| restrict(spec, access)),
            Self::Directories(paths) => paths,
        };
        if access == Access::Create {
            paths.iter().try_for_each(|path| check_parent(path))?;
        }
        let [resolver, scheme, datapath, contract] = match paths.len() {
            1 => ["local-file", "file", "local-nvme", "ext4-local-nvme"],
            _ => ["striped-file", "striped", "striped-local-nvme", "striped-local-nvme"],
        };
        let drives = SpecEntry::new("drives", "nvme")
            .set("provider.type", "directory")
            .set("provider.paths", paths)
            .set("provider.create", access == Access::Create)
            .set("provider.read_only", access == Access::Read);
        let backend = SpecEntry::new(scheme, contract)
            .set("resource", "drives")
            .set("resolver", "names")
            .set("datapath", "io");
        Ok(Spec::new()
            .resource(drives)
            .resolver(SpecEntry::new("names", resolver).set("scheme", scheme))
            .datapath(SpecEntry::new("io", datapath))
            .backend(backend))
    }
}

/// Stops a config from creating or writing its directories where `access` does not allow that.
fn restrict(mut spec: Spec, access: Access) -> Spec {
    let providers = spec.resources_mut().iter_mut().filter_map(|entry| entry.get_mut("provider"));
    for provider in providers.filter(|_| access != Access::Create) {
        let kind = provider["type"].as_str().unwrap_or_default();
        if kind.trim().eq_ignore_ascii_case("directory") {
            provider["create"] = false.into();
            if access == Access::Read {
                provider["read_only"] = true.into();
            }
        }
    }
    spec
}

/// Fails if every drive is missing or empty. With `needs_all`, one missing drive fails too.
fn check_has_data(drives: &[PathBuf], needs_all: bool) -> Result<()> {
    let is_missing = |path: &&PathBuf| path.try_exists().is_ok_and(|exists| !exists);
    let is_empty = |path: &PathBuf| path.read_dir().is_ok_and(|mut all| all.next().is_none());
    let has_no_data = drives.iter().all(|path| is_missing(&path) || is_empty(path));
    let (path, state) = match (drives.iter().find(is_missing), drives.first()) {
        (Some(missing), _) if needs_all || has_no_data => (missing, "does not exist"),
        (None, Some(first)) if has_no_data => (first, "is empty"),
        _ => return Ok(()),
    };
    Err(Code::NotFound.error(format!(
        "there is no store to open, as {} {state}; mount its drive, or create the store by giving a \
         capacity and no `read_only`",
        path.display()
    )))
}

/// Requires the parent to exist, so that a mistyped or unmounted drive does not fill the root disk.
fn check_parent(path: &Path) -> Result<()> {
    let Some(parent) = path.parent().filter(|parent| *parent != "") else { return Ok(()) };
    match parent.metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => Err(Code::NotReady.error(format!(
            "{} does not exist; mount the drive, or make that directory",
            parent.display()
        ))),
        Err(error) => Err(Error::io(format!("cannot reach {}", parent.display()), &error)),
        Ok(_) => Ok(()),
    }
}
