//! A path inside a granted directory.

use std::os::fd::OwnedFd;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::{fmt, io};

use cap_std::fs::{Dir, OpenOptions, OpenOptionsExt};
use rustix::fs::{AtFlags, OFlags};
use rustix::io::Errno;
use tutti_sdk::{Code, Error, Result};

use super::Root;

/// A path inside a granted directory. It displays as an absolute path.
#[derive(Clone)]
pub struct Place {
    pub(super) root: Arc<Root>,
    /// Only plain names, and none for the root itself.
    pub(super) path: PathBuf,
}

impl Place {
    pub(super) fn is_root(&self) -> bool {
        self.path.as_os_str().is_empty()
    }

    pub(super) fn dir(&self) -> &Dir {
        &self.root.dir
    }

    /// The directory, for a change. One that was granted for reading acts as a read-only mount.
    fn writable_dir(&self) -> io::Result<&Dir> {
        if self.root.read_only { Err(Errno::ROFS.into()) } else { Ok(self.dir()) }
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

    pub(crate) fn open(&self, flags: OFlags) -> io::Result<OwnedFd> {
        let mut options = OpenOptions::new();
        options.read(true).write(flags.contains(OFlags::RDWR));
        options.custom_flags((flags | OFlags::NOCTTY).bits() as i32);
        let changes = flags.intersects(OFlags::RDWR | OFlags::CREATE);
        let dir = if changes { self.writable_dir()? } else { self.dir() };
        Ok(dir.open_with(&self.path, &options)?.into_std().into())
    }

    /// The device and inode numbers of what is here. It needs no descriptor, but is not confined:
    /// use it only to recognise a file that is known already.
    pub(crate) fn identity(&self) -> Option<(u64, u64)> {
        let stat = rustix::fs::statat(self.dir(), &self.path, AtFlags::empty()).ok()?;
        Some((stat.st_dev, stat.st_ino))
    }

    /// Fails unless a regular file is here.
    pub(crate) fn expect_file(&self, verb: &str) -> Result<()> {
        let found = self.patiently(|| self.dir().metadata(&self.path));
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
        self.writable_dir()?.remove_file(&self.path)
    }

    pub(crate) fn rename(&self, to: &Self) -> io::Result<()> {
        self.writable_dir()?.rename(&self.path, to.dir(), &to.path)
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
            made.iter().rev().for_each(|parent| drop(self.dir().remove_dir(parent)));
        }
        result
    }

    fn make_parents<'a>(&'a self, made: &mut Vec<&'a Path>) -> io::Result<()> {
        for parent in self.parents().collect::<Vec<_>>().into_iter().rev() {
            match self.writable_dir()?.create_dir(parent) {
                Ok(()) => made.push(parent),
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Makes the presence or absence of this name durable, with the directories that lead to it.
    pub fn sync_name(&self) -> Result<()> {
        for parent in self.parents().chain([Path::new(".")]) {
            let mut options = OpenOptions::new();
            options.read(true).custom_flags(libc::O_DIRECTORY);
            match self.patiently(|| self.dir().open_with(parent, &options)?.sync_all()) {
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

impl PartialEq for Place {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.root, &other.root) && self.path == other.path
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.root.path.display().fmt(f)?;
        if self.is_root() { Ok(()) } else { write!(f, "/{}", self.path.display()) }
    }
}
