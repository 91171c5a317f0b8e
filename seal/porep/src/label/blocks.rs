//! Walks the 20 blocks of a label's message, for any implementation of SHA-256.
//!
//! The parents repeat, so blocks do: only 7 of the middle 18 differ, or 3 in the first layer. Each
//! one's message schedule is computed once, and the repeats run only the rounds.

use super::{MESSAGE_PARENTS, Step};
use crate::{NODE_BYTES, Node, PARENTS};

pub(super) const INITIAL_STATE: [u32; 8] = fractions_of_roots(2);
pub(super) const ROUND_CONSTANTS: [u32; 64] = fractions_of_roots(3);

const LAST_BLOCK: usize = MESSAGE_PARENTS / 2 + 1;

/// SHA-256's constants: the first 32 bits of the fractions of the first primes' roots.
const fn fractions_of_roots<const COUNT: usize>(degree: u32) -> [u32; COUNT] {
    let (mut fractions, mut found, mut number) = ([0; COUNT], 0, 2_u128);
    while found < COUNT {
        let mut divisor = 2;
        while number % divisor != 0 {
            divisor += 1;
        }
        if divisor == number {
            let (mut root, mut bit) = (0_u128, 1 << 36);
            while bit > 0 {
                if (root | bit).pow(degree) <= number << (32 * degree) {
                    root |= bit;
                }
                bit >>= 1;
            }
            fractions[found] = root as u32;
            found += 1;
        }
        number += 1;
    }
    fractions
}

/// SHA-256 of several messages in step. A value of the type shows that the processor can run it.
pub(super) trait Sha256Lanes: Copy {
    const LANES: usize;
    /// Half a block for each lane.
    type Half: Copy;
    type State;
    /// A block's 64 words for each lane, with the round constants added.
    type Schedule: Copy;

    /// One of the first `LANES` nodes for each lane, without their spare bits.
    fn load(self, nodes: &[Node]) -> Self::Half;
    /// The same bytes for each lane.
    fn splat(self, bytes: &Node) -> Self::Half;
    fn blank_schedule(self) -> Self::Schedule;
    fn start(self) -> Self::State;
    /// Absorbs a block, and saves its schedule.
    fn compress(self, state: &mut Self::State, block: [Self::Half; 2], saved: &mut Self::Schedule);
    /// Absorbs a block that was absorbed before.
    fn repeat(self, state: &mut Self::State, saved: &Self::Schedule);
    /// Writes the digests of the first `labels.len()` lanes, without their spare bits.
    fn finish(self, state: Self::State, labels: &mut [Node]);
}

/// An implementation, with room for its schedules.
#[derive(Clone)]
pub(super) struct Hasher<S: Sha256Lanes> {
    sha: S,
    /// One for each pair of parents.
    schedules: [S::Schedule; PARENTS / 2],
}

impl<S: Sha256Lanes> Hasher<S> {
    pub(super) fn new(sha: S) -> Box<Self> {
        Box::new(Self { sha, schedules: [sha.blank_schedule(); _] })
    }

    /// It is inlined into a function that enables the kernel's instructions.
    #[inline(always)]
    pub(super) fn run(&mut self, step: &Step<'_>, labels: &mut [Node]) {
        for (group, labels) in labels.chunks_mut(S::LANES).enumerate() {
            self.run_lanes(step, group * S::LANES, labels);
        }
    }

    #[inline(always)]
    fn run_lanes(&mut self, step: &Step<'_>, first: usize, labels: &mut [Node]) {
        let (Self { sha, schedules }, parents) = (self, step.parents);
        let pairs = parents.len() / 2;
        let last_block = if parents.is_empty() { 1 } else { LAST_BLOCK };
        let (mut state, mut pair) = (sha.start(), 0);
        for block in 0..=last_block {
            // One parent for each block: a burst of prefetches would fill the miss buffers and stall.
            if let Some(upcoming) = step.upcoming.get(block) {
                prefetch(&upcoming[first..][..S::LANES]);
            }
            if block > pairs && block < last_block {
                sha.repeat(&mut state, &schedules[pair]);
            } else {
                let halves = if block == 0 {
                    [sha.load(&step.replica_ids[first..]), sha.splat(&step.place())]
                } else if block < last_block {
                    [
                        sha.load(&parents[2 * pair][first..]),
                        sha.load(&parents[2 * pair + 1][first..]),
                    ]
                } else if parents.is_empty() {
                    [sha.splat(&padding(true, 0)), sha.splat(&padding(false, 2))]
                } else {
                    let end = padding(true, 2 + MESSAGE_PARENTS);
                    [sha.load(&parents[2 * pair][first..]), sha.splat(&end)]
                };
                sha.compress(&mut state, halves, &mut schedules[pair]);
            }
            pair = if block == 0 || pair + 1 >= pairs { 0 } else { pair + 1 };
        }
        sha.finish(state, labels);
    }
}

/// Half a block of SHA-256's padding, with or without its first bit, for a message of `nodes`.
#[inline(always)]
fn padding(is_first: bool, nodes: usize) -> Node {
    let mut bytes = [0; NODE_BYTES];
    bytes[0] = u8::from(is_first) << 7;
    bytes[24..].copy_from_slice(&(8 * (nodes * NODE_BYTES) as u64).to_be_bytes());
    bytes
}

#[inline(always)]
#[allow(unsafe_code)]
fn prefetch(nodes: &[Node]) {
    #[cfg(target_arch = "x86_64")]
    for line in nodes.chunks(2) {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        // SAFETY: every x86-64 processor has SSE, and a prefetch has no visible effect.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(line.as_ptr().cast()) };
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = nodes;
}
