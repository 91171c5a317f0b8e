//! The coefficients that make parity, and the proof that they can recover every loss.

use crate::{BLOCKS_MAX, ErrorKind, Result, field};

/// The most square submatrices to test in a raw matrix, which take a fraction of a second.
const MINORS_MAX: u64 = 10_000_000;

/// How parity block `r` weighs data block `c`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Matrix<'a> {
    /// `1 / ((N + r) xor c)`, which is safe for every N and K.
    #[default]
    Cauchy,
    /// `2^(r * c)`, as in ISA-L. It is safe only when the smaller of N and K is at most 3, or is 4
    /// with the larger at most 21, or when both are 5. Other shapes are refused.
    Vandermonde,
    /// K rows of N coefficients. They are refused unless proven to recover every loss of K blocks.
    Raw(&'a [u8]),
}

impl Matrix<'_> {
    /// The K rows of N coefficients.
    pub(crate) fn coefficients(self, n: usize, k: usize) -> Result<Vec<u8>> {
        if n == 0 || k == 0 || n.saturating_add(k) > BLOCKS_MAX {
            return Err(ErrorKind::Geometry.error(format!(
                "cannot code {n}+{k} blocks; use at least 1 data and 1 parity block, and at most \
                 {BLOCKS_MAX} in all"
            )));
        }
        let cells = (0..k).flat_map(|r| (0..n).map(move |c| (r, c)));
        match self {
            Self::Cauchy => Ok(cells.map(|(r, c)| field::inverse(((n + r) ^ c) as u8)).collect()),
            Self::Vandermonde => match (n.min(k), n.max(k)) {
                (..=3, _) | (4, ..=21) | (5, 5) => {
                    Ok(cells.map(|(r, c)| field::power_of_two(r * c)).collect())
                }
                _ => Err(ErrorKind::UnsafeMatrix.error(format!(
                    "a Vandermonde matrix cannot recover every loss of {k} blocks at {n}+{k}; use \
                     a Cauchy matrix"
                ))),
            },
            Self::Raw(raw) => {
                check_size(k, n, raw)?;
                check_safe(n, k, raw)?;
                Ok(raw.to_vec())
            }
        }
    }
}

pub(crate) fn check_size(rows: usize, columns: usize, coefficients: &[u8]) -> Result<()> {
    if coefficients.len() == rows * columns {
        return Ok(());
    }
    Err(ErrorKind::Geometry.error(format!(
        "the matrix has {} coefficients; give {rows} rows of {columns}",
        coefficients.len()
    )))
}

/// Every loss can be recovered exactly when no square submatrix is singular.
fn check_safe(n: usize, k: usize, raw: &[u8]) -> Result<()> {
    if is_scaled_cauchy(n, raw) {
        return Ok(());
    }
    let mut search = Search { n, k, minors_left: MINORS_MAX, pivots: Vec::new() };
    match search.visit(raw, n) {
        Ok(()) => Ok(()),
        Err(Stop::TooMany) => Err(ErrorKind::Unsupported.error(format!(
            "cannot prove the raw matrix safe: {n}+{k} has over {MINORS_MAX} loss patterns; use a \
             Cauchy matrix or fewer blocks"
        ))),
        Err(Stop::Singular) => {
            let data = search.pivots.iter().map(|&(_, column)| column);
            let parity = (0..k).filter(|&row| search.pivots.iter().all(|pivot| pivot.0 != row));
            let lost: Vec<_> = data.chain(parity.map(|row| n + row)).collect();
            Err(ErrorKind::UnsafeMatrix.error(format!(
                "the raw matrix cannot recover the loss of blocks {lost:?}; use a Cauchy matrix"
            )))
        }
    }
}

/// Whether this is a Cauchy matrix with its rows and columns scaled, which is safe at any size. It
/// is when the reciprocals of its entries form a matrix of rank 2 with no singular 2 x 2 submatrix.
fn is_scaled_cauchy(n: usize, raw: &[u8]) -> bool {
    if raw.contains(&0) {
        return false;
    }
    let reciprocals: Vec<u8> = raw.iter().map(|&entry| field::inverse(entry)).collect();
    let rows: Vec<&[u8]> = reciprocals.chunks(n).collect();
    let ratios_differ = |a: &[u8], b: &[u8]| {
        let mut seen = [false; 256];
        let mut ratios = a.iter().zip(b).map(|(&a, &b)| field::mul(a, field::inverse(b)));
        ratios.all(|ratio| !std::mem::replace(&mut seen[usize::from(ratio)], true))
    };
    if !(0..rows.len()).all(|a| (0..a).all(|b| ratios_differ(rows[a], rows[b]))) {
        return false;
    }
    // Rank 2 means that two eliminations leave only zeros. Neither pivot is 0, as checked above.
    n <= 2 || {
        let once = eliminate(&reciprocals, n, 0, 0);
        once.is_empty() || eliminate(&once, n - 1, 0, 0).iter().all(|&entry| entry == 0)
    }
}

/// Eliminates with the pivot at (`row`, `column`), and returns the submatrix below and right of it.
fn eliminate(matrix: &[u8], width: usize, row: usize, column: usize) -> Vec<u8> {
    let (pivot_row, below) = matrix[row * width..].split_at(width);
    let scale = field::inverse(pivot_row[column]);
    let mut rest = Vec::with_capacity(below.len());
    for other in below.chunks(width) {
        let start = rest.len();
        rest.extend_from_slice(&other[column + 1..]);
        let factor = field::mul(other[column], scale);
        field::add_multiple(&mut rest[start..], factor, &pivot_row[column + 1..]);
    }
    rest
}

enum Stop {
    Singular,
    TooMany,
}

/// Visits each square submatrix once. One is singular if elimination along its diagonal meets a 0.
struct Search {
    n: usize,
    k: usize,
    minors_left: u64,
    /// The diagonal so far, as rows and columns of the whole matrix.
    pivots: Vec<(usize, usize)>,
}

impl Search {
    /// `rest` is the lower right corner that the pivots have left.
    fn visit(&mut self, rest: &[u8], width: usize) -> Result<(), Stop> {
        let height = rest.len() / width;
        let (top, left) = (self.k - height, self.n - width);
        if let Some(at) = rest.iter().position(|&entry| entry == 0) {
            self.pivots.push((top + at / width, left + at % width));
            return Err(Stop::Singular);
        }
        self.minors_left = self.minors_left.checked_sub(rest.len() as u64).ok_or(Stop::TooMany)?;
        for row in 0..height - 1 {
            for column in 0..width - 1 {
                self.pivots.push((top + row, left + column));
                self.visit(&eliminate(rest, width, row, column), width - column - 1)?;
                self.pivots.pop();
            }
        }
        Ok(())
    }
}
