//! The open descriptor of a granted directory, and whether its path still leads to it.

use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arc_swap::ArcSwap;
use cap_std::fs::Dir;
use rustix::fs::{self, AtFlags, StatxFlags};
use rustix::io::Errno;
use tutti_os::access::Access;
use tutti_sdk::{Code, Error, Result};

use crate::descriptor_cache::DescriptorCache;

/// A granted directory, which is kept open.
pub struct Root {
    /// Replaced only after the directory has been deleted and made again.
    open: ArcSwap<OpenDirectory>,
    /// The path by which it was granted.
    pub path: PathBuf,
    /// `path` without links. The daemon removes its links when it stops, while clients go on.
    real_path: PathBuf,
    /// Whether it was granted for reading only.
    pub read_only: bool,
    /// The cache whose idle descriptors are closed when the process runs out.
    pub(crate) cache: Arc<DescriptorCache>,
}

pub(crate) struct OpenDirectory {
    pub(crate) dir: Dir,
    /// The device and inode numbers.
    identity: (u64, u64),
}

impl OpenDirectory {
    fn at(path: &Path) -> io::Result<Self> {
        let dir = Dir::open_ambient_dir(path, cap_std::ambient_authority())?;
        let stat = fs::fstat(&dir)?;
        Ok(Self { dir, identity: (stat.st_dev, stat.st_ino) })
    }

    fn is_deleted(&self) -> bool {
        fs::fstat(&self.dir).is_ok_and(|stat| stat.st_nlink == 0)
    }

    /// The access that new files inherit, from the directory's current mode.
    pub(crate) fn access(&self) -> io::Result<Access> {
        let stat = fs::fstat(&self.dir)?;
        Ok(Access::of_mode(stat.st_mode, stat.st_gid))
    }
}

impl Root {
    pub(crate) fn open(
        path: &Path,
        read_only: bool,
        cache: &Arc<DescriptorCache>,
    ) -> Result<Arc<Self>> {
        let open = || {
            let real_path = path.canonicalize()?;
            let open = ArcSwap::from_pointee(OpenDirectory::at(&real_path)?);
            let (path, cache) = (path.into(), cache.clone());
            Ok(Arc::new(Self { open, path, real_path, read_only, cache }))
        };
        open().map_err(|error| Error::io(format!("cannot open {}", path.display()), &error))
    }

    pub(crate) fn current(&self) -> Arc<OpenDirectory> {
        self.open.load_full()
    }

    /// The part of the absolute `path` below this directory, even if it gets there through links.
    pub(crate) fn strip<'a>(&self, path: &'a Path) -> Option<&'a Path> {
        if let Ok(rest) = path.strip_prefix(&self.path) {
            return Some(rest);
        }
        let (mut rest, mut start) = (path.components(), PathBuf::new());
        loop {
            start.push(rest.next()?);
            let found = start.metadata().ok()?;
            if (found.dev(), found.ino()) == self.current().identity {
                return Some(rest.as_path());
            }
        }
    }

    /// Fails with `NOT_READY` if the directory still exists, but was unmounted or moved.
    pub fn expect_mounted(&self) -> Result<()> {
        let open = self.current();
        match fs::stat(&self.real_path) {
            Ok(found) if (found.st_dev, found.st_ino) == open.identity => Ok(()),
            // A process that has dropped privileges may be unable to check.
            Err(Errno::ACCESS) => Ok(()),
            _ if open.is_deleted() => Ok(()),
            _ => Err(Code::NotReady.error(format!(
                "{} was unmounted or moved while in use; put it back, and start again if it then \
                 is a new mount",
                self.path.display()
            ))),
        }
    }

    /// If the directory was deleted and made again, switches to the new one and returns true.
    pub fn reopen_if_deleted(&self) -> Result<bool> {
        self.reopen(false)
    }

    /// Like [`reopen_if_deleted`](Self::reopen_if_deleted), but makes a missing directory.
    pub fn remake_if_deleted(&self) -> Result<bool> {
        self.reopen(true)
    }

    /// The new directory must be on the same filesystem: any other may be what an unmount exposed.
    fn reopen(&self, make: bool) -> Result<bool> {
        let old = self.current();
        if !old.is_deleted() {
            return Ok(false);
        }
        let reopen = || {
            let nearest = self.real_path.ancestors().find_map(|step| step.metadata().ok());
            if nearest.is_none_or(|found| found.dev() != old.identity.0) {
                return Err(ErrorKind::NotFound.into());
            }
            if make && !self.read_only {
                create_directories(&self.real_path, Some(old.access()?), &mut Vec::new())?;
            }
            OpenDirectory::at(&self.real_path)
        };
        let path = self.path.display();
        match self.cache.with_fd_retry(reopen) {
            Ok(new) => {
                tracing::warn!("{path} was deleted while in use, and its files are lost");
                self.open.store(Arc::new(new));
                Ok(true)
            }
            Err(error) if error.kind() != ErrorKind::NotFound => {
                Err(Error::io(format!("{path} was deleted, and cannot be made again"), &error))
            }
            Err(_) if make => Err(Code::NotReady.error(format!(
                "{path} was deleted while in use; make it again on the same drive"
            ))),
            Err(_) => Ok(false),
        }
    }

    /// Identifies the directory wherever it is mounted, by the filesystem's id, the inode number and
    /// the time of birth. On some filesystems it changes with the device's number.
    pub fn fingerprint(&self) -> Result<String> {
        let open = self.current();
        let read = || {
            let born = fs::statx(&open.dir, c"", AtFlags::EMPTY_PATH, StatxFlags::BTIME)?.stx_btime;
            let filesystem = match fs::fstatvfs(&open.dir)?.f_fsid {
                0 => open.identity.0,
                id => id,
            };
            Ok(format!("{filesystem:x}-{:x}-{}.{:09}", open.identity.1, born.tv_sec, born.tv_nsec))
        };
        read().map_err(|error| Error::io(format!("cannot stat {}", self.path.display()), &error))
    }
}

/// Makes `path` and its parents, and adds each to `made`. They get `access`, or else inherit it
/// from the directory above. They are synced here, as flushing an object syncs nothing above its
/// drive.
pub fn create_directories<'a>(
    path: &'a Path,
    access: Option<Access>,
    made: &mut Vec<&'a Path>,
) -> io::Result<()> {
    let absent: Vec<_> = path.ancestors().take_while(|directory| !directory.exists()).collect();
    for directory in absent.into_iter().rev() {
        let parent = directory.parent().unwrap_or(directory);
        let access = access.map_or_else(|| Access::of_directory(parent), Ok)?;
        match access.create_directory(directory) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => continue,
            result => result?,
        }
        made.push(directory);
        std::fs::File::open(parent)?.sync_all()?;
    }
    Ok(())
}
