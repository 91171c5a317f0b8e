//! SHA-256 in ordinary arithmetic, with one sector in each element of a vector.

use super::blocks::{Hasher, INITIAL_STATE, ROUND_CONSTANTS, Sha256Lanes};
use super::{Kernel, LANES_MAX, Step};
use crate::{NODE_BYTES, Node, SPARE_BITS};

/// A vector of 32-bit words. A value of the type shows that the processor can run its methods.
pub(super) trait Vector: Copy {
    const LANES: usize;

    fn splat(self, word: u32) -> Self;
    /// Big-endian words, from exactly `4 * LANES` bytes.
    fn load(self, bytes: &[u8]) -> Self;
    fn store(self, bytes: &mut [u8]);
    /// The even words and the odd words of `self` followed by `other`.
    fn unzip(self, other: Self) -> (Self, Self);
    fn add(self, other: Self) -> Self;
    fn and(self, other: Self) -> Self;
    fn rotate_right<const BITS: i32>(self) -> Self;
    fn shift_right(self, bits: u32) -> Self;
    fn xor3(self, second: Self, third: Self) -> Self;
    /// Each bit from `set` where `self` has a 1, and otherwise from `clear`.
    fn choose(self, set: Self, clear: Self) -> Self;
    fn majority(self, second: Self, third: Self) -> Self;
}

/// SHA-256 on vectors like this one, whose value does not matter.
#[derive(Clone, Copy)]
pub(super) struct VectorSha<V>(pub(super) V);

/// Treats the vectors as one array, and rotates the bits of every word's index right by `bits`.
/// An index is a lane and then a word, so 3 bits transpose, and the lane's bits transpose back.
#[inline(always)]
fn transpose<V: Vector>(mut vectors: [V; 8], bits: u32) -> [V; 8] {
    for _ in 0..bits {
        let before = vectors;
        for pair in 0..4 {
            (vectors[pair], vectors[pair + 4]) = before[2 * pair].unzip(before[2 * pair + 1]);
        }
    }
    vectors
}

/// Repeats `body` with `index` set to each number, so that arrays of vectors stay in registers.
macro_rules! unrolled {
    ($index:ident in [$($number:literal)*] $body:block) => {$({
        let $index: usize = $number;
        $body
    })*};
}

impl<V: Vector> VectorSha<V> {
    #[inline(always)]
    fn clear_spare_bits(self, mut words: [V; 8]) -> [V; 8] {
        words[7] = words[7].and(self.0.splat(!u32::from(SPARE_BITS)));
        words
    }

    #[inline(always)]
    fn splat_words(self, words: [u32; 8]) -> [V; 8] {
        let mut vectors = [self.0; 8];
        unrolled!(at in [0 1 2 3 4 5 6 7] { vectors[at] = self.0.splat(words[at]) });
        vectors
    }
}

impl<V: Vector> Sha256Lanes for VectorSha<V> {
    const LANES: usize = V::LANES;
    type Half = [V; 8];
    type State = [V; 8];
    type Schedule = [V; 64];

    #[inline(always)]
    fn load(self, nodes: &[Node]) -> [V; 8] {
        let (bytes, mut vectors) = (nodes[..V::LANES].as_flattened(), [self.0; 8]);
        unrolled!(at in [0 1 2 3 4 5 6 7] {
            vectors[at] = self.0.load(&bytes[at * 4 * V::LANES..][..4 * V::LANES]);
        });
        self.clear_spare_bits(transpose(vectors, 3))
    }

    #[inline(always)]
    fn splat(self, bytes: &Node) -> [V; 8] {
        self.splat_words(std::array::from_fn(|at| u32::from_be_bytes(bytes.as_chunks().0[at])))
    }

    fn blank_schedule(self) -> [V; 64] {
        [self.0; 64]
    }

    #[inline(always)]
    fn start(self) -> [V; 8] {
        self.splat_words(INITIAL_STATE)
    }

    #[inline(always)]
    fn compress(self, state: &mut [V; 8], block: [[V; 8]; 2], saved: &mut [V; 64]) {
        let mut words = [self.0; 16];
        words.copy_from_slice(block.as_flattened());
        for first in [0, 16, 32, 48] {
            unrolled!(at in [0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15] {
                saved[first + at] = words[at].add(self.0.splat(ROUND_CONSTANTS[first + at]));
            });
            if first == 48 {
                break;
            }
            unrolled!(at in [0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15] {
                let (old, new) = (words[(at + 1) % 16], words[(at + 14) % 16]);
                let old = old.rotate_right::<7>().xor3(old.rotate_right::<18>(), old.shift_right(3));
                let new = new.rotate_right::<17>().xor3(new.rotate_right::<19>(), new.shift_right(10));
                words[at] = words[at].add(old).add(words[(at + 9) % 16]).add(new);
            });
        }
        self.repeat(state, saved);
    }

