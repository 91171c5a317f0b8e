//! CRC32C (Castagnoli), as in iSCSI and ext4.

use crate::{ErrorKind, Result};

/// How many bytes one checksum covers. A block's last sector may be shorter.
pub const SECTOR_BYTES: usize = 4096;

/// The CRC32C of `bytes`.
pub fn crc32c(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}

/// Stores the CRC32C of each sector of `block` in `crcs`, which must have one element for each.
pub fn crc32c_sectors(block: &[u8], crcs: &mut [u32]) -> Result<()> {
    check_crc_count(1, block.len(), crcs)?;
    for (crc, sector) in crcs.iter_mut().zip(block.chunks(SECTOR_BYTES)) {
        *crc = crc32c(sector);
    }
    Ok(())
}

pub(crate) fn check_crc_count(blocks: usize, block_bytes: usize, crcs: &[u32]) -> Result<()> {
    let sectors = blocks * block_bytes.div_ceil(SECTOR_BYTES);
    if crcs.len() == sectors {
        return Ok(());
    }
    Err(ErrorKind::BlockLength.error(format!(
        "there are {} places for checksums; give {sectors}, one for each {SECTOR_BYTES}-byte sector",
        crcs.len()
    )))
}
