//! A path inside a granted directory.

use std::os::fd::OwnedFd;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::{fmt, io};

use cap_std::fs::{DirBuilder, DirBuilderExt, OpenOptions, OpenOptionsExt};
use rustix::fs::{AtFlags, OFlags};
use rustix::io::Errno;
use tutti_os::access::{NEW_DIRECTORY_MODE, NEW_FILE_MODE};
use tutti_sdk::{Code, Error, Result};

use super::root::{OpenDirectory, Root};

/// A path inside a granted directory. It displays as an absolute path.
#[derive(Clone)]
pub struct DrivePath {
    pub(super) root: Arc<Root>,
    /// Only plain names, and none for the root itself.
    pub(super) path: PathBuf,
}

impl DrivePath {
    pub(super) fn is_root(&self) -> bool {
        self.path.as_os_str().is_empty()
    }

    /// The directory, for a change. One that was granted for reading acts as a read-only mount.
    fn writable_root(&self) -> io::Result<Arc<OpenDirectory>> {
        if self.root.read_only { Err(Errno::ROFS.into()) } else { Ok(self.root.current()) }
    }

    /// Runs a call that needs descriptors of its own.
    pub(super) fn patiently<T>(&self, call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        self.root.files.with_descriptor(call)
    }

    /// The place at the relative `path` below this one.
    ///
    /// # Panics
    ///
    /// If `path` has anything but plain names.
    #[must_use]
    pub fn join(&self, path: &str) -> Self {
        assert!(Path::new(path).components().all(|step| matches!(step, Component::Normal(_))));
        Self { root: self.root.clone(), path: self.path.join(path) }
    }

    /// The place beside this one whose name ends in `.extension` instead.
    #[must_use]
    pub fn with_extension(&self, extension: &str) -> Self {
        Self { root: self.root.clone(), path: self.path.with_extension(extension) }
    }

    /// Fails with `NOT_READY` if the drive was unmounted or moved since it was opened.
    pub(crate) fn expect_mounted(&self) -> Result<()> {
        self.root.expect_mounted()
    }

    /// Describes a failure to `verb` this place.
    pub fn error(&self, verb: &str, error: &io::Error) -> Error {
        // This is how cap-std reports an escape.
        if error.kind() == io::ErrorKind::PermissionDenied && error.raw_os_error().is_none() {
            return Code::InvalidArgument.error(format!(
                "cannot {verb} {self}: a symlink is absolute or leads outside the granted \
                 directory; use relative links that stay inside {}",
                self.root.path.display()
            ));
        }
        if self.root.read_only && error.kind() == io::ErrorKind::ReadOnlyFilesystem {
            return Code::PermissionDenied.error(format!(
                "cannot {verb} {self}: the drive was granted for reading; turn off \
                 `provider.read_only`"
            ));
        }
        Error::io(format_args!("cannot {verb} {self}"), error)
    }

    pub(crate) fn not_regular(&self) -> Error {
        Code::InvalidArgument.error(format!("{self} is not a regular file; name one that is"))
    }

    /// Opens what is here already.
    pub(crate) fn open(&self, flags: OFlags) -> io::Result<OwnedFd> {
        self.open_file(flags).map(OwnedFd::from)
    }

    fn open_file(&self, flags: OFlags) -> io::Result<std::fs::File> {
        let (mut options, writes) = (OpenOptions::new(), flags.contains(OFlags::RDWR));
        options.read(true).write(writes).create_new(flags.contains(OFlags::CREATE));
        options.mode(NEW_FILE_MODE).custom_flags((flags | OFlags::NOCTTY).bits() as i32);
        let root = if writes { self.writable_root()? } else { self.root.current() };
        Ok(root.dir.open_with(&self.path, &options)?.into_std())
    }

    /// Makes an empty file with the access that the granted directory passes on, and opens it for
    /// reading and writing.
    pub(crate) fn create(&self) -> io::Result<OwnedFd> {
        let access = self.root.current().access()?;
        let file = self.open_file(OFlags::RDWR | OFlags::CREATE)?;
        access.grant(&file).inspect_err(|_| drop(self.unlink()))?;
        Ok(file.into())
    }

