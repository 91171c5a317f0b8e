//! The engines for x86-64.
#![allow(unsafe_code)]
#![allow(unsafe_op_in_unsafe_fn, reason = "a method's one need is `Vectors`'s: its instructions")]

use std::arch::x86_64::*;

use super::kernel::{self, Vectors};
use super::tables::{BitMatrix, Nibbles};
use super::{Job, Mode, Tables};

/// The truth table of `a ^ b ^ c`.
const XOR3: i32 = 0x96;

pub(super) fn has_avx2() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("sse4.2")
}

pub(super) fn has_avx512() -> bool {
    has_avx2() && is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw")
}

pub(super) fn has_avx512_gfni() -> bool {
    has_avx512() && is_x86_feature_detected!("gfni") && is_x86_feature_detected!("vpclmulqdq")
}

/// # Safety
///
/// The job's tables must be for this engine, which shows that the processor has it.
#[target_feature(enable = "avx2,sse4.2")]
pub(super) unsafe fn run_avx2(job: &mut Job, mode: Mode) {
    kernel::run::<Avx2>(job, mode);
}

/// # Safety
///
/// As for [`run_avx2`].
#[target_feature(enable = "avx512f,avx512bw,sse4.2")]
pub(super) unsafe fn run_avx512(job: &mut Job, mode: Mode) {
    kernel::run::<Avx512>(job, mode);
}

/// # Safety
///
/// As for [`run_avx2`].
#[target_feature(enable = "avx512f,avx512bw,sse4.2,gfni,vpclmulqdq")]
pub(super) unsafe fn run_avx512_gfni(job: &mut Job, mode: Mode) {
    kernel::run::<Gfni>(job, mode);
}

/// The scalar CRC instruction runs beside the vector ones, and the blocks' chains overlap.
#[inline(always)]
unsafe fn crc_words<T>(mut crc: u64, chunk: *const T) -> u64 {
    for word in 0..size_of::<T>() / 8 {
        // Volatile, or the compiler would extract each word from a vector that holds it, which
        // takes the port that the shuffles need.
        crc = _mm_crc32_u64(crc, chunk.cast::<Unaligned>().add(word).read_volatile().0);
    }
    crc
}

#[repr(C, packed)]
struct Unaligned(u64);

struct Avx2;

impl Vectors for Avx2 {
    type Chunk = [__m256i; 2];
    type Operand = [[__m256i; 2]; 2];
    type Factor = Nibbles;
    type Crc = u64;

    fn factors(tables: &Tables) -> &[Nibbles] {
        &tables.nibbles
    }

    #[inline(always)]
    unsafe fn prefetch(address: *const u8) {
        _mm_prefetch::<_MM_HINT_T1>(address.cast());
    }

    #[inline(always)]
    unsafe fn xor(a: Self::Chunk, b: Self::Chunk) -> Self::Chunk {
        [_mm256_xor_si256(a[0], b[0]), _mm256_xor_si256(a[1], b[1])]
    }

    #[inline(always)]
    unsafe fn operand([a, b]: Self::Chunk) -> Self::Operand {
        let mask = _mm256_set1_epi8(0x0f);
        let (high_a, high_b) = (_mm256_srli_epi16::<4>(a), _mm256_srli_epi16::<4>(b));
        [
            [_mm256_and_si256(a, mask), _mm256_and_si256(b, mask)],
            [_mm256_and_si256(high_a, mask), _mm256_and_si256(high_b, mask)],
        ]
    }

    #[inline(always)]
    unsafe fn add_product(mut sum: Self::Chunk, x: Self::Operand, by: &Nibbles) -> Self::Chunk {
        for (table, [a, b]) in by.0.iter().zip(x) {
            let table = _mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast()));
            sum = Self::xor(sum, [_mm256_shuffle_epi8(table, a), _mm256_shuffle_epi8(table, b)]);
        }
        sum
    }

    #[inline(always)]
    unsafe fn crc_start() -> u64 {
        u32::MAX.into()
    }

    #[inline(always)]
    unsafe fn crc_add(crc: u64, chunk: *const Self::Chunk) -> u64 {
        crc_words(crc, chunk)
    }

    #[inline(always)]
    unsafe fn crc_finish(crc: u64) -> u32 {
        !(crc as u32)
    }
}

struct Avx512;

impl Vectors for Avx512 {
    type Chunk = [__m512i; 2];
    type Operand = [[__m512i; 2]; 2];
    type Factor = Nibbles;
    type Crc = u64;

    fn factors(tables: &Tables) -> &[Nibbles] {
        &tables.nibbles
    }

    #[inline(always)]
    unsafe fn prefetch(address: *const u8) {
        Avx2::prefetch(address);
    }

    #[inline(always)]
    unsafe fn xor(a: Self::Chunk, b: Self::Chunk) -> Self::Chunk {
        [_mm512_xor_si512(a[0], b[0]), _mm512_xor_si512(a[1], b[1])]
    }

