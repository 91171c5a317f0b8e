//! The arithmetic of Filecoin's stacked proof of replication, with no I/O.
//!
//! A [`Proof`] fixes a sector's size and its [`Graph`]. PC1 gives every node of every layer a label,
//! with a [`Labeller`]. PC2 hashes the labels and the replica with [`Poseidon`], into trees that a
//! [`TreeBuilder`] builds as the leaves stream by. [`data`] has what is done to a sector's data.
//!
//! Its Rust API is internal to Tutti, and may change in any release.

pub mod data;
mod graph;
mod label;
mod poseidon;
mod proof;
mod tree;

pub use graph::{BASE_PARENTS, Graph, PARENTS, Parents};
pub use label::{Engine, LANES_MAX, Labeller, Step, label_one};
pub use poseidon::{Poseidon, PoseidonHasher, Preimages, hash_one};
pub use proof::{ApiVersion, Proof};
use sha2::{Digest, Sha256};
pub use tree::{Run, TreeBuilder, TreeShape, join_roots};

/// An element of the scalar field of BLS12-381, little-endian. Sectors and trees are made of these.
pub type Node = [u8; NODE_BYTES];

/// The size of a [`Node`].
pub const NODE_BYTES: usize = 32;

/// The bits of a node's last byte that are zero in every label and in every node of data.
pub const SPARE_BITS: u8 = 0xc0;

/// The SHA-256 of `parts`, end to end.
pub fn sha256(parts: &[&[u8]]) -> [u8; 32] {
    parts.iter().fold(Sha256::new(), Sha256::chain_update).finalize().into()
}

/// SHA-256 cut to 254 bits, so that it is in the field.
fn sha254(parts: &[&[u8]]) -> Node {
    without_spare_bits(sha256(parts))
}

/// `node` with its [`SPARE_BITS`] cleared.
#[inline]
pub fn without_spare_bits(mut node: Node) -> Node {
    node[NODE_BYTES - 1] &= !SPARE_BITS;
    node
}