    /// Opens the file for reading and writing, after making it if it is not there.
    pub(crate) fn open_or_create(&self) -> io::Result<OwnedFd> {
        match self.open(OFlags::RDWR) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => match self.create() {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                    self.open(OFlags::RDWR)
                }
                made => made,
            },
            opened => opened,
        }
    }

    /// The device and inode numbers of what is here. It needs no descriptor, but is not confined:
    /// use it only to recognise a file that is known already.
    pub(crate) fn identity(&self) -> Option<(u64, u64)> {
        let stat =
            rustix::fs::statat(&self.root.current().dir, &self.path, AtFlags::empty()).ok()?;
        Some((stat.st_dev, stat.st_ino))
    }

    /// Fails unless a regular file is here.
    pub(crate) fn expect_file(&self, verb: &str) -> Result<()> {
        let found = self.patiently(|| self.root.current().dir.metadata(&self.path));
        let found = found.map_err(|error| self.error(verb, &error))?;
        if found.is_file() { Ok(()) } else { Err(self.not_regular()) }
    }

    /// Whether a regular file is here. Anything else that is in its way is an error.
    pub fn exists(&self) -> Result<bool> {
        match self.expect_file("use") {
            Err(error) if error.code() == Code::NotFound => Ok(false),
            found => found.map(|()| true),
        }
    }

    pub(crate) fn unlink(&self) -> io::Result<()> {
        self.writable_root()?.dir.remove_file(&self.path)
    }

    pub(crate) fn rename(&self, to: &Self) -> io::Result<()> {
        self.writable_root()?.dir.rename(&self.path, &to.root.current().dir, &to.path)
    }

    /// The directories between here and the root, innermost first, without the root.
    fn parents(&self) -> impl Iterator<Item = &Path> {
        self.path.ancestors().skip(1).filter(|parent| !parent.as_os_str().is_empty())
    }

    /// Runs `make`, which puts a file here, making the parent directories if it needs them. If it
    /// fails, they are removed again.
    pub(crate) fn with_parents<T>(&self, mut make: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        /// Another call that fails may remove a directory that this one has just seen.
        const ATTEMPTS: usize = 4;
        let mut made = Vec::new();
        let mut result = make();
        for _ in 0..ATTEMPTS {
            if !result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::NotFound) {
                break;
            }
            result = self.make_parents(&mut made).and_then(|()| make());
        }
        if result.is_err() {
            // One that another call has filled meanwhile refuses to go, as it should.
            made.iter().rev().for_each(|parent| drop(self.root.current().dir.remove_dir(parent)));
        }
        result
    }

    fn make_parents<'a>(&'a self, made: &mut Vec<&'a Path>) -> io::Result<()> {
        let (root, mut builder) = (self.writable_root()?, DirBuilder::new());
        builder.mode(NEW_DIRECTORY_MODE);
        for parent in self.parents().collect::<Vec<_>>().into_iter().rev() {
            match root.dir.create_dir_with(parent, &builder) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => continue,
                result => result?,
            }
            made.push(parent);
            root.access()?.grant(&self.open_directory(parent)?)?;
        }
        Ok(())
    }

    fn open_directory(&self, path: &Path) -> io::Result<std::fs::File> {
        let mut options = OpenOptions::new();
        options.read(true).custom_flags(libc::O_DIRECTORY);
        Ok(self.root.current().dir.open_with(path, &options)?.into_std())
    }

    /// Whether a directory is here.
    pub fn is_folder(&self) -> bool {
        let found = self.patiently(|| self.root.current().dir.metadata(&self.path));
        found.is_ok_and(|found| found.is_dir())
    }

    /// Makes the presence or absence of this name durable, with the directories that lead to it.
    pub fn sync_name(&self) -> Result<()> {
        for parent in self.parents().chain([Path::new(".")]) {
            match self.patiently(|| self.open_directory(parent)?.sync_all()) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => {
                    return Err(self.error("sync the directories of", &error));
                }
                _ => {}
            }
        }
        Ok(())
    }

    pub(crate) fn is_beside(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.root, &other.root) && self.path.parent() == other.path.parent()
    }
}

impl PartialEq for DrivePath {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.root, &other.root) && self.path == other.path
    }
}

impl fmt::Display for DrivePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.root.path.display().fmt(f)?;
        if self.is_root() { Ok(()) } else { write!(f, "/{}", self.path.display()) }
    }
}
