//! One multiplication, checked so that the engines need check nothing.
#![allow(unsafe_code)]

use super::{Engine, Tables, portable};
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
    /// The same, with a checksum for each sector of the sources and then of the targets.
    SetWithCrc(&'a mut [u32]),
    /// The product with the differences between old and new is added to the targets.
    Update,
}

/// Every block is `length` long, every column is in the tables, and each row has one target.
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
            crc::check_places(sources.len() + targets.len(), length, crcs)?;
        }
        Ok(Self { tables, sources, targets, length })
    }

    pub(crate) fn run(mut self, mode: Mode) {
        // SAFETY: there are tables only for an engine that this processor has.
        unsafe {
            match self.tables.engine() {
                #[cfg(target_arch = "x86_64")]
                Engine::Avx512Gfni => super::x86::run_avx512_gfni(&mut self, mode),
                #[cfg(target_arch = "x86_64")]
                Engine::Avx512 => super::x86::run_avx512(&mut self, mode),
                #[cfg(target_arch = "x86_64")]
                Engine::Avx2 => super::x86::run_avx2(&mut self, mode),
                #[cfg(target_arch = "aarch64")]
                Engine::Neon => super::neon::run(&mut self, mode),
                _ => portable::run(&mut self, mode),
            }
        }
    }
}
