//! The sizes of PC1's chunks and caches.
//!
//! Say that S chunks are in flight, over all the coordinators. A coordinator starts chunk k when it
//! has the labels of chunk k - S, and writes those in the same batch as k's reads. Workers go in
//! order, so by then every batch up to that of k - S has ended, and every chunk up to k - 2S has been
//! written. So with caches of at least 2S chunks, a parent that is not cached is on the drives.

use tutti_porep::{BASE_PARENTS, Graph, LANES_MAX, NODE_BYTES, PARENTS};

use super::Source;
use crate::graph_cache::BLOCK_NODES_MAX;
use crate::layers::Layout;

/// The chunks that a coordinator has in flight: some being read, and the rest being hashed.
pub(super) const CHUNKS_IN_FLIGHT: usize = 5;
pub(super) const CHUNKS_BEING_READ: usize = 2;

pub(crate) struct Schedule {
    pub(crate) layout: Layout,
    pub(super) coordinators: usize,
    /// A power of two that divides a layer and a block of the graph, and is whole pages.
    pub(super) chunk_nodes: u64,
    /// How many of the latest positions the workers keep. Two layers of them spare every read.
    pub(super) cached_nodes: u64,
}

impl Schedule {
    pub(super) fn new(layout: Layout, coordinators: usize, cache_bytes: u64) -> Self {
        let fitting = (cache_bytes / (layout.sectors * NODE_BYTES) as u64).min(Source::READ.into());
        let chunks_min = 2 * (coordinators * CHUNKS_IN_FLIGHT) as u64;
        let chunk_nodes = (1 << (fitting / chunks_min).max(1).ilog2())
            .clamp(layout.page_positions(), layout.nodes.min(BLOCK_NODES_MAX));
        let cached_nodes = fitting.min(2 * layout.nodes).max(chunks_min * chunk_nodes);
        Self { layout, coordinators, chunk_nodes, cached_nodes }
    }

    /// Once a chunk has been hashed, the one this many before it has been written.
    pub(super) fn write_lag(&self) -> u64 {
        (self.coordinators * CHUNKS_IN_FLIGHT) as u64
    }

    /// The room for a chunk's pages. The node before is always cached, and kernels read past the end.
    pub(super) fn read_buffer_bytes(&self) -> usize {
        self.chunk_nodes as usize * (PARENTS - 1) * self.layout.page_bytes()
            + LANES_MAX * NODE_BYTES
    }

    pub(super) fn write_buffer_bytes(&self) -> usize {
        self.layout.bytes(self.chunk_nodes) as usize
    }

    pub(crate) fn memory_bytes(&self) -> u64 {
        let buffers = self.read_buffer_bytes() + 2 * self.write_buffer_bytes();
        self.cached_nodes * (self.layout.sectors * NODE_BYTES) as u64
            + self.write_lag() * buffers as u64
    }

    /// About how many pages will be read for the layers after the first `whole_layers`.
    pub(crate) fn reads(&self, graph: &Graph, whole_layers: u32) -> u64 {
        let Layout { nodes, layers, .. } = self.layout;
        let samples = nodes.min(4096);
        let (mut base, mut expander) = (0, 0);
        for node in (0..nodes).step_by((nodes / samples) as usize) {
            let parents = graph.parents(node as u32);
            let misses = |parents: &[u32], layer_nodes: u64| {
                let distances =
                    parents.iter().map(|&parent| layer_nodes + node - u64::from(parent));
                distances.filter(|&distance| distance > self.cached_nodes).count() as u64
            };
            base += misses(&parents[..BASE_PARENTS], 0);
            expander += misses(&parents[BASE_PARENTS..], nodes);
        }
        let after = |whole_layers: u32| u64::from(layers - whole_layers);
        (base * after(whole_layers) + expander * after(whole_layers.max(1))) * (nodes / samples)
    }
}

/// How many parents the label at this node and layer uses.
pub(super) fn parents_used(layer: u32, node: u64) -> usize {
    match (layer, node) {
        (_, 0) => 0,
        (1, _) => BASE_PARENTS,
        _ => PARENTS,
    }
}
