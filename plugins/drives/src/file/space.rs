//! A file's size, space and durability.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use rustix::fs::{self, FallocateFlags};
use rustix::io::{Errno, retry_on_intr};
use tutti_sdk::{Code, Error, Result};

use super::{EdgeLock, File, Handle};

#[derive(Default)]
pub(super) struct Durability {
    name_synced: bool,
    /// The kernel reports a failed write-back once and forgets the data, so a later sync that
    /// succeeds proves nothing.
    pub(super) failure: Option<Error>,
}

/// Gives a new file, which is not open for direct I/O, its size and the space for all of it.
pub(super) fn grow_new(fd: BorrowedFd<'_>, size: u64) -> io::Result<()> {
    match reserve(fd, 0..size, FallocateFlags::empty()) {
        Err(Errno::OPNOTSUPP) => write_zeros(fd, 0..size).and_then(|()| take_space(fd)),
        result => Ok(result?),
    }
}

/// Has the filesystem find space for what was written to the page cache in place of a reservation.
/// A network filesystem reports a lack of it only now.
fn take_space(buffered: BorrowedFd<'_>) -> io::Result<()> {
    retry_on_intr(|| fs::fdatasync(buffered))?;
    let _ = fs::fadvise(buffered, 0, None, fs::Advice::DontNeed);
    Ok(())
}

/// Writes each page of `bytes` that reads as zeros, as it may be a hole.
fn fill_holes(buffered: BorrowedFd<'_>, bytes: Range<u64>) -> io::Result<()> {
    const PAGE_BYTES: u64 = 4096;
    let mut page = [0; PAGE_BYTES as usize];
    let mut at = bytes.start;
    while at < bytes.end {
        let page = &mut page[..(PAGE_BYTES - at % PAGE_BYTES).min(bytes.end - at) as usize];
        let read = retry_on_intr(|| rustix::io::pread(buffered, &mut *page, at))?;
        let moved = match page[..read].iter().all(|&byte| byte == 0) {
            true => retry_on_intr(|| rustix::io::pwrite(buffered, &page[..read], at))?,
            false => read,
        };
        if moved == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        at += moved as u64;
    }
    take_space(buffered)
}

/// Reserves space past the file's end, if the filesystem can, and leaves its size alone.
pub(super) fn reserve_ahead(fd: impl AsFd, bytes: Range<u64>) -> io::Result<()> {
    match reserve(fd, bytes, FallocateFlags::KEEP_SIZE) {
        Err(Errno::OPNOTSUPP) => Ok(()),
        result => Ok(result?),
    }
}

fn reserve(fd: impl AsFd, bytes: Range<u64>, how: FallocateFlags) -> Result<(), Errno> {
    /// Past this, ask first: an attempt that cannot succeed would fill the drive for a while.
    const BYTES_UNASKED_MAX: u64 = 16 << 20;
    let length = bytes.end - bytes.start;
    if length == 0 {
        return Ok(());
    }
    check_size(bytes.end)?;
    if length > BYTES_UNASKED_MAX {
        let drive = fs::fstatvfs(&fd)?;
        if drive.f_blocks != 0 && length > drive.f_bfree.saturating_mul(drive.f_frsize) {
            return Err(Errno::NOSPC);
        }
    }
    retry_on_intr(|| fs::fallocate(&fd, how, bytes.start, length))
}

fn check_size(size: u64) -> Result<(), Errno> {
    i64::try_from(size).map(drop).map_err(|_| Errno::FBIG)
}

