//! Who may use the files and directories that Tutti makes.
//!
//! Cached values reveal prompts, so Tutti never grants world access, and it ignores the umask. New
//! files inherit the group rights of the directory that the user named, if those look deliberate:
//! the directory is setgid, as under Kubernetes' `fsGroup`, or its group has a right that the world
//! lacks.
//!
//! | The named directory | Files | Directories |
//! |---|---|---|
//! | 0700, 0755, 0777, 1777 | 0600 | 0700 |
//! | 0750 | 0640 | 0750 |
//! | 0770, 0775 | 0660 | 0770 |
//! | 2770, 2777 | 0660 | 2770 |

use std::fs::{self, DirBuilder, File, Metadata, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::os::unix::fs::{chown, fchown};
use std::path::Path;

/// The mode to create a file with, so that only its owner can open it before [`Access::grant`].
pub const NEW_FILE_MODE: u32 = 0o600;
/// The mode to create a directory with, for the same reason.
pub const NEW_DIRECTORY_MODE: u32 = 0o700;

const OWNER: u32 = 0o700;
const GROUP: u32 = 0o070;
const WORLD: u32 = 0o007;
const SETGID: u32 = 0o2000;
const READ_WRITE: u32 = 0o666;

/// The group access that a directory passes on to what is made in it, at any depth.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access {
    gid: u32,
    /// The group's bits and the setgid bit of a mode.
    bits: u32,
}

impl Access {
    /// The access that a directory with this mode and group passes on.
    pub fn of_mode(mode: u32, gid: u32) -> Self {
        let is_deliberate = mode & SETGID != 0 || (mode & GROUP) >> 3 & !mode != 0;
        let bits = if is_deliberate { mode & (GROUP | SETGID) } else { 0 };
        Self { gid, bits }
    }

    /// The access that the directory at `path` passes on.
    pub fn of_directory(path: &Path) -> io::Result<Self> {
        let metadata = path.metadata()?;
        Ok(Self::of_mode(metadata.mode(), metadata.gid()))
    }

    /// Gives this access to a file or directory that was just made with [`NEW_FILE_MODE`] or
    /// [`NEW_DIRECTORY_MODE`]. On a filesystem that keeps no modes, it does nothing.
    pub fn grant(self, made: &File) -> io::Result<()> {
        ignore_fixed_modes(self.apply(Inode::Open(made), &made.metadata()?, OWNER))
    }

    /// As [`grant`](Self::grant), for what cannot be opened, such as a socket. It follows no link.
    pub fn grant_at(self, made: &Path) -> io::Result<()> {
        let made = open_path_only(made)?;
        ignore_fixed_modes(self.apply(Inode::PathOnly(&made), &made.metadata()?, OWNER))
    }

    /// Makes one directory with this access.
    pub fn create_directory(self, path: &Path) -> io::Result<()> {
        DirBuilder::new().mode(NEW_DIRECTORY_MODE).create(path)?;
        let mut options = File::options();
        options.read(true).custom_flags(libc::O_DIRECTORY | libc::O_NOFOLLOW);
        let granted = options.open(path).and_then(|made| self.grant(&made));
        granted.inspect_err(|_| drop(fs::remove_dir(path)))
    }

    /// If the world has any access to an existing file or directory, replaces that with this
    /// access. The owner's rights stay, and the group gets no more than those. `existing` may be an
    /// `O_PATH` descriptor. Only the owner and root can succeed.
    pub fn tighten(self, existing: &File) -> io::Result<()> {
        let metadata = existing.metadata()?;
        if metadata.mode() & WORLD == 0 {
            return Ok(());
        }
        self.apply(Inode::PathOnly(existing), &metadata, metadata.mode() & OWNER)
    }

    /// As [`tighten`](Self::tighten), by path. It follows no link, and breaks no lock or lease.
    pub fn tighten_at(self, existing: &Path) -> io::Result<()> {
        self.tighten(&open_path_only(existing)?)
    }

