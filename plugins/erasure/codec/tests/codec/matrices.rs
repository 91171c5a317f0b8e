//! Which shapes and matrices are accepted.

use fastrand::Rng;
use tutti_ec::{Codec, ErrorKind, Matrix, Multiplier};

/// Long multiplication in the field, which shares nothing with the codec's tables.
pub(crate) fn product(a: u8, b: u8) -> u8 {
    let double = |x: u8| x << 1 ^ ((x >> 7) * 0x1d);
    (0..8).rev().fold(0, |sum, bit| double(sum) ^ ((b >> bit & 1) * a))
}

fn try_new(n: usize, k: usize, matrix: Matrix) -> Result<(), ErrorKind> {
    Codec::new(n, k, matrix).map(drop).map_err(|error| error.kind())
}

pub(crate) fn geometry() {
    for (n, k) in [(0, 1), (1, 0), (256, 1), (200, 57), (usize::MAX, 2), (2, usize::MAX)] {
        for matrix in [Matrix::Cauchy, Matrix::Vandermonde, Matrix::Raw(&[1])] {
            assert_eq!(try_new(n, k, matrix), Err(ErrorKind::Geometry), "{n}+{k}");
        }
    }
    assert_eq!(try_new(2, 2, Matrix::Raw(&[1, 2, 3])), Err(ErrorKind::Geometry));
    for (rows, columns, given) in [(0, 1, 0), (1, 0, 0), (257, 1, 257), (1, 257, 257), (2, 2, 5)] {
        let error = Multiplier::new(rows, columns, &vec![1; given]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Geometry, "{rows} x {columns}");
    }
}

/// The table of shapes is checked against the search that raw matrices get.
pub(crate) fn vandermonde_is_refused_exactly_where_it_is_unsafe() {
    let powers: Vec<u8> =
        std::iter::successors(Some(1), |&x| Some(product(x, 2))).take(255).collect();
    let small = (1..=7).flat_map(|a| (a..=23).map(move |b| (a, b)));
    for (n, k) in small.chain([(2, 254), (3, 253)]).flat_map(|(a, b)| [(a, b), (b, a)]) {
        let raw: Vec<u8> = (0..n * k).map(|at| powers[at / n * (at % n) % 255]).collect();
        assert_eq!(try_new(n, k, Matrix::Vandermonde), try_new(n, k, Matrix::Raw(&raw)), "{n}+{k}");
    }
}

/// The determinant of the rows and columns whose bits are set, by expansion along the first row.
pub(crate) fn determinant(matrix: &[u8], n: usize, rows: u32, columns: u32) -> u8 {
    if rows == 0 {
        return 1;
    }
    let row = &matrix[rows.trailing_zeros() as usize * n..];
    let terms = (0..n)
        .filter(|at| columns >> at & 1 == 1)
        .map(|at| product(row[at], determinant(matrix, n, rows & (rows - 1), columns ^ 1 << at)));
    terms.fold(0, |sum, term| sum ^ term)
}

pub(crate) fn raw_is_accepted_exactly_when_no_minor_is_zero() {
    let (mut rng, mut refused) = (Rng::with_seed(7), 0);
    for round in 0..1000 {
        let (n, k) = (rng.usize(1..=5), rng.usize(1..=4));
        let mut raw = Codec::new(n, k, Matrix::Cauchy).unwrap().coefficients().to_vec();
        for _ in 0..round % 20 {
            raw[rng.usize(..n * k)] = rng.u8(..);
        }
        let minors =
            (1..1_u32 << k).flat_map(|rows| (1..1_u32 << n).map(move |columns| (rows, columns)));
        let mut minors = minors.filter(|(rows, columns)| rows.count_ones() == columns.count_ones());
        let safe = minors.all(|(rows, columns)| determinant(&raw, n, rows, columns) != 0);
        let expected = if safe { Ok(()) } else { Err(ErrorKind::UnsafeMatrix) };
        assert_eq!(try_new(n, k, Matrix::Raw(&raw)), expected, "{n}+{k}: {raw:?}");
        refused += usize::from(!safe);
    }
    assert!((20..500).contains(&refused), "{refused}");
}

pub(crate) fn raw_cauchy_is_accepted_at_any_size() {
    let mut raw = Codec::new(128, 128, Matrix::Cauchy).unwrap().coefficients().to_vec();
    for (at, entry) in raw.iter_mut().enumerate() {
        *entry = product(*entry, product((at / 128 + 1) as u8, (at % 128 + 7) as u8));
    }
    assert_eq!(try_new(128, 128, Matrix::Raw(&raw)), Ok(()));
    raw.copy_within(..128, 128);
    assert_eq!(try_new(128, 128, Matrix::Raw(&raw)), Err(ErrorKind::UnsafeMatrix));
}

/// It has 10^75 minors, so the search must give up unless it meets a singular one early.
pub(crate) fn raw_too_large_to_prove() {
    let mut raw = Codec::new(128, 128, Matrix::Cauchy).unwrap().coefficients().to_vec();
    raw[128 * 127] ^= 1;
    assert!(matches!(
        try_new(128, 128, Matrix::Raw(&raw)),
        Err(ErrorKind::Unsupported | ErrorKind::UnsafeMatrix)
    ));
}
