//! Paths inside a granted directory. `root.rs` keeps that directory open.
//!
//! Every path is resolved beneath the directory's descriptor, so that neither `..` nor a symlink
//! leads out of it, even if the tree changes meanwhile.

pub(crate) mod root;

use std::io::{self, ErrorKind};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::{fmt, fs};

use cap_std::fs::{DirBuilder, DirBuilderExt, Metadata, MetadataExt, OpenOptions, OpenOptionsExt};
use root::{OpenDirectory, Root};
use rustix::fs::{AtFlags, OFlags};
use rustix::io::Errno;
use tutti_os::access::{NEW_DIRECTORY_MODE, NEW_FILE_MODE};
use tutti_sdk::{Code, Error, Result};

/// A path inside a granted directory. It displays as an absolute path.
#[derive(Clone)]
pub struct DrivePath {
    pub(crate) root: Arc<Root>,
    /// Has only plain names, so no `..`. It is empty for the root itself.
    pub(crate) relative: PathBuf,
}

impl DrivePath {
    pub(crate) fn is_root(&self) -> bool {
        self.relative.as_os_str().is_empty()
    }

    /// The root, to change something in. A drive granted for reading fails as a read-only mount
    /// does.
    fn writable_root(&self) -> io::Result<Arc<OpenDirectory>> {
        if self.root.read_only { Err(Errno::ROFS.into()) } else { Ok(self.root.current()) }
    }

    /// Runs `call`, and if the process is out of descriptors, closes idle ones and retries.
    pub(crate) fn with_fd_retry<T>(&self, call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        self.root.cache.with_fd_retry(call)
    }

    /// The relative `path`, below this one.
    ///
    /// # Panics
    ///
    /// If `path` has anything but plain names.
    #[must_use]
    pub fn join(&self, path: &str) -> Self {
        assert!(Path::new(path).components().all(|step| matches!(step, Component::Normal(_))));
        Self { root: self.root.clone(), relative: self.relative.join(path) }
    }

    /// This path with its extension replaced.
    #[must_use]
    pub fn with_extension(&self, extension: &str) -> Self {
        Self { root: self.root.clone(), relative: self.relative.with_extension(extension) }
    }

