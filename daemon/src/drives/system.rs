//! The system calls that finding and mounting drives need, behind a trait so that tests can fake them.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{AtFlags, CWD, Dev, FileType, StatxAttributes, StatxFlags};
use rustix::mount::{MountFlags, UnmountFlags};

pub(crate) trait System: Send + Sync {
    fn sysfs(&self) -> &Path;
    /// The type and number of a device node.
    fn node(&self, path: &Path) -> io::Result<(FileType, Dev)>;
    /// The device that is mounted at `path`, if that is a mount point.
    fn mounted(&self, path: &Path) -> io::Result<Option<Dev>>;
    fn mount(&self, device: &Path, path: &Path) -> io::Result<()>;
    /// A plain unmount, which fails while the mount is busy.
    fn unmount(&self, path: &Path) -> io::Result<()>;
}

pub(crate) struct Linux;

impl System for Linux {
    fn sysfs(&self) -> &Path {
        Path::new("/sys")
    }

    fn node(&self, path: &Path) -> io::Result<(FileType, Dev)> {
        path.metadata().map(|node| (FileType::from_raw_mode(node.mode()), node.rdev()))
    }

    fn mounted(&self, path: &Path) -> io::Result<Option<Dev>> {
        let found = rustix::fs::statx(CWD, path, AtFlags::empty(), StatxFlags::TYPE)?;
        let device = rustix::fs::makedev(found.stx_dev_major, found.stx_dev_minor);
        Ok(found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT).then_some(device))
    }

    fn mount(&self, device: &Path, path: &Path) -> io::Result<()> {
        let flags = MountFlags::NOATIME | MountFlags::NODEV | MountFlags::NOSUID;
        Ok(rustix::mount::mount(device, path, "ext4", flags, None)?)
    }

    fn unmount(&self, path: &Path) -> io::Result<()> {
        Ok(rustix::mount::unmount(path, UnmountFlags::empty())?)
    }
}
