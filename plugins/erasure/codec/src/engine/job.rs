//! The arguments of one multiplication, validated here so that the engines can skip bounds checks.

use super::tables::Tables;
use crate::blocks::common_length;
use crate::{Result, crc};

pub(crate) struct Source<'a> {
    /// The column of the matrix that multiplies it.
    pub(crate) column: usize,
    pub(crate) bytes: &'a [u8],
    /// In an update, what `bytes` replaces. Otherwise `bytes` again.
    pub(crate) old: &'a [u8],
}

impl<'a> Source<'a> {
    #[inline]
    pub(crate) fn new(column: usize, bytes: &'a [u8]) -> Self {
        Self { column, bytes, old: bytes }
    }
}

pub(crate) type Target<'a> = &'a mut [u8];

pub(crate) enum Mode<'a> {
    /// The targets become the product.
    Set,
    /// As `Set`, and also stores the CRC of each sector of the sources and then of the targets.
    SetWithCrc(&'a mut [u32]),
    /// The product of the matrix and `old ^ bytes` is added to the targets.
    Update,
}

/// The unsafe engines rely on these invariants: every block is `length` bytes long, every source
/// column is in the tables, and each row has one target.
pub(crate) struct Job<'a, 'b> {
    pub(super) tables: &'a Tables,
    pub(super) sources: &'a [Source<'a>],
    pub(super) targets: &'a mut [Target<'b>],
    pub(super) length: usize,
}

impl<'a, 'b> Job<'a, 'b> {
    pub(crate) fn new(
        tables: &'a Tables,
        sources: &'a [Source<'a>],
        targets: &'a mut [Target<'b>],
        mode: &Mode,
    ) -> Result<Self> {
        assert!(sources.len() <= tables.columns() && targets.len() == tables.rows());
        assert!(sources.iter().all(|source| source.column < tables.columns()));
        let read = sources.iter().flat_map(|source| [source.bytes.len(), source.old.len()]);
        let length = common_length(read.chain(targets.iter().map(|target| target.len())))?;
        if let Mode::SetWithCrc(crcs) = mode {
            crc::check_crc_count(sources.len() + targets.len(), length, crcs)?;
        }
        Ok(Self { tables, sources, targets, length })
    }
}
