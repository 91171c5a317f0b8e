//! A matrix in the forms that the engines read.

use super::kind::Engine;
use crate::{ErrorKind, Result, field};

/// Tables exist only for an engine that this processor has, and `engine::run` relies on that. Each
/// list runs column by column, since an engine loads a source once and applies it to several rows.
pub(crate) struct Tables {
    engine: Engine,
    rows: usize,
    columns: usize,
    pub(super) factors: Vec<u8>,
    /// For the engines that shuffle bytes.
    pub(super) nibbles: Vec<Nibbles>,
    /// For GFNI.
    pub(super) bit_matrices: Vec<BitMatrix>,
}

/// A factor's products with each low half of a byte, then with each high half.
#[repr(C, align(32))]
pub(super) struct Nibbles(pub(super) [[u8; 16]; 2]);

/// Multiplying by a factor, as an 8 x 8 matrix over GF(2). Byte `7 - i` marks the bits of the input
/// whose sum is bit `i` of the output. GFNI's own multiply is of no use: its polynomial is 0x11b.
#[repr(transparent)]
pub(super) struct BitMatrix(pub(super) u64);

impl Nibbles {
    fn of(factor: u8) -> Self {
        let multiples = field::multiples(factor);
        Self([0, 4].map(|shift| std::array::from_fn(|half| multiples[half << shift])))
    }
}

impl BitMatrix {
    fn of(factor: u8) -> Self {
        let row = |output: usize| {
            (0..8).map(|input| (field::mul(factor, 1 << input) >> output & 1) << input).sum()
        };
        Self(u64::from_be_bytes(std::array::from_fn(row)))
    }
}

impl Tables {
    /// `coefficients` runs row by row.
    pub(crate) fn new(engine: Engine, columns: usize, coefficients: &[u8]) -> Result<Self> {
        if !engine.is_available() {
            return Err(ErrorKind::Unsupported.error(format!(
                "this processor lacks the {engine} engine; use {}",
                Engine::best()
            )));
        }
        let rows = coefficients.len() / columns;
        let factors: Vec<u8> =
            (0..rows * columns).map(|at| coefficients[at % rows * columns + at / rows]).collect();
        let (mut nibbles, mut bit_matrices) = (Vec::new(), Vec::new());
        match engine {
            Engine::Portable => {}
            Engine::Avx512Gfni => bit_matrices.extend(factors.iter().copied().map(BitMatrix::of)),
            _ => nibbles.extend(factors.iter().copied().map(Nibbles::of)),
        }
        Ok(Self { engine, rows, columns, factors, nibbles, bit_matrices })
    }

    pub(crate) fn engine(&self) -> Engine {
        self.engine
    }

    pub(crate) fn rows(&self) -> usize {
        self.rows
    }

    pub(crate) fn columns(&self) -> usize {
        self.columns
    }

    pub(crate) fn heap_bytes(&self) -> usize {
        self.factors.len() + size_of_val(&*self.nibbles) + size_of_val(&*self.bit_matrices)
    }
}