    #[inline(always)]
    fn repeat(self, state: &mut [V; 8], saved: &[V; 64]) {
        let mut working = *state;
        for words in saved.as_chunks::<8>().0 {
            unrolled!(at in [0 1 2 3 4 5 6 7] {
                let [a, b, c, d, e, f, g, h] = working;
                let sum_e = e.rotate_right::<6>().xor3(e.rotate_right::<11>(), e.rotate_right::<25>());
                let sum_a = a.rotate_right::<2>().xor3(a.rotate_right::<13>(), a.rotate_right::<22>());
                let shared = h.add(words[at]).add(e.choose(f, g)).add(sum_e);
                let new_a = shared.add(sum_a.add(a.majority(b, c)));
                working = [new_a, a, b, c, d.add(shared), e, f, g];
            });
        }
        unrolled!(at in [0 1 2 3 4 5 6 7] { state[at] = state[at].add(working[at]) });
    }

    #[inline(always)]
    fn finish(self, state: [V; 8], labels: &mut [Node]) {
        let vectors = transpose(self.clear_spare_bits(state), V::LANES.ilog2());
        let mut all = [[0; NODE_BYTES]; LANES_MAX];
        unrolled!(at in [0 1 2 3 4 5 6 7] {
            vectors[at].store(&mut all.as_flattened_mut()[at * 4 * V::LANES..][..4 * V::LANES]);
        });
        labels.copy_from_slice(&all[..labels.len()]);
    }
}

/// The compiler turns these loops into whatever vector instructions the target always has.
impl<const N: usize> Vector for [u32; N] {
    const LANES: usize = N;

    #[inline(always)]
    fn splat(self, word: u32) -> Self {
        [word; N]
    }

    #[inline(always)]
    fn load(self, bytes: &[u8]) -> Self {
        std::array::from_fn(|at| u32::from_be_bytes(bytes.as_chunks().0[at]))
    }

    #[inline(always)]
    fn store(self, bytes: &mut [u8]) {
        bytes.copy_from_slice(self.map(u32::to_be_bytes).as_flattened());
    }

    #[inline(always)]
    fn unzip(self, other: Self) -> (Self, Self) {
        let both = [self, other];
        let every_second = |from| std::array::from_fn(|at| both.as_flattened()[from + 2 * at]);
        (every_second(0), every_second(1))
    }

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        std::array::from_fn(|at| self[at].wrapping_add(other[at]))
    }

    #[inline(always)]
    fn and(self, other: Self) -> Self {
        std::array::from_fn(|at| self[at] & other[at])
    }

    #[inline(always)]
    fn rotate_right<const BITS: i32>(self) -> Self {
        self.map(|word| word.rotate_right(BITS as u32))
    }

    #[inline(always)]
    fn shift_right(self, bits: u32) -> Self {
        self.map(|word| word >> bits)
    }

    #[inline(always)]
    fn xor3(self, second: Self, third: Self) -> Self {
        std::array::from_fn(|at| self[at] ^ second[at] ^ third[at])
    }

    #[inline(always)]
    fn choose(self, set: Self, clear: Self) -> Self {
        std::array::from_fn(|at| self[at] & set[at] | !self[at] & clear[at])
    }

    #[inline(always)]
    fn majority(self, second: Self, third: Self) -> Self {
        std::array::from_fn(|at| self[at] & second[at] | third[at] & (self[at] | second[at]))
    }
}

impl<const N: usize> Kernel for Hasher<VectorSha<[u32; N]>> {
    fn lanes(&self) -> usize {
        N
    }

    fn label(&mut self, step: &Step<'_>, labels: &mut [Node]) {
        self.run(step, labels);
    }

    fn duplicate(&self) -> Box<dyn Kernel> {
        Box::new(self.clone())
    }
}

pub(super) fn portable_kernels() -> Vec<Box<dyn Kernel>> {
    vec![Hasher::new(VectorSha([0; 1])), Hasher::new(VectorSha([0; 4]))]
}
