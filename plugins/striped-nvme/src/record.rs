//! The frame of every stored record: the line `KIND VERSION CRC JSON`.
//!
//! Spaces pad the line to a multiple of 256 bytes, so that a descriptor is rewritten in place and
//! within one sector. CRC is a CRC32C in 8 hexadecimal digits. From version 2 it is of the text
//! `KIND VERSION JSON`, and in version 1 of the JSON alone. The versions differ in nothing else.

use std::fmt::Display;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tutti_drives::File;
use tutti_os::random;
use tutti_sdk::{Code, Result};

const VERSION: &str = "2";
const VERSIONS_READ: [&str; 2] = ["1", VERSION];
pub(crate) const STEP_BYTES: usize = 256;
/// Room for two long names with 256 directories of the longest path.
const BYTES_MAX: u64 = 4 << 20;

pub(crate) trait Record: Serialize + DeserializeOwned {
    const KIND: &'static str;

    fn encode(&self) -> Vec<u8> {
        let json = serde_json::to_string(self).expect("records have only numbers and text");
        let crc = checksum(Self::KIND, VERSION, &json);
        let mut line = format!("{} {VERSION} {crc:08x} {json}", Self::KIND).into_bytes();
        line.resize((line.len() + 1).next_multiple_of(STEP_BYTES) - 1, b' ');
        line.push(b'\n');
        line
    }

    fn store(&self, file: &Arc<File>) -> Result<()> {
        file.write_record(&self.encode())
    }

    /// `None` if the file holds anything but an intact record of this kind.
    fn load(file: &Arc<File>) -> Result<Option<Self>> {
        let mut bytes = vec![0; file.known_size().clamp(STEP_BYTES as u64, BYTES_MAX) as usize];
        Self::decode(file.read_record(&mut bytes)?, &file.place())
    }

    /// The same for the bytes that were found at `place`.
    fn decode(bytes: &[u8], place: &impl Display) -> Result<Option<Self>> {
        let mut fields = bytes.splitn(4, |&byte| byte == b' ');
        let mut field = || str::from_utf8(fields.next().unwrap_or_default()).unwrap_or_default();
        let (kind, version, crc, json) = (field(), field(), field(), field().trim_ascii_end());
        if kind != Self::KIND || version.parse::<u32>().is_err() {
            return Ok(None);
        }
        let crc = u32::from_str_radix(crc, 16).ok();
        match VERSIONS_READ.into_iter().find(|known| crc == Some(checksum(kind, known, json))) {
            Some(written) if written == version => Ok(serde_json::from_str(json).ok()),
            // The checksum shows which version was written, so it is the digit that is damaged.
            Some(_) => Ok(None),
            None if VERSIONS_READ.contains(&version) => Ok(None),
            None => Err(Code::Unsupported.error(format!(
                "{place} has format version {version}, and this plugin knows up to {VERSION}; \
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
pub(crate) fn new_id() -> Result<String> {
    Ok(format!("{:016x}{:016x}", random()?, random()?))
}
