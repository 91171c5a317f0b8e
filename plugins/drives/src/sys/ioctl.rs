//! Requests to filesystems and to the NVMe driver.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use super::checked;
use crate::passthrough::{NvmeCommand, status_error};

const EXTENTS_PER_CALL: usize = 256;

/// A `struct fiemap_extent`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct FileExtent {
    pub(crate) logical: u64,
    pub(crate) physical: u64,
    pub(crate) length: u64,
    reserved: [u64; 2],
    pub(crate) flags: u32,
    more_reserved: [u32; 3],
}

#[cfg(test)]
impl FileExtent {
    pub(crate) fn new(logical: u64, physical: u64, length: u64, flags: u32) -> Self {
        Self { logical, physical, length, flags, ..Self::default() }
    }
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

/// The id of the namespace behind an NVMe device.
pub(crate) fn namespace_id(node: impl AsFd) -> Option<u32> {
    // SAFETY: `NVME_IOCTL_ID` has no argument.
    let id = unsafe { libc::ioctl(node.as_fd().as_raw_fd(), libc::_IO(b'N' as u32, 0x40), 0) };
    (id != -1).then_some(id as u32)
}

/// Runs a command whose blocks are as long as `data`, and waits for it.
pub(crate) fn run_nvme(
    node: BorrowedFd<'_>,
    command: NvmeCommand,
    data: &mut [u8],
) -> io::Result<()> {
    const NVME_IOCTL_IO_CMD: libc::Ioctl = libc::_IOWR::<[u8; 72]>(b'N' as u32, 0x43);
    let address = if data.is_empty() { 0 } else { data.as_mut_ptr() as usize };
    let mut raw = command.encode(address, data.len() as u32);
    // SAFETY: the kernel uses 72 bytes of `raw`, and maps only `data` for the drive, until it returns.
    match checked(unsafe { libc::ioctl(node.as_raw_fd(), NVME_IOCTL_IO_CMD, &raw mut raw) })? {
        0 => Ok(()),
        status => Err(status_error(status)),
    }
}
