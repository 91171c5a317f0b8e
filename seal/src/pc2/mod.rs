//! PC2: turns a batch's layers into each sector's files.
//!
//! One pass reads the same *span* of nodes from every layer. Each `worker` takes a few sectors'
//! labels out of it, writes their layers and replicas, and feeds their `trees`. Workers do not wait
//! for each other, so one's copying and writing overlap another's time on the GPU.

mod trees;
mod worker;

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;

pub(crate) use trees::measure_rate;
use tutti::{Direction, Memory, MemoryKind, Result};
use tutti_os::parallel;
use tutti_porep::{NODE_BYTES, Poseidon, Proof};
use worker::Worker;

use crate::batch::Batch;
use crate::layers::{Area, Layout};
use crate::output::Output;
use crate::progress::Phase;
use crate::threads::{Stop, cpus, join, outcome, spawn};

/// The labels in each layer of a span, which are enough to fill a GPU.
const SPAN_LABELS_MAX: u64 = 1 << 19;
/// Spans being read or taken apart. A worker lets go of one before it hashes.
const SPANS_IN_FLIGHT: usize = 2;
/// PC1 is hours of steps that each wait for the last, so it goes first where they share a core.
const NICENESS: i32 = 10;
/// Sectors that are synced at once.
const PUBLISHING_THREADS: usize = 16;

/// The same nodes of every layer, as they are stored, one layer after another.
struct Span {
    first_node: u64,
    pages: Memory,
}

/// The reader's ends of its channels to a worker, which answers when it has let go of a span.
type WorkerLink = (Sender<Arc<Span>>, Receiver<()>);

/// The nodes in a span: a power of two, within one base tree.
fn span_nodes(proof: &Proof, layout: &Layout) -> u64 {
    proof.poseidon_tree().leaves.min(1 << (SPAN_LABELS_MAX / layout.stride as u64).ilog2())
}

pub(crate) fn memory_bytes(proof: &Proof, layout: &Layout) -> u64 {
    let layer_bytes = layout.bytes(span_nodes(proof, layout));
    // Each worker also has its labels once more, and a few layers' worth of hashes and data.
    let copies = (SPANS_IN_FLIGHT as u64 + 1) * u64::from(layout.layers) + 4;
    let held_rows = 64 * 512 * (layout.sectors * NODE_BYTES) as u64;
    layer_bytes * copies + held_rows
}

pub(crate) struct Pc2<'a> {
    pub(crate) proof: &'a Proof,
    pub(crate) poseidon: &'a Poseidon,
    pub(crate) output: &'a Output,
}

impl Pc2<'_> {
    /// Seals the sectors at these indices of the batch. None is published unless every page of
    /// every layer has passed its check. `is_beside_pc1` lowers its threads' priority.
    pub(crate) fn run(
        &self,
        batch: &Batch<'_>,
        wanted: &[usize],
        area: &Area<'_>,
        phase: &Phase,
        is_beside_pc1: bool,
    ) -> Result<(), Stop> {
        let span_nodes = span_nodes(self.proof, &batch.layout);
        let shares = wanted.chunks(wanted.len().div_ceil(cpus()));
        let count = shares.len();
        let staged = thread::scope(|scope| {
            let (mut links, mut workers) = (Vec::new(), Vec::new());
            for (index, sectors) in shares.enumerate() {
                let ((span_sender, spans), (release_sender, released)) = (channel(), channel());
                links.push((span_sender, released));
                let work = move || {
                    if is_beside_pc1 {
                        let _ = rustix::process::nice(NICENESS);
                    }
                    let worker =
                        Worker::new(self, batch, sectors, span_nodes, cpus().div_ceil(count))?;
                    worker.run(area, (index, count), &spans, &release_sender)
                };
                workers.push(spawn(scope, "seal-trees", None, work)?);
            }
            let read = read_spans(area, span_nodes, &links, phase).map(|()| Vec::new());
            drop(links);
            outcome([read].into_iter().chain(workers.into_iter().map(join)).collect())
        })?;
        let staged: Vec<_> = staged.into_iter().flatten().collect();
        let publish = |index: usize| {
            let (replica, files, commitments) = staged[index].as_ref().map_err(Clone::clone)?;
            self.output.publish(replica, files, *commitments)
        };
        Ok(parallel::map(staged.len(), PUBLISHING_THREADS, publish)
            .into_iter()
            .collect::<Result<()>>()?)
    }
}

fn read_spans(
    area: &Area<'_>,
    span_nodes: u64,
    workers: &[WorkerLink],
    phase: &Phase,
) -> Result<(), Stop> {
    let layout = &area.layout;
    let layer_bytes = layout.bytes(span_nodes) as usize;
    let mut handed_out = std::collections::VecDeque::new();
    let take_back = |span: Arc<Span>| {
        workers
            .iter()
            .try_for_each(|(_, released)| released.recv())
            .map_err(|_| Stop::Abandoned)?;
        phase.advance(span_nodes);
        Ok::<_, Stop>(Arc::into_inner(span).expect("every worker has let go").pages)
    };
    for first_node in (0..layout.nodes).step_by(span_nodes as usize) {
        let pages = match handed_out.len() {
            SPANS_IN_FLIGHT => take_back(handed_out.pop_front().expect("it is not empty"))?,
            _ => area.runtime.allocate(layer_bytes * layout.layers as usize, MemoryKind::Host)?,
        };
        let position = |layer: usize| layout.after_layers(layer as u32) + first_node;
        let read = |layer: usize| {
            let range = layer * layer_bytes..(layer + 1) * layer_bytes;
            area.request(Direction::Read, position(layer), &pages, range)
        };
        let outcome =
            area.runtime.run(&(0..layout.layers as usize).map(read).collect::<Vec<_>>())?;
        if let Some((layer, error)) = outcome.failures().next() {
            return Err(area.read_failed(position(layer), error).into());
        }
        let span = Arc::new(Span { first_node, pages });
        for (spans, _) in workers {
            spans.send(span.clone()).map_err(|_| Stop::Abandoned)?;
        }
        handed_out.push_back(span);
    }
    handed_out.into_iter().try_for_each(|span| take_back(span).map(drop))
}
