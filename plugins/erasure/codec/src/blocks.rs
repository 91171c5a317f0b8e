//! Checks on the lists of blocks that callers pass, shared by the host and GPU engines.

use crate::{BLOCKS_MAX, ErrorKind, Result};

/// A list that lives on the stack.
pub(crate) type List<T> = arrayvec::ArrayVec<T, BLOCKS_MAX>;

/// A set of block numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct BlockSet([u64; BLOCKS_MAX / 64]);

impl BlockSet {
    pub(crate) fn contains(&self, index: usize) -> bool {
        self.0[index / 64] >> (index % 64) & 1 == 1
    }

    pub(crate) fn insert(&mut self, index: usize) {
        self.0[index / 64] |= 1 << (index % 64);
    }

    /// Adds a block number from a caller, and fails if it is a duplicate or not below `limit`.
    pub(crate) fn insert_checked(&mut self, index: usize, limit: usize) -> Result<()> {
        if index >= limit {
            return Err(ErrorKind::BlockIndex.error(format!(
                "block {index} is out of range; use numbers from 0 to {}",
                limit - 1
            )));
        }
        if self.contains(index) {
            return Err(ErrorKind::BlockIndex
                .error(format!("block {index} is given twice; give each block once")));
        }
        self.insert(index);
        Ok(())
    }

    pub(crate) fn iter(self) -> impl Iterator<Item = usize> {
        (0..BLOCKS_MAX).filter(move |&index| self.contains(index))
    }

    /// How many members are below `index`.
    pub(crate) fn rank(&self, index: usize) -> usize {
        let whole: u32 = self.0[..index / 64].iter().map(|word| word.count_ones()).sum();
        (whole + (self.0[index / 64] & ((1 << (index % 64)) - 1)).count_ones()) as usize
    }
}

pub(crate) fn check_count(what: &str, given: usize, needed: usize) -> Result<()> {
    if given == needed {
        return Ok(());
    }
    Err(ErrorKind::Geometry.error(format!("{given} {what} blocks were given; give {needed}")))
}

/// The length that all the blocks have.
pub(crate) fn common_length(lengths: impl IntoIterator<Item = usize>) -> Result<usize> {
    let mut lengths = lengths.into_iter();
    let first = lengths.next().unwrap_or(0);
    match lengths.find(|&length| length != first) {
        None => Ok(first),
        Some(other) => Err(ErrorKind::BlockLength.error(format!(
            "one block has {first} bytes and another has {other}; pad them to the same length"
        ))),
    }
}
