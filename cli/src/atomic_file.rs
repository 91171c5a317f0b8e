//! Replaces files atomically for `get` and `ec`, by renaming a complete temporary file.

use std::fs::{self, File, Metadata, OpenOptions, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, PROC_SUPER_MAGIC, access, statfs, syncfs};
use tempfile::NamedTempFile;
use tutti::Result;

use crate::failure::cannot_write;
use crate::{interrupt, temporary};

/// What an output path leads to.
pub(crate) enum Destination {
    /// A pipe, a device or standard output, which must be written in place.
    Stream(File),
    /// A regular file's path after following links, and its metadata if it exists.
    File(PathBuf, Option<Metadata>),
}

impl Destination {
    pub(crate) fn resolve(path: &Path) -> io::Result<Self> {
        if path == "-" {
            return Ok(Self::Stream(io::stdout().as_fd().try_clone_to_owned()?.into()));
        }
        // `metadata` fails on a cycle of links, so the loop below ends.
        let old = match fs::metadata(path) {
            Ok(metadata) if metadata.is_file() => Some(metadata),
            Ok(_) => return OpenOptions::new().write(true).open(path).map(Self::Stream),
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            Err(error) => return Err(error),
        };
        let mut path = std::path::absolute(path)?;
        while let Ok(link) = fs::read_link(&path) {
            // A link in /proc, such as the one behind /dev/stdout, leads to a file that the shell
            // has opened. Append to it: for `>` the shell has already truncated it.
            if statfs(parent(&path))?.f_type == PROC_SUPER_MAGIC {
                return OpenOptions::new().append(true).open(path).map(Self::Stream);
            }
            path = parent(&path).join(link);
        }
        if old.is_some() {
            // Without this check, the rename would replace even a read-only file.
            access(&path, Access::WRITE_OK)?;
        }
        Ok(Self::File(path, old))
    }
}

pub(crate) fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

/// A file that gets its name only in [`commit`]. If it is dropped before that, it is removed.
pub(crate) struct AtomicFile<'a> {
    /// The path as the user gave it, for messages.
    pub(crate) path: &'a Path,
    pub(crate) real_path: PathBuf,
    pub(crate) partial: NamedTempFile,
}

impl<'a> AtomicFile<'a> {
    /// Inherits the owner and mode of `old`. With no `old`, the mode is `new_mode` less the umask.
    pub(crate) fn create(
        path: &'a Path,
        real_path: PathBuf,
        old: Option<Metadata>,
        new_mode: u32,
    ) -> Result<Self> {
        temporary::remove_stale_files(parent(&real_path));
        let mode = old.as_ref().map_or(new_mode, |old| old.mode() & 0o777);
        let create =
            |path: &Path| File::options().write(true).create_new(true).mode(mode).open(path);
        let partial = tempfile::Builder::new()
            .prefix(&format!("{}.", temporary::unique_name()))
            .make_in(parent(&real_path), create)
            .map_err(|error| cannot_write(path, error))?;
        if let Some(old) = old {
            // These may fail: only root can change an owner, and some filesystems have no modes.
            let _ = fchown(partial.as_file(), Some(old.uid()), Some(old.gid()));
            let _ = partial.as_file().set_permissions(Permissions::from_mode(mode));
        }
        Ok(Self { path, real_path, partial })
    }
}

/// Syncs all files before renaming any, so that a power cut leaves no name on an incomplete file.
pub(crate) fn commit(files: Vec<AtomicFile>) -> Result<()> {
    for file in &files {
        file.partial.as_file().sync_all().map_err(|error| cannot_write(file.path, error))?;
    }
    interrupt::check()?;
    let mut renamed = Vec::new();
    for AtomicFile { path, real_path, partial } in files {
        let file = partial.persist(&real_path).map_err(|e| cannot_write(path, e.error))?;
        renamed.push((path, real_path, file));
    }
    for (path, real_path, file) in renamed {
        sync_rename(&file, &real_path).map_err(|error| cannot_write(path, error))?;
    }
    Ok(())
}

/// Makes the rename of `file` to `path` survive a power cut.
fn sync_rename(file: &File, path: &Path) -> io::Result<()> {
    match File::open(parent(path)).and_then(|directory| directory.sync_all()) {
        // The directory is unreadable, or cannot be synced alone. Sync the whole filesystem.
        Err(e) if matches!(e.kind(), ErrorKind::PermissionDenied | ErrorKind::InvalidInput) => {
            Ok(syncfs(file)?)
        }
        synced => synced,
    }
}
