//! What a drive holds, judged by its two ends, where other formats keep their signatures too.

use tutti_drives::Device;
use tutti_sdk::{Code, Result};

use super::label::{LABEL_BYTES, Label};
use super::set::RESERVED_BYTES;
use crate::record::Record;

/// These only word the refusal. Any byte that is not zero is enough for one.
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

#[derive(Clone, Debug)]
pub(super) struct Found {
    /// For messages.
    pub(super) path: String,
    pub(super) size: u64,
    pub(super) contents: Contents,
    /// What an operator writes to give these contents up. Taking the drive changes it, so a claim
    /// that stays in a config never covers later data.
    pub(super) token: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Contents {
    Blank,
    Labelled(Label),
    Foreign(&'static str),
}

impl Found {
    pub(super) fn on(device: &Device) -> Result<Self> {
        let (path, size) = (device.file().place().to_string(), device.size());
        if size < 3 * RESERVED_BYTES {
            return Err(Code::InvalidArgument
                .error(format!("{path} has only {size} bytes; use a device of 3 MiB or more")));
        }
        let (head, tail) = (device.read(0..RESERVED_BYTES)?, device.read(tail(device))?);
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
}

/// At least the last MiB of a drive, from the start of a page.
pub(super) fn tail(device: &Device) -> std::ops::Range<u64> {
    device.size() / RESERVED_BYTES * RESERVED_BYTES - RESERVED_BYTES..device.size()
}
