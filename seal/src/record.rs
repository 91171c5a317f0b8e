//! The versioned and checksummed block that starts each of the sealer's own formats.
//! `docs/reference/formats/seal.md` describes them.

use tutti::{Code, Result};

pub(crate) const RECORD_BYTES: usize = 4096;
const VERSION: u32 = 1;
const CHECKED_BYTES: usize = RECORD_BYTES - 4;
pub(crate) const PAYLOAD_AT: usize = 12;

/// A kind of record, by its first eight bytes.
pub(crate) struct RecordKind(pub(crate) [u8; 8]);

impl RecordKind {
    /// The payload is `parts`, end to end, and then zeros.
    pub(crate) fn encode(&self, parts: &[&[u8]]) -> Vec<u8> {
        let mut bytes = [&self.0[..], &VERSION.to_le_bytes(), &parts.concat()].concat();
        bytes.resize(CHECKED_BYTES, 0);
        bytes.extend(crc_fast::crc32_iscsi(&bytes).to_le_bytes());
        bytes
    }

    /// Whether `bytes` are an intact record of this kind. One of an unknown version is an error.
    pub(crate) fn is_intact(&self, bytes: &[u8]) -> Result<bool> {
        let (checked, checksum) = bytes[..RECORD_BYTES].split_at(CHECKED_BYTES);
        if !checked.starts_with(&self.0) || crc_fast::crc32_iscsi(checked).to_le_bytes() != checksum
        {
            return Ok(false);
        }
        match u32::from_le_bytes(checked[self.0.len()..PAYLOAD_AT].as_chunks().0[0]) {
            VERSION => Ok(true),
            other => Err(Code::Unsupported.error(format!(
                "it has format version {other}, and this release reads {VERSION}; upgrade tutti-seal"
            ))),
        }
    }
}
