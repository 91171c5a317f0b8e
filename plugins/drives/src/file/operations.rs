//! The blocking calls on a [`File`]: resize, discard, flush, and small records and labels.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{self, FallocateFlags, XattrFlags, fgetxattr, fsetxattr};
use rustix::io::{Errno, pread, retry_on_intr};
use tutti_sdk::{Code, Result};

use super::File;
use super::handle::{EdgeLock, Handle};
use super::space::{self, check_size, fill_holes, reserve, split, write_all_at, write_zeros};

const LABEL: &str = "user.tutti.label";
const LABEL_BYTES_MAX: usize = 256;

impl File {
    /// The current size in bytes, from the kernel.
    pub fn size(self: &Arc<Self>) -> Result<u64> {
        if self.is_device {
            return Ok(self.known_size());
        }
        let stat = fs::fstat(self.handle()?).map_err(|error| self.error("stat", error))?;
        let size = stat.st_size as u64;
        // Queues on other cores read this, so leave its cache line alone if possible.
        if size != self.known_size() {
            self.known_size.store(size, Relaxed);
        }
        Ok(size)
    }

    /// Changes the size. Added bytes read as zeros and have their space reserved.
    pub fn resize(self: &Arc<Self>, size: u64) -> Result<()> {
        self.expect_writable()?;
        let old = self.size()?;
        if size < old || self.passthrough.get().is_some() {
            return self.set_length(size);
        }
        let handle = self.handle()?;
        let grown = match reserve(&handle, old..size, FallocateFlags::empty()) {
            Err(Errno::OPNOTSUPP) => self.grow_by_writing(&handle, old..size),
            result => result.map_err(|error| self.error("resize", error)),
        };
        // Undo any partial growth.
        grown.inspect_err(|_| _ = fs::ftruncate(&handle, old))?;
        self.known_size.store(size, Relaxed);
        Ok(())
    }

    /// Adds `bytes` as zeros, for a filesystem that has no other way to reserve them.
    fn grow_by_writing(self: &Arc<Self>, handle: &Handle, bytes: Range<u64>) -> Result<()> {
        let failed = |error| self.error("resize", error);
        let buffered = handle.buffered().map_err(failed)?;
        let [head, ..] = split(bytes.clone(), self.alignment.page.into());
        if !head.is_empty() {
            // Without the lock, a concurrent write to the old bytes of this page could be undone.
            let _lock = self.lock_page(head.start)?;
            write_zeros(buffered, head.clone()).map_err(failed)?;
        }
        write_zeros(buffered, head.end..bytes.end).map_err(failed)?;
        space::allocate_written(buffered).map_err(failed)
    }

    fn lock_page(self: &Arc<Self>, offset: u64) -> Result<EdgeLock> {
        let page = u64::from(self.alignment.page);
        self.lock(offset / page * page..(offset / page + 1) * page)
    }

    /// Changes the size, reserving no space for added bytes.
    pub fn set_length(self: &Arc<Self>, size: u64) -> Result<()> {
        self.expect_writable()?;
        if self.passthrough.get().is_some() {
            return self.resize_passthrough(size);
        }
        let handle = self.handle()?;
        let resized =
            check_size(size).and_then(|()| retry_on_intr(|| fs::ftruncate(&handle, size)));
        resized.map_err(|error| self.error("resize", error))?;
        self.known_size.store(size, Relaxed);
        Ok(())
    }

    /// Reserves space for `bytes`, which are inside the file. Nothing may write them meanwhile.
    pub fn reserve(self: &Arc<Self>, bytes: Range<u64>) -> Result<()> {
        if self.passthrough.get().is_some() {
            return Ok(());
        }
        let handle = self.handle()?;
        let reserved = match reserve(&handle, bytes.clone(), FallocateFlags::empty()) {
            Err(Errno::OPNOTSUPP) => handle.buffered().and_then(|fd| fill_holes(fd, bytes)),
            result => result.map_err(io::Error::from),
        };
        reserved.map_err(|error| self.error("reserve space in", error))
    }

    /// Makes `bytes`, which are inside the file, read as zeros, and frees their whole blocks.
    pub fn discard(self: &Arc<Self>, bytes: Range<u64>) -> Result<()> {
        self.expect_writable()?;
        if self.passthrough.get().is_some() {
            return self.discard_passthrough(bytes);
        }
        let handle = self.handle()?;
        let page = u64::from(self.alignment.page);
        for part in split(bytes, page).into_iter().filter(|part| !part.is_empty()) {
            // Lock a partial page, or a read-modify-write of it could put the old bytes back.
            let is_partial = part.end - part.start < page;
            let _lock = is_partial.then(|| self.lock_page(part.start)).transpose()?;
            zero(&handle, part).map_err(|error| self.error("discard part of", error))?;
        }
        Ok(())
    }

