//! Opening a file for direct I/O and learning its alignment, usually in two system calls.

use std::collections::BTreeMap;
use std::io;

use rustix::fs::{self, AtFlags, FileType, OFlags, StatxFlags};
use rustix::io::Errno;
use rustix_futex_sync::Mutex;
use tutti_os::fork::PrivateFd;
use tutti_os::sysfs;

use super::handle::Descriptor;
use crate::config::BLOCK_BYTES_MAX;
use crate::drive_path::DrivePath;
use crate::engine::Medium;

/// The smallest alignment that is assumed where the filesystem reports none.
const UNREPORTED_BYTES_MIN: u32 = 4096;
/// `STATX_DIO_READ_ALIGN`, from Linux 6.14.
const DIO_READ_ALIGN: StatxFlags = StatxFlags::from_bits_retain(0x2_0000);

/// What a file's transfers must be multiples of, in bytes. All are powers of two, and 1 for a file
/// that is read and written through the page cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Alignment {
    /// The unit of offsets and lengths.
    pub(crate) block: u32,
    /// The unit of memory addresses.
    pub(crate) memory: u32,
    /// The unit in which the page cache writes back.
    pub(crate) page: u32,
    /// Scattered buffers shorter than this are faster when gathered in a bounce buffer.
    pub(crate) scatter_min: u32,
}

impl Alignment {
    pub(crate) const NONE: Self = Self { block: 1, memory: 1, page: 1, scatter_min: 1 };

    /// The alignment of a file that is open for direct I/O, or [`NONE`](Self::NONE) if direct I/O
    /// is unusable. `reported` is what the filesystem requires of offsets and of addresses, if it
    /// says.
    fn of(reported: Option<(u32, u32)>, preferred_bytes: u32, memory_page: u32) -> Self {
        let preferred = preferred_bytes.min(BLOCK_BYTES_MAX).next_power_of_two();
        // A filesystem that reports nothing may need whole blocks of its own, which fit in a page.
        let unreported = preferred.min(memory_page).max(UNREPORTED_BYTES_MIN);
        let (block, memory) = reported.unwrap_or((unreported, unreported));
        // A block of 0 means that the filesystem accepted O_DIRECT but ignores it.
        if !block.is_power_of_two() || block.max(memory) > BLOCK_BYTES_MAX {
            return Self::NONE;
        }
        // Drives may accept less aligned memory, but the kernel cannot always split such a command
        // at a block boundary.
        let memory = memory.max(block.min(memory_page));
        Self { block, memory, page: preferred.max(block).max(memory_page), scatter_min: 1 }
    }

    /// Whether registered buffers are safe to use. Some kernels fail a transfer in one unless each
    /// page's share of it is whole blocks, which `memory` ensures only if a block fits in a page.
    pub(crate) fn suits_registered_memory(self) -> bool {
        self.block <= self.memory
    }
}

/// The [`Alignment::scatter_min`] of a device. An NVMe drive takes a list of pages at full speed. A
/// virtio disk's host pays for each entry, so scattered pages get a third of its rate.
fn scatter_bytes_min(device: u64) -> u32 {
    static KNOWN: Mutex<BTreeMap<u64, u32>> = Mutex::new(BTreeMap::new());
    let read_sysfs = || {
        let is_virtio = |path: std::path::PathBuf| path.to_string_lossy().contains("/virtio");
        if sysfs::block_device(device).is_some_and(is_virtio) { 16 << 10 } else { 1 }
    };
    // Never wait for the lock, as a forked child may have inherited it locked.
    KNOWN
        .try_lock()
        .map_or_else(read_sysfs, |mut known| *known.entry(device).or_insert_with(read_sysfs))
}

/// Whether a file's bytes pass through the page cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Caching {
    /// Direct I/O, if the filesystem allows it. This is for data, which queues transfer.
    Direct,
    /// Buffered I/O, for the small records of [`File::read_record`](crate::File::read_record), and
    /// for reading files that are cached already.
    Buffered,
}

/// Opens with the same key share one descriptor.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct FileKey {
    /// The device and inode numbers.
    pub(super) inode: (u64, u64),
    pub(super) writable: bool,
    pub(super) caching: Caching,
}

pub(super) struct Opened {
    pub(super) fd: Descriptor,
    pub(super) key: FileKey,
    pub(super) kind: FileType,
    /// When the inode was made, if the filesystem knows.
    pub(super) birth: (i64, u32),
    pub(super) size: u64,
    pub(super) alignment: Alignment,
}

impl Opened {
    /// Opens for reading, and for writing too if that is allowed.
    pub(super) fn existing(path: &DrivePath, caching: Caching) -> io::Result<Self> {
        Self::with_access(path, true, caching).or_else(|error| match Errno::from_io_error(&error) {
            Some(Errno::ACCESS | Errno::PERM | Errno::ROFS | Errno::TXTBSY) => {
                Self::with_access(path, false, caching)
            }
            _ => Err(error),
        })
    }

