//! Builds Merkle trees from a stream of leaves, in memory that does not grow with them.

use tutti_sdk::Result;

use crate::{NODE_BYTES, Node, hash_one};

/// A row's nodes are held back until each sector has this many, so that the upper rows too are
/// written and hashed in bulk.
const RUN_NODES_MIN: u64 = 512;

/// A tree is one or more equal *base trees*, whose roots [`join_roots`] joins.
#[derive(Clone, Copy, Debug)]
pub struct TreeShape {
    /// The children of each node of a base tree.
    pub arity: u64,
    /// The leaves of each base tree, a power of `arity`.
    pub leaves: u64,
    /// How many base trees there are.
    pub base_trees: u64,
}

impl TreeShape {
    /// The rows of a base tree, counting the leaves as row 0 and the root as the last.
    pub fn rows(&self) -> u32 {
        self.leaves.ilog(self.arity) + 1
    }

    /// The nodes in one row of a base tree.
    pub fn row_nodes(&self, row: u32) -> u64 {
        self.leaves / self.arity.pow(row)
    }

    /// The nodes in these rows of a base tree.
    pub fn nodes_in(&self, rows: std::ops::Range<u32>) -> u64 {
        rows.map(|row| self.row_nodes(row)).sum()
    }
}

/// Consecutive nodes of one row of one sector's tree.
pub struct Run<'a> {
    /// The sector, among the builder's.
    pub sector: usize,
    /// Which base tree they are in.
    pub base_tree: u64,
    /// Their row, where the leaves are row 0.
    pub row: u32,
    /// The first one's position in that row.
    pub index: u64,
    /// The nodes.
    pub nodes: &'a [Node],
}

/// Builds a tree for each of several sectors in step, so that one call hashes a row for them all.
pub struct TreeBuilder {
    shape: TreeShape,
    rows: Vec<Row>,
    /// Each sector's finished base trees.
    roots: Vec<Vec<Node>>,
}

#[derive(Clone, Default)]
struct Row {
    /// How many nodes each sector has had, over all its base trees.
    received: u64,
    /// A run for each sector, while it fills.
    held: Vec<Node>,
}

impl TreeBuilder {
    /// A builder of one tree of that shape for each of `sectors`.
    pub fn new(shape: TreeShape, sectors: usize) -> Self {
        let rows = vec![Row::default(); shape.rows() as usize];
        Self { shape, rows, roots: vec![Vec::new(); sectors] }
    }

    /// Adds the next leaves of the first sector, then as many of the second, and so on. That count
    /// is a power of two, the same in each call, and no more than a base tree has.
    ///
    /// `hash` computes a row from the one below. `emit` gets every node of every row once.
    pub fn push(
        &mut self,
        leaves: &[Node],
        hash: &mut impl FnMut(&[Node], &mut [Node]) -> Result<()>,
        emit: &mut dyn FnMut(Run<'_>) -> Result<()>,
    ) -> Result<()> {
        let sectors = self.roots.len();
        let mut parents = Vec::new();
        for (row, state) in (0..).zip(&mut self.rows) {
            let row_nodes = self.shape.row_nodes(row);
            let arrived = if row == 0 { leaves } else { &parents };
            let run_min = row_nodes.min(RUN_NODES_MIN) as usize;
            let (received, count) = (state.received, arrived.len() / sectors);
            state.received += count as u64;
            let mut runs = arrived;
            if count < run_min {
                state.held.resize(sectors * run_min, [0; NODE_BYTES]);
                let at = received as usize % run_min;
                for (held, new) in state.held.chunks_mut(run_min).zip(arrived.chunks(count)) {
                    held[at..at + count].copy_from_slice(new);
                }
                if at + count < run_min {
                    break;
                }
                runs = &state.held;
            }
            let run = runs.len() / sectors;
            let first = state.received - run as u64;
            let (base_tree, index) = (first / row_nodes, first % row_nodes);
            for (sector, nodes) in runs.chunks(run).enumerate() {
                emit(Run { sector, base_tree, row, index, nodes })?;
            }
            if row_nodes == 1 {
                self.roots.iter_mut().zip(runs).for_each(|(roots, root)| roots.push(*root));
                break;
            }
            let mut above = vec![[0; NODE_BYTES]; runs.len() / self.shape.arity as usize];
            hash(runs, &mut above)?;
            parents = above;
        }
        Ok(())
    }

    /// A sector's root, once all its leaves have been pushed.
    pub fn root(&self, sector: usize) -> Node {
        assert_eq!(self.roots[sector].len() as u64, self.shape.base_trees, "leaves are missing");
        join_roots(&self.roots[sector])
    }
}

/// The root over 1, 2, 8 or 16 base trees. Sixteen are joined by eights, and then as a pair.
pub fn join_roots(roots: &[Node]) -> Node {
    match roots {
        [root] => *root,
        _ => join_roots(&roots.chunks(8).map(hash_one).collect::<Vec<_>>()),
    }
}
