//! The drives that one process has listed for a store.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tutti::{Code, Result, StorageRuntime};

use crate::backend::StoreBackend;
use crate::backend::directory::{path_hash, stable_hash};
use crate::format::roster::DRIVES_MAX;
use crate::options::Options;

#[derive(Clone)]
pub(crate) struct ListedDrive {
    /// What an operator knows it by.
    pub(crate) name: String,
    /// The hash by which a roster knows its path.
    pub(crate) path: u64,
    /// Its backend, or why this process has none for it.
    pub(crate) backend: Result<StoreBackend>,
}

impl ListedDrive {
    pub(crate) fn new(backend: StoreBackend) -> Self {
        let scheme = || stable_hash(backend.info.scheme.as_bytes());
        let path = backend.directories.first().map_or_else(scheme, |path| path_hash(path));
        Self { name: backend.drive_name(), path, backend: Ok(backend) }
    }

    pub(crate) fn unusable(path: &Path, error: tutti::Error) -> Self {
        Self { name: path.display().to_string(), path: path_hash(path), backend: Err(error) }
    }

    /// The drives that `options` pick among a runtime's backends.
    pub(crate) fn of_runtime(
        runtime: &Arc<StorageRuntime>,
        options: &Options,
    ) -> Result<Vec<Self>> {
        let schemes: Vec<_> = options.schemes.iter().map(|scheme| Some(scheme.as_str())).collect();
        let schemes = if schemes.is_empty() { vec![None] } else { schemes };
        let backend =
            |scheme| StoreBackend::new(runtime.clone(), options, scheme, schemes.len() > 1);
        let drives = schemes.iter().map(|&scheme| backend(scheme).map(Self::new));
        drives.collect::<Result<Vec<_>>>().and_then(|drives| check(&drives).map(|()| drives))
    }

    /// Where the store's owner listens, if it has this drive.
    pub(crate) fn sockets(&self) -> Vec<PathBuf> {
        let Ok(backend) = &self.backend else { return Vec::new() };
        backend.directories.iter().map(|path| path.join(format!("{}.sock", backend.name))).collect()
    }
}

pub(crate) fn backends(drives: &[ListedDrive]) -> impl Iterator<Item = &StoreBackend> + Clone {
    drives.iter().filter_map(|drive| drive.backend.as_ref().ok())
}

/// Refuses a list that has too many drives, or one of them twice.
pub(crate) fn check(drives: &[ListedDrive]) -> Result<()> {
    check_count(drives.len())?;
    let fingerprint = |drive: &ListedDrive| Some(drive.backend.as_ref().ok()?.fingerprint);
    for (index, drive) in drives.iter().enumerate() {
        let is_same = |other: &&ListedDrive| {
            other.path == drive.path
                || fingerprint(drive).is_some_and(|it| fingerprint(other) == Some(it))
        };
        if let Some(other) = drives[..index].iter().find(is_same) {
            return Err(listed_twice(&drive.name, &other.name));
        }
    }
    Ok(())
}

pub(crate) fn listed_twice(one: &impl Display, other: &impl Display) -> tutti::Error {
    Code::InvalidArgument
        .error(format!("{one} is the same directory as {other}; give each drive its own"))
}

pub(crate) fn check_count(drives: usize) -> Result<()> {
    if drives <= DRIVES_MAX {
        return Ok(());
    }
    Err(Code::InvalidArgument
        .error(format!("there are {drives} drives; list at most {DRIVES_MAX}, or stripe some")))
}
