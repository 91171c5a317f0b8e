//! A view: one accelerator's directory on one drive, and the link to it in its view root.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use tutti_sdk::Error;

pub(super) struct View {
    pub(super) link: PathBuf,
    dir: PathBuf,
    /// The device number of the filesystem that it was published on.
    device: u64,
}

pub(super) fn failed(action: &str, path: &Path, error: io::Error) -> String {
    Error::io(format!("cannot {action} {}", path.display()), &error).message().into()
}

impl View {
    pub(super) fn publish(backing: &Path, accel_id: i32, link: PathBuf) -> Result<Self, String> {
        let in_the_way = |path: &Path| format!("{} is in the way; move it", path.display());
        let dir = backing.join(format!("ACCEL{accel_id}"));
        match fs::symlink_metadata(&link) {
            Ok(other) if !other.is_symlink() => return Err(in_the_way(&link)),
            _ => make_like_parent(&dir, backing).map_err(|error| failed("create", &dir, error))?,
        }
        let found = fs::symlink_metadata(&dir).map_err(|error| failed("use", &dir, error))?;
        if !found.is_dir() {
            return Err(in_the_way(&dir));
        }
        let make_link = || match fs::read_link(&link) {
            Ok(target) if target == dir => Ok(()),
            Ok(_) => fs::remove_file(&link).and_then(|()| symlink(&dir, &link)),
            Err(_) => fs::create_dir_all(link.parent().unwrap_or(&link))
                .and_then(|()| symlink(&dir, &link)),
        };
        make_link().map_err(|error| failed("create", &link, error))?;
        Ok(Self { link, dir, device: found.dev() })
    }

    /// Whether the link still leads to the drive, which may have been unmounted or removed.
    pub(super) fn check(&self) -> Result<(), String> {
        let is_intact = self.is_linked()
            && self.dir.symlink_metadata().is_ok_and(|d| d.is_dir() && d.dev() == self.device);
        is_intact.then_some(()).ok_or_else(|| {
            let (link, dir) = (self.link.display(), self.dir.display());
            format!("the view {link} no longer leads to {dir}; restore the drive, and restart")
        })
    }

    /// Removes the link, and the directory if it is empty and no client may have it open.
    pub(super) fn unpublish(&self, is_leased: bool) {
        if self.is_linked()
            && let Err(error) = fs::remove_file(&self.link)
        {
            tracing::warn!("{}", failed("remove", &self.link, error));
        }
        if !is_leased {
            _ = fs::remove_dir(&self.dir);
        }
    }

    fn is_linked(&self) -> bool {
        fs::read_link(&self.link).is_ok_and(|target| target == self.dir)
    }
}

/// Creates `dir` with the owner and mode of `parent`, so that whoever may use a drive may use
/// its views, although root made them.
fn make_like_parent(dir: &Path, parent: &Path) -> io::Result<()> {
    match fs::create_dir(dir) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => return Ok(()),
        created => created?,
    }
    // Work through a descriptor, as a user of the drive could swap the directory for a symlink.
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let (made, parent) = (rustix::fs::open(dir, flags, Mode::empty())?, parent.metadata()?);
    // Only root may change the owner. Any other daemon keeps the directory as its own.
    _ = fchown(&made, Some(parent.uid()), Some(parent.gid()));
    fs::File::from(made).set_permissions(Permissions::from_mode(parent.mode()))
}