    pub(super) fn with_access(
        path: &DrivePath,
        writable: bool,
        caching: Caching,
    ) -> io::Result<Self> {
        // Opening a FIFO waits for its other end, unless it is for both reading and writing.
        let flags = if writable { OFlags::RDWR } else { OFlags::NONBLOCK };
        let wanted = caching == Caching::Direct;
        let (fd, direct) = match path.open(if wanted { flags | OFlags::DIRECT } else { flags }) {
            Err(error) if Errno::from_io_error(&error) == Some(Errno::INVAL) => {
                (path.open(flags)?, false)
            }
            opened => (opened?, wanted),
        };
        let fd = Descriptor::Plain(PrivateFd::adopt(fd.into()));
        let opened = Self::inspect(fd, writable, caching, direct)?;
        let keeps_direct = opened.alignment != Alignment::NONE;
        // With O_NONBLOCK, io_uring would fail commands that have to wait.
        if opened.kind.is_file() && (!writable || direct != keeps_direct) {
            let flags = if keeps_direct { OFlags::DIRECT } else { OFlags::empty() };
            fs::fcntl_setfl(&opened.fd, flags)?;
        }
        Ok(opened)
    }

    /// Prepares a file that was just created. O_DIRECT is set only here, because a creating open
    /// that fails on that flag still leaves the file behind.
    pub(super) fn created(fd: std::fs::File, caching: Caching) -> io::Result<Self> {
        let direct = caching == Caching::Direct && fs::fcntl_setfl(&fd, OFlags::DIRECT).is_ok();
        let fd = Descriptor::Plain(PrivateFd::adopt(fd.into()));
        let opened = Self::inspect(fd, true, caching, direct)?;
        if direct && opened.alignment == Alignment::NONE {
            fs::fcntl_setfl(&opened.fd, OFlags::empty())?;
        }
        Ok(opened)
    }

    /// Prepares a block device that is open for direct reads and writes.
    pub(super) fn device(fd: Descriptor) -> io::Result<Self> {
        // The kernel opens a read-only device for writing and accepts NVMe writes, so check `ro`.
        let device = sysfs::block_device(fs::fstat(&fd)?.st_rdev);
        let is_read_only = device.is_some_and(|device| sysfs::read(&device, "ro") == Ok(1));
        let opened = Self::inspect(fd, !is_read_only, Caching::Direct, true)?;
        if opened.kind != FileType::BlockDevice || opened.alignment == Alignment::NONE {
            return Err(Errno::NOTBLK.into());
        }
        Ok(Self { size: fs::seek(&opened.fd, fs::SeekFrom::End(0))?, ..opened })
    }

    pub(super) fn medium(&self) -> Medium {
        if self.kind == FileType::BlockDevice {
            let device = fs::fstat(&self.fd).ok().and_then(|it| sysfs::block_device(it.st_rdev));
            return device.map_or(Medium::Drive, |device| Medium::of_device(&device));
        }
        // A filesystem with a major number is on a drive, so the `fstatfs` can be skipped.
        let is_in_memory = fs::major(self.key.inode.0) == 0
            && fs::fstatfs(&self.fd).is_ok_and(|found| found.f_type == libc::TMPFS_MAGIC);
        if is_in_memory { Medium::Memory } else { Medium::Drive }
    }

    fn inspect(fd: Descriptor, writable: bool, caching: Caching, direct: bool) -> io::Result<Self> {
        // Do not ask for the change time, or the next write must update it at fine granularity.
        let wanted = StatxFlags::TYPE | StatxFlags::INO | StatxFlags::SIZE;
        let wanted = wanted | StatxFlags::BTIME | StatxFlags::DIOALIGN | DIO_READ_ALIGN;
        let stat = fs::statx(&fd, c"", AtFlags::EMPTY_PATH, wanted)?;
        let reported = (stat.stx_mask & StatxFlags::DIOALIGN.bits() != 0)
            .then(|| (offset_alignment(&fd, &stat), stat.stx_dio_mem_align));
        let memory_page = rustix::param::page_size() as u32;
        let alignment = Alignment::of(reported, stat.stx_blksize, memory_page);
        let inode = (fs::makedev(stat.stx_dev_major, stat.stx_dev_minor), stat.stx_ino);
        Ok(Self {
            fd,
            key: FileKey { inode, writable, caching },
            kind: FileType::from_raw_mode(stat.stx_mode.into()),
            birth: (stat.stx_btime.tv_sec, stat.stx_btime.tv_nsec),
            size: stat.stx_size,
            alignment: match direct && alignment != Alignment::NONE {
                true => Alignment { scatter_min: scatter_bytes_min(inode.0), ..alignment },
                false => Alignment::NONE,
            },
        })
    }
}

/// What offsets must be multiples of. Once a file has been cloned, XFS reports its own block size
/// for writes, though it still accepts sectors. This keeps to the sector, because all runtimes must
/// agree on a file's block: each writes whole blocks without a lock.
fn offset_alignment(fd: &Descriptor, stat: &fs::Statx) -> u32 {
    let (writes, reads) = (stat.stx_dio_offset_align, stat.stx_dio_read_offset_align);
    let is_raised = stat.stx_mask & DIO_READ_ALIGN.bits() != 0
        && (1..writes).contains(&reads)
        && fs::fstatfs(fd).is_ok_and(|found| found.f_type == libc::XFS_SUPER_MAGIC);
    if is_raised { reads } else { writes }
}

#[test]
fn a_filesystem_that_does_not_say_gets_its_own_block_up_to_a_page() {
    const LARGE: u32 = 64 << 10;
    for (preferred, page, expected) in
        [(LARGE, LARGE, LARGE), (4096, LARGE, 4096), (1 << 20, 4096, 4096), (512, 4096, 4096)]
    {
        let Alignment { block, memory, .. } = Alignment::of(None, preferred, page);
        assert_eq!((block, memory), (expected, expected));
    }
    let reported = Alignment::of(Some((512, 4)), 4096, LARGE);
    assert_eq!(reported, Alignment { block: 512, memory: 512, page: LARGE, scatter_min: 1 });
}