impl File {
    /// The size in bytes now.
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
        if size < old || self.mapped.get().is_some() {
            return self.set_length(size);
        }
        let handle = self.handle()?;
        let grown = match reserve(&handle, old..size, FallocateFlags::empty()) {
            Err(Errno::OPNOTSUPP) => self.grow_by_writing(&handle, old..size),
            result => result.map_err(|error| self.error("resize", error)),
        };
        // It may have got part of the way.
        grown.inspect_err(|_| _ = fs::ftruncate(&handle, old))?;
        self.known_size.store(size, Relaxed);
        Ok(())
    }

    /// Adds `bytes` as zeros, for a filesystem that has no other way to reserve them.
    fn grow_by_writing(self: &Arc<Self>, handle: &Handle, bytes: Range<u64>) -> Result<()> {
        let failed = |error| self.error("resize", error);
        let (buffered, page) = (handle.side().map_err(failed)?.as_fd(), self.alignment.page.into());
        let [head, ..] = split(bytes.clone(), page);
        if !head.is_empty() {
            // A write to the old bytes of this page could otherwise be undone.
            let start = head.start / page * page;
            let _lock = self.lock(start..start + page)?;
            write_zeros(buffered, head.clone()).map_err(failed)?;
        }
        write_zeros(buffered, head.end..bytes.end)
            .and_then(|()| take_space(buffered))
            .map_err(failed)
    }

    /// Changes the size, reserving no space for added bytes.
    pub fn set_length(self: &Arc<Self>, size: u64) -> Result<()> {
        self.expect_writable()?;
        if let Some(mapped) = self.mapped.get() {
            return self.resize_mapped(mapped, size);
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
        if self.mapped.get().is_some() {
            return Ok(());
        }
        let handle = self.handle()?;
        let reserved = match reserve(&handle, bytes.clone(), FallocateFlags::empty()) {
            Err(Errno::OPNOTSUPP) => handle.side().and_then(|side| fill_holes(side.as_fd(), bytes)),
            result => result.map_err(io::Error::from),
        };
        reserved.map_err(|error| self.error("reserve space in", error))
    }

    /// Makes `bytes`, which are inside the file, read as zeros, and frees their whole blocks.
    pub fn discard(self: &Arc<Self>, bytes: Range<u64>) -> Result<()> {
        self.expect_writable()?;
        if let Some(mapped) = self.mapped.get() {
            return self.discard_mapped(mapped, bytes);
        }
        let handle = self.handle()?;
        let page = u64::from(self.alignment.page);
        for part in split(bytes, page) {
            if part.is_empty() {
                continue;
            }
            // A write to other bytes of a partial block could put the old ones back.
            let start = part.start / page * page;
            let is_partial = part.end - part.start < page;
            let _lock = is_partial.then(|| self.lock(start..start + page)).transpose()?;
            zero(&handle, part).map_err(|error| self.error("discard part of", error))?;
        }
        Ok(())
    }

    /// Writes zeros to the whole pages within `bytes`, which are inside the file.
    pub fn write_zero_pages(self: &Arc<Self>, bytes: Range<u64>) -> Result<()> {
        let [_, pages, _] = split(bytes, self.alignment.page.into());
        // A mapped file has no space that is reserved but unwritten.
        if pages.is_empty() || self.mapped.get().is_some() {
            return Ok(());
        }
        let handle = self.handle()?;
        let written = handle.side().and_then(|buffered| write_zeros(buffered.as_fd(), pages));
        written.map_err(|error| self.error("write", error))
    }

    /// Keeps the descriptor open while the result lives, so that no call fails for lack of one.
    pub fn keep_open(self: &Arc<Self>) -> Result<Arc<dyn Send + Sync>> {
        Ok(self.handle()?)
    }

    /// Waits until no other queue, runtime or process has locked `bytes`, and locks them.
    pub fn lock(self: &Arc<Self>, bytes: Range<u64>) -> Result<EdgeLock> {
        self.expect_writable()?;
        let handle = self.handle()?;
        self.patiently(|| handle.try_lock(bytes.clone()))
    }

    pub(super) fn patiently<T>(&self, try_lock: impl Fn() -> io::Result<Option<T>>) -> Result<T> {
        let start = Instant::now();
        while start.elapsed() < EdgeLock::PATIENCE {
            match try_lock().map_err(|error| self.error("lock", error))? {
                Some(lock) => return Ok(lock),
                None => std::thread::sleep(EdgeLock::RETRY),
            }
        }
        Err(EdgeLock::timed_out(self))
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
            self.mapped.get().map_or(Ok(()), |mapped| self.flush_mapped(mapped, &handle))
        };
        if durability.failure.is_none()
            && let Err(error) = sync()
        {
            durability.failure = Some(self.error("flush", error));
        }
        durability.failure.clone().map_or(Ok(()), Err)?;
        if !durability.name_synced && !self.is_device {
            self.place().sync_name().inspect_err(|error| {
                if error.code() == Code::DeviceError {
                    durability.failure = Some(error.clone());
                }
            })?;
            durability.name_synced = true;
        }
        Ok(())
    }
}

fn zero(handle: &Handle, bytes: Range<u64>) -> io::Result<()> {
    let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    match retry_on_intr(|| fs::fallocate(handle, punch, bytes.start, bytes.end - bytes.start)) {
        Err(Errno::OPNOTSUPP) => write_zeros(handle.side()?.as_fd(), bytes),
        result => Ok(result?),
    }
}

/// The bytes before the first whole page, the whole pages, and the bytes after them.
pub(super) fn split(bytes: Range<u64>, page: u64) -> [Range<u64>; 3] {
    let head_end = bytes.start.next_multiple_of(page).min(bytes.end);
    let tail_start = (bytes.end / page * page).max(head_end);
    [bytes.start..head_end, head_end..tail_start, tail_start..bytes.end]
}

pub(super) fn write_zeros(fd: BorrowedFd<'_>, bytes: Range<u64>) -> io::Result<()> {
    const BYTES_AT_ONCE: usize = 8 << 20;
    if bytes.is_empty() {
        return Ok(());
    }
    // Never written, so it takes no memory, and aligned for direct I/O.
    let zeros = memmap2::MmapMut::map_anon(BYTES_AT_ONCE)?;
    let mut at = bytes.start;
    while at < bytes.end {
        let zeros = &zeros[..zeros.len().min((bytes.end - at) as usize)];
        match retry_on_intr(|| rustix::io::pwrite(fd, zeros, at))? {
            0 => return Err(io::ErrorKind::WriteZero.into()),
            written => at += written as u64,
        }
    }
    Ok(())
}
