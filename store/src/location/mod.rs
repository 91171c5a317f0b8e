//! [`Location`]: where a store is, as a user writes it, and starting a runtime there.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::json;
use tutti::{Code, Error, Result, Spec, SpecEntry, StorageRuntime};
use tutti_sdk::config;

use crate::drives::ListedDrive;
use crate::options::Options;

mod drive_set;

/// A YAML config, or one directory for each drive.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Location {
    /// The path of a YAML file.
    Config(PathBuf),
    /// At least one directory.
    Directories(Vec<PathBuf>),
}

/// What a runtime may do to its directories.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Access {
    /// Write, and create any directory that is missing.
    Create,
    Write,
    Read,
}

/// The types of a backend's resolver, datapath and contract.
type Contract = [&'static str; 3];
const LOCAL: Contract = ["local-file", "local-nvme", "ext4-local-nvme"];
const STRIPED: Contract = ["striped-file", "striped-local-nvme", "striped-local-nvme"];

fn is_config(path: &Path) -> bool {
    let name = path.as_os_str().as_encoded_bytes().to_ascii_lowercase();
    !path.is_dir() && (path.exists() || name.ends_with(b".yaml") || name.ends_with(b".yml"))
}

impl Location {
    /// Parses paths as a config would, with `~`, `file://` and commas. One path that is a file, or is
    /// named like a YAML file, is a config.
    pub fn parse(raw: &[impl AsRef<Path>]) -> Result<Self> {
        if let [one] = raw
            && let Ok(path) = config::parse_path(one.as_ref(), Path::new(""))
            && is_config(&path)
        {
            return Ok(Self::Config(path));
        }
        let mut paths = Vec::new();
        for item in raw {
            let parsed = config::parse_directories(item.as_ref());
            paths.extend(parsed.map_err(|message| Code::InvalidArgument.error(message))?);
        }
        Ok(Self::Directories(paths))
    }

    /// Starts a runtime for objects and not for a store, so several directories are striped.
    #[doc(hidden)]
    pub fn start_runtime(&self, is_read_only: bool) -> Result<Arc<StorageRuntime>> {
        self.start(if is_read_only { Access::Read } else { Access::Create })
    }

    /// Starts a runtime for a store, and gives it and the store's drives to `open`.
    pub(crate) fn open<T>(
        &self,
        options: &Options,
        open: impl FnOnce(Arc<StorageRuntime>, Vec<ListedDrive>) -> Result<T>,
    ) -> Result<T> {
        let access = match options.capacity_bytes {
            _ if options.is_read_only => Access::Read,
            Some(_) if options.creates_directories => Access::Create,
            _ => Access::Write,
        };
        let (mut created, mut set) = (Vec::new(), None);
        match self {
            Self::Config(_) => {}
            Self::Directories(paths) => match &paths[..] {
                [] => {
                    return Err(Code::InvalidArgument
                        .error("the list is empty; name a directory for each drive"));
                }
                [one] => created.extend((!one.exists()).then(|| one.clone())),
                _ => set = drive_set::Survey::of(paths, &options.name)?,
            },
        }
        let started = match set {
            Some(survey) => survey.start(access, options, &mut created),
            None => self.start_one_drive(access, options),
        };
        started.and_then(|(runtime, drives)| open(runtime, drives)).inspect_err(|error| {
            // Leave no new directory behind after a bad argument. Only empty ones can be removed.
            if error.code() == Code::InvalidArgument {
                created.iter().for_each(|directory| drop(std::fs::remove_dir(directory)));
            }
        })
    }

    fn start_one_drive(
        &self,
        access: Access,
        options: &Options,
    ) -> Result<(Arc<StorageRuntime>, Vec<ListedDrive>)> {
        if access == Access::Read || options.capacity_bytes.is_none() {
            self.check_has_data()?;
        } else if let Self::Directories(paths) = self {
            for path in paths.iter().filter(|path| !path.exists()) {
                check_can_create(path, access)?;
            }
        }
        let runtime = self.start(access)?;
        ListedDrive::of_runtime(&runtime, options).map(|drives| (runtime, drives))
    }

    /// Refuses a location whose directories are missing or empty, and so hold no store. Call it
    /// before `start`, which may write labels to the drives.
    fn check_has_data(&self) -> Result<()> {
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

    fn start(&self, access: Access) -> Result<Arc<StorageRuntime>> {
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
        let (contract, scheme) =
            if paths.len() == 1 { (LOCAL, "file") } else { (STRIPED, "striped") };
        Ok(add_backend(Spec::new(), contract, scheme, paths, access))
    }
}

/// Adds a backend and its components, all of which have its scheme as their id.
fn add_backend(
    spec: Spec,
    [resolver, datapath, contract]: Contract,
    id: &str,
    paths: &[PathBuf],
    access: Access,
) -> Spec {
    let drives = SpecEntry::new(id, "nvme")
        .set("provider.type", "directory")
        .set("provider.paths", paths)
        .set("provider.create", access == Access::Create)
        .set("provider.read_only", access == Access::Read);
    spec.resource(drives)
        .resolver(SpecEntry::new(id, resolver).set("scheme", id))
        .datapath(SpecEntry::new(id, datapath))
        .backend(
            SpecEntry::new(id, contract)
                .set("resource", id)
                .set("resolver", id)
                .set("datapath", id),
        )
}

/// Fails unless a directory that is missing may be made.
fn check_can_create(path: &Path, access: Access) -> Result<()> {
    if access != Access::Create {
        return Err(unmounted(path));
    }
    check_parent(path)?;
    crate::backend::directory::check_mounted(
        &std::path::absolute(path).unwrap_or_else(|_| path.into()),
    )
}

fn unmounted(path: &Path) -> Error {
    Code::NotReady.error(format!(
        "{} does not exist; mount the drive, or make that directory",
        path.display()
    ))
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
        Err(error) if error.kind() == ErrorKind::NotFound => Err(unmounted(parent)),
        Err(error) => Err(Error::io(format!("cannot reach {}", parent.display()), &error)),
        Ok(_) => Ok(()),
    }
}
