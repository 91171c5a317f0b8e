//! Finds the NVMe namespace behind a block device, and verifies that it is the right one.

use std::collections::HashMap;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use rustix::fs::{self, Dev, FileType, Mode, OFlags};
use rustix_futex_sync::Mutex;
use tutti_os::fork::PrivateFd;
use tutti_os::sysfs::{self, SECTOR_BYTES};
use tutti_sdk::{Code, Direction, Error, Result};

use crate::config::{BLOCK_BYTES_MAX, OR_AUTO};
use crate::descriptor_cache::{CacheSlot, DescriptorCache};
use crate::engine::Medium;
use crate::engine::ring::FixedFile;
use crate::pages::Pages;
use crate::sys::fs::xfs_geometry;
use crate::sys::lease::LeaseKind;
use crate::sys::nvme::{NvmeCommand, namespace_id, run_nvme};

/// The block layer does not split passthrough commands, and limits how many pages each may have.
const NVME_BYTES_MAX: u64 = 1 << 20;

/// Both filesystems' superblocks, and a raw drive's label, are within this of the start.
const HEAD_BYTES: usize = 4096;
const PAGE_BYTES: u64 = 4096;

/// A whole namespace or one of its partitions.
pub(crate) struct Volume {
    /// Declared before `node`, so that it is dropped first.
    pub(crate) fixed_file: FixedFile,
    _cache_slot: CacheSlot,
    /// The namespace's generic character device, which takes the commands.
    pub(crate) node: PrivateFd,
    namespace: u32,
    pub(crate) block_bytes: u64,
    /// The block device's directory in sysfs.
    directory: PathBuf,
    /// The volume's byte offset in the namespace.
    start: u64,
    size: AtomicU64,
    /// The longest command that the kernel accepts at any memory address. It is a power of two.
    pub(crate) command_bytes: u64,
    pub(crate) medium: Medium,
    /// `None` for a device with no filesystem.
    pub(crate) lease: Option<LeaseKind>,
}

/// The volumes of open files. One with no open file may get unmounted, so it is verified again.
#[derive(Default)]
pub(crate) struct Volumes(Mutex<HashMap<Dev, Weak<Volume>>>);

impl Volumes {
    /// The volume that `file` is on, or that it is.
    pub(crate) fn of(
        &self,
        file: BorrowedFd<'_>,
        cache: &Arc<DescriptorCache>,
    ) -> Result<Arc<Volume>> {
        let stat = fs::fstat(file).map_err(failed("stat it"))?;
        let is_device = FileType::from_raw_mode(stat.st_mode) == FileType::BlockDevice;
        let device = if is_device { stat.st_rdev } else { stat.st_dev };
        let mut known = self.0.lock();
        if let Some(volume) = known.get(&device).and_then(Weak::upgrade) {
            return Ok(volume);
        }
        let mut volume = Volume::find(device, cache)?;
        let head = volume.read_head()?;
        let is_same = match is_device {
            true => device_starts_with(file, &head[..HEAD_BYTES])?,
            false => filesystem_matches(file, &head, &mut volume.lease)?,
        };
        if !is_same {
            return Err(Code::InvalidArgument.error(format!(
                "namespace {} holds other bytes than device {}, so it is the wrong device; give \
                 this process the host's own /dev and /sys, {OR_AUTO}",
                volume.namespace,
                sysfs::format_device_number(device)
            )));
        }
        let volume = Arc::new(volume);
        known.insert(device, Arc::downgrade(&volume));
        Ok(volume)
    }
}

/// Fails with the cause if passthrough cannot reach a file's filesystem, or a block device that is
/// open for direct I/O. It only reads.
pub fn probe_passthrough(file: impl AsFd) -> Result<()> {
    Volumes::default().of(file.as_fd(), &Arc::default()).map(drop)
}

impl Volume {
    fn find(device: Dev, cache: &Arc<DescriptorCache>) -> Result<Self> {
        let part = sysfs::block_device(device).unwrap_or_default();
        let disk = sysfs::disk_of(&part);
        let Ok(namespace) = sysfs::read(disk, "nsid") else {
            let name =
                part.file_name().map_or("no block device".into(), |name| name.to_string_lossy());
            return Err(Code::InvalidArgument.error(format!(
                "it is on {name}, and not directly on an NVMe namespace; move it to one, {OR_AUTO}"
            )));
        };
        for (attribute, plain) in
            [("metadata_bytes", "0"), ("integrity/format", "none"), ("queue/zoned", "none")]
        {
            if sysfs::read::<String>(disk, attribute).is_ok_and(|found| found != plain) {
                return Err(Code::Unsupported.error(format!(
                    "its namespace has zones or per-block metadata (`{attribute}`); format it \
                     without them, {OR_AUTO}"
                )));
            }
        }
        let number = |dir: &Path, name| {
            sysfs::read::<u64>(dir, name).map_err(|fault| Code::NotReady.error(fault))
        };
        let start = if disk == part { 0 } else { number(&part, "start")? * SECTOR_BYTES };
        // Memory that starts inside a page takes one more segment.
        let paged = number(disk, "queue/max_segments")?.saturating_sub(1).max(1) * PAGE_BYTES;
        let most = (number(disk, "queue/max_hw_sectors_kb")? << 10).min(paged);
        let block_bytes = number(disk, "queue/logical_block_size")?;
        Ok(Self {
            node: PrivateFd::adopt(open_node(disk, namespace, cache)?),
            fixed_file: FixedFile::new(),
            _cache_slot: cache.insert(None),
            namespace,
            block_bytes,
            start,
            size: AtomicU64::new(number(&part, "size")? * SECTOR_BYTES),
            medium: Medium::of_device(&part),
            directory: part,
            command_bytes: 1 << most.clamp(block_bytes, NVME_BYTES_MAX).ilog2(),
            lease: None,
        })
    }

