//! Where a batch's labels are.
//!
//! The layers follow each other, so a node's *position* is its number plus the nodes of the layers
//! before. Each position has one label for each sector, side by side, so one read serves the batch.

use tutti_cli_common::batch_plan::stored_sectors;
use tutti_porep::{NODE_BYTES, Proof};

/// A page's checksum takes the spare bits of this many labels. They also fill a drive's sector.
pub(super) const PAGE_LABELS_MIN: usize = 16;

#[derive(Clone, Copy)]
pub(crate) struct Layout {
    /// The nodes in a layer.
    pub(crate) nodes: u64,
    pub(crate) layers: u32,
    pub(crate) sectors: usize,
    /// The labels at each position. Those past `sectors` are zeros.
    pub(crate) stride: usize,
}

impl Layout {
    pub(crate) fn new(proof: &Proof, sectors: usize) -> Self {
        Self {
            nodes: proof.nodes(),
            layers: proof.layers(),
            sectors,
            stride: stored_sectors(sectors),
        }
    }

    /// The position of the first node after this many layers.
    pub(crate) fn after_layers(&self, layers: u32) -> u64 {
        u64::from(layers) * self.nodes
    }

    /// The layer of a position, from 1.
    pub(crate) fn layer_of(&self, position: u64) -> u32 {
        (position / self.nodes) as u32 + 1
    }

    /// The size of this many positions.
    pub(crate) fn bytes(&self, positions: u64) -> u64 {
        positions * (self.stride * NODE_BYTES) as u64
    }

    pub(crate) fn total_bytes(&self) -> u64 {
        self.bytes(self.after_layers(self.layers))
    }

    /// A *page* is the least that is read and checked: 512 bytes, or one position if that is more.
    pub(crate) fn page_labels(&self) -> usize {
        self.stride.max(PAGE_LABELS_MIN)
    }

    pub(crate) fn page_bytes(&self) -> usize {
        self.page_labels() * NODE_BYTES
    }

    /// The positions in a page, which is a power of two.
    pub(crate) fn page_positions(&self) -> u64 {
        (self.page_labels() / self.stride) as u64
    }
}
