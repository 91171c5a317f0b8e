//! Any matrix, prepared for multiplying blocks.

use std::fmt;

use crate::blocks::{List, check_count};
use crate::engine::job::{Job, Mode, Source, Target};
use crate::engine::tables::Tables;
use crate::{BLOCKS_MAX, Engine, ErrorKind, Result, engine, matrix};

/// A matrix over GF(2^8), with the tables that an engine needs to multiply blocks by it.
pub struct Multiplier {
    coefficients: Vec<u8>,
    tables: Tables,
}

impl Multiplier {
    /// Prepares any matrix, given row by row, for the fastest engine of this processor.
    pub fn new(rows: usize, columns: usize, coefficients: &[u8]) -> Result<Self> {
        if ![rows, columns].iter().all(|side| (1..=BLOCKS_MAX).contains(side)) {
            return Err(ErrorKind::Geometry.error(format!(
                "cannot use a {rows} x {columns} matrix; give 1 to {BLOCKS_MAX} rows and columns"
            )));
        }
        matrix::check_size(rows, columns, coefficients)?;
        let tables = Tables::new(Engine::best(), columns, coefficients)?;
        Ok(Self { coefficients: coefficients.to_vec(), tables })
    }

    /// Moves to another engine, if this processor has it.
    pub fn with_engine(self, engine: Engine) -> Result<Self> {
        Ok(Self { tables: Tables::new(engine, self.columns(), &self.coefficients)?, ..self })
    }

    /// The engine in use.
    pub fn engine(&self) -> Engine {
        self.tables.engine()
    }

    /// How many blocks come out.
    pub fn rows(&self) -> usize {
        self.tables.rows()
    }

    /// How many blocks go in.
    pub fn columns(&self) -> usize {
        self.tables.columns()
    }

    /// The matrix, row by row.
    pub fn coefficients(&self) -> &[u8] {
        &self.coefficients
    }

    /// Sets `products[r]` to the sum over `c` of `matrix[r][c] * sources[c]`, byte by byte.
    pub fn galois_mul(
        &self,
        sources: &[impl AsRef<[u8]>],
        products: &mut [impl AsMut<[u8]>],
    ) -> Result<()> {
        self.check_lists(sources.len(), products.len())?;
        self.run_in_order(sources, products, Mode::Set)
    }

    pub(crate) fn check_lists(&self, sources: usize, products: usize) -> Result<()> {
        check_count("source", sources, self.columns())?;
        check_count("product", products, self.rows())
    }

    /// Multiplies `inputs[c]` by column `c`. The caller must have checked both lists' lengths.
    pub(crate) fn run_in_order(
        &self,
        inputs: &[impl AsRef<[u8]>],
        outputs: &mut [impl AsMut<[u8]>],
        mode: Mode,
    ) -> Result<()> {
        let (mut sources, mut targets) = (List::new(), List::new());
        sources
            .extend(inputs.iter().enumerate().map(|(at, block)| Source::new(at, block.as_ref())));
        targets.extend(outputs.iter_mut().map(AsMut::as_mut));
        self.run(&sources, &mut targets, mode)
    }

    pub(crate) fn run(&self, sources: &[Source], targets: &mut [Target], mode: Mode) -> Result<()> {
        Job::new(&self.tables, sources, targets, &mode).map(|job| engine::run(job, mode))
    }

    /// Another matrix with as many columns, on the same engine.
    pub(crate) fn with_coefficients(&self, coefficients: Vec<u8>) -> Self {
        let tables = Tables::new(self.engine(), self.columns(), &coefficients);
        Self { coefficients, tables: tables.expect("the engine is in use") }
    }

    pub(crate) fn heap_bytes(&self) -> usize {
        self.coefficients.capacity() + self.tables.heap_bytes()
    }
}

impl fmt::Debug for Multiplier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Multiplier({} x {}, {})", self.rows(), self.columns(), self.engine())
    }
}
