//! Filesystem calls: a file's extents, generation and cached pages, XFS's geometry, and write-back.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use memmap2::MmapOptions;

use super::checked;

const EXTENTS_PER_CALL: usize = 256;

/// A `struct fiemap_extent`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct FileExtent {
    pub(crate) logical: u64,
    pub(crate) physical: u64,
    pub(crate) length: u64,
    pub(crate) reserved: [u64; 2],
    pub(crate) flags: u32,
    pub(crate) more_reserved: [u32; 3],
}

#[repr(C)]
struct Fiemap {
    start: u64,
    length: u64,
    flags: u32,
    mapped: u32,
    room: u32,
    reserved: u32,
    extents: [FileExtent; EXTENTS_PER_CALL],
}

/// Writes back the file's dirty pages, and lists the extents of its first `size` bytes.
pub(crate) fn extents(file: BorrowedFd<'_>, size: u64) -> io::Result<Vec<FileExtent>> {
    const FS_IOC_FIEMAP: libc::Ioctl = libc::_IOWR::<[u64; 4]>(b'f' as u32, 11);
    const SYNC: u32 = 1;
    let (mut all, mut start) = (Vec::<FileExtent>::new(), 0);
    while start < size {
        let (room, extents) = (EXTENTS_PER_CALL as u32, [FileExtent::default(); _]);
        let length = size - start;
        let mut map = Fiemap { start, length, flags: SYNC, mapped: 0, room, reserved: 0, extents };
        // SAFETY: the kernel writes the header and at most `room` extents, all inside `map`.
        checked(unsafe { libc::ioctl(file.as_raw_fd(), FS_IOC_FIEMAP, &raw mut map) })?;
        all.extend(&map.extents[..map.mapped as usize]);
        match all.last().map(|last| last.logical.saturating_add(last.length)) {
            Some(end) if end > start => start = end,
            _ => break,
        }
    }
    Ok(all)
}

pub(crate) struct XfsGeometry {
    pub(crate) uuid: [u8; 16],
    pub(crate) has_realtime_device: bool,
}

pub(crate) fn xfs_geometry(file: BorrowedFd<'_>) -> io::Result<XfsGeometry> {
    const XFS_IOC_FSGEOMETRY_V1: libc::Ioctl = libc::_IOR::<[u8; 112]>(b'X' as u32, 100);
    let mut raw = [0u8; 112];
    // SAFETY: the request's number has the size that the kernel writes, which is that of `raw`.
    checked(unsafe { libc::ioctl(file.as_raw_fd(), XFS_IOC_FSGEOMETRY_V1, &raw mut raw) })?;
    let uuid = raw[64..80].try_into().expect("16 bytes");
    Ok(XfsGeometry { uuid, has_realtime_device: raw[40..48] != [0; 8] })
}

/// The inode's generation, on filesystems that have one. It tells the file from an earlier one with
/// the same inode number.
pub(crate) fn generation(file: impl AsFd) -> Option<libc::c_long> {
    let mut generation: libc::c_long = 0;
    // SAFETY: this request writes at most one `long`, to a pointer that is valid for one.
    let status =
        unsafe { libc::ioctl(file.as_fd().as_raw_fd(), libc::FS_IOC_GETVERSION, &mut generation) };
    (status == 0).then_some(generation)
}

/// Whether the page cache has three quarters of a file of `size` bytes, going by a sample.
pub(crate) fn is_mostly_cached(file: BorrowedFd<'_>, size: u64) -> io::Result<bool> {
    const SAMPLES: usize = 64;
    // No folio is this large, so the mapping's last page is past any that the file has.
    const PAST_END_BYTES: usize = 1 << 30;
    let (size, page_bytes) = (size as usize, rustix::param::page_size());
    let mapping = MmapOptions::new().len(size + PAST_END_BYTES).map_raw_read_only(&file)?;
    let is_cached = |offset: usize| {
        let page = mapping.as_mut_ptr().wrapping_add(offset / page_bytes * page_bytes);
        let mut state = 0;
        // SAFETY: the kernel does not touch the page, and writes one byte for it.
        checked(unsafe { libc::mincore(page.cast(), 1, &raw mut state) }).map(|_| state & 1 == 1)
    };
    // The kernel reports every page as cached to a user who neither owns nor may write the file.
    if is_cached(mapping.len() - 1)? {
        return Ok(false);
    }
    let samples = (0..SAMPLES).map(|sample| is_cached(size / SAMPLES * sample).map(usize::from));
    Ok(samples.sum::<io::Result<usize>>()? >= SAMPLES / 4 * 3)
}

/// Writes back the file's dirty pages, and reports any error. It does not flush the drive's cache.
pub(crate) fn write_back(file: impl AsFd) -> io::Result<()> {
    let wait = libc::SYNC_FILE_RANGE_WAIT_BEFORE | libc::SYNC_FILE_RANGE_WAIT_AFTER;
    let how = wait | libc::SYNC_FILE_RANGE_WRITE;
    // SAFETY: the call takes only numbers.
    match checked(unsafe { libc::sync_file_range(file.as_fd().as_raw_fd(), 0, 0, how) }) {
        // A sandbox has refused the call itself.
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOSYS | libc::EPERM)) => Ok(()),
        result => result.map(drop),
    }
}
