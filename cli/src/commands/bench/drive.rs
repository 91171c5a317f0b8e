//! Describes the drives that a benchmark runs on, and checks that they have enough space.

use std::path::Path;

use rustix::fs::{AtFlags, CWD, Dev, FileType, StatxFlags, makedev, statvfs, statx};
use serde::Serialize;
use tutti::{ByteSize, Code, Error, Result};
use tutti_os::sysfs;

use crate::machine::sysroot::SysRoot;

/// A raw device, or a directory and the device behind it. Details that cannot be found are `None`.
#[derive(Clone, Serialize)]
pub(super) struct DriveInfo {
    /// The drive's position in the backend. Missing drives leave gaps.
    pub(super) index: usize,
    pub(super) path: String,
    pub(super) filesystem: Option<String>,
    pub(super) device: Option<String>,
    pub(super) model: Option<String>,
    /// For a drive on another host: the transport, and the NVMe subsystem or the file server.
    pub(super) remote: Option<String>,
    #[serde(skip)]
    device_number: Dev,
    #[serde(skip)]
    free_bytes: u64,
}

impl DriveInfo {
    pub(super) fn describe(index: usize, path: &Path) -> Result<Self> {
        let failed = |errno: rustix::io::Errno| {
            Error::io(format_args!("cannot use the drive {}", path.display()), &errno.into())
        };
        let wanted = StatxFlags::TYPE | StatxFlags::MNT_ID;
        let info = statx(CWD, path, AtFlags::empty(), wanted).map_err(failed)?;
        let is_raw = FileType::from_raw_mode(info.stx_mode.into()) == FileType::BlockDevice;
        let (device_number, mounted, free_bytes) = if is_raw {
            (makedev(info.stx_rdev_major, info.stx_rdev_minor), None, u64::MAX)
        } else {
            let space = statvfs(path).map_err(failed)?;
            let free = space.f_bavail.saturating_mul(space.f_frsize);
            (makedev(info.stx_dev_major, info.stx_dev_minor), mount_info(info.stx_mnt_id), free)
        };
        let block = sysfs::block_device(device_number);
        let controller = block.as_deref().map(|block| sysfs::disk_of(block).join("device"));
        let server = mounted.as_ref().and_then(|(kind, source)| file_server(kind, source));
        let (filesystem, source) = mounted.unzip();
        let node = || Some(sysfs::node(block.as_ref()?).ok()?.display().to_string());
        Ok(Self {
            index,
            path: path.display().to_string(),
            filesystem,
            device: source.or_else(node),
            model: controller.as_ref().and_then(|controller| sysfs::read(controller, "model").ok()),
            remote: server.or_else(|| fabric_target(controller.as_ref()?)),
            device_number,
            free_bytes,
        })
    }
}

/// The transport and NQN of an NVMe-oF drive. With native multipath, `controller` is really a
/// subsystem, which links to its controllers.
fn fabric_target(controller: &Path) -> Option<String> {
    let controllers = [controller.to_owned()].into_iter().chain(sysfs::children(controller));
    let mut transports =
        controllers.filter_map(|one| sysfs::read::<String>(&one, "transport").ok());
    let transport = transports.find(|name| matches!(name.as_str(), "tcp" | "rdma" | "fc"))?;
    Some(format!("{transport} {}", sysfs::read::<String>(controller, "subsysnqn").ok()?))
}

fn file_server(filesystem: &str, source: &str) -> Option<String> {
    let is_remote = ["nfs", "nfs4", "cifs", "smb3", "ceph", "lustre"].contains(&filesystem);
    is_remote.then(|| format!("{filesystem} {source}"))
}

/// The report's name for having drives on no remote target, on one, or on several.
pub(super) fn topology(drives: &[DriveInfo]) -> &'static str {
    let mut targets = drives.iter().filter_map(|drive| drive.remote.as_ref());
    match targets.next() {
        None => "single-end",
        Some(first) if targets.all(|target| target == first) => "end-to-end",
        Some(_) => "multi-end",
    }
}

/// The filesystem type and source of a mount.
fn mount_info(id: u64) -> Option<(String, String)> {
    let line = SysRoot::default().field("proc/self/mountinfo", &format!("{id} "))?;
    let mut fields = line.split_once(" - ")?.1.split(' ').map(String::from);
    Some((fields.next()?, fields.next()?))
}

/// Fails unless the drives have room for equal shares of `stored_bytes`. Returns how many of those
/// bytes would be on a tmpfs, and so take memory.
pub(super) fn check_space(drives: &[DriveInfo], stored_bytes: u64) -> Result<u64> {
    let share = stored_bytes.div_ceil(drives.len().max(1) as u64);
    for drive in drives {
        let same_filesystem =
            drives.iter().filter(|other| other.device_number == drive.device_number).count();
        let needed = share.saturating_mul(same_filesystem as u64);
        if needed > drive.free_bytes {
            return Err(Code::ResourceExhausted.error(format!(
                "{}: the benchmark needs {} on this filesystem, and {} is free; make it smaller or \
                 pass another --directory",
                drive.path,
                ByteSize(needed),
                ByteSize(drive.free_bytes)
            )));
        }
    }
    let in_memory = drives.iter().filter(|drive| drive.filesystem.as_deref() == Some("tmpfs"));
    Ok(share.saturating_mul(in_memory.count() as u64))
}