    /// Writes zeros to the whole pages within `bytes`, which are inside the file.
    pub fn write_zero_pages(self: &Arc<Self>, bytes: Range<u64>) -> Result<()> {
        let [_, pages, _] = split(bytes, self.alignment.page.into());
        // A file under passthrough has no unwritten extents, so there is nothing to do.
        if pages.is_empty() || self.passthrough.get().is_some() {
            return Ok(());
        }
        let handle = self.handle()?;
        let written = handle.buffered().and_then(|fd| write_zeros(fd, pages));
        written.map_err(|error| self.error("write", error))
    }

    /// Keeps the descriptor open while the result lives, so that no call fails for lack of one.
    pub fn keep_open(self: &Arc<Self>) -> Result<Arc<dyn Send + Sync>> {
        Ok(self.handle()?)
    }

    /// Makes the size and completed writes durable. The caller must remember a failure, as a later
    /// call may succeed although the data is gone.
    pub fn sync_data(self: &Arc<Self>) -> Result<()> {
        let handle = self.handle()?;
        self.durability.lock().failure.clone().map_or(Ok(()), Err)?;
        retry_on_intr(|| fs::fdatasync(&handle)).map_err(|error| self.error("flush", error))
    }

    /// Makes the file's name, size and completed writes durable. After a failure, it fails for as
    /// long as the file is open.
    pub fn flush(self: &Arc<Self>) -> Result<()> {
        let handle = self.handle()?;
        let mut durability = self.durability.lock();
        let sync = || {
            retry_on_intr(|| fs::fdatasync(&handle))?;
            self.passthrough.get().map_or(Ok(()), |state| state.flush(&handle, handle.lease()))
        };
        if durability.failure.is_none()
            && let Err(error) = sync()
        {
            durability.failure = Some(self.error("flush", error));
        }
        durability.failure.clone().map_or(Ok(()), Err)?;
        if !durability.name_synced && !self.is_device {
            self.path().sync_name().inspect_err(|error| {
                if error.code() == Code::DeviceError {
                    durability.failure = Some(error.clone());
                }
            })?;
            durability.name_synced = true;
        }
        Ok(())
    }

    /// Reads a [buffered](crate::Caching::Buffered) file from its start, until it or `into` ends.
    pub fn read_record<'a>(self: &Arc<Self>, into: &'a mut [u8]) -> Result<&'a [u8]> {
        let (handle, mut filled) = (self.handle()?, 0);
        while filled < into.len() {
            match retry_on_intr(|| pread(&handle, &mut into[filled..], filled as u64)) {
                Ok(0) => break,
                Ok(read) => filled += read,
                Err(error) => return Err(self.error("read", error)),
            }
        }
        Ok(&into[..filled])
    }

    /// Writes the start of a [buffered](crate::Caching::Buffered) file.
    pub fn write_record(self: &Arc<Self>, bytes: &[u8]) -> Result<()> {
        self.expect_writable()?;
        write_all_at(self.handle()?, bytes, 0).map_err(|error| self.error("write", error))
    }

    /// Marks the file with up to 256 bytes, in the extended attribute `user.tutti.label`, if its
    /// filesystem has those.
    pub fn set_label(self: &Arc<Self>, label: &[u8]) -> Result<()> {
        match fsetxattr(self.handle()?, LABEL, label, XattrFlags::empty()) {
            Err(Errno::OPNOTSUPP) => Ok(()),
            result => result.map_err(|error| self.error("label", error)),
        }
    }

    /// The label, which is empty if it was never set or a copy dropped it. `None` if the filesystem
    /// has no extended attributes.
    pub fn label(self: &Arc<Self>) -> Result<Option<Vec<u8>>> {
        let mut label = [0; LABEL_BYTES_MAX];
        match fgetxattr(self.handle()?, LABEL, &mut label[..]) {
            Ok(length) => Ok(Some(label[..length].to_vec())),
            Err(Errno::NODATA) => Ok(Some(Vec::new())),
            Err(Errno::OPNOTSUPP) => Ok(None),
            Err(error) => Err(self.error("read the label of", error)),
        }
    }
}

fn zero(handle: &Handle, bytes: Range<u64>) -> io::Result<()> {
    let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    match retry_on_intr(|| fs::fallocate(handle, punch, bytes.start, bytes.end - bytes.start)) {
        Err(Errno::OPNOTSUPP) => write_zeros(handle.buffered()?, bytes),
        result => Ok(result?),
    }
}
