//! A block device that this runtime has opened exclusively.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use rustix::fs::{self, FallocateFlags, OFlags};
use rustix::io::{Errno, pread, pwrite, retry_on_intr};
use tutti_os::fork::PrivateFd;
use tutti_sdk::{Code, Error, Result};

use super::handle::Descriptor;
use super::open::Opened;
use super::table::FileTable;
use super::{File, space};
use crate::drive_path::DrivePath;
use crate::drive_path::root::Root;
use crate::pages::Pages;

/// A block device, open for direct I/O. While it is open, nothing else can mount or claim it.
pub struct Device(Arc<File>);

impl Device {
    /// Fails if the device or a partition of it is mounted, swapped to, or held by anything else.
    pub fn claim(path: &Path, files: &FileTable) -> Result<Self> {
        let failed = |error: io::Error| match error.raw_os_error() {
            Some(libc::EBUSY) => Code::Busy.error(format!(
                "{} is mounted, or held by RAID, LVM, swap or another program; find the holder \
                 with `lsblk` and `fuser`, and release the drive",
                path.display()
            )),
            _ => Error::io(format_args!("cannot open {}", path.display()), &error),
        };
        let real = path.canonicalize().map_err(failed)?;
        let root = Root::open(real.parent().unwrap_or(&real), false, &files.cache)?;
        let node = DrivePath { root, relative: real.file_name().unwrap_or_default().into() };
        let open = || Ok(node.open(OFlags::RDWR | OFlags::EXCL | OFlags::DIRECT)?.into());
        let opened = PrivateFd::new(open).map(Descriptor::Claimed).and_then(Opened::device);
        Ok(Self(File::new(files.table.clone(), files.cache.clone(), opened.map_err(failed)?, node)))
    }

    /// The device as one file of a [`Layout`](crate::Layout).
    pub fn file(&self) -> &Arc<File> {
        &self.0
    }

    /// Its length in bytes.
    pub fn size(&self) -> u64 {
        self.0.known_size()
    }

    /// Reads `bytes`, which are whole blocks. The returned buffer may be longer than that.
    pub fn read(&self, bytes: Range<u64>) -> Result<Pages> {
        let length = (bytes.end - bytes.start) as usize;
        let (mut pages, handle) = (Pages::new(length)?, self.0.handle()?);
        let read = retry_on_intr(|| pread(&handle, &mut pages[..length], bytes.start));
        self.expect_whole("read", read, length).map(|()| pages)
    }

    /// Writes `bytes` by read-modify-write of their blocks. It must touch no other block, because
    /// queues write whole blocks without a lock.
    pub fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let block = u64::from(self.0.alignment.block);
        let start = offset / block * block;
        let end = (offset + bytes.len() as u64).next_multiple_of(block);
        let (_lock, handle) = (self.0.lock(start..end)?, self.0.handle()?);
        let mut whole = self.read(start..end)?;
        let whole = &mut whole[..(end - start) as usize];
        whole[(offset - start) as usize..][..bytes.len()].copy_from_slice(bytes);
        self.expect_whole("write", retry_on_intr(|| pwrite(&handle, whole, start)), whole.len())
    }

    fn expect_whole(&self, verb: &str, moved: Result<usize, Errno>, length: usize) -> Result<()> {
        match moved.map_err(|error| self.0.error(verb, error))? {
            moved if moved == length => Ok(()),
            _ => Err(self.0.error(verb, ErrorKind::UnexpectedEof)),
        }
    }

    /// Makes `bytes` read as zeros, and lets the drive unmap their whole pages if it can.
    pub fn zero(&self, bytes: Range<u64>) -> Result<()> {
        self.0.expect_writable()?;
        let [head, pages, tail] = space::split(bytes, self.0.alignment.page.into());
        for part in [head, tail].into_iter().filter(|part| !part.is_empty()) {
            self.write(part.start, &vec![0; (part.end - part.start) as usize])?;
        }
        if pages.is_empty() {
            return Ok(());
        }
        let handle = self.0.handle()?;
        let zero = |how: FallocateFlags| {
            let (how, length) = (how | FallocateFlags::KEEP_SIZE, pages.end - pages.start);
            retry_on_intr(|| fs::fallocate(&handle, how, pages.start, length))
        };
        let zeroed = zero(FallocateFlags::PUNCH_HOLE).or_else(|_| zero(FallocateFlags::ZERO_RANGE));
        zeroed.map_err(|error| self.0.error("zero part of", error))
    }
}