    fn apply(self, inode: Inode<'_>, metadata: &Metadata, owner: u32) -> io::Result<()> {
        if metadata.is_symlink() {
            return Ok(());
        }
        // Grant group rights only if the inode is in the directory's group, or can be put in it.
        let has_group = self.bits != 0 && (metadata.gid() == self.gid || inode.set_group(self.gid));
        let group = if has_group { self.bits & (owner >> 3 | SETGID) } else { 0 };
        let mode = if metadata.is_dir() { owner | group } else { (owner | group) & READ_WRITE };
        if metadata.mode() & 0o7777 == mode { Ok(()) } else { inode.set_mode(mode) }
    }
}

#[derive(Clone, Copy)]
enum Inode<'a> {
    Open(&'a File),
    /// A descriptor that may be `O_PATH`, whose inode can be changed only through `/proc`.
    PathOnly(&'a File),
}

impl Inode<'_> {
    fn set_group(self, gid: u32) -> bool {
        match self {
            Self::Open(file) => fchown(file, None, Some(gid)).is_ok(),
            Self::PathOnly(file) => chown(proc_path(file), None, Some(gid)).is_ok(),
        }
    }

    fn set_mode(self, mode: u32) -> io::Result<()> {
        let mode = Permissions::from_mode(mode);
        match self {
            Self::Open(file) => file.set_permissions(mode),
            Self::PathOnly(file) => fs::set_permissions(proc_path(file), mode),
        }
    }
}

fn proc_path(file: &File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

fn open_path_only(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_PATH | libc::O_NOFOLLOW).open(path)
}

/// Ignores a refusal to change a mode: FAT and some network filesystems fix modes at the mount.
fn ignore_fixed_modes(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| match error.kind() {
        ErrorKind::PermissionDenied | ErrorKind::Unsupported => Ok(()),
        _ => Err(error),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set_mode(path: &Path, mode: u32) {
        fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
    }

    fn mode(path: &Path) -> u32 {
        path.metadata().unwrap().mode() & 0o7777
    }

    #[test]
    fn only_group_access_that_was_given_on_purpose_is_passed_on() {
        for (named, file, directory) in [
            (0o700, 0o600, 0o700),
            (0o755, 0o600, 0o700),
            (0o777, 0o600, 0o700),
            (0o1777, 0o600, 0o700),
            (0o750, 0o640, 0o750),
            (0o775, 0o660, 0o770),
            (0o2755, 0o640, 0o2750),
            (0o2777, 0o660, 0o2770),
        ] {
            let root = tempfile::tempdir().unwrap();
            set_mode(root.path(), named);
            let access = Access::of_directory(root.path()).unwrap();
            let [new, old, inner] = ["new", "old", "inner"].map(|name| root.path().join(name));
            access.grant(&File::create(&new).unwrap()).unwrap();
            access.create_directory(&inner).unwrap();
            fs::write(&old, "").unwrap();
            set_mode(&old, 0o644);
            access.tighten_at(&old).unwrap();
            assert_eq!([&new, &old, &inner].map(|path| mode(path)), [file, file, directory]);
            assert_eq!(Access::of_directory(&inner).unwrap(), access, "{named:o}");
        }
    }

    #[test]
    fn tightening_spares_chosen_modes_and_the_targets_of_links() {
        let root = tempfile::tempdir().unwrap();
        set_mode(root.path(), 0o770);
        let access = Access::of_directory(root.path()).unwrap();
        let [file, link] = ["file", "link"].map(|name| root.path().join(name));
        fs::write(&file, "").and_then(|()| std::os::unix::fs::symlink(&file, &link)).unwrap();
        for (path, before, after) in
            [(&link, 0o644, 0o644), (&file, 0o600, 0o600), (&file, 0o444, 0o440)]
        {
            set_mode(&file, before);
            access.tighten_at(path).unwrap();
            assert_eq!(mode(&file), after);
        }
    }
}
