//! The engines for x86-64.
#![allow(unsafe_code)]
#![allow(unsafe_op_in_unsafe_fn, reason = "each method needs only its engine's instructions")]

use std::arch::x86_64::*;

use super::job::{Job, Mode};
use super::kernel::{self, Crc, Vectors};
use super::tables::{BitMatrix, Nibbles, Tables};

/// The truth table of `a ^ b ^ c`.
const XOR3: i32 = 0x96;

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

/// A CRC by the scalar instruction, which runs in parallel with the vector ones. Each block has its
/// own dependency chain, so their latencies overlap.
impl<Chunk> Crc<Chunk> for u64 {
    #[inline(always)]
    unsafe fn start() -> u64 {
        u32::MAX.into()
    }

    #[inline(always)]
    unsafe fn add(mut self, chunk: *const Chunk) -> u64 {
        for word in 0..size_of::<Chunk>() / 8 {
            // Without `volatile` the compiler would extract each word from a vector that holds it,
            // using the execution port that the shuffles need.
            self = _mm_crc32_u64(self, chunk.cast::<Unaligned>().add(word).read_volatile().0);
        }
        self
    }

    #[inline(always)]
    unsafe fn finish(self) -> u32 {
        !(self as u32)
    }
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
    type Crc = __m512i;

    fn factors(tables: &Tables) -> &[BitMatrix] {
        &tables.bit_matrices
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
        let product_a = _mm512_gf2p8affine_epi64_epi8::<0>(a, matrix);
        let product_b = _mm512_gf2p8affine_epi64_epi8::<0>(b, matrix);
        Self::xor(sum, [product_a, product_b])
    }

    const STREAMS: bool = true;

    #[inline(always)]
    unsafe fn stream(to: *mut Self::Chunk, [a, b]: Self::Chunk) {
        _mm512_stream_si512(to.cast(), a);
        _mm512_stream_si512(to.cast::<__m512i>().add(1), b);
    }

    #[inline(always)]
    unsafe fn fence() {
        _mm_sfence();
    }
}

/// A CRC by carry-less multiplication. The state is 64 bytes with the same CRC as all input so far.
impl Crc<[__m512i; 2]> for __m512i {
    #[inline(always)]
    unsafe fn start() -> __m512i {
        _mm512_maskz_set1_epi32(1 << 15, PREAMBLE as i32)
    }

    #[inline(always)]
    unsafe fn add(self, chunk: *const [__m512i; 2]) -> Self {
        let mut crc = self;
        // Multiplying by these constants shifts the halves of each lane forward by 512 bits. In
        // this bit order a product comes out 33 bits further still, and the low half is 64 bits
        // ahead of the high.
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
    unsafe fn finish(self) -> u32 {
        !(Crc::add(0_u64, &raw const self) as u32)
    }
}
