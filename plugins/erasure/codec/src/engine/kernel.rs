//! The loop that every vector engine shares.
//!
//! A step loads one chunk of each source and keeps the sums of several rows in registers, so each
//! byte is loaded once and stored once. Checksums are taken from the chunks as they pass.
//!
//! Everything here is inlined into an engine's entry point, which enables its instructions. A
//! closure would not inherit them, hence the plain loops.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::ops::Range;

use super::job::{Job, Mode};
use super::portable;
use super::tables::Tables;
use crate::{BLOCKS_MAX, SECTOR_BYTES};

/// How many rows one pass sums. The number of vector registers limits it.
const ROWS_MAX: usize = 6;
const LINE_BYTES: usize = 64;
/// How far ahead each block is fetched. The processor's own prefetcher stops at each page.
///
/// The distance is short, because blocks that are a power of two apart share one set of L1 and would
/// evict each other.
const PREFETCH_BYTES: usize = 512;

/// A vector instruction set.
///
/// # Safety
///
/// Calling any method needs a processor with those instructions.
pub(super) trait Vectors {
    /// The bytes of one step, in registers. Its size divides a sector, and zeros are a valid value.
    type Chunk: Copy;
    /// A chunk made ready to be multiplied.
    type Operand: Copy;
    type Factor;
    type Crc: Crc<Self::Chunk>;

    fn factors(tables: &Tables) -> &[Self::Factor];
    unsafe fn xor(a: Self::Chunk, b: Self::Chunk) -> Self::Chunk;
    unsafe fn operand(chunk: Self::Chunk) -> Self::Operand;
    unsafe fn add_product(sum: Self::Chunk, x: Self::Operand, by: &Self::Factor) -> Self::Chunk;

    /// Whether [`Self::stream`] bypasses the cache.
    const STREAMS: bool = false;
    /// Stores a chunk at the start of a cache line. It may not be read until [`Self::fence`].
    #[inline(always)]
    unsafe fn stream(to: *mut Self::Chunk, chunk: Self::Chunk) {
        // SAFETY: the caller gives an aligned chunk to write.
        unsafe { to.write(chunk) }
    }
    #[inline(always)]
    unsafe fn fence() {}
}

/// A CRC32C in progress. Its methods need the instructions of the engine that uses it.
pub(super) trait Crc<Chunk>: Copy {
    unsafe fn start() -> Self;
    /// `chunk` must be readable, and may be unaligned.
    unsafe fn add(self, chunk: *const Chunk) -> Self;
    unsafe fn finish(self) -> u32;
}

/// # Safety
///
/// The processor must have `V`'s instructions, and the job's tables must be for `V`.
#[inline(always)]
pub(super) unsafe fn run<V: Vectors>(job: &mut Job, mode: Mode) {
    let (length, step) = (job.length, size_of::<V::Chunk>());
    if length < step {
        return portable::run(job, mode);
    }
    let whole = length - length % step;
    // SAFETY: each range is a whole number of steps within the blocks.
    unsafe {
        let (done, crcs) = match mode {
            Mode::Update => {
                multiply_range::<V, true>(job, 0..whole);
                if whole < length {
                    portable::update(job, whole..length);
                }
                return;
            }
            Mode::Set => (0, None),
            Mode::SetWithCrc(crcs) => (multiply_with_crc::<V>(job, crcs), Some(crcs)),
        };
        // The last step overlaps the one before it, and writes the same bytes there again.
        for range in [done..whole, if whole < length { length - step..length } else { 0..0 }] {
            multiply_range::<V, false>(job, range);
        }
        if let Some(crcs) = crcs.filter(|_| done < length) {
            portable::checksum(job, done..length, crcs);
        }
    }
}

/// # Safety
///
/// As for [`run`], and `range` must be a whole number of steps within the blocks.
#[inline(always)]
unsafe fn multiply_range<V: Vectors, const UPDATE: bool>(job: &mut Job, range: Range<usize>) {
    // With several passes, work a sector at a time, so that each pass finds the sources in cache.
    let tile = if job.targets.len() > ROWS_MAX { SECTOR_BYTES } else { job.length };
    let mut start = range.start;
    while start < range.end {
        let end = range.end.min(start + tile);
        for row in (0..job.targets.len()).step_by(ROWS_MAX) {
            // SAFETY: the tile is whole steps within `range`.
            unsafe { pass::<V, UPDATE, false>(job, row, start..end, std::ptr::null_mut()) };
        }
        start = end;
    }
}

/// Codes and checksums the whole sectors, and returns where they end.
///
/// # Safety
///
/// As for [`run`].
#[inline(always)]
unsafe fn multiply_with_crc<V: Vectors>(job: &mut Job, crcs: &mut [u32]) -> usize {
    let (sources, targets) = (job.sources.len(), job.targets.len());
    let sectors = job.length.div_ceil(SECTOR_BYTES);
    let mut states = [const { MaybeUninit::<V::Crc>::uninit() }; BLOCKS_MAX];
    let states = &mut states[..sources + targets];
    for sector in 0..job.length / SECTOR_BYTES {
        let range = sector * SECTOR_BYTES..(sector + 1) * SECTOR_BYTES;
        // SAFETY: a sector is whole steps, and there is a state for each block, set before use.
        unsafe {
            states.fill(MaybeUninit::new(V::Crc::start()));
            for row in (0..targets).step_by(ROWS_MAX) {
                pass::<V, false, true>(job, row, range.clone(), states.as_mut_ptr().cast());
            }
            for (block, state) in states.iter().enumerate() {
                crcs[block * sectors + sector] = state.assume_init().finish();
            }
        }
    }
    // SAFETY: the caller vouches for the instructions.
    unsafe { V::fence() };
    job.length - job.length % SECTOR_BYTES
}

