//! Tells whether files are a given sector's, from a few of their nodes.
//!
//! The output has nothing but the reference's files, so no note of ours says whose they are. But a
//! label depends on the replica id and the graph, so computing one again settles it.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use tutti_porep::data::encode;
use tutti_porep::{BASE_PARENTS, Graph, NODE_BYTES, Node, join_roots, label_one};

use super::SectorPaths;
use super::files::{Commitments, P_AUX, SectorFiles, T_AUX, Tree};
use crate::batch::Replica;

/// The sector's commitments, or else what is wrong with the files.
pub(super) fn check(
    layout: &SectorFiles,
    paths: &SectorPaths,
    replica: &Replica<'_>,
    graph: &Graph,
) -> Result<Commitments, String> {
    let (proof, last_node) = (&layout.proof, layout.proof.nodes() - 1);
    let files: Vec<(PathBuf, u64)> =
        layout.list().into_iter().map(|(name, bytes)| (paths.cache.join(name), bytes)).collect();
    for (path, bytes) in [&(paths.sealed.clone(), proof.sector_bytes())].into_iter().chain(&files) {
        if fs::metadata(path).map_err(unreadable(path))?.len() != *bytes {
            return Err(format!("{} has another size", path.display()));
        }
    }
    let t_aux = paths.cache.join(T_AUX);
    fs::metadata(&t_aux).map_err(unreadable(&t_aux))?;

    let label = |layer: u32, node: u64| read_node(&files[layer as usize - 1].0, node);
    let parent = |(at, node): (usize, u32)| {
        label(proof.layers() - u32::from(at >= BASE_PARENTS), node.into())
    };
    let parents = graph.parents(last_node as u32).into_iter().enumerate().map(parent);
    let parents = parents.collect::<Result<Vec<_>, _>>()?;
    let mut last = [label_one(&replica.replica_id, proof.layers(), last_node, &parents)];
    if last[0] != label(proof.layers(), last_node)? {
        return Err("it has another ticket, other data or another proof".into());
    }

    let tree_d = &files[layout.of_tree(Tree::D).start].0;
    encode(&mut last, &[read_node(tree_d, last_node)?]);
    let root = |tree| {
        let last_node =
            |(path, bytes): &(PathBuf, u64)| read_node(path, bytes / NODE_BYTES as u64 - 1);
        let roots = files[layout.of_tree(tree)].iter().map(last_node);
        roots.collect::<Result<Vec<_>, _>>().map(|roots| join_roots(&roots))
    };
    let commitments = Commitments { comm_c: root(Tree::C)?, comm_r_last: root(Tree::RLast)? };
    let p_aux = paths.cache.join(P_AUX);
    let agree = last[0] == read_node(&paths.sealed, last_node)?
        && root(Tree::D)? == replica.comm_d
        && [read_node(&p_aux, 0)?, read_node(&p_aux, 1)?].concat() == commitments.p_aux();
    agree.then_some(commitments).ok_or_else(|| "its files do not agree with each other".into())
}

fn read_node(path: &Path, index: u64) -> Result<Node, String> {
    let mut node = [0; NODE_BYTES];
    let read =
        File::open(path).and_then(|it| it.read_exact_at(&mut node, index * NODE_BYTES as u64));
    read.map(|()| node).map_err(unreadable(path))
}

fn unreadable(path: &Path) -> impl FnOnce(std::io::Error) -> String {
    move |error| format!("cannot read {}: {}", path.display(), error.kind())
}
