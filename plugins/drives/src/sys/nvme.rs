//! NVMe I/O commands in the form that Linux takes, their statuses, and the driver's ioctls.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use tutti_sdk::Direction;

use super::checked;

/// An NVMe read, write or flush, without its memory address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct NvmeCommand {
    opcode: u8,
    namespace: u32,
    first_block: u64,
    /// One less than the number of blocks.
    more_blocks: u16,
}

impl NvmeCommand {
    /// `blocks` must be from 1 to 65536, as the count has 16 bits.
    pub(crate) fn transfer(direction: Direction, namespace: u32, first: u64, blocks: u64) -> Self {
        let opcode = if direction == Direction::Read { 2 } else { 1 };
        let more_blocks = u16::try_from(blocks - 1).expect("a command is at most 1 MiB");
        Self { opcode, namespace, first_block: first, more_blocks }
    }

    pub(crate) fn flush(namespace: u32) -> Self {
        Self { opcode: 0, namespace, first_block: 0, more_blocks: 0 }
    }

    /// A `struct nvme_uring_cmd` or `nvme_passthru_cmd`, which differ only in fields that are 0 here.
    pub(crate) fn encode(&self, address: usize, length: u32) -> [u8; 80] {
        let mut bytes = [0; 80];
        let mut put = |at: usize, field: &[u8]| bytes[at..][..field.len()].copy_from_slice(field);
        put(0, &[self.opcode]);
        put(4, &self.namespace.to_ne_bytes());
        put(24, &(address as u64).to_ne_bytes());
        put(36, &length.to_ne_bytes());
        put(40, &(self.first_block as u32).to_ne_bytes());
        put(44, &((self.first_block >> 32) as u32).to_ne_bytes());
        put(48, &u32::from(self.more_blocks).to_ne_bytes());
        bytes
    }
}

/// Describes a failed command. Linux returns its NVMe status field, without the phase bit.
pub(crate) fn status_error(status: i32) -> io::Error {
    let code = status & 0x7ff;
    let meaning = match code {
        0x002 => "invalid field",
        0x004 => "data transfer error",
        0x006 => "internal error",
        0x007 | 0x008 | 0x371 => "command aborted",
        0x00b => "invalid namespace or format",
        0x020 => "namespace is write protected",
        0x080 => "block out of range",
        0x081 => "capacity exceeded",
        0x082 => "namespace not ready",
        0x083 => "reservation conflict",
        0x280 => "write fault",
        0x281 => "unrecovered read error",
        0x200..0x300 => "media or integrity error",
        0x300..0x400 => "the path to the drive failed",
        _ => "see the NVMe specification",
    };
    io::Error::other(format!("the drive answered with NVMe status {code:#05x} ({meaning})"))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[cfg(target_endian = "little")]
    fn a_block_past_32_bits_and_its_count_from_zero() {
        let bytes = NvmeCommand::transfer(Direction::Write, 3, 5 << 32 | 9, 8).encode(0x1000, 4096);
        let words: Vec<_> = bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect();
        assert_eq!(words[..13], [1, 3, 0, 0, 0, 0, 0x1000, 0, 0, 4096, 9, 5, 7]);
        assert_eq!(words[13..], [0; 7]);
    }

    #[test]
    fn a_status_is_named_without_its_retry_bits() {
        assert!(status_error(0x4281).to_string().ends_with("0x281 (unrecovered read error)"));
    }
}
