//! Tells whether files are a given sector's, from a few of their nodes.
//!
//! A finished job leaves nothing but the reference's files, so no note of ours says whose they are.
//! But a label depends on the replica id and the graph, so computing one again settles it.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use tutti_porep::data::{GROUP_NODES, encode};
use tutti_porep::{BASE_PARENTS, Graph, NODE_BYTES, Node, join_roots, label_one};

use super::files::{Commitments, P_AUX, SectorFiles, Tree};
use super::{SectorPaths, exists};
use crate::batch::Replica;
use crate::data::DataFile;

/// The sector's commitments, or else what is wrong with the files. A sector that has been finalized
/// has only its replica, `p_aux` and tree R last, so the other files are checked if they are there.
pub(super) fn check(
    layout: &SectorFiles,
    paths: &SectorPaths,
    replica: &Replica<'_>,
    graph: &Graph,
) -> Result<Commitments, String> {
    let (proof, last_node) = (&layout.proof, layout.proof.nodes() - 1);
    let files: Vec<(PathBuf, u64)> =
        layout.list().into_iter().map(|(name, bytes)| (paths.cache.join(name), bytes)).collect();
    let is_finalized = files[..proof.layers() as usize].iter().all(|(path, _)| !exists(path));
    let kept = if is_finalized { &files[layout.of_tree(Tree::RLast)] } else { &files };
    for (path, bytes) in [&(paths.sealed.clone(), proof.sector_bytes())].into_iter().chain(kept) {
        if fs::metadata(path).map_err(unreadable(path))?.len() != *bytes {
            return Err(format!("{} has another size", path.display()));
        }
    }

    // The first node has no parents, so its label needs no layer.
    let mut first = [label_one(&replica.replica_id, proof.layers(), 0, &[])];
    let mut data = [[0; NODE_BYTES]; GROUP_NODES];
    if let Some(path) = &replica.sector.data {
        let read = DataFile::open(path, proof).and_then(|file| file.read(0, &mut data));
        read.map_err(|error| error.message().to_owned())?;
    }
    encode(&mut first, &data);
    let mut is_ours = first[0] == read_node(&paths.sealed, 0)?;
    if is_ours && !is_finalized {
        let label = |back: bool, node| {
            read_node(&files[proof.layers() as usize - 1 - usize::from(back)].0, node)
        };
        let parent = |(at, node): (usize, u32)| label(at >= BASE_PARENTS, node.into());
        let parents = graph.parents(last_node as u32).into_iter().enumerate().map(parent);
        let parents = parents.collect::<Result<Vec<_>, _>>()?;
        is_ours = label_one(&replica.replica_id, proof.layers(), last_node, &parents)
            == label(false, last_node)?;
    }
    if !is_ours {
        return Err("it has another ticket, other data or another proof".into());
    }

    let root = |tree| {
        let last_node =
            |(path, bytes): &(PathBuf, u64)| read_node(path, bytes / NODE_BYTES as u64 - 1);
        let roots = files[layout.of_tree(tree)].iter().map(last_node);
        roots.collect::<Result<Vec<_>, _>>().map(|roots| join_roots(&roots))
    };
    let commitments = read_p_aux(&paths.cache)?;
    let agree = root(Tree::RLast)? == commitments.comm_r_last
        && (is_finalized
            || [root(Tree::C)?, root(Tree::D)?] == [commitments.comm_c, replica.comm_d]);
    agree.then_some(commitments).ok_or_else(|| "its files do not agree with each other".into())
}

pub(super) fn read_p_aux(cache: &Path) -> Result<Commitments, String> {
    let path = cache.join(P_AUX);
    Ok(Commitments { comm_c: read_node(&path, 0)?, comm_r_last: read_node(&path, 1)? })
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