    /// Describes a failure to `verb` this path.
    pub fn error(&self, verb: &str, error: &io::Error) -> Error {
        // This is how cap-std reports a path that leads out of the directory.
        if error.kind() == ErrorKind::PermissionDenied && error.raw_os_error().is_none() {
            return Code::InvalidArgument.error(format!(
                "cannot {verb} {self}: a symlink is absolute or leads outside the granted \
                 directory; use relative links that stay inside {}",
                self.root.path.display()
            ));
        }
        if self.root.read_only && error.kind() == ErrorKind::ReadOnlyFilesystem {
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

    /// Opens the file. With `CREATE` it must not exist yet.
    pub(crate) fn open(&self, flags: OFlags) -> io::Result<fs::File> {
        let (mut options, writes) = (OpenOptions::new(), flags.contains(OFlags::RDWR));
        options.read(true).write(writes).create_new(flags.contains(OFlags::CREATE));
        options.mode(NEW_FILE_MODE).custom_flags((flags | OFlags::NOCTTY).bits() as i32);
        let root = if writes { self.writable_root()? } else { self.root.current() };
        Ok(root.dir.open_with(&self.relative, &options)?.into_std())
    }

    /// Makes an empty file with the access that the granted directory passes on, and opens it for
    /// reading and writing.
    pub(crate) fn create(&self) -> io::Result<fs::File> {
        let access = self.root.current().access()?;
        let file = self.open(OFlags::RDWR | OFlags::CREATE)?;
        access.grant(&file).inspect_err(|_| drop(self.unlink()))?;
        Ok(file)
    }

    /// Opens the file for reading and writing, after making it if it is not there.
    pub(crate) fn open_or_create(&self) -> io::Result<fs::File> {
        match self.open(OFlags::RDWR) {
            Err(error) if error.kind() == ErrorKind::NotFound => match self.create() {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => self.open(OFlags::RDWR),
                made => made,
            },
            opened => opened,
        }
    }

    /// The device and inode numbers at this path. This needs no descriptor, but may follow a link
    /// out of the granted directory, so use it only to recognise a file that is known already.
    pub(crate) fn identity(&self) -> Option<(u64, u64)> {
        let stat =
            rustix::fs::statat(&self.root.current().dir, &self.relative, AtFlags::empty()).ok()?;
        Some((stat.st_dev, stat.st_ino))
    }

    fn metadata(&self) -> io::Result<Metadata> {
        self.with_fd_retry(|| self.root.current().dir.metadata(&self.relative))
    }

    /// Fails unless the path is a regular file.
    pub(crate) fn expect_file(&self, verb: &str) -> Result<()> {
        let found = self.metadata().map_err(|error| self.error(verb, &error))?;
        if found.is_file() { Ok(()) } else { Err(self.not_regular()) }
    }

    /// Whether the path is a regular file. Any other kind of file there is an error.
    pub fn exists(&self) -> Result<bool> {
        Ok(if_found(self.expect_file("use"))?.is_some())
    }

    pub(crate) fn unlink(&self) -> io::Result<()> {
        self.writable_root()?.dir.remove_file(&self.relative)
    }

    pub(crate) fn rename(&self, to: &Self) -> io::Result<()> {
        self.writable_root()?.dir.rename(&self.relative, &to.root.current().dir, &to.relative)
    }

    /// The path's parent directories, innermost first, without the root.
    fn parents(&self) -> impl Iterator<Item = &Path> {
        self.relative.ancestors().skip(1).filter(|parent| !parent.as_os_str().is_empty())
    }

    /// Runs `make`, which creates a file at this path, and makes the parent directories if they are
    /// missing. If it fails, they are removed again.
    pub(crate) fn with_parents<T>(&self, mut make: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        /// A concurrent call that fails may remove a directory that this one has just seen.
        const ATTEMPTS: usize = 4;
        let mut made = Vec::new();
        let mut result = make();
        for _ in 0..ATTEMPTS {
            if !result.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound) {
                break;
            }
            result = self.make_parents(&mut made).and_then(|()| make());
        }
        if result.is_err() {
            // `remove_dir` spares a directory that another call has filled meanwhile.
            made.iter().rev().for_each(|parent| drop(self.root.current().dir.remove_dir(parent)));
        }
        result
    }

    fn make_parents<'a>(&'a self, made: &mut Vec<&'a Path>) -> io::Result<()> {
        let (root, mut builder) = (self.writable_root()?, DirBuilder::new());
        builder.mode(NEW_DIRECTORY_MODE);
        for parent in self.parents().collect::<Vec<_>>().into_iter().rev() {
            match root.dir.create_dir_with(parent, &builder) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => continue,
                result => result?,
            }
            made.push(parent);
            root.access()?.grant(&self.open_directory(parent)?)?;
        }
        Ok(())
    }

    fn open_directory(&self, path: &Path) -> io::Result<fs::File> {
        let mut options = OpenOptions::new();
        options.read(true).custom_flags(libc::O_DIRECTORY);
        Ok(self.root.current().dir.open_with(path, &options)?.into_std())
    }

    /// Whether the path is a directory.
    pub fn is_folder(&self) -> bool {
        self.metadata().is_ok_and(|found| found.is_dir())
    }

    /// Makes the presence or absence of this name durable, with the directories that lead to it.
    pub fn sync_name(&self) -> Result<()> {
        for parent in self.parents().chain([Path::new(".")]) {
            match self.with_fd_retry(|| self.open_directory(parent)?.sync_all()) {
                Err(error) if error.kind() != ErrorKind::NotFound => {
                    return Err(self.error("sync the directories of", &error));
                }
                _ => {}
            }
        }
        Ok(())
    }

    pub(crate) fn is_beside(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.root, &other.root) && self.relative.parent() == other.relative.parent()
    }

    /// Removes world access from this folder and all that is in it, unless the drive is read-only.
    /// A failure is only logged, as the backend works all the same.
    ///
    /// A folder with no world access already hides its contents, so those are not visited.
    pub fn remove_world_access(&self) {
        if self.root.read_only
            || !self.metadata().is_ok_and(|found| found.mode() & libc::S_IRWXO != 0)
        {
            return;
        }
        // Change this folder last, so that an interrupted run is repeated next time.
        let inside = self.tighten_contents();
        if let Err(error) = self.tighten(&self.relative).and(inside)
            && error.kind() != ErrorKind::ReadOnlyFilesystem
        {
            tracing::warn!(
                "cannot remove world access from all of {self}: {error}; run `chmod -R o= {self}` \
                 as root"
            );
        }
    }

    /// Visits every entry even if some fail, and follows no link.
    fn tighten_contents(&self) -> io::Result<()> {
        let (mut folders, mut outcome) = (vec![self.relative.clone()], Ok(()));
        while let Some(folder) = folders.pop() {
            let mut visit = || {
                let mut outcome = Ok(());
                for child in self.with_fd_retry(|| self.root.current().dir.read_dir(&folder))? {
                    let child = child?;
                    let (path, kind) = (folder.join(child.file_name()), child.file_type()?);
                    if !kind.is_symlink() {
                        outcome = outcome.and(self.tighten(&path));
                    }
                    folders.extend(kind.is_dir().then_some(path));
                }
                outcome
            };
            outcome = outcome.and(visit());
        }
        outcome
    }

    fn tighten(&self, path: &Path) -> io::Result<()> {
        let (root, mut options) = (self.root.current(), OpenOptions::new());
        // An ordinary open would break another process's lease on the file.
        options.read(true).custom_flags(libc::O_PATH);
        match self.with_fd_retry(|| root.dir.open_with(path, &options)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            file => root.access()?.tighten(&file?.into_std()),
        }
    }
}

impl PartialEq for DrivePath {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.root, &other.root) && self.relative == other.relative
    }
}

impl fmt::Display for DrivePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.root.path.display().fmt(f)?;
        if self.is_root() { Ok(()) } else { write!(f, "/{}", self.relative.display()) }
    }
}

/// Turns a `NotFound` error into `None`.
pub fn if_found<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.code() == Code::NotFound => Ok(None),
        result => result.map(Some),
    }
}
