//! Checks that drives support direct I/O, passthrough and polling. A directory is tried with an
//! unnamed file.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::Path;

use rustix::fs::{AtFlags, Mode, OFlags, StatxFlags, fcntl_setfl, fstatfs, open, statx};
use tutti::ByteSize;

use super::check::{Check, CheckResult};
use crate::machine::pci::{self, PciDevice};
use crate::machine::poll_queues;
use crate::machine::requirements::{Drive, Requirements};
use crate::machine::sysroot::SysRoot;

const CHECK: Check = Check("o_direct");
const TMPFS_MAGIC: u64 = 0x0102_1994;
const REMEDY: &str = "keep the objects on ext4 or XFS on a local drive, without `data=journal`";

/// A buffer for direct I/O, as large as the largest block size that the drive backends support.
#[repr(align(4096))]
struct Block([u8; 64 << 10]);

/// Where to test a drive. For a directory yet to be created, it is the nearest existing ancestor.
enum ProbeTarget<'a> {
    Device,
    Directory(&'a Path),
}

fn probe_target(Drive { path, create, .. }: &Drive) -> io::Result<ProbeTarget<'_>> {
    match fs::metadata(path) {
        Ok(metadata) if metadata.file_type().is_block_device() => Ok(ProbeTarget::Device),
        Ok(_) => Ok(ProbeTarget::Directory(path)),
        Err(error) if *create && error.kind() == io::ErrorKind::NotFound => {
            let parent = path.ancestors().find(|parent| parent.exists());
            Ok(ProbeTarget::Directory(parent.unwrap_or(Path::new("."))))
        }
        Err(error) => Err(error),
    }
}

/// Opens a block device with the flags that the runtime uses.
fn open_exclusive(path: &Path) -> io::Result<File> {
    let flags = OFlags::RDWR | OFlags::EXCL | OFlags::DIRECT | OFlags::CLOEXEC;
    Ok(open(path, flags, Mode::empty())?.into())
}

/// Returns `None` if the config does not use passthrough, or if [`direct_io`] reports the failure.
pub(super) fn passthrough(drive: &Drive) -> Option<CheckResult> {
    const CHECK: Check = Check("passthrough");
    let file = match probe_target(drive).ok().filter(|_| drive.passthrough)? {
        ProbeTarget::Device => open_exclusive(&drive.path),
        ProbeTarget::Directory(directory) => tempfile::tempfile_in(directory),
    };
    let name = drive.path.display();
    Some(match tutti_drives::probe_passthrough(file.ok()?) {
        Ok(()) => CHECK.ok(format!("{name}: its namespace takes commands")),
        Err(error) => CHECK.error(&format!("{name}: {}", error.message())),
    })
}

/// Returns `None` if none of the drives is a local NVMe one.
pub(super) fn poll_queues(root: &SysRoot, required: &Requirements) -> Option<CheckResult> {
    const CHECK: Check = Check("poll_queues");
    let (used, mut controllers) = (required.drive_devices(root), pci::nvme_controllers(root));
    controllers
        .retain(|(_, path)| PciDevice::containing(path).is_some_and(|it| used.contains(&it)));
    let without = controllers.iter().filter(|(_, path)| !poll_queues::are_on(path));
    let names = without.map(|(number, _)| format!("nvme{number}")).collect::<Vec<_>>().join(", ");
    Some(match (controllers.first().map(|_| names.is_empty())?, required.can_poll) {
        (true, _) => CHECK.ok("each NVMe drive has them, for raw drives and passthrough"),
        (false, false) => {
            CHECK.ok(format!("none on {names}; only raw drives and passthrough poll"))
        }
        (false, true) => CHECK.warn(
            format!("none on {names}, so each command costs an interrupt"),
            poll_queues::REMEDY,
        ),
    })
}

pub(super) fn direct_io(drive: &Drive) -> CheckResult {
    let name = drive.path.display();
    let directory = match probe_target(drive) {
        Ok(ProbeTarget::Directory(directory)) => directory,
        Ok(ProbeTarget::Device) => {
            return match open_exclusive(&drive.path) {
                Ok(_) => CHECK.ok(format!("{name} is a block device that nothing holds")),
                Err(error) if error.kind() == io::ErrorKind::ResourceBusy => CHECK.fail(
                    format!("{name} is mounted, or held by RAID, LVM, swap or a running program"),
                    "find the holder with `lsblk` and `fuser`, and release the drive",
                ),
                Err(error) => CHECK.fail(format!("{name}: {error}"), "get access to the device"),
            };
        }
        Err(error) => {
            return CHECK.fail(format!("{name}: {error}"), "mount the drive, or fix the path");
        }
    };
    match tempfile::tempfile_in(directory).and_then(|file| probe(&file)) {
        Ok(Ok(text)) => CHECK.ok(format!("{name}: {text}")),
        Ok(Err(cause)) => CHECK.warn(format!("{name}: {cause}"), REMEDY),
        Err(error) => CHECK.fail(
            format!("{name}: cannot write a file: {error}"),
            "name a writable directory with free space, and look for drive errors in `dmesg`",
        ),
    }
}

/// Writes and reads `file` with direct I/O. The inner error says why direct I/O is unavailable.
fn probe(file: &File) -> io::Result<Result<String, &'static str>> {
    const CACHED: &str = "its filesystem has no O_DIRECT, so I/O goes through the page cache";
    let filesystem = fstatfs(file)?;
    if filesystem.f_type as u64 == TMPFS_MAGIC {
        return Ok(Err("it is a tmpfs, so objects take memory and do not outlive a boot"));
    }
    let info = statx(file, c"", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN).ok();
    let info = info.filter(|info| info.stx_mask & StatxFlags::DIOALIGN.bits() != 0);
    // An alignment of 0 means that the filesystem takes the flag and ignores it.
    let alignment = info.map_or(4096, |info| info.stx_dio_offset_align);
    if alignment == 0 || fcntl_setfl(file, OFlags::DIRECT).is_err() {
        return Ok(Err(CACHED));
    }
    let (mut written, mut read) = (Block([0; _]), Block([0; _]));
    fastrand::fill(&mut written.0);
    match file.write_all_at(&written.0, 0).and_then(|()| file.read_exact_at(&mut read.0, 0)) {
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => return Ok(Err(CACHED)),
        moved => moved?,
    }
    if read.0 != written.0 {
        return Err(io::Error::other("other bytes were read back"));
    }
    let free = ByteSize(filesystem.f_bavail.saturating_mul(filesystem.f_frsize as u64));
    Ok(Ok(format!("direct I/O works in blocks of {alignment} bytes; {free} is free")))
}
