//! SHA-256 on the x86 SHA extensions. Each round instruction waits for the one before, so several
//! sectors are interleaved to keep the unit busy.
#![allow(unsafe_code)]

use std::arch::x86_64::*;
use std::mem::transmute;

use super::blocks::{Hasher, INITIAL_STATE, ROUND_CONSTANTS, Sha256Lanes};
use super::{Kernel, Step};
use crate::{Node, without_spare_bits};

/// `N` interleaved hashes. Only `kernels` makes one, on a processor that has the instructions.
#[derive(Clone, Copy)]
struct ShaNi<const N: usize>;

/// One lane's state, in the instructions' order: words A, B, E and F, and then C, D, G and H.
type State = [__m128i; 2];

fn vector(words: [u32; 4]) -> __m128i {
    // SAFETY: both types are 16 plain bytes.
    unsafe { transmute(words) }
}

fn words(vector: __m128i) -> [u32; 4] {
    // SAFETY: both types are 16 plain bytes.
    unsafe { transmute(vector) }
}

/// Four rounds in every lane. `words` have the round constants added.
#[inline]
#[target_feature(enable = "sha,sse4.1")]
fn four_rounds<const N: usize>(states: &mut [State; N], words: &[__m128i; N]) {
    for ([abef, cdgh], &words) in states.iter_mut().zip(words) {
        *cdgh = _mm_sha256rnds2_epu32(*cdgh, *abef, words);
        *abef = _mm_sha256rnds2_epu32(*abef, *cdgh, _mm_shuffle_epi32::<0x0e>(words));
    }
}

#[inline]
#[target_feature(enable = "sha,sse4.1")]
fn add_states<const N: usize>(states: &mut [State; N], working: &[State; N]) {
    for (state, working) in states.as_flattened_mut().iter_mut().zip(working.as_flattened()) {
        *state = _mm_add_epi32(*state, *working);
    }
}

/// Computes the schedule between the rounds, where the processor would otherwise wait.
#[inline]
#[target_feature(enable = "sha,sse4.1")]
fn compress<const N: usize>(
    states: &mut [State; N],
    [left, right]: [[[__m128i; 2]; N]; 2],
    saved: &mut [[__m128i; N]; 16],
) {
    let mut working = *states;
    let mut recent = [[_mm_setzero_si128(); 4]; N];
    for lane in 0..N {
        recent[lane] = [left[lane][0], left[lane][1], right[lane][0], right[lane][1]];
    }
    let constants = ROUND_CONSTANTS.as_chunks().0;
    for (group, (saved, &constants)) in saved.iter_mut().zip(constants).enumerate() {
        for (recent, saved) in recent.iter_mut().zip(&mut *saved) {
            let [oldest, old, new, mut newest] = *recent;
            *saved = _mm_add_epi32(oldest, vector(constants));
            let before = newest;
            if group < 12 {
                let partial = _mm_sha256msg1_epu32(oldest, old);
                let partial = _mm_add_epi32(partial, _mm_alignr_epi8::<4>(newest, new));
                newest = _mm_sha256msg2_epu32(partial, newest);
            }
            *recent = [old, new, before, newest];
        }
        four_rounds(&mut working, saved);
    }
    add_states(states, &working);
}

#[inline]
#[target_feature(enable = "sha,sse4.1")]
fn repeat<const N: usize>(states: &mut [State; N], saved: &[[__m128i; N]; 16]) {
    let mut working = *states;
    for words in saved {
        four_rounds(&mut working, words);
    }
    add_states(states, &working);
}

#[inline]
#[target_feature(enable = "sha,sse4.1")]
fn load(node: &Node, last_word_mask: u32) -> [__m128i; 2] {
    let byte_swap = vector([0x0001_0203, 0x0405_0607, 0x0809_0a0b, 0x0c0d_0e0f]);
    // SAFETY: both types are 32 plain bytes.
    let [low, high]: [__m128i; 2] = unsafe { transmute(*node) };
    let high = _mm_and_si128(high, vector([!0, !0, !0, last_word_mask]));
    [_mm_shuffle_epi8(low, byte_swap), _mm_shuffle_epi8(high, byte_swap)]
}

impl<const N: usize> Sha256Lanes for ShaNi<N> {
    const LANES: usize = N;
    type Half = [[__m128i; 2]; N];
    type State = [State; N];
    type Schedule = [[__m128i; N]; 16];

    #[inline(always)]
    fn load(self, nodes: &[Node]) -> Self::Half {
        let mut half = [[vector([0; 4]); 2]; N];
        for (words, node) in half.iter_mut().zip(&nodes[..N]) {
            // SAFETY: `self` exists, so the processor has the instructions.
            *words = unsafe { load(node, u32::MAX >> 2) };
        }
        half
    }

    #[inline(always)]
    fn splat(self, bytes: &Node) -> Self::Half {
        // SAFETY: `self` exists, so the processor has the instructions.
        [unsafe { load(bytes, u32::MAX) }; N]
    }

    fn blank_schedule(self) -> Self::Schedule {
        [[vector([0; 4]); N]; 16]
    }

    #[inline(always)]
    fn start(self) -> Self::State {
        let [a, b, c, d, e, f, g, h] = INITIAL_STATE;
        [[vector([f, e, b, a]), vector([h, g, d, c])]; N]
    }

    #[inline(always)]
    fn compress(self, state: &mut Self::State, block: [Self::Half; 2], saved: &mut Self::Schedule) {
        // SAFETY: `self` exists, so the processor has the instructions.
        unsafe { compress(state, block, saved) }
    }

    #[inline(always)]
    fn repeat(self, state: &mut Self::State, saved: &Self::Schedule) {
        // SAFETY: `self` exists, so the processor has the instructions.
        unsafe { repeat(state, saved) }
    }

    #[inline(always)]
    fn finish(self, state: Self::State, labels: &mut [Node]) {
        for (label, [abef, cdgh]) in labels.iter_mut().zip(state) {
            let ([f, e, b, a], [h, g, d, c]) = (words(abef), words(cdgh));
            label.copy_from_slice([a, b, c, d, e, f, g, h].map(u32::to_be_bytes).as_flattened());
            *label = without_spare_bits(*label);
        }
    }
}

#[target_feature(enable = "sha,sse4.1")]
fn run<const N: usize>(hasher: &mut Hasher<ShaNi<N>>, step: &Step<'_>, labels: &mut [Node]) {
    hasher.run(step, labels);
}

impl<const N: usize> Kernel for Hasher<ShaNi<N>> {
    fn lanes(&self) -> usize {
        N
    }

    fn label(&mut self, step: &Step<'_>, labels: &mut [Node]) {
        // SAFETY: `self` holds a `ShaNi`, so the processor has the instructions.
        unsafe { run(self, step, labels) }
    }

    fn duplicate(&self) -> Box<dyn Kernel> {
        Box::new(self.clone())
    }
}

pub(super) fn kernels() -> Vec<Box<dyn Kernel>> {
    if !(is_x86_feature_detected!("sha") && is_x86_feature_detected!("sse4.1")) {
        return Vec::new();
    }
    vec![Hasher::new(ShaNi::<1>), Hasher::new(ShaNi::<2>), Hasher::new(ShaNi::<4>)]
}
