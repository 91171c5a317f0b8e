//! AVX-512 vectors of 16 words, and of 8. The narrow ones take less time for a step, because Intel's
//! cores have three ports for them and only two for the wide ones.
#![allow(unsafe_code)]

use std::arch::x86_64::*;

use super::blocks::Hasher;
use super::vector::{Vector, VectorSha};
use super::{Kernel, Step};
use crate::Node;

/// The operands of a shuffle that reverses the bytes of every word.
const BYTE_SWAP: [u8; 64] = {
    let (mut indices, mut at) = ([0; 64], 0);
    while at < 64 {
        indices[at] = (at as u8 % 16) ^ 3;
        at += 1;
    }
    indices
};
const EVEN_WORDS: [u32; 16] = [0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30];
const ODD_WORDS: [u32; 16] = [1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31];

/// Truth tables for `vpternlogd`.
const XOR3: i32 = 0x96;
const CHOOSE: i32 = 0xca;
const MAJORITY: i32 = 0xe8;

/// Wraps a call of an intrinsic that touches no memory.
macro_rules! vector {
    ($call:expr) => {
        // SAFETY: `kernels` makes the first value of each vector type, and only on a processor that
        // has these instructions. Every method has such a value as `self`.
        Self(unsafe { $call })
    };
}

macro_rules! vector_type {
    ($name:ident, $raw:ty, $lanes:literal, $set1:ident, $shuffle:ident, $permute:ident, $add:ident,
     $and:ident, $ror:ident, $srlv:ident, $logic:ident) => {
        #[derive(Clone, Copy)]
        struct $name($raw);

        impl $name {
            /// The first bytes of `values`, as they are.
            #[inline(always)]
            fn raw<T: Copy>(values: &[T]) -> $raw {
                assert!(size_of_val(values) >= size_of::<$raw>());
                // SAFETY: the slice has enough bytes, and its callers' types have no padding.
                unsafe { values.as_ptr().cast::<$raw>().read_unaligned() }
            }

            #[inline(always)]
            fn swap_bytes(self) -> Self {
                let indices = Self::raw(&BYTE_SWAP);
                vector!($shuffle(self.0, indices))
            }
        }

        impl Vector for $name {
            const LANES: usize = $lanes;

            #[inline(always)]
            fn splat(self, word: u32) -> Self {
                vector!($set1(word as i32))
            }

            #[inline(always)]
            fn load(self, bytes: &[u8]) -> Self {
                Self(Self::raw(bytes)).swap_bytes()
            }

            #[inline(always)]
            fn store(self, bytes: &mut [u8]) {
                // SAFETY: both types are plain bytes, of the same size.
                let all: [u8; 4 * $lanes] = unsafe { std::mem::transmute(self.swap_bytes().0) };
                bytes.copy_from_slice(&all);
            }

            #[inline(always)]
            fn unzip(self, other: Self) -> (Self, Self) {
                let (even, odd) = (Self::raw(&EVEN_WORDS), Self::raw(&ODD_WORDS));
                (vector!($permute(self.0, even, other.0)), vector!($permute(self.0, odd, other.0)))
            }

            #[inline(always)]
            fn add(self, other: Self) -> Self {
                vector!($add(self.0, other.0))
            }

            #[inline(always)]
            fn and(self, other: Self) -> Self {
                vector!($and(self.0, other.0))
            }

            #[inline(always)]
            fn rotate_right<const BITS: i32>(self) -> Self {
                vector!($ror::<BITS>(self.0))
            }

            #[inline(always)]
            fn shift_right(self, bits: u32) -> Self {
                vector!($srlv(self.0, self.splat(bits).0))
            }

            #[inline(always)]
            fn xor3(self, second: Self, third: Self) -> Self {
                vector!($logic::<XOR3>(self.0, second.0, third.0))
            }

            #[inline(always)]
            fn choose(self, set: Self, clear: Self) -> Self {
                vector!($logic::<CHOOSE>(self.0, set.0, clear.0))
            }

            #[inline(always)]
            fn majority(self, second: Self, third: Self) -> Self {
                vector!($logic::<MAJORITY>(self.0, second.0, third.0))
            }
        }

        impl Kernel for Hasher<VectorSha<$name>> {
            fn lanes(&self) -> usize {
                $lanes
            }

            fn label(&mut self, step: &Step<'_>, labels: &mut [Node]) {
                // SAFETY: `self` holds a vector, so `kernels` has found these features.
                unsafe { run(self, step, labels) }
            }

            fn duplicate(&self) -> Box<dyn Kernel> {
                Box::new(self.clone())
            }
        }
    };
}

vector_type!(
    Wide,
    __m512i,
    16,
    _mm512_set1_epi32,
    _mm512_shuffle_epi8,
    _mm512_permutex2var_epi32,
    _mm512_add_epi32,
    _mm512_and_si512,
    _mm512_ror_epi32,
    _mm512_srlv_epi32,
    _mm512_ternarylogic_epi32
);
vector_type!(
    Narrow,
    __m256i,
    8,
    _mm256_set1_epi32,
    _mm256_shuffle_epi8,
    _mm256_permutex2var_epi32,
    _mm256_add_epi32,
    _mm256_and_si256,
    _mm256_ror_epi32,
    _mm256_srlv_epi32,
    _mm256_ternarylogic_epi32
);

#[target_feature(enable = "avx512f,avx512vl,avx512bw")]
fn run<V: Vector>(hasher: &mut Hasher<VectorSha<V>>, step: &Step<'_>, labels: &mut [Node]) {
    hasher.run(step, labels);
}

pub(super) fn kernels() -> Vec<Box<dyn Kernel>> {
    let is_supported = is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512vl")
        && is_x86_feature_detected!("avx512bw");
    if !is_supported {
        return Vec::new();
    }
    let (narrow, wide) = (Narrow(Narrow::raw(&BYTE_SWAP)), Wide(Wide::raw(&BYTE_SWAP)));
    vec![Hasher::new(VectorSha(narrow)), Hasher::new(VectorSha(wide))]
}