/// Computes up to [`ROWS_MAX`] targets from `row` on.
///
/// # Safety
///
/// As for [`multiply_range`]. With `CRC`, `crcs` must point to a state for each source and target.
#[inline(always)]
unsafe fn pass<V: Vectors, const UPDATE: bool, const CRC: bool>(
    job: &mut Job,
    row: usize,
    range: Range<usize>,
    crcs: *mut V::Crc,
) {
    // SAFETY: each arm asks for no more rows than are left. The caller guarantees the rest.
    unsafe {
        match job.targets.len() - row {
            1 => rows::<V, 1, UPDATE, CRC>(job, row, range, crcs),
            2 => rows::<V, 2, UPDATE, CRC>(job, row, range, crcs),
            3 => rows::<V, 3, UPDATE, CRC>(job, row, range, crcs),
            4 => rows::<V, 4, UPDATE, CRC>(job, row, range, crcs),
            5 => rows::<V, 5, UPDATE, CRC>(job, row, range, crcs),
            _ => rows::<V, ROWS_MAX, UPDATE, CRC>(job, row, range, crcs),
        }
    }
}

/// # Safety
///
/// As for [`pass`].
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "one index walks several arrays of registers")]
unsafe fn rows<V: Vectors, const ROWS: usize, const UPDATE: bool, const CRC: bool>(
    job: &mut Job,
    first_row: usize,
    range: Range<usize>,
    crcs: *mut V::Crc,
) {
    let (sources, stride, step) = (job.sources, job.tables.rows(), size_of::<V::Chunk>());
    let factors = V::factors(job.tables)[first_row..].as_ptr();
    let targets: [*mut u8; ROWS] =
        std::array::from_fn(|row| job.targets[first_row + row].as_mut_ptr());
    // Parity that has its checksums is ready for a drive, so it bypasses the cache. That spares
    // reading its old bytes from memory. Other targets are often read next, so they stay in cache.
    let streams = CRC && V::STREAMS && targets.iter().all(|to| to.addr() % LINE_BYTES == 0);
    // SAFETY: a `Job`'s blocks all hold `range`, and its columns are all in the tables, each with
    // `stride` factors. The targets are borrowed mutably, so they overlap nothing. With `CRC`, each
    // step starts a whole number of lines into them, and `multiply_with_crc` ends with a fence.
    unsafe {
        let mut at = range.start;
        while at < range.end {
            let mut sums: [V::Chunk; ROWS] = std::mem::zeroed();
            if UPDATE {
                for row in 0..ROWS {
                    sums[row] = targets[row].add(at).cast::<V::Chunk>().read_unaligned();
                }
            }
            for (index, source) in sources.iter().enumerate() {
                let from = source.bytes.as_ptr().add(at).cast::<V::Chunk>();
                prefetch::<V>(from);
                let mut chunk = from.read_unaligned();
                if UPDATE {
                    let old = source.old.as_ptr().add(at).cast::<V::Chunk>();
                    prefetch::<V>(old);
                    chunk = V::xor(chunk, old.read_unaligned());
                }
                if CRC && first_row == 0 {
                    *crcs.add(index) = V::Crc::add(*crcs.add(index), from);
                }
                let (operand, factors) = (V::operand(chunk), factors.add(source.column * stride));
                for row in 0..ROWS {
                    sums[row] = V::add_product(sums[row], operand, &*factors.add(row));
                }
            }
            for row in 0..ROWS {
                let to = targets[row].add(at).cast::<V::Chunk>();
                if streams {
                    V::stream(to, sums[row]);
                } else {
                    prefetch::<V>(to);
                    to.write_unaligned(sums[row]);
                }
            }
            if CRC {
                for row in 0..ROWS {
                    let (crc, sum) = (crcs.add(sources.len() + first_row + row), sums[row]);
                    *crc = V::Crc::add(*crc, &raw const sum);
                }
            }
            at += step;
        }
    }
}

#[inline(always)]
fn prefetch<V: Vectors>(chunk: *const V::Chunk) {
    for line in (0..size_of::<V::Chunk>()).step_by(LINE_BYTES) {
        let address = chunk.cast::<u8>().wrapping_add(PREFETCH_BYTES + line);
        // SAFETY: a prefetch is only a hint, so any address will do.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
            #[cfg(target_arch = "aarch64")]
            std::arch::asm!(
                "prfm pldl1keep, [{}]",
                in(reg) address,
                options(nostack, readonly, preserves_flags),
            );
        }
    }
}
