//! Who may use the files and directories that Tutti makes.
//!
//! Cached values reveal prompts, so nothing of ours has world access. The group gets the rights that
//! were given on purpose to the directory that the user named: one that is setgid, as under
//! Kubernetes' `fsGroup`, or whose group has a right that the world lacks. The umask plays no part.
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
/// The same for a directory.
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
    /// What the directory with this metadata passes on.
    fn of(directory: &Metadata) -> Self {
        Self::of_mode(directory.mode(), directory.gid())
    }

    /// What a directory with this mode and group passes on.
    pub fn of_mode(mode: u32, gid: u32) -> Self {
        let is_on_purpose = mode & SETGID != 0 || (mode & GROUP) >> 3 & !mode != 0;
        let bits = if is_on_purpose { mode & (GROUP | SETGID) } else { 0 };
        Self { gid, bits }
    }

    /// What the directory at `path` passes on.
    pub fn of_directory(path: &Path) -> io::Result<Self> {
        Ok(Self::of(&path.metadata()?))
    }

    /// Gives this access to a file or directory that was just made with [`NEW_FILE_MODE`] or
    /// [`NEW_DIRECTORY_MODE`]. On a filesystem that keeps no modes, it does nothing.
    pub fn grant(self, made: &File) -> io::Result<()> {
        ignore_modeless(self.apply(Inode::Open(made), &made.metadata()?, OWNER))
    }

    /// The same by name, for what cannot be opened, such as a socket. It follows no link.
    pub fn grant_at(self, made: &Path) -> io::Result<()> {
        let made = locate(made)?;
        ignore_modeless(self.apply(Inode::Located(&made), &made.metadata()?, OWNER))
    }

    /// Makes one directory with this access.
    pub fn create_directory(self, path: &Path) -> io::Result<()> {
        DirBuilder::new().mode(NEW_DIRECTORY_MODE).create(path)?;
        let mut options = File::options();
        options.read(true).custom_flags(libc::O_DIRECTORY | libc::O_NOFOLLOW);
        let granted = options.open(path).and_then(|made| self.grant(&made));
        granted.inspect_err(|_| drop(fs::remove_dir(path)))
    }

    /// Gives this access to an existing file or directory, if the world has any access to it. Its
    /// owner's rights stay, and the group gets no more than those. `existing` may be an `O_PATH`
    /// descriptor. Only the owner and root can succeed.
    pub fn tighten(self, existing: &File) -> io::Result<()> {
        let found = existing.metadata()?;
        if found.mode() & WORLD == 0 {
            return Ok(());
        }
        self.apply(Inode::Located(existing), &found, found.mode() & OWNER)
    }

    /// The same by name. It follows no link, and ends no lock or lease on the file.
    pub fn tighten_at(self, existing: &Path) -> io::Result<()> {
        self.tighten(&locate(existing)?)
    }

    fn apply(self, inode: Inode<'_>, found: &Metadata, owner: u32) -> io::Result<()> {
        if found.is_symlink() {
            return Ok(());
        }
        // The rights are for the directory's group, so they must not go to another.
        let has_group = self.bits != 0 && (found.gid() == self.gid || inode.set_group(self.gid));
        let group = if has_group { self.bits & (owner >> 3 | SETGID) } else { 0 };
        let mode = if found.is_dir() { owner | group } else { (owner | group) & READ_WRITE };
        if found.mode() & 0o7777 == mode { Ok(()) } else { inode.set_mode(mode) }
    }
}

#[derive(Clone, Copy)]
enum Inode<'a> {
    Open(&'a File),
    /// It may be an `O_PATH` descriptor, which can be changed only through `/proc`.
    Located(&'a File),
}

impl Inode<'_> {
    fn set_group(self, gid: u32) -> bool {
        match self {
            Self::Open(file) => fchown(file, None, Some(gid)).is_ok(),
            Self::Located(file) => chown(link_to(file), None, Some(gid)).is_ok(),
        }
    }

    fn set_mode(self, mode: u32) -> io::Result<()> {
        let mode = Permissions::from_mode(mode);
        match self {
            Self::Open(file) => file.set_permissions(mode),
            Self::Located(file) => fs::set_permissions(link_to(file), mode),
        }
    }
}

fn link_to(file: &File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

fn locate(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_PATH | libc::O_NOFOLLOW).open(path)
}

/// FAT and some network filesystems take every mode from their mount, and refuse to change one.
fn ignore_modeless(result: io::Result<()>) -> io::Result<()> {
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
