//! Reserving and zeroing ranges of a descriptor, with fallbacks where `fallocate` is unsupported.

use std::io;
use std::ops::Range;
use std::os::fd::AsFd;

use rustix::fs::{self, FallocateFlags};
use rustix::io::{Errno, retry_on_intr};

/// Gives a new file, which is not open for direct I/O, its size and the space for all of it.
pub(super) fn grow_new(fd: &impl AsFd, size: u64) -> io::Result<()> {
    match reserve(fd, 0..size, FallocateFlags::empty()) {
        Err(Errno::OPNOTSUPP) => write_zeros(fd, 0..size).and_then(|()| allocate_written(fd)),
        result => Ok(result?),
    }
}

/// Makes the filesystem allocate space for zeros that were written in place of a reservation. A
/// network filesystem reports a lack of space only at this sync.
pub(super) fn allocate_written(buffered: &impl AsFd) -> io::Result<()> {
    retry_on_intr(|| fs::fdatasync(buffered))?;
    let _ = fs::fadvise(buffered, 0, None, fs::Advice::DontNeed);
    Ok(())
}

/// Writes each page of `bytes` that reads as zeros, as it may be a hole.
pub(super) fn fill_holes(buffered: &impl AsFd, bytes: Range<u64>) -> io::Result<()> {
    const PAGE_BYTES: u64 = 4096;
    let mut page = [0; PAGE_BYTES as usize];
    let mut at = bytes.start;
    while at < bytes.end {
        let page = &mut page[..(PAGE_BYTES - at % PAGE_BYTES).min(bytes.end - at) as usize];
        let read = retry_on_intr(|| rustix::io::pread(buffered, &mut *page, at))?;
        if read == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        if page[..read].iter().all(|&byte| byte == 0) {
            write_all_at(buffered, &page[..read], at)?;
        }
        at += read as u64;
    }
    allocate_written(buffered)
}

pub(super) fn reserve(fd: impl AsFd, bytes: Range<u64>, how: FallocateFlags) -> Result<(), Errno> {
    /// Above this, check the free space first: a doomed attempt would fill the drive for a while.
    const UNCHECKED_BYTES_MAX: u64 = 16 << 20;
    let length = bytes.end - bytes.start;
    if length == 0 {
        return Ok(());
    }
    check_size(bytes.end)?;
    if length > UNCHECKED_BYTES_MAX {
        let drive = fs::fstatvfs(&fd)?;
        if drive.f_blocks != 0 && length > drive.f_bfree.saturating_mul(drive.f_frsize) {
            return Err(Errno::NOSPC);
        }
    }
    retry_on_intr(|| fs::fallocate(&fd, how, bytes.start, length))
}

pub(super) fn check_size(size: u64) -> Result<(), Errno> {
    i64::try_from(size).map(drop).map_err(|_| Errno::FBIG)
}

/// The bytes before the first whole page, the whole pages, and the bytes after them.
pub(super) fn split(bytes: Range<u64>, page: u64) -> [Range<u64>; 3] {
    let head_end = bytes.start.next_multiple_of(page).min(bytes.end);
    let tail_start = (bytes.end / page * page).max(head_end);
    [bytes.start..head_end, head_end..tail_start, tail_start..bytes.end]
}

pub(super) fn write_zeros(fd: &impl AsFd, bytes: Range<u64>) -> io::Result<()> {
    const BYTES_AT_ONCE: usize = 8 << 20;
    if bytes.is_empty() {
        return Ok(());
    }
    // An untouched mapping reads as zeros, takes no memory, and is aligned for direct I/O.
    let zeros = memmap2::MmapMut::map_anon(BYTES_AT_ONCE)?;
    let write = |at| write_all_at(fd, &zeros[..zeros.len().min((bytes.end - at) as usize)], at);
    (bytes.start..bytes.end).step_by(BYTES_AT_ONCE).try_for_each(write)
}

pub(super) fn write_all_at(fd: impl AsFd, mut bytes: &[u8], mut offset: u64) -> io::Result<()> {
    while !bytes.is_empty() {
        match retry_on_intr(|| rustix::io::pwrite(&fd, bytes, offset))? {
            0 => return Err(io::ErrorKind::WriteZero.into()),
            written => (bytes, offset) = (&bytes[written..], offset + written as u64),
        }
    }
    Ok(())
}