    pub(crate) fn size(&self) -> u64 {
        self.size.load(Relaxed)
    }

    /// Reads the size from sysfs again, in case the device has grown.
    pub(crate) fn refresh_size(&self) -> u64 {
        let sectors = sysfs::read(&self.directory, "size").unwrap_or(0);
        self.size.fetch_max(sectors * SECTOR_BYTES, Relaxed);
        self.size()
    }

    /// The command for whole blocks of the volume.
    pub(crate) fn command(&self, direction: Direction, bytes: Range<u64>) -> NvmeCommand {
        let (start, end) = (self.start + bytes.start, self.start + bytes.end);
        assert!(bytes.end <= self.size() && (start | end).is_multiple_of(self.block_bytes));
        let (first, blocks) = (start / self.block_bytes, (end - start) / self.block_bytes);
        NvmeCommand::transfer(direction, self.namespace, first, blocks)
    }

    fn read_head(&self) -> Result<Pages> {
        let length = self.block_bytes.max(HEAD_BYTES as u64);
        let mut head = Pages::new(length as usize)?;
        let command = self.command(Direction::Read, 0..length);
        run_nvme(self.node.as_fd(), command, &mut head[..length as usize])
            .map_err(failed("read its namespace"))?;
        Ok(head)
    }

    /// Flushes the drive's write cache, which the filesystem does not know to be dirty.
    pub(crate) fn flush(&self) -> std::io::Result<()> {
        run_nvme(self.node.as_fd(), NvmeCommand::flush(self.namespace), &mut [])
    }
}

/// Opens the namespace's generic device (`/dev/ngXnY`). In sysfs it is the disk's sibling with the
/// same `Y`, but its controller number `X` may differ.
fn open_node(disk: &Path, namespace: u32, cache: &DescriptorCache) -> Result<OwnedFd> {
    let split = |path: &Path| {
        let (controller, instance) = path.file_name()?.to_str()?.rsplit_once('n')?;
        Some((controller.starts_with("ng"), instance.to_owned()))
    };
    let wanted = split(disk).map(|(_, instance)| (true, instance));
    let siblings = sysfs::children(disk.parent().unwrap_or(disk));
    let Some(generic) = siblings.iter().find(|sibling| split(sibling) == wanted) else {
        let fault = "its namespace has no generic device (/dev/ng*); use Linux 5.19 or later";
        return Err(Code::NotReady.error(format!("{fault}, {OR_AUTO}")));
    };
    let path = PathBuf::from("/dev").join(generic.file_name().unwrap_or_default());
    let open = || Ok(fs::open(&path, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())?);
    let node = cache.with_fd_retry(open).map_err(|error| {
        let path = path.display();
        Code::NotReady.error(format!("cannot open {path}: {error}; get access to it, {OR_AUTO}"))
    })?;
    let is_expected = |stat: fs::Stat| {
        FileType::from_raw_mode(stat.st_mode) == FileType::CharacterDevice
            && sysfs::device_number(generic) == Ok(stat.st_rdev)
    };
    if !fs::fstat(&node).is_ok_and(is_expected) || namespace_id(&node) != Some(namespace) {
        return Err(Code::InvalidArgument.error(format!(
            "{} is the wrong device for its namespace; give this process the host's own /dev",
            path.display()
        )));
    }
    Ok(node)
}

fn device_starts_with(device: BorrowedFd<'_>, head: &[u8]) -> Result<bool> {
    let mut ordinary = Pages::new(BLOCK_BYTES_MAX as usize)?;
    let read = rustix::io::pread(device, &mut ordinary[..], 0).map_err(failed("read it"))?;
    Ok(ordinary[..read].starts_with(head))
}

/// Whether the superblock in `head` has the UUID of the file's filesystem. Also sets the `lease` to
/// use. Only filesystems that overwrite in place, on the one device that they report, are accepted.
fn filesystem_matches(
    file: BorrowedFd<'_>,
    head: &[u8],
    lease: &mut Option<LeaseKind>,
) -> Result<bool> {
    let unsupported = |fault| Err(Code::Unsupported.error(format!("{fault}, {OR_AUTO}")));
    match fs::fstatfs(file).map_err(failed("stat its filesystem"))?.f_type {
        libc::EXT4_SUPER_MAGIC => {
            *lease = Some(LeaseKind::AgainstWriters);
            // ext4 folds its UUID into the id that it reports.
            let halves = head[1024 + 104..][..16].as_chunks().0;
            let folded = u64::from_le_bytes(halves[0]) ^ u64::from_le_bytes(halves[1]);
            Ok(fs::fstatvfs(file).map_err(failed("stat its filesystem"))?.f_fsid == folded)
        }
        libc::XFS_SUPER_MAGIC => {
            // Exclude readers too: one could clone the file, and so come to share its blocks.
            *lease = Some(LeaseKind::AgainstAll);
            let geometry = xfs_geometry(file).map_err(failed("stat its filesystem"))?;
            if geometry.has_realtime_device {
                return unsupported("its XFS has a realtime device; use one without");
            }
            Ok(head[32..48] == geometry.uuid)
        }
        _ => unsupported("its filesystem may move blocks unseen; use ext4 or XFS"),
    }
}

fn failed<E: Into<std::io::Error>>(action: &'static str) -> impl Fn(E) -> Error {
    move |error| Error::io(format_args!("cannot {action}"), &error.into())
}
