//! PC1: computes every layer of a batch.
//!
//! The nodes are taken in *chunks*. A `coordinator` finds a chunk's parents, has the runtime read
//! those that are not cached, and hands the chunk to every `worker`. Each worker labels it for its
//! own sectors, and hands the labels back to be written. Coordinators take the chunks in turn, and
//! keep several in flight. `schedule` has the sizes that make this safe with no other signal.

mod coordinator;
mod schedule;
mod worker;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;

use coordinator::Coordinator;
pub(crate) use schedule::Schedule;
use tutti::{Memory, Result};
use tutti_cli_common::batch_plan::SealerThreads;
use tutti_porep::{Engine, Labeller, Node, PARENTS};
use worker::Worker;

use crate::batch::Batch;
use crate::graph_cache::GraphCache;
use crate::layers::Area;
use crate::progress::{Phase, Progress};
use crate::threads::{Stop, ThreadPolicy, join, outcome, spawn, worker_cores};

/// Consecutive nodes of one layer, whose parents are all in memory.
struct Chunk {
    /// The position of its first node.
    position: u64,
    sources: Vec<[Source; PARENTS]>,
    /// The pages that were read for it.
    pages: Memory,
}

/// Where a parent's labels are: the index of a position in a worker's cache, or in a chunk's pages.
#[derive(Clone, Copy, Default)]
struct Source(u32);

impl Source {
    /// The bit that means the pages.
    const READ: u32 = 1 << 31;
}

/// A coordinator's ends of its channels to one worker. The labels come back node by node.
type WorkerLink = (Sender<Arc<Chunk>>, Receiver<Vec<Node>>);
/// The worker's ends of the same.
type CoordinatorLink = (Receiver<Arc<Chunk>>, Sender<Vec<Node>>);

pub(crate) struct Pc1Options {
    pub(crate) threads: ThreadPolicy,
    /// How many coordinators threads that have no teams get.
    pub(crate) coordinators: usize,
    pub(crate) engine: Option<Engine>,
    pub(crate) cache_bytes: u64,
}

/// How one batch will be labelled.
pub(crate) struct Pc1 {
    pub(crate) threads: SealerThreads,
    pub(crate) labeller: Labeller,
    pub(crate) schedule: Schedule,
}

/// What the threads of one run share.
struct Shared<'a> {
    area: &'a Area<'a>,
    graph: &'a GraphCache,
    schedule: &'a Schedule,
    /// The position of the first node to compute.
    start: u64,
    sectors_per_worker: usize,
    phase: &'a Phase,
    is_cancelled: &'a AtomicBool,
}

impl Shared<'_> {
    fn chunks(&self) -> u64 {
        let layout = &self.area.layout;
        (layout.after_layers(layout.layers) - self.start) / self.schedule.chunk_nodes
    }
}

impl Pc1 {
    pub(crate) fn plan(batch: &Batch<'_>, options: &Pc1Options) -> Result<Self> {
        let threads = options.threads.plan(batch.layout.sectors);
        let labeller = Labeller::fastest(threads.sectors_per_thread, options.engine)?;
        let coordinators = threads.teams.len().max(options.coordinators);
        let schedule = Schedule::new(batch.layout, coordinators, options.cache_bytes);
        Ok(Self { threads, labeller, schedule })
    }

    /// Computes the layers that `area` lacks. It gives up soon after `is_cancelled` is set.
    pub(crate) fn run(
        &self,
        batch: &Batch<'_>,
        area: &Area<'_>,
        graph: &GraphCache,
        (progress, name): (&Progress, &str),
        is_cancelled: &AtomicBool,
    ) -> Result<(), Stop> {
        let (layout, schedule) = (batch.layout, &self.schedule);
        let start = layout.after_layers(area.whole_layers());
        let phase =
            &progress.phase(format!("{name}, PC1"), layout.after_layers(layout.layers) - start);
        let sectors_per_worker = self.threads.sectors_per_thread;
        let shared =
            &Shared { area, graph, schedule, start, sectors_per_worker, phase, is_cancelled };
        let commit = |layers| {
            if layers > area.whole_layers() {
                area.commit(layers)?;
                let (all, status) = (layout.layers, phase.status());
                progress.say(name, &format!("layer {layers} of {all} is on the drives ({status})"));
            }
            Ok(())
        };
        thread::scope(|scope| {
            let (written, written_layers) = channel();
            let mut threads = Vec::new();
            let mut worker_links: Vec<Vec<WorkerLink>> =
                (0..schedule.coordinators).map(|_| Vec::new()).collect();
            let shares = batch.replicas.chunks(sectors_per_worker).zip(worker_cores(&self.threads));
            for (index, (replicas, core)) in shares.enumerate() {
                let link = |links: &mut Vec<WorkerLink>| {
                    let ((chunk_sender, chunks), (label_sender, labels)) = (channel(), channel());
                    links.push((chunk_sender, labels));
                    (chunks, label_sender)
                };
                let links: Vec<CoordinatorLink> = worker_links.iter_mut().map(link).collect();
                let (first, labeller) = (index * sectors_per_worker, self.labeller.clone());
                let work = move || Worker::new(shared, labeller, first, replicas).run(&links);
                threads.push(spawn(scope, "seal-worker", core, work)?);
            }
            for (index, links) in worker_links.into_iter().enumerate() {
                let core = self.threads.teams.get(index).map(|team| &team.coordinator);
                let written = written.clone();
                let work = move || Coordinator::new(shared, index, links, written).run();
                threads.push(spawn(scope, "seal-coordinator", core, work)?);
            }
            drop(written);
            // A failure here drops the receiver, which stops the coordinators at the next layer.
            let committed = written_layers.into_iter().try_for_each(commit);
            outcome([committed].into_iter().chain(threads.into_iter().map(join)).collect())
        })?;
        commit(layout.layers)
    }
}
