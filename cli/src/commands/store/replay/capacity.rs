//! The value of `--capacity`, and how many blocks it comes to.

use std::fmt;

use tutti::ByteSize;

use super::scale_model::BLOCKS_MIN;
use crate::args;
use crate::failure::{CommandResult, Failure};

#[derive(Clone, Copy)]
pub(super) enum Capacity {
    /// A percentage of the trace's unique blocks.
    Percent(f64),
    Size(ByteSize),
}

impl Capacity {
    pub(super) fn parse(text: &str) -> Result<Self, String> {
        match text.trim().strip_suffix('%').map(|number| number.trim().parse()) {
            None => args::size(text).map(Self::Size),
            Some(Ok(percent @ ..=100.0)) if percent > 0.0 => Ok(Self::Percent(percent)),
            Some(_) => Err("write a percentage above 0 and up to 100, such as 2.5%".into()),
        }
    }

    /// Refuses a size that comes without the size of a block.
    pub(super) fn check(self, block_size: Option<ByteSize>) -> CommandResult {
        match (self, block_size) {
            (Self::Size(size), None) => Err(Failure::Usage(format!(
                "a capacity of {size} needs the size of a block; add --block-size, or write a \
                 percentage such as 5%"
            ))),
            _ => Ok(()),
        }
    }

    pub(super) fn blocks(self, unique: u64, block_size: Option<ByteSize>) -> CommandResult<u64> {
        let blocks = match self {
            Self::Percent(percent) => (unique as f64 * percent / 100.0).round() as u64,
            Self::Size(size) => block_size.map_or(0, |block| size.0 / block.0),
        };
        if blocks >= BLOCKS_MIN {
            return Ok(blocks);
        }
        Err(Failure::Usage(format!(
            "a capacity of {self} has room for {blocks} of the trace's {unique} unique blocks, and \
             a replay needs {BLOCKS_MIN}; give a larger --capacity"
        )))
    }
}

impl fmt::Display for Capacity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Percent(percent) => write!(f, "{percent}%"),
            Self::Size(size) => size.fmt(f),
        }
    }
}
