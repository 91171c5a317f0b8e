//! The stacked graph: which nodes each label is computed from.

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};

use crate::{Proof, sha256};

/// How many of a node's parents are in its own layer.
pub const BASE_PARENTS: usize = 6;
const EXPANDER_PARENTS: usize = 8;
/// How many parents a node has, except in the first layer, where it has only its base parents.
pub const PARENTS: usize = BASE_PARENTS + EXPANDER_PARENTS;

/// A node's base parents, and then its expander parents, which are in the layer before.
pub type Parents = [u32; PARENTS];

/// The base parents besides the previous node, which are drawn at random.
const DRAWS: u64 = BASE_PARENTS as u64 - 1;
const FEISTEL_ROUNDS: usize = 3;

/// The graph of one [`Proof`]. It is the same in every layer.
pub struct Graph {
    nodes: u64,
    is_legacy: bool,
    /// Its last four bytes are replaced by the node's number.
    seed: [u8; 32],
    half_bits: u32,
    /// Each Feistel round's function, as a table. A half has at most 17 bits, so looking it up
    /// replaces dozens of BLAKE2b calls for each node.
    rounds: [Vec<u32>; FEISTEL_ROUNDS],
}

impl Graph {
    /// Takes about 0.1 s for the largest sectors.
    pub fn new(proof: &Proof) -> Self {
        let edges = proof.nodes() * EXPANDER_PARENTS as u64;
        let half_bits = edges.ilog2().div_ceil(2);
        let keys = sha256(&[b"Filecoin_Feistel", proof.porep_id()]);
        let rounds = std::array::from_fn(|round| {
            let key = u64::from_le_bytes(keys.as_chunks().0[round]);
            let function = |half: u64| {
                let input = [half, key].map(u64::to_be_bytes);
                let digest = blake2b_simd::blake2b(input.as_flattened());
                u64::from_be_bytes(digest.as_array().as_chunks().0[0]) % (1 << half_bits)
            };
            (0..1 << half_bits).map(|half| function(half) as u32).collect()
        });
        let seed = sha256(&[b"Filecoin_DRSample", proof.porep_id()]);
        Self { nodes: proof.nodes(), is_legacy: proof.has_legacy_graph(), seed, half_bits, rounds }
    }

    /// The parents of `node`. Node 0 has some, but its label uses none of them.
    pub fn parents(&self, node: u32) -> Parents {
        let mut parents = [0; PARENTS];
        let (base, expander) = parents.split_at_mut(BASE_PARENTS);
        if node >= 2 {
            self.sample_base_parents(node, base);
        }
        for (parent, edge) in expander.iter_mut().zip(u64::from(node) * EXPANDER_PARENTS as u64..) {
            let permuted = self.permute(edge);
            let permuted = if self.is_legacy { permuted % (1 << 32) } else { permuted };
            *parent = (permuted / EXPANDER_PARENTS as u64) as u32;
        }
        parents
    }

    /// Bucket sampling: each draw picks a power of two, and then a distance of about that size, in
    /// a graph that has `DRAWS` nodes for each real one.
    fn sample_base_parents(&self, node: u32, parents: &mut [u32]) {
        let mut seed = self.seed;
        seed[28..].copy_from_slice(&node.to_le_bytes());
        let mut random = ChaCha8Rng::from_seed(seed);
        let position = u64::from(node) * DRAWS;
        let buckets = u64::from(position.next_power_of_two().ilog2());
        parents[0] = node - 1;
        for parent in &mut parents[1..] {
            let farthest = position.min(2 << (random.next_u64() % buckets));
            let nearest = (farthest / 2).max(2);
            let distance = nearest + random.next_u64() % (farthest - nearest + 1);
            *parent = ((position - distance) / DRAWS) as u32;
        }
        if self.is_legacy {
            parents.rotate_left(1);
        }
    }

    /// Applies the Feistel network until the result is an edge's number again.
    fn permute(&self, mut edge: u64) -> u64 {
        loop {
            let mut left = (edge >> self.half_bits) as u32;
            let mut right = (edge % (1 << self.half_bits)) as u32;
            for round in &self.rounds {
                (left, right) = (right, left ^ round[right as usize]);
            }
            edge = u64::from(left) << self.half_bits | u64::from(right);
            if edge < self.nodes * EXPANDER_PARENTS as u64 {
                return edge;
            }
        }
    }
}
