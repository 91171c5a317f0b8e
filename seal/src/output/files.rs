//! The files in a sector's cache directory, as the reference names and fills them.

use std::path::Path;

use tutti_porep::{NODE_BYTES, Node, Proof, Run, TreeShape, hash_one};

pub(super) const P_AUX: &str = "p_aux";
pub(super) const T_AUX: &str = "t_aux";

/// The roots of trees C and R last. End to end, they are `p_aux`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Commitments {
    pub(crate) comm_c: Node,
    pub(crate) comm_r_last: Node,
}

impl Commitments {
    pub(crate) fn comm_r(&self) -> Node {
        hash_one(&[self.comm_c, self.comm_r_last])
    }

    pub(super) fn p_aux(&self) -> Vec<u8> {
        [self.comm_c, self.comm_r_last].concat()
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Tree {
    D,
    RLast,
    C,
}

/// In the order of `t_aux`.
const TREES: [(Tree, &str); 3] =
    [(Tree::D, "tree-d"), (Tree::RLast, "tree-r-last"), (Tree::C, "tree-c")];

/// The files of nodes in a cache directory. They are numbered: the layers, and then each tree's.
#[derive(Clone, Copy)]
pub(crate) struct SectorFiles {
    pub(super) proof: Proof,
}

impl SectorFiles {
    pub(crate) fn new(proof: &Proof) -> Self {
        Self { proof: *proof }
    }

    fn shape(&self, tree: Tree) -> TreeShape {
        if tree == Tree::D { self.proof.data_tree() } else { self.proof.poseidon_tree() }
    }

    /// The rows above its leaves that a tree's files leave out, and a prover computes again.
    fn discarded_rows(&self, tree: Tree) -> u32 {
        if tree == Tree::RLast { (self.shape(tree).rows() - 2).min(2) } else { 0 }
    }

    /// The lowest row in a tree's files. The leaves of R last are the replica.
    fn first_row(&self, tree: Tree) -> u32 {
        u32::from(tree == Tree::RLast) + self.discarded_rows(tree)
    }

    /// Each file's name and size, by number.
    pub(super) fn list(&self) -> Vec<(String, u64)> {
        let layers =
            (1..=self.proof.layers()).map(|it| (format!("layer-{it}"), self.proof.nodes()));
        let trees = TREES.into_iter().flat_map(|(tree, id)| {
            let shape = self.shape(tree);
            let nodes = shape.nodes_in(self.first_row(tree)..shape.rows());
            (0..shape.base_trees).map(move |part| match shape.base_trees {
                1 => (id.to_owned(), nodes),
                _ => (format!("{id}-{part}"), nodes),
            })
        });
        let file = |(id, nodes)| (format!("sc-02-data-{id}.dat"), nodes * NODE_BYTES as u64);
        layers.chain(trees).map(file).collect()
    }

    /// The numbers of a tree's files, one for each base tree.
    pub(super) fn of_tree(&self, tree: Tree) -> std::ops::Range<usize> {
        let count = |tree| self.shape(tree).base_trees as usize;
        let before = TREES.iter().take_while(|it| it.0 != tree).map(|it| count(it.0));
        let first = self.proof.layers() as usize + before.sum::<usize>();
        first..first + count(tree)
    }

    /// The file and the node in it where a run belongs, unless its row is left out.
    pub(super) fn locate(&self, tree: Tree, run: &Run<'_>) -> Option<(usize, u64)> {
        let (file, first_row) =
            (self.of_tree(tree).start + run.base_tree as usize, self.first_row(tree));
        (run.row >= first_row)
            .then(|| (file, self.shape(tree).nodes_in(first_row..run.row) + run.index))
    }

    /// How many files a sector has open while it is written, with its replica and its data.
    pub(crate) fn descriptors(&self) -> usize {
        self.of_tree(Tree::C).end + 2
    }

    /// The space that a sector takes, with its replica, in blocks of 4 KiB.
    pub(crate) fn bytes(&self) -> u64 {
        let small = [1, 1, 1, self.proof.sector_bytes()];
        let sizes = self.list().into_iter().map(|(_, bytes)| bytes).chain(small);
        sizes.map(|bytes| bytes.next_multiple_of(4096)).sum()
    }

    /// The reference's description of the files, in bincode: a list of the layers, and then the trees.
    pub(super) fn t_aux(&self, cache: &Path) -> Vec<u8> {
        let layers = self.proof.layers();
        let mut bytes = u64::from(layers).to_le_bytes().to_vec();
        let mut add = |id: &str, nodes: u64, discarded_rows: u32| {
            for text in [&cache.to_string_lossy(), id] {
                bytes.extend((text.len() as u64).to_le_bytes());
                bytes.extend(text.as_bytes());
            }
            let is_size_given = 1;
            bytes.push(is_size_given);
            bytes.extend([nodes, discarded_rows.into()].map(u64::to_le_bytes).as_flattened());
        };
        (1..=layers).for_each(|layer| add(&format!("layer-{layer}"), self.proof.nodes(), 0));
        for (tree, id) in TREES {
            let shape = self.shape(tree);
            add(id, shape.nodes_in(0..shape.rows()), self.discarded_rows(tree));
        }
        bytes
    }
}
