//! The tasks of one code: create, update and recover.

use std::fmt;
use std::sync::Arc;

use crate::blocks::{BlockSet, List, check_count};
use crate::engine::job::{Mode, Source};
use crate::recovery::{Cache, Pattern};
use crate::{Engine, Matrix, Multiplier, Result};

/// A code of N data and K parity blocks. Threads may share one.
pub struct Codec {
    pub(crate) parity: Multiplier,
    recoveries: Cache,
}

/// A data block, or the same range of each block, that is being overwritten.
#[derive(Clone, Copy, Debug)]
pub struct Change<B> {
    /// The block's number, below N.
    pub index: usize,
    /// What the parity was computed from.
    pub old: B,
    /// What takes its place.
    pub new: B,
}

impl Codec {
    /// Makes a code on the fastest engine of this processor. A geometry or matrix that could not
    /// recover every loss of `parity_blocks` blocks is refused.
    pub fn new(data_blocks: usize, parity_blocks: usize, matrix: Matrix) -> Result<Self> {
        let coefficients = matrix.coefficients(data_blocks, parity_blocks)?;
        let parity = Multiplier::new(parity_blocks, data_blocks, &coefficients)?;
        Ok(Self { parity, recoveries: Cache::default() })
    }

    /// Moves to another engine, if this processor has it. All engines give the same bytes.
    pub fn with_engine(self, engine: Engine) -> Result<Self> {
        Ok(Self { parity: self.parity.with_engine(engine)?, recoveries: Cache::default() })
    }

    /// The engine in use.
    pub fn engine(&self) -> Engine {
        self.parity.engine()
    }

    /// N, the number of data blocks.
    pub fn data_blocks(&self) -> usize {
        self.parity.columns()
    }

    /// K, the number of parity blocks.
    pub fn parity_blocks(&self) -> usize {
        self.parity.rows()
    }

    /// The matrix, as K rows of N coefficients.
    pub fn coefficients(&self) -> &[u8] {
        self.parity.coefficients()
    }

    /// Computes the K parity blocks of N data blocks.
    pub fn create(&self, data: &[impl AsRef<[u8]>], parity: &mut [impl AsMut<[u8]>]) -> Result<()> {
        self.check_stripe(data.len(), parity.len())?;
        self.parity.run_in_order(data, parity, Mode::Set)
    }

    /// Does [`create`](Self::create) and, in the same pass over memory, takes the CRC32C of every
    /// sector of every block.
    ///
    /// With `sectors = block_bytes.div_ceil(SECTOR_BYTES)`, `crcs` must have `(N + K) * sectors`
    /// elements. The CRC of sector `s` of block `b` goes to `crcs[b * sectors + s]`.
    pub fn create_with_crc(
        &self,
        data: &[impl AsRef<[u8]>],
        parity: &mut [impl AsMut<[u8]>],
        crcs: &mut [u32],
    ) -> Result<()> {
        self.check_stripe(data.len(), parity.len())?;
        self.parity.run_in_order(data, parity, Mode::SetWithCrc(crcs))
    }

    /// Brings the K parity blocks up to date with `changes`, without the other data blocks.
    pub fn update(
        &self,
        changes: &[Change<impl AsRef<[u8]>>],
        parity: &mut [impl AsMut<[u8]>],
    ) -> Result<()> {
        self.check_update(changes, parity.len())?;
        let (mut sources, mut targets) = (List::new(), List::new());
        sources.extend(changes.iter().map(|Change { index, old, new }| Source {
            column: *index,
            bytes: new.as_ref(),
            old: old.as_ref(),
        }));
        targets.extend(parity.iter_mut().map(AsMut::as_mut));
        self.parity.run(&sources, &mut targets, Mode::Update)
    }

    /// Computes the `wanted` blocks, data or parity, from any N `present` ones. Both are lists of
    /// (number, block) in any order. Of more than N, those with the lowest numbers are read.
    ///
    /// The work grows with the number wanted, so ask only for what is needed. This cannot detect a
    /// corrupt `present` block, so verify checksums first.
    pub fn recover(
        &self,
        present: &[(usize, impl AsRef<[u8]>)],
        wanted: &mut [(usize, impl AsMut<[u8]>)],
    ) -> Result<()> {
        let (pattern, matrix) = self.plan_recovery(present, wanted)?;
        let (mut sources, mut targets) = (List::new(), List::new());
        for (index, block) in present.iter().filter(|(index, _)| pattern.read.contains(*index)) {
            sources.push(Source::new(pattern.read.rank(*index), block.as_ref()));
        }
        targets.extend(wanted.iter().map(|_| Default::default()));
        for (index, block) in wanted {
            targets[pattern.wanted.rank(*index)] = block.as_mut();
        }
        matrix.run(&sources, &mut targets, Mode::Set)
    }

    pub(crate) fn check_stripe(&self, data: usize, parity: usize) -> Result<()> {
        check_count("data", data, self.data_blocks())?;
        check_count("parity", parity, self.parity_blocks())
    }

    pub(crate) fn check_update<B>(&self, changes: &[Change<B>], parity: usize) -> Result<()> {
        let mut seen = BlockSet::default();
        changes
            .iter()
            .try_for_each(|change| seen.insert_checked(change.index, self.data_blocks()))?;
        check_count("parity", parity, self.parity_blocks())
    }

    pub(crate) fn plan_recovery<P, W>(
        &self,
        present: &[(usize, P)],
        wanted: &[(usize, W)],
    ) -> Result<(Pattern, Arc<Multiplier>)> {
        let pattern = Pattern::choose(
            (self.data_blocks(), self.parity_blocks()),
            present.iter().map(|block| block.0),
            wanted.iter().map(|block| block.0),
        )?;
        Ok((pattern, self.recoveries.get(&pattern, &self.parity)))
    }
}

impl fmt::Debug for Codec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Codec({}+{}, {})", self.data_blocks(), self.parity_blocks(), self.engine())
    }
}
