//! The drives that a benchmark runs on. What the machine does not tell is reported as unknown.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use rustix::fs::{AtFlags, CWD, Dev, FileType, StatxFlags, makedev, statvfs, statx};
use serde::Serialize;
use tutti::{ByteSize, Code, Error, Result};
use tutti_os::sysfs;

/// A directory that holds objects and what is under it, or a raw device.
#[derive(Clone, Serialize)]
pub(super) struct Drive {
    /// Its place among the backend's drives, some of which may be missing.
    pub(super) index: usize,
    pub(super) path: String,
    pub(super) filesystem: Option<String>,
    pub(super) device: Option<String>,
    pub(super) model: Option<String>,
    /// If it is on another host: the transport, and the NVMe subsystem or the server.
    pub(super) remote: Option<String>,
    #[serde(skip)]
    number: Dev,
    #[serde(skip)]
    free_bytes: u64,
}

impl Drive {
    pub(super) fn describe(index: usize, path: &Path) -> Result<Self> {
        let failed = |errno: rustix::io::Errno| {
            Error::io(format_args!("cannot use the drive {}", path.display()), &errno.into())
        };
        let wanted = StatxFlags::TYPE | StatxFlags::MNT_ID;
        let status = statx(CWD, path, AtFlags::empty(), wanted).map_err(failed)?;
        let is_raw = FileType::from_raw_mode(status.stx_mode.into()) == FileType::BlockDevice;
        let (number, mounted, free_bytes) = if is_raw {
            (makedev(status.stx_rdev_major, status.stx_rdev_minor), None, u64::MAX)
        } else {
            let space = statvfs(path).map_err(failed)?;
            let number = makedev(status.stx_dev_major, status.stx_dev_minor);
            (number, mount(status.stx_mnt_id), space.f_bavail.saturating_mul(space.f_frsize))
        };
        let block = sysfs::block_device(number);
        let owner = block.as_deref().map(|block| sysfs::disk_of(block).join("device"));
        let server = mounted.as_ref().and_then(|(kind, source)| file_server(kind, source));
        let (filesystem, source) = mounted.unzip();
        let node = || Some(sysfs::node(block.as_ref()?).ok()?.display().to_string());
        Ok(Self {
            index,
            path: path.display().to_string(),
            filesystem,
            device: source.or_else(node),
            model: owner.as_ref().and_then(|owner| sysfs::read(owner, "model").ok()),
            remote: server.or_else(|| fabric(owner.as_ref()?)),
            number,
            free_bytes,
        })
    }
}

/// `owner` is a disk's controller or, with native multipath, a subsystem that links to controllers.
fn fabric(owner: &Path) -> Option<String> {
    let controllers = [owner.to_owned()].into_iter().chain(sysfs::children(owner));
    let mut transports =
        controllers.filter_map(|one| sysfs::read::<String>(&one, "transport").ok());
    let transport = transports.find(|name| matches!(name.as_str(), "tcp" | "rdma" | "fc"))?;
    Some(format!("{transport} {}", sysfs::read::<String>(owner, "subsysnqn").ok()?))
}

fn file_server(filesystem: &str, source: &str) -> Option<String> {
    let is_remote = ["nfs", "nfs4", "cifs", "smb3", "ceph", "lustre"].contains(&filesystem);
    is_remote.then(|| format!("{filesystem} {source}"))
}

pub(super) fn topology(drives: &[Drive]) -> &'static str {
    let targets: BTreeSet<_> = drives.iter().filter_map(|drive| drive.remote.as_ref()).collect();
    match targets.len() {
        0 => "single-end",
        1 => "end-to-end",
        _ => "multi-end",
    }
}

/// The filesystem type and source of a mount.
fn mount(id: u64) -> Option<(String, String)> {
    let mounts = fs::read("/proc/self/mountinfo").ok()?;
    let (mounts, start) = (String::from_utf8_lossy(&mounts), format!("{id} "));
    let line = mounts.lines().find(|line| line.starts_with(&start))?;
    let mut fields = line.split_once(" - ")?.1.split(' ').map(String::from);
    Some((fields.next()?, fields.next()?))
}

/// Refuses to spread `stored_bytes` over drives that lack the space. Gives how many of those bytes
/// would be kept in memory.
pub(super) fn check_space(drives: &[Drive], stored_bytes: u64) -> Result<u64> {
    let share = stored_bytes.div_ceil(drives.len().max(1) as u64);
    for drive in drives {
        let sharers = drives.iter().filter(|other| other.number == drive.number).count();
        let needed = share.saturating_mul(sharers as u64);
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
