//! Labels every node for a few of the batch's sectors.
//!
//! A worker keeps its sectors' latest labels in a ring of its own. So workers share no cache line,
//! and each one's memory is on its own NUMA node.

use tutti::{MemoryKind, Result};
use tutti_porep::{LANES_MAX, Labeller, NODE_BYTES, Node, PARENTS, Step};

use super::schedule::parents_used;
use super::{Chunk, CoordinatorLink, Shared, Source};
use crate::batch::Replica;
use crate::threads::Stop;

pub(super) struct Worker<'a> {
    shared: &'a Shared<'a>,
    labeller: Labeller,
    /// Its first sector in the batch, and how many it has.
    first: usize,
    sectors: usize,
    replica_ids: Vec<Node>,
}

impl<'a> Worker<'a> {
    pub(super) fn new(
        shared: &'a Shared<'a>,
        labeller: Labeller,
        first: usize,
        replicas: &[Replica<'_>],
    ) -> Self {
        let ids = replicas.iter().map(|replica| replica.replica_id);
        let replica_ids = ids.chain([[0; NODE_BYTES]; LANES_MAX]).collect();
        Self { shared, labeller, first, sectors: replicas.len(), replica_ids }
    }

    pub(super) fn run(mut self, coordinators: &[CoordinatorLink]) -> Result<(), Stop> {
        let labels = self.shared.schedule.cached_nodes as usize * self.sectors + LANES_MAX;
        let mut cache = self.shared.area.runtime.allocate(labels * NODE_BYTES, MemoryKind::Host)?;
        let cache = cache.bytes_mut()?.as_chunks_mut().0;
        for (chunks, labels) in coordinators.iter().cycle().take(self.shared.chunks() as usize) {
            let chunk = chunks.recv().map_err(|_| Stop::Abandoned)?;
            let computed = self.label(&chunk, cache)?;
            drop(chunk);
            labels.send(computed).map_err(|_| Stop::Abandoned)?;
        }
        Ok(())
    }

    fn label(&mut self, chunk: &Chunk, cache: &mut [Node]) -> Result<Vec<Node>> {
        let (layout, sectors) = (&self.shared.area.layout, self.sectors);
        let cached_nodes = self.shared.schedule.cached_nodes as usize;
        let pages = chunk.pages.bytes()?;
        let pages = &pages.as_chunks().0[self.first..];
        let (layer, first_node) = (layout.layer_of(chunk.position), chunk.position % layout.nodes);
        let mut slot = (chunk.position % cached_nodes as u64) as usize;
        let mut all = vec![[0; NODE_BYTES]; chunk.sources.len() * sectors];
        for (index, labels) in all.chunks_mut(sectors).enumerate() {
            let find = |Source(at): Source| match at & Source::READ {
                0 => &cache[at as usize * sectors..],
                _ => &pages[(at - Source::READ) as usize * layout.stride..],
            };
            let node = first_node + index as u64;
            let parents: [_; PARENTS] = chunk.sources[index].map(find);
            let upcoming = chunk.sources.get(index + 1).map_or(parents, |next| next.map(find));
            let step = Step {
                replica_ids: &self.replica_ids,
                layer,
                node,
                parents: &parents[..parents_used(layer, node)],
                upcoming: &upcoming[..parents_used(layer, node + 1)],
            };
            self.labeller.label(&step, labels);
            cache[slot * sectors..][..sectors].copy_from_slice(labels);
            slot = if slot + 1 == cached_nodes { 0 } else { slot + 1 };
        }
        Ok(all)
    }
}
