//! Finds out what a drive holds by reading its first and last MiB, where other formats keep their
//! signatures too.

use tutti_drives::Device;
use tutti_drives::stripe::Record;
use tutti_sdk::{Code, Result};

use crate::label::{LABEL_BYTES, Label, RESERVED_BYTES};

/// The offset, magic bytes and description of well-known formats. They serve only to word the error:
/// a drive is refused for any byte that is not zero.
const SIGNATURES: [(usize, &[u8], &str); 12] = [
    (0, Label::KIND.as_bytes(), "a damaged Tutti label"),
    (1080, b"\x53\xef", "an ext2, ext3 or ext4 filesystem"),
    (0, b"XFSB", "an XFS filesystem"),
    (65600, b"_BHRfS_M", "a Btrfs filesystem"),
    (3, b"NTFS    ", "an NTFS filesystem"),
    (0, b"LUKS\xba\xbe", "a LUKS volume"),
    (512, b"LABELONE", "an LVM volume"),
    (4096, b"\xfc\x4e\x2b\xa9", "a RAID member"),
    (4086, b"SWAPSPACE2", "swap space"),
    (512, b"EFI PART", "a GPT partition table"),
    (4096, b"EFI PART", "a GPT partition table"),
    (510, b"\x55\xaa", "a partition table or a FAT filesystem"),
];

/// What was found on one drive.
pub(crate) struct Probe {
    pub(crate) path: String,
    pub(crate) size: u64,
    pub(crate) contents: Contents,
    /// What an operator lists in `provider.claim` to have these contents erased. It is a checksum of
    /// the drive's ends, so a token left in a config does not match once the drive is labelled.
    pub(crate) token: String,
}

#[derive(Clone, PartialEq, Eq)]
pub(crate) enum Contents {
    Blank,
    Labelled(Label),
    /// Another program's data, with a description of it.
    Foreign(&'static str),
}

impl Probe {
    pub(crate) fn read(device: &Device) -> Result<Self> {
        let (path, size) = (device.file().path().to_string(), device.size());
        if size < 3 * RESERVED_BYTES {
            return Err(Code::InvalidArgument
                .error(format!("{path} has only {size} bytes; use a device of 3 MiB or more")));
        }
        let (head, tail) = (device.read(0..RESERVED_BYTES)?, device.read(tail_range(device))?);
        let (head, tail) = (&head[..RESERVED_BYTES as usize], &tail[..]);
        let signature = SIGNATURES.iter().find(|(at, magic, _)| head[*at..].starts_with(magic));
        let is_zeros = |bytes: &[u8]| bytes.iter().all(|&byte| byte == 0);
        let contents = match Label::decode(&head[..LABEL_BYTES], &path)? {
            Some(label) if is_zeros(&head[LABEL_BYTES..]) => Contents::Labelled(label),
            Some(_) => Contents::Foreign("a Tutti label that another program has written beside"),
            None if is_zeros(head) && is_zeros(tail) => Contents::Blank,
            None => Contents::Foreign(signature.map_or("data of an unknown kind", |found| found.2)),
        };
        let [head, tail] = [head, tail].map(crc_fast::crc32_iscsi);
        Ok(Self { path, size, contents, token: format!("erase-{head:08x}{tail:08x}") })
    }

    pub(crate) fn label(&self) -> Option<&Label> {
        if let Contents::Labelled(label) = &self.contents { Some(label) } else { None }
    }

    /// How much a target may use: the drive's whole MiBs, less the reserved ends.
    pub(crate) fn usable_bytes(&self) -> u64 {
        (self.size / RESERVED_BYTES - 2) * RESERVED_BYTES
    }
}

/// The reserved end of a drive: its last whole MiB, and any bytes after that.
pub(crate) fn tail_range(device: &Device) -> std::ops::Range<u64> {
    device.size() / RESERVED_BYTES * RESERVED_BYTES - RESERVED_BYTES..device.size()
}
