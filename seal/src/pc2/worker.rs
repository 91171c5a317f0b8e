//! Writes the files of a few sectors, one span at a time.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender};

use tutti::{Code, Result};
use tutti_porep::data::{encode, hash_pairs};
use tutti_porep::{NODE_BYTES, Node, Run, TreeBuilder, without_spare_bits};

use super::trees::Trees;
use super::{Pc2, Span};
use crate::batch::{Batch, Replica};
use crate::data::DataFile;
use crate::layers::{Area, Layout};
use crate::output::{Commitments, StagedSector, Tree};
use crate::threads::Stop;

/// Labels are copied out in tiles of this many nodes, which stay in the processor's cache.
const TILE_NODES: usize = 16;

/// A sector whose files are all written.
type Unpublished<'a> = (&'a Replica<'a>, StagedSector, Commitments);

struct SectorState<'a> {
    /// Its index in the batch.
    index: usize,
    replica: &'a Replica<'a>,
    data: Option<DataFile>,
    tree_d: TreeBuilder,
    files: StagedSector,
}

pub(super) struct Worker<'a> {
    layout: Layout,
    span_nodes: usize,
    sectors: Vec<SectorState<'a>>,
    trees: Trees,
    /// The span's labels by layer, then by sector, then by node.
    labels: Vec<Node>,
    /// One sector's data in the span.
    data: Vec<Node>,
}

impl<'a> Worker<'a> {
    pub(super) fn new(
        pc2: &Pc2<'_>,
        batch: &Batch<'a>,
        indices: &[usize],
        span_nodes: u64,
        hash_threads: usize,
    ) -> Result<Self> {
        let (layout, span_nodes) = (batch.layout, span_nodes as usize);
        let sector = |&index: &usize| {
            let replica = &batch.replicas[index];
            let data = replica.sector.data.as_ref().map(|path| DataFile::open(path, pc2.proof));
            let (data, tree_d) = (data.transpose()?, TreeBuilder::new(pc2.proof.data_tree(), 1));
            Ok(SectorState {
                index,
                replica,
                data,
                tree_d,
                files: pc2.output.stage(replica.sector)?,
            })
        };
        Ok(Self {
            layout,
            span_nodes,
            sectors: indices.iter().map(sector).collect::<Result<_>>()?,
            trees: Trees::new(pc2.proof, indices.len(), pc2.poseidon.hasher(hash_threads)?),
            labels: vec![[0; NODE_BYTES]; layout.layers as usize * indices.len() * span_nodes],
            data: vec![[0; NODE_BYTES]; span_nodes],
        })
    }

    /// `share` is this worker's number, and how many there are.
    pub(super) fn run(
        mut self,
        area: &Area<'_>,
        share: (usize, usize),
        spans: &Receiver<Arc<Span>>,
        released: &Sender<()>,
    ) -> Result<Vec<Result<Unpublished<'a>>>, Stop> {
        for _ in 0..self.layout.nodes / self.span_nodes as u64 {
            let span = spans.recv().map_err(|_| Stop::Abandoned)?;
            let first_node = span.first_node;
            self.verify_share(area, &span, share)?;
            self.take_labels(span.pages.bytes()?.as_chunks().0);
            drop(span);
            released.send(()).map_err(|_| Stop::Abandoned)?;
            self.seal_span(first_node)?;
        }
        let finish = |(index, sector): (usize, SectorState<'a>)| {
            if sector.tree_d.root(0) != sector.replica.comm_d {
                return Err(Code::InvalidArgument.error(format!(
                    "the data of {} changed while it was sealed; restore it and run this again to \
                     resume, or run this again to label its batch anew",
                    sector.replica.sector.name()
                )));
            }
            Ok((sector.replica, sector.files, self.trees.commitments(index)))
        };
        Ok(self.sectors.into_iter().enumerate().map(finish).collect())
    }

    /// Every worker reads every page, but only one of them checks it.
    fn verify_share(
        &self,
        area: &Area<'_>,
        span: &Span,
        (index, count): (usize, usize),
    ) -> Result<()> {
        let (layout, bytes) = (&self.layout, span.pages.bytes()?);
        let pages = bytes.chunks(layout.page_bytes());
        let share = pages.len().div_ceil(count);
        for (page, bytes) in pages.enumerate().skip(index * share).take(share) {
            let at = page * layout.page_positions() as usize;
            let layer_start = layout.after_layers((at / self.span_nodes) as u32);
            let position = layer_start + span.first_node + (at % self.span_nodes) as u64;
            area.verify(position, Some(crc_fast::crc32_iscsi(bytes)))?;
        }
        Ok(())
    }

    fn take_labels(&mut self, stored: &[Node]) {
        let (stride, span_nodes) = (self.layout.stride, self.span_nodes);
        let layers = self.labels.chunks_mut(self.sectors.len() * span_nodes);
        for (labels, stored) in layers.zip(stored.chunks(span_nodes * stride)) {
            for (tile, stored) in stored.chunks(TILE_NODES * stride).enumerate() {
                for (labels, sector) in labels.chunks_mut(span_nodes).zip(&self.sectors) {
                    let labels = &mut labels[tile * TILE_NODES..][..TILE_NODES];
                    for (node, label) in labels.iter_mut().enumerate() {
                        *label = without_spare_bits(stored[node * stride + sector.index]);
                    }
                }
            }
        }
    }

    fn seal_span(&mut self, first_node: u64) -> Result<()> {
        let Self { sectors, trees, labels, data, span_nodes, .. } = self;
        let layer_labels = sectors.len() * *span_nodes;
        for (layer, labels) in (1..).zip(labels.chunks(layer_labels)) {
            for (sector, labels) in sectors.iter().zip(labels.chunks(*span_nodes)) {
                sector.files.write_layer(layer, first_node, labels)?;
            }
        }
        trees
            .push_labels(labels, &mut |run| sectors[run.sector].files.write_tree(Tree::C, &run))?;

        let last_layer = labels.len() - layer_labels;
        let replicas = &mut labels[last_layer..];
        for (sector, replica) in sectors.iter_mut().zip(replicas.chunks_mut(*span_nodes)) {
            sector.encode(first_node, data, replica)?;
        }
        trees.push_replica(replicas, &mut |run| {
            sectors[run.sector].files.write_tree(Tree::RLast, &run)
        })
    }
}

impl SectorState<'_> {
    /// Turns the last layer's labels into the replica, and builds tree D from the same data.
    fn encode(&mut self, first_node: u64, data: &mut [Node], labels: &mut [Node]) -> Result<()> {
        match &self.data {
            Some(file) => {
                file.read(first_node, data)?;
                encode(labels, data);
            }
            None => data.fill([0; NODE_BYTES]),
        }
        let mut hash = |children: &[Node], parents: &mut [Node]| {
            // Each row of an empty sector's tree repeats one node.
            let distinct = if self.data.is_some() { parents.len() } else { 1 };
            hash_pairs(children, &mut parents[..distinct]);
            let first = parents[0];
            parents[distinct..].fill(first);
            Ok(())
        };
        self.tree_d
            .push(data, &mut hash, &mut |run: Run<'_>| self.files.write_tree(Tree::D, &run))?;
        self.files.write_sealed(first_node, labels)
    }
}
