//! The format of the striped and raw backends' metadata: the line `KIND VERSION CRC JSON`.
//!
//! Spaces pad the line to a multiple of 256 bytes, so that a small record is rewritten in place and
//! within one sector. CRC is a CRC32C in 8 hexadecimal digits. In version 2 it covers the text
//! `KIND VERSION JSON`, and in version 1 the JSON alone. The versions differ in nothing else.

use std::fmt::Display;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tutti_os::random;
use tutti_sdk::{Code, Result};

use crate::file::File;

const VERSION: &str = "2";
const VERSIONS_READ: [&str; 2] = ["1", VERSION];
/// A stored record's length is a multiple of this.
pub const RECORD_ALIGN_BYTES: usize = 256;
/// Room for two long names with 256 directories of the longest path.
const BYTES_MAX: u64 = 4 << 20;

/// A value that is stored as a record. Its serde field names are part of the stored format.
pub trait Record: Serialize + DeserializeOwned {
    /// The first word of the line.
    const KIND: &'static str;

    /// The padded line.
    fn encode(&self) -> Vec<u8> {
        let json = serde_json::to_string(self).expect("records have only numbers and text");
        let crc = checksum(Self::KIND, VERSION, &json);
        let mut line = format!("{} {VERSION} {crc:08x} {json}", Self::KIND).into_bytes();
        line.resize((line.len() + 1).next_multiple_of(RECORD_ALIGN_BYTES) - 1, b' ');
        line.push(b'\n');
        line
    }

    /// Writes the record at the start of `file`, without syncing it.
    fn store(&self, file: &Arc<File>) -> Result<()> {
        file.write_record(&self.encode())
    }

    /// Reads and [decodes](Self::decode) the record at the start of `file`.
    fn load(file: &Arc<File>) -> Result<Option<Self>> {
        let mut bytes =
            vec![0; file.known_size().clamp(RECORD_ALIGN_BYTES as u64, BYTES_MAX) as usize];
        Self::decode(file.read_record(&mut bytes)?, &file.path())
    }

    /// Verifies the checksum, and returns `None` unless `bytes` are an intact record of this kind.
    /// A newer version is an error, which names `source`.
    fn decode(bytes: &[u8], source: &impl Display) -> Result<Option<Self>> {
        let mut fields = bytes.splitn(4, |&byte| byte == b' ');
        let mut field = || str::from_utf8(fields.next().unwrap_or_default()).unwrap_or_default();
        let (kind, version, crc, json) = (field(), field(), field(), field().trim_ascii_end());
        if kind != Self::KIND || version.parse::<u32>().is_err() {
            return Ok(None);
        }
        let crc = u32::from_str_radix(crc, 16).ok();
        match VERSIONS_READ.into_iter().find(|known| crc == Some(checksum(kind, known, json))) {
            Some(written) if written == version => Ok(serde_json::from_str(json).ok()),
            // The checksum is right for another version, so the version digit is damaged.
            Some(_) => Ok(None),
            None if VERSIONS_READ.contains(&version) => Ok(None),
            None => Err(Code::Unsupported.error(format!(
                "{source} has format version {version}, and this plugin knows up to {VERSION}; \
                 upgrade it"
            ))),
        }
    }
}

fn checksum(kind: &str, version: &str, json: &str) -> u32 {
    match version {
        "1" => crc_fast::crc32_iscsi(json.as_bytes()),
        _ => crc_fast::crc32_iscsi(format!("{kind} {version} {json}").as_bytes()),
    }
}

/// 128 random bits in hexadecimal.
pub fn new_id() -> Result<String> {
    Ok(format!("{:016x}{:016x}", random()?, random()?))
}