    #[inline(always)]
    unsafe fn operand([a, b]: Self::Chunk) -> Self::Operand {
        let mask = _mm512_set1_epi8(0x0f);
        [
            [_mm512_and_si512(a, mask), _mm512_and_si512(_mm512_srli_epi16::<4>(a), mask)],
            [_mm512_and_si512(b, mask), _mm512_and_si512(_mm512_srli_epi16::<4>(b), mask)],
        ]
    }

    #[inline(always)]
    unsafe fn add_product(mut sum: Self::Chunk, x: Self::Operand, by: &Nibbles) -> Self::Chunk {
        let lows = _mm512_broadcast_i32x4(_mm_loadu_si128(by.0[0].as_ptr().cast()));
        let highs = _mm512_broadcast_i32x4(_mm_loadu_si128(by.0[1].as_ptr().cast()));
        for (sum, [low, high]) in sum.iter_mut().zip(x) {
            let (low, high) = (_mm512_shuffle_epi8(lows, low), _mm512_shuffle_epi8(highs, high));
            *sum = _mm512_ternarylogic_epi64::<XOR3>(*sum, low, high);
        }
        sum
    }

    #[inline(always)]
    unsafe fn crc_start() -> u64 {
        Avx2::crc_start()
    }

    #[inline(always)]
    unsafe fn crc_add(crc: u64, chunk: *const Self::Chunk) -> u64 {
        crc_words(crc, chunk)
    }

    #[inline(always)]
    unsafe fn crc_finish(crc: u64) -> u32 {
        Avx2::crc_finish(crc)
    }
}

/// CRC32C's polynomial without its x^32, with x^0 in the top bit.
const POLYNOMIAL: u32 = 0x82f6_3b78;

/// `x^exponent` modulo the polynomial, in the same bit order.
const fn x_to_the(exponent: u32) -> i64 {
    let (mut power, mut done) = (1_u32 << 31, 0);
    while done < exponent {
        power = power >> 1 ^ ((power & 1) * POLYNOMIAL);
        done += 1;
    }
    power as i64
}

/// Four bytes that take a CRC's register from 0 to all ones, which is where CRC32C starts.
const PREAMBLE: u32 = {
    let (mut register, mut undone) = (u32::MAX, 0);
    while undone < 32 {
        register =
            if register >> 31 == 1 { (register ^ POLYNOMIAL) << 1 | 1 } else { register << 1 };
        undone += 1;
    }
    register
};

struct Gfni;

impl Vectors for Gfni {
    type Chunk = [__m512i; 2];
    type Operand = [__m512i; 2];
    type Factor = BitMatrix;
    /// 64 bytes that have the same CRC as everything so far.
    type Crc = __m512i;

    fn factors(tables: &Tables) -> &[BitMatrix] {
        &tables.bit_matrices
    }

    #[inline(always)]
    unsafe fn prefetch(address: *const u8) {
        Avx2::prefetch(address);
    }

    #[inline(always)]
    unsafe fn xor(a: Self::Chunk, b: Self::Chunk) -> Self::Chunk {
        Avx512::xor(a, b)
    }

    #[inline(always)]
    unsafe fn operand(chunk: Self::Chunk) -> Self::Operand {
        chunk
    }

    #[inline(always)]
    unsafe fn add_product(sum: Self::Chunk, [a, b]: Self::Operand, by: &BitMatrix) -> Self::Chunk {
        let matrix = _mm512_set1_epi64(by.0 as i64);
        Self::xor(
            sum,
            [
                _mm512_gf2p8affine_epi64_epi8::<0>(a, matrix),
                _mm512_gf2p8affine_epi64_epi8::<0>(b, matrix),
            ],
        )
    }

    #[inline(always)]
    unsafe fn crc_start() -> __m512i {
        _mm512_maskz_set1_epi32(1 << 15, PREAMBLE as i32)
    }

    #[inline(always)]
    unsafe fn crc_add(mut crc: __m512i, chunk: *const Self::Chunk) -> __m512i {
        // These move the halves of each lane 512 bits on. In this bit order a product comes out
        // 33 places further still, and the low half is 64 bits ahead of the high one.
        let (low, high) = const { (x_to_the(512 + 64 - 33), x_to_the(512 - 33)) };
        let by = _mm512_broadcast_i32x4(_mm_set_epi64x(high, low));
        for bytes in chunk.read_unaligned() {
            let (low, high) =
                (_mm512_clmulepi64_epi128::<0>(crc, by), _mm512_clmulepi64_epi128::<0x11>(crc, by));
            crc = _mm512_ternarylogic_epi64::<XOR3>(low, high, bytes);
        }
        crc
    }

    #[inline(always)]
    unsafe fn crc_finish(crc: __m512i) -> u32 {
        !(crc_words(0, &raw const crc) as u32)
    }
}
