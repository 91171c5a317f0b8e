//! Whether a drive takes direct I/O and passthrough. A directory is tried on a file with no name.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::Path;

use rustix::fs::{AtFlags, Mode, OFlags, StatxFlags, fcntl_setfl, fstatfs, open, statx};
use tutti::ByteSize;

use super::finding::{Check, Finding};
use crate::machine::needs::Drive;

const CHECK: Check = Check("o_direct");
const TMPFS_MAGIC: u64 = 0x0102_1994;
const REMEDY: &str = "keep the objects on ext4 or XFS on a local drive, without `data=journal`";

/// As large as the largest block that the drive backends take.
#[repr(align(4096))]
struct Block([u8; 64 << 10]);

/// What stands for a drive: its block device, or the directory on its filesystem that exists.
enum Site<'a> {
    Device,
    Directory(&'a Path),
}

fn site(Drive { path, create, .. }: &Drive) -> io::Result<Site<'_>> {
    match fs::metadata(path) {
        Ok(status) if status.file_type().is_block_device() => Ok(Site::Device),
        Ok(_) => Ok(Site::Directory(path)),
        Err(error) if *create && error.kind() == io::ErrorKind::NotFound => {
            let parent = path.ancestors().find(|parent| parent.exists());
            Ok(Site::Directory(parent.unwrap_or(Path::new("."))))
        }
        Err(error) => Err(error),
    }
}

/// Opens a block device as the runtime does.
fn claim(path: &Path) -> io::Result<File> {
    let flags = OFlags::RDWR | OFlags::EXCL | OFlags::DIRECT | OFlags::CLOEXEC;
    Ok(open(path, flags, Mode::empty())?.into())
}

/// `None` if the config does not ask for it, or [`direct_io`] has failed already.
pub(super) fn passthrough(drive: &Drive) -> Option<Finding> {
    const CHECK: Check = Check("passthrough");
    let file = match site(drive).ok().filter(|_| drive.passthrough)? {
        Site::Device => claim(&drive.path),
        Site::Directory(directory) => tempfile::tempfile_in(directory),
    };
    let name = drive.path.display();
    Some(match tutti_drives::probe_passthrough(file.ok()?) {
        Ok(()) => CHECK.ok(format!("{name}: its namespace takes commands")),
        Err(error) => CHECK.error(&format!("{name}: {}", error.message())),
    })
}

pub(super) fn direct_io(drive: &Drive) -> Finding {
    let name = drive.path.display();
    let directory = match site(drive) {
        Ok(Site::Directory(directory)) => directory,
        Ok(Site::Device) => {
            return match claim(&drive.path) {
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

/// What was found, or why I/O is not direct.
fn probe(file: &File) -> io::Result<Result<String, &'static str>> {
    const CACHED: &str = "its filesystem has no O_DIRECT, so I/O goes through the page cache";
    let space = fstatfs(file)?;
    if space.f_type as u64 == TMPFS_MAGIC {
        return Ok(Err("it is a tmpfs, so objects take memory and do not outlive a boot"));
    }
    let status = statx(file, c"", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN).ok();
    let status = status.filter(|status| status.stx_mask & StatxFlags::DIOALIGN.bits() != 0);
    // An alignment of 0 means that the filesystem takes the flag and ignores it.
    let alignment = status.map_or(4096, |status| status.stx_dio_offset_align);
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
    let free = ByteSize(space.f_bavail.saturating_mul(space.f_frsize as u64));
    Ok(Ok(format!("direct I/O works in blocks of {alignment} bytes; {free} is free")))
}
