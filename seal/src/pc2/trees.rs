//! Trees C and R last of a few sectors, which are all of PC2's Poseidon hashing.

use std::time::{Duration, Instant};

use tutti::Result;
use tutti_os::parallel;
use tutti_porep::{NODE_BYTES, Node, Poseidon, PoseidonHasher, Preimages, Proof, Run, TreeBuilder};

use super::SPAN_LABELS_MAX;
use crate::output::Commitments;
use crate::threads::cpus;

type Emit<'a> = &'a mut dyn FnMut(Run<'_>) -> Result<()>;

pub(super) struct Trees {
    hasher: PoseidonHasher,
    layers: usize,
    column_hashes: Vec<Node>,
    c: TreeBuilder,
    r_last: TreeBuilder,
}

impl Trees {
    pub(super) fn new(proof: &Proof, sectors: usize, hasher: PoseidonHasher) -> Self {
        let tree = || TreeBuilder::new(proof.poseidon_tree(), sectors);
        let layers = proof.layers() as usize;
        Self { hasher, layers, column_hashes: Vec::new(), c: tree(), r_last: tree() }
    }

    /// `labels` is by layer, then by sector, then by node.
    pub(super) fn push_labels(&mut self, labels: &[Node], emit: Emit<'_>) -> Result<()> {
        let columns = Preimages::columns(labels, self.layers);
        self.column_hashes.resize(columns.hashes(), [0; NODE_BYTES]);
        self.hasher.hash(columns, &mut self.column_hashes)?;
        push(&mut self.c, &self.column_hashes, &mut self.hasher, emit)
    }

    /// `replica` is by sector, and then by node.
    pub(super) fn push_replica(&mut self, replica: &[Node], emit: Emit<'_>) -> Result<()> {
        push(&mut self.r_last, replica, &mut self.hasher, emit)
    }

    pub(super) fn commitments(&self, sector: usize) -> Commitments {
        Commitments { comm_c: self.c.root(sector), comm_r_last: self.r_last.root(sector) }
    }
}

fn push(
    tree: &mut TreeBuilder,
    leaves: &[Node],
    hasher: &mut PoseidonHasher,
    emit: Emit<'_>,
) -> Result<()> {
    let mut hash = |children: &[Node], parents: &mut [Node]| {
        hasher.hash(Preimages::siblings(children, children.len() / parents.len()), parents)
    };
    tree.push(leaves, &mut hash, emit)
}

/// Builds both trees from labels in memory, on as many threads as PC2 has, for at least `duration`.
/// Returns the nodes of sectors that were done in each second.
pub(crate) fn measure_rate(proof: &Proof, poseidon: &Poseidon, duration: Duration) -> Result<f64> {
    let (workers, leaves) = (cpus(), proof.poseidon_tree().leaves);
    // The CPU would take a minute over a whole span, and is no faster on a longer one.
    let labels = if poseidon.gpu_name().is_some() { SPAN_LABELS_MAX / workers as u64 } else { 512 };
    let span_nodes = leaves.min(1 << labels.min(4096).ilog2()) as usize;
    let sectors = labels as usize / span_nodes;
    let label = |index: usize| std::array::from_fn(|byte| (index >> (byte % 8 * 3)) as u8 & 0x3f);
    let labels: Vec<Node> =
        (0..proof.layers() as usize * sectors * span_nodes).map(label).collect();
    let start = Instant::now();
    let work = |_| {
        let (mut trees, mut nodes) = (Trees::new(proof, sectors, poseidon.hasher(1)?), 0);
        while nodes == 0 || start.elapsed() < duration {
            trees.push_labels(&labels, &mut |_| Ok(()))?;
            trees.push_replica(&labels[..sectors * span_nodes], &mut |_| Ok(()))?;
            nodes += sectors * span_nodes;
        }
        Ok(nodes)
    };
    let nodes = parallel::map(workers, workers, work).into_iter().sum::<Result<usize>>()?;
    Ok(nodes as f64 / start.elapsed().as_secs_f64())
}
