//! A sector's data: its padding into nodes, the hash of tree D, and its encoding into the replica.

use crate::poseidon::scalar;
use crate::{NODE_BYTES, Node, sha254, without_spare_bits};

/// Fr32 padding spreads this many bytes over [`GROUP_NODES`] nodes.
pub const GROUP_BYTES: usize = 127;
/// The nodes that hold [`GROUP_BYTES`] of data.
pub const GROUP_NODES: usize = 4;

/// Gives each node the next 254 bits of `bytes`, lowest first. Both must be whole groups.
pub fn pad(bytes: &[u8], nodes: &mut [Node]) {
    let groups = bytes.as_chunks::<GROUP_BYTES>().0;
    assert_eq!(groups.len() * GROUP_NODES, nodes.len());
    for (group, nodes) in groups.iter().zip(nodes.chunks_mut(GROUP_NODES)) {
        let mut wide = [0; GROUP_BYTES + 1];
        wide[..GROUP_BYTES].copy_from_slice(group);
        for (index, node) in nodes.iter_mut().enumerate() {
            let (from, shift) = (&wide[index * 254 / 8..][..NODE_BYTES + 1], index * 254 % 8);
            let byte = |at: usize| (u16::from_le_bytes([from[at], from[at + 1]]) >> shift) as u8;
            *node = without_spare_bits(std::array::from_fn(byte));
        }
    }
}

/// Hashes each two of `children` into the next row of tree D.
pub fn hash_pairs(children: &[Node], parents: &mut [Node]) {
    for (pair, parent) in children.chunks_exact(2).zip(parents) {
        *parent = sha254(&[pair.as_flattened()]);
    }
}

/// The node that fills each row of an empty sector's tree D, from the leaves up.
pub fn empty_rows() -> impl Iterator<Item = Node> {
    std::iter::successors(Some([0; NODE_BYTES]), |below| Some(sha254(&[below, below])))
}

/// Turns the last layer's labels into the replica, by adding the data to them in the field.
pub fn encode(labels: &mut [Node], data: &[Node]) {
    for (label, data) in labels.iter_mut().zip(data) {
        *label = (scalar(label) + scalar(data)).to_bytes_le();
    }
}
