//! Where a file's bytes are on its block device, and the rules that make that safe to use.

use std::ops::Range;

use tutti_sdk::{Code, Error, Result};

use crate::config::OR_AUTO;
use crate::sys::fs::FileExtent;

/// Extents with these flags do not simply hold the file's bytes, or do not hold them alone.
const BAD_FLAGS: [(u32, &str); 9] = [
    (0x0200, "inline in the filesystem's metadata"),
    (0x0400, "packed with other files' tails"),
    (0x0080, "encrypted"),
    (0x0008, "compressed or encoded"),
    (0x2000, "shared with another file"),
    (0x0800, "reserved but never written"),
    (0x0004, "not yet allocated"),
    (0x0002, "at an unknown place"),
    (0x0100, "not aligned to blocks"),
];

/// A file's extents, checked to cover all its blocks and to lie inside its device.
#[derive(Debug, Default)]
pub(crate) struct ExtentMap {
    /// The file's length, which may end inside its last block.
    pub(crate) size: u64,
    runs: Vec<Run>,
}

#[derive(Debug)]
struct Run {
    /// The offset in the file where the run ends. It starts where the previous run ends.
    end: u64,
    device_end: u64,
}

impl ExtentMap {
    /// The map of a device itself.
    pub(crate) fn whole(size: u64) -> Self {
        Self { size, runs: vec![Run { end: size, device_end: size }] }
    }

    /// Checks the extents of a file of `size` bytes that is read and written in units of `block`.
    pub(crate) fn new(
        extents: &[FileExtent],
        size: u64,
        block: u64,
        device_bytes: u64,
    ) -> Result<Self> {
        let (mut runs, mut reached) = (Vec::<Run>::new(), 0);
        let wanted = size.next_multiple_of(block);
        for extent in extents.iter().take_while(|extent| extent.logical < wanted) {
            if extent.logical != reached {
                break;
            }
            if let Some((_, fault)) = BAD_FLAGS.iter().find(|(flag, _)| extent.flags & flag != 0) {
                return Err(unusable(reached, fault));
            }
            let length = extent.length.min(wanted - reached);
            if !(extent.physical | length).is_multiple_of(block) {
                return Err(Code::InvalidArgument.error(format!(
                    "its extent at byte {reached} is not whole blocks of {block} bytes; make the \
                     filesystem with larger blocks, {OR_AUTO}"
                )));
            }
            let device_end = extent.physical.saturating_add(length);
            if device_end > device_bytes {
                return Err(Code::DataLoss.error(format!(
                    "its extent at byte {reached} ends outside the device; check the filesystem"
                )));
            }
            reached += length;
            runs.pop_if(|last| last.device_end == extent.physical);
            runs.push(Run { end: reached, device_end });
        }
        if reached < wanted {
            return Err(unusable(reached, "a hole, as the file is sparse"));
        }
        Ok(Self { size, runs })
    }

    /// The range of the device that holds the file from `offset` to the end of its extent.
    pub(crate) fn locate(&self, offset: u64) -> Option<Range<u64>> {
        let run = self.runs.get(self.runs.partition_point(|run| run.end <= offset))?;
        Some(run.device_end - (run.end - offset)..run.device_end)
    }

    /// The first offset that both maps cover but put at different addresses.
    pub(crate) fn first_move(&self, other: &Self) -> Option<u64> {
        let mut offset = 0;
        loop {
            let (ours, theirs) = (self.locate(offset)?, other.locate(offset)?);
            if ours.start != theirs.start {
                return Some(offset);
            }
            offset += ours.end.min(theirs.end) - ours.start;
        }
    }
}

fn unusable(offset: u64, fault: &str) -> Error {
    Code::DataLoss.error(format!(
        "its extent at byte {offset} is {fault}; copy it with `cp --sparse=never --reflink=never`, \
         {OR_AUTO}"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn map(extents: &[(u64, u64, u64, u32)], size: u64) -> Result<ExtentMap> {
        let extents = extents.iter().map(|&(logical, physical, length, flags)| {
            let [logical, physical, length] = [logical, physical, length].map(|n| n << 9);
            FileExtent { logical, physical, length, flags, ..FileExtent::default() }
        });
        ExtentMap::new(&extents.collect::<Vec<_>>(), size, 512, 100 << 9)
    }

    #[test]
    fn neighbours_join_and_the_map_ends_with_the_last_block_in_use() {
        let map = map(&[(0, 10, 2, 0), (2, 12, 2, 0), (4, 50, 8, 0), (12, 0, 1, 0x800)], 2049);
        let map = map.unwrap();
        assert_eq!(map.locate(512), Some(11 << 9..14 << 9));
        assert_eq!(map.locate(2048), Some(50 << 9..51 << 9));
        assert_eq!(map.locate(2560), None);
    }

    #[test]
    fn each_bad_layout_is_refused_with_its_cause() {
        let refused = |extents: &[_], cause| {
            let error = map(extents, 2048).unwrap_err();
            assert!(error.code() == Code::DataLoss && error.message().contains(cause), "{error}");
        };
        refused(&[], "byte 0 is a hole");
        refused(&[(0, 8, 1, 0), (2, 20, 2, 0)], "byte 512 is a hole");
        refused(&[(0, 8, 3, 0)], "byte 1536 is a hole");
        refused(&[(0, 97, 4, 0)], "outside the device");
        for (flag, cause) in BAD_FLAGS {
            refused(&[(0, 8, 4, flag)], cause);
        }
        let extent = FileExtent { physical: 1024, length: 4096, ..FileExtent::default() };
        let odd = ExtentMap::new(&[extent], 4096, 4096, 1 << 20);
        assert_eq!(odd.unwrap_err().code(), Code::InvalidArgument);
    }

    #[test]
    fn growth_is_no_move_but_a_split_is() {
        let old = map(&[(0, 10, 4, 0)], 2048).unwrap();
        let grown = map(&[(0, 10, 6, 0), (6, 30, 2, 0)], 4096).unwrap();
        let split = map(&[(0, 10, 3, 0), (3, 30, 1, 0)], 2048).unwrap();
        assert_eq!((old.first_move(&grown), grown.first_move(&old)), (None, None));
        assert_eq!((old.first_move(&split), split.first_move(&old)), (Some(1536), Some(1536)));
    }
}
