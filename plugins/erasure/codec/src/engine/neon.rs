//! The engine for 64-bit Arm.
#![allow(unsafe_code)]
#![allow(unsafe_op_in_unsafe_fn, reason = "each method needs only its engine's instructions")]

use std::arch::aarch64::*;

use super::job::{Job, Mode};
use super::kernel::{self, Crc, Vectors};
use super::tables::{Nibbles, Tables};

/// # Safety
///
/// The job's tables must be for this engine, which shows that the processor has it.
#[target_feature(enable = "neon,crc")]
pub(super) unsafe fn run(job: &mut Job, mode: Mode) {
    kernel::run::<Neon>(job, mode);
}

struct Neon;

impl Vectors for Neon {
    type Chunk = [uint8x16_t; 4];
    type Operand = [Self::Chunk; 2];
    type Factor = Nibbles;
    type Crc = u32;

    fn factors(tables: &Tables) -> &[Nibbles] {
        &tables.nibbles
    }

    #[inline(always)]
    unsafe fn xor(mut a: Self::Chunk, b: Self::Chunk) -> Self::Chunk {
        for (a, b) in a.iter_mut().zip(b) {
            *a = veorq_u8(*a, b);
        }
        a
    }

    #[inline(always)]
    unsafe fn operand(chunk: Self::Chunk) -> Self::Operand {
        let [mut lows, mut highs] = [chunk; 2];
        for (low, high) in lows.iter_mut().zip(&mut highs) {
            (*low, *high) = (vandq_u8(*low, vdupq_n_u8(0x0f)), vshrq_n_u8::<4>(*high));
        }
        [lows, highs]
    }

    #[inline(always)]
    unsafe fn add_product(mut sum: Self::Chunk, x: Self::Operand, by: &Nibbles) -> Self::Chunk {
        for (table, halves) in by.0.iter().zip(x) {
            let table = vld1q_u8(table.as_ptr());
            for (sum, half) in sum.iter_mut().zip(halves) {
                *sum = veorq_u8(*sum, vqtbl1q_u8(table, half));
            }
        }
        sum
    }
}

impl Crc<[uint8x16_t; 4]> for u32 {
    #[inline(always)]
    unsafe fn start() -> u32 {
        u32::MAX
    }

    #[inline(always)]
    unsafe fn add(mut self, chunk: *const [uint8x16_t; 4]) -> u32 {
        for word in chunk.cast::<[u64; 8]>().read_unaligned() {
            self = __crc32cd(self, u64::from_le(word));
        }
        self
    }

    #[inline(always)]
    unsafe fn finish(self) -> u32 {
        !self
    }
}
