//! Poseidon over BLS12-381 at the arities that sealing uses: 2, 8 and 11.
//!
//! The CPU's hash and all the constants are neptune's. `gpu` runs `kernel.cu` on those constants.

mod gpu;

use std::sync::{Arc, LazyLock};

use blstrs::Scalar;
use generic_array::typenum::{U2, U8, U11};
use neptune::poseidon::PoseidonConstants;
use tutti_sdk::{Code, Result};

use crate::Node;

static ARITY_2: LazyLock<PoseidonConstants<Scalar, U2>> = LazyLock::new(PoseidonConstants::new);
static ARITY_8: LazyLock<PoseidonConstants<Scalar, U8>> = LazyLock::new(PoseidonConstants::new);
static ARITY_11: LazyLock<PoseidonConstants<Scalar, U11>> = LazyLock::new(PoseidonConstants::new);

/// Labels and data have 254 bits, and hashes are reduced, so every node of ours is in the field.
/// One that was read from a damaged file may not be. It becomes zero, and so matches no root.
pub(crate) fn scalar(node: &Node) -> Scalar {
    Scalar::from_bytes_le(node).unwrap_or(Scalar::from(0))
}

/// The hash of 2, 8 or 11 nodes, on the CPU.
pub fn hash_one(preimage: &[Node]) -> Node {
    let scalars: Vec<_> = preimage.iter().map(scalar).collect();
    let hash = match scalars.len() {
        2 => neptune::Poseidon::new_with_preimage(&scalars, &ARITY_2).hash(),
        8 => neptune::Poseidon::new_with_preimage(&scalars, &ARITY_8).hash(),
        11 => neptune::Poseidon::new_with_preimage(&scalars, &ARITY_11).hash(),
        arity => unreachable!("no proof hashes {arity} nodes"),
    };
    hash.to_bytes_le()
}

/// The inputs of many hashes of one arity.
#[derive(Clone, Copy)]
pub struct Preimages<'a> {
    nodes: &'a [Node],
    arity: usize,
    /// How far apart the first nodes of two hashes are, and two nodes of one hash.
    hash_stride: usize,
    node_stride: usize,
}

impl<'a> Preimages<'a> {
    /// Each hash takes the next `arity` nodes, as in a row of a tree.
    pub fn siblings(nodes: &'a [Node], arity: usize) -> Self {
        Self { nodes, arity, hash_stride: arity, node_stride: 1 }
    }

    /// `nodes` is equal parts of `layers` layers, and each hash takes one node of each.
    pub fn columns(nodes: &'a [Node], layers: usize) -> Self {
        Self { nodes, arity: layers, hash_stride: 1, node_stride: nodes.len() / layers }
    }

    /// How many hashes these are the inputs of.
    pub fn hashes(&self) -> usize {
        self.nodes.len() / self.arity
    }

    /// One of the hashes, on the CPU.
    pub fn hash(&self, index: usize) -> Node {
        let node = |at| self.nodes[index * self.hash_stride + at * self.node_stride];
        hash_one(&(0..self.arity).map(node).collect::<Vec<_>>())
    }
}

/// Where Poseidon runs: on the CPU, or on one GPU.
#[derive(Clone, Default)]
pub struct Poseidon {
    gpu: Option<Arc<gpu::Gpu>>,
}

impl Poseidon {
    /// Loads the kernel on a GPU, for trees and for columns of this many `layers`. An absent GPU or
    /// driver gives [`Code::NotFound`].
    pub fn on_gpu(ordinal: usize, layers: u32) -> Result<Self> {
        let columns = || match layers {
            2 => gpu::Constants::new(&ARITY_2),
            _ => gpu::Constants::new(&ARITY_11),
        };
        let constants = || [columns(), gpu::Constants::new(&ARITY_8)];
        Ok(Self { gpu: Some(Arc::new(gpu::Gpu::open(ordinal, constants)?)) })
    }

    /// The GPU's name, if it has one.
    pub fn gpu_name(&self) -> Option<&str> {
        self.gpu.as_deref().map(gpu::Gpu::name)
    }

    /// A hasher for one thread. On the CPU, it starts up to `threads` threads for each call.
    pub fn hasher(&self, threads: usize) -> Result<PoseidonHasher> {
        let stream = self.gpu.clone().map(gpu::Stream::new).transpose()?;
        Ok(PoseidonHasher { stream, threads, calls: 0 })
    }
}

/// Computes many hashes at a time.
pub struct PoseidonHasher {
    stream: Option<gpu::Stream>,
    threads: usize,
    calls: usize,
}

impl PoseidonHasher {
    /// Fills `hashes`, which has room for exactly as many as `preimages` has.
    ///
    /// The CPU repeats one hash of each call to a GPU, so a card that keeps failing is caught.
    pub fn hash(&mut self, preimages: Preimages<'_>, hashes: &mut [Node]) -> Result<()> {
        assert_eq!(preimages.hashes(), hashes.len());
        let Some(stream) = &mut self.stream else {
            hash_on_cpu(preimages, hashes, self.threads);
            return Ok(());
        };
        stream.hash(preimages, hashes)?;
        self.calls += 1;
        let sample = self.calls.wrapping_mul(0x9e37_79b1) % hashes.len();
        if hashes[sample] != preimages.hash(sample) {
            return Err(Code::DeviceError
                .error("the GPU computed a wrong hash; use another GPU, and test this one"));
        }
        Ok(())
    }
}

fn hash_on_cpu(preimages: Preimages<'_>, hashes: &mut [Node], threads: usize) {
    /// With fewer hashes than this, starting a thread costs more than it saves.
    const SHARE_MIN: usize = 16;
    let share = hashes.len().div_ceil(threads).max(SHARE_MIN);
    let fill = |first: usize, hashes: &mut [Node]| {
        (first..).zip(hashes).for_each(|(index, hash)| *hash = preimages.hash(index));
    };
    let (own, others) = hashes.split_at_mut(share.min(hashes.len()));
    std::thread::scope(|scope| {
        for (number, hashes) in others.chunks_mut(share).enumerate() {
            scope.spawn(move || fill((number + 1) * share, hashes));
        }
        fill(0, own);
    });
}
