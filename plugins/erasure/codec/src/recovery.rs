//! The matrices that compute lost blocks from surviving ones, and a bounded cache of them.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, PoisonError, RwLock};

use crate::blocks::BlockSet;
use crate::{ErrorKind, Multiplier, Result, field};

/// Room for every loss pattern of 10+4.
const CACHE_BYTES_MAX: usize = 4 << 20;
/// An entry's share of the map, the queue and the allocator's headers.
const ENTRY_OVERHEAD_BYTES: usize = 512;

/// Which blocks a recovery reads and which it makes. In ascending order, they are the columns and
/// the rows of its matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Pattern {
    pub(crate) read: BlockSet,
    pub(crate) wanted: BlockSet,
}

impl Pattern {
    /// Checks a caller's block numbers, and picks the lowest `n` of those present.
    pub(crate) fn choose(
        (n, k): (usize, usize),
        present: impl ExactSizeIterator<Item = usize>,
        wanted: impl Iterator<Item = usize>,
    ) -> Result<Self> {
        let count = present.len();
        let mut seen = BlockSet::default();
        for index in present {
            seen.insert_checked(index, n + k)?;
        }
        let mut pattern = Self { read: seen, wanted: BlockSet::default() };
        if count < n {
            let missing: Vec<_> = (0..n + k).filter(|&index| !seen.contains(index)).collect();
            return Err(ErrorKind::TooManyMissing.error(format!(
                "blocks {missing:?} are missing, and {n}+{k} survives the loss of {k}; supply {} \
                 of them",
                n - count
            )));
        }
        if count > n {
            pattern.read = BlockSet::default();
            seen.iter().take(n).for_each(|index| pattern.read.insert(index));
        }
        for index in wanted {
            seen.insert_checked(index, n + k)?;
            pattern.wanted.insert(index);
        }
        Ok(pattern)
    }

    /// Each parity row is an equation over all N+K blocks that sums to 0. Solving those K for the
    /// K blocks not read costs K^2 (N+K), far less than inverting N x N.
    fn solve(&self, parity: &Multiplier) -> Multiplier {
        let (n, k) = (parity.columns(), parity.rows());
        let equation = |(row, weights): (usize, &[u8])| {
            weights.iter().copied().chain((0..k).map(|other| u8::from(other == row))).collect()
        };
        let mut equations: Vec<Vec<u8>> =
            parity.coefficients().chunks(n).enumerate().map(equation).collect();
        let unknowns = || (0..n + k).filter(|&index| !self.read.contains(index)).enumerate();
        for (row, unknown) in unknowns() {
            let found = (row..k).find(|&row| equations[row][unknown] != 0);
            equations.swap(row, found.expect("the matrix was proven safe"));
            let scale = field::inverse(equations[row][unknown]);
            let pivot: Vec<u8> = equations[row].iter().map(|&x| field::mul(x, scale)).collect();
            for other in &mut equations {
                let factor = other[unknown];
                field::add_multiple(other, factor, &pivot);
            }
            equations[row] = pivot;
        }
        let rows = unknowns().filter(|&(_, unknown)| self.wanted.contains(unknown));
        let rows = rows.map(|(row, _)| &equations[row]);
        let coefficients = rows.flat_map(|row| self.read.iter().map(|index| row[index]));
        parity.with_coefficients(coefficients.collect())
    }
}

#[derive(Default)]
pub(crate) struct Cache(RwLock<Entries>);

#[derive(Default)]
struct Entries {
    by_pattern: BTreeMap<Pattern, Arc<Multiplier>>,
    /// Oldest first. Evicting by age and not by use means that a hit needs only the read lock.
    order: VecDeque<Pattern>,
    bytes: usize,
}

impl Cache {
    pub(crate) fn get(&self, pattern: &Pattern, parity: &Multiplier) -> Arc<Multiplier> {
        let entries = self.0.read().unwrap_or_else(PoisonError::into_inner);
        if let Some(found) = entries.by_pattern.get(pattern) {
            return found.clone();
        }
        drop(entries);
        let solved = Arc::new(pattern.solve(parity));
        let entries = &mut *self.0.write().unwrap_or_else(PoisonError::into_inner);
        if entries.by_pattern.insert(*pattern, solved.clone()).is_none() {
            entries.order.push_back(*pattern);
            entries.bytes += solved.heap_bytes() + ENTRY_OVERHEAD_BYTES;
        }
        while entries.bytes > CACHE_BYTES_MAX
            && let Some(oldest) = entries.order.pop_front()
            && let Some(evicted) = entries.by_pattern.remove(&oldest)
        {
            entries.bytes -= evicted.heap_bytes() + ENTRY_OVERHEAD_BYTES;
        }
        solved
    }
}
