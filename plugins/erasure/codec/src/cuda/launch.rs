//! Cuts a multiplication into kernel launches. The types and limits here are those of `kernel.cu`.

use std::ffi::CStr;

use crate::{Multiplier, Result, field};

const ROWS_MAX: usize = 4;
/// As many as fit the 4 KiB that a kernel's arguments may take.
const SOURCES_MAX: usize = 32;
const VECTOR_BYTES: u64 = 16;
pub(super) const THREADS: u32 = 256;
/// The kernel for any addresses, then those for aligned blocks by their number of rows.
pub(super) const KERNELS: [&CStr; 1 + ROWS_MAX] =
    [c"bytes", c"vectors1", c"vectors2", c"vectors3", c"vectors4"];
/// The bytes that the largest grid covers, at 8 bytes for each thread.
pub(super) const BLOCK_BYTES_MAX: u64 = i32::MAX as u64 * THREADS as u64 * 8;

/// A factor's products with each value of bits 0-2, of bits 4-6, and of bits 3 and 7.
type Factor = [[u8; 8]; 3];

static FACTORS: std::sync::LazyLock<[Factor; 256]> = std::sync::LazyLock::new(|| {
    let bytes =
        [[0, 1, 2, 3, 4, 5, 6, 7], [0, 16, 32, 48, 64, 80, 96, 112], [0, 8, 128, 136, 0, 0, 0, 0]];
    std::array::from_fn(|factor| bytes.map(|row| row.map(|byte| field::mul(factor as u8, byte))))
});

#[derive(Default)]
#[repr(C)]
pub(super) struct Arguments {
    sources: [u64; SOURCES_MAX],
    targets: [u64; ROWS_MAX],
    factors: [[Factor; ROWS_MAX]; SOURCES_MAX],
    start: u64,
    end: u64,
    source_count: u32,
    rows: u32,
    accumulate: u32,
    padding: u32,
}

/// A multiplication of blocks that are all `length` bytes long, by their addresses.
pub(super) struct Product<'a> {
    pub(super) matrix: &'a Multiplier,
    /// Each with the column that multiplies it.
    pub(super) sources: &'a [(usize, u64)],
    /// One for each row.
    pub(super) targets: &'a [u64],
    pub(super) length: u64,
    pub(super) accumulate: bool,
}

impl Product<'_> {
    /// Calls `launch` with an index into [`KERNELS`], the grid size and the arguments. The launches
    /// must run in order, since later ones add to the results of earlier ones.
    pub(super) fn launches(
        &self,
        mut launch: impl FnMut(usize, u32, &mut Arguments) -> Result<()>,
    ) -> Result<()> {
        for first_row in (0..self.targets.len()).step_by(ROWS_MAX) {
            for first_source in (0..self.sources.len()).step_by(SOURCES_MAX) {
                let mut arguments = self.arguments(first_row, first_source);
                let mut addresses = arguments.sources.iter().chain(&arguments.targets);
                let aligned = addresses.all(|address| address % VECTOR_BYTES == 0);
                let middle = if aligned { self.length - self.length % VECTOR_BYTES } else { 0 };
                let vectors = (arguments.rows as usize, 0..middle, 2 * VECTOR_BYTES);
                for (kernel, range, thread_bytes) in [vectors, (0, middle..self.length, 8)] {
                    (arguments.start, arguments.end) = (range.start, range.end);
                    let grid =
                        (range.end - range.start).div_ceil(thread_bytes * u64::from(THREADS));
                    if grid > 0 {
                        launch(kernel, grid as u32, &mut arguments)?;
                    }
                }
            }
        }
        Ok(())
    }

    fn arguments(&self, first_row: usize, first_source: usize) -> Arguments {
        let sources =
            &self.sources[first_source..self.sources.len().min(first_source + SOURCES_MAX)];
        let targets = &self.targets[first_row..self.targets.len().min(first_row + ROWS_MAX)];
        let mut arguments = Arguments {
            // An odd count is made even with the last source again, multiplied by 0.
            sources: [sources[sources.len() - 1].1; SOURCES_MAX],
            source_count: sources.len().next_multiple_of(2) as u32,
            rows: targets.len() as u32,
            accumulate: (self.accumulate || first_source > 0).into(),
            ..Arguments::default()
        };
        arguments.targets[..targets.len()].copy_from_slice(targets);
        let rows = self.matrix.coefficients().chunks(self.matrix.columns()).skip(first_row);
        for (at, &(column, address)) in sources.iter().enumerate() {
            arguments.sources[at] = address;
            for (factor, row) in arguments.factors[at].iter_mut().zip(rows.clone()) {
                *factor = FACTORS[usize::from(row[column])];
            }
        }
        arguments
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kernel_is_in_the_ptx_and_takes_these_arguments() {
        for kernel in KERNELS.map(|name| name.to_str().unwrap()) {
            let parameter = format!(".align 8 .b8 {kernel}_param_0[{}]", size_of::<Arguments>());
            assert!(include_str!("kernel.ptx").contains(&parameter), "{parameter}");
        }
    }
}
