//! Reads each chunk's parents ahead of the workers, and writes the labels that they return.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::Sender;

use tutti::{Batch, Direction, Memory, MemoryKind, Result};
use tutti_porep::{BASE_PARENTS, NODE_BYTES, PARENTS};

use super::schedule::{CHUNKS_BEING_READ, CHUNKS_IN_FLIGHT, parents_used};
use super::{Chunk, Shared, Source, WorkerLink};
use crate::threads::Stop;

/// One batch of I/O: the reads for a chunk, and then the write of an earlier one.
struct Transfer {
    batch: Option<Batch>,
    chunk: Option<Chunk>,
    /// The position of each page that is being read.
    reads: Vec<u64>,
    /// The buffer that is being written.
    labels: Option<Memory>,
}

pub(super) struct Coordinator<'a> {
    shared: &'a Shared<'a>,
    index: usize,
    workers: Vec<WorkerLink>,
    /// Told how many layers have been written, whenever that grows.
    written_layers: Sender<u32>,
    transfers: VecDeque<Transfer>,
    being_hashed: VecDeque<Arc<Chunk>>,
    spare_write_buffers: Vec<Memory>,
}

impl<'a> Coordinator<'a> {
    pub(super) fn new(
        shared: &'a Shared<'a>,
        index: usize,
        workers: Vec<WorkerLink>,
        written_layers: Sender<u32>,
    ) -> Self {
        let (transfers, being_hashed, spare_write_buffers) = Default::default();
        Self {
            shared,
            index,
            workers,
            written_layers,
            transfers,
            being_hashed,
            spare_write_buffers,
        }
    }

    pub(super) fn run(mut self) -> Result<(), Stop> {
        let Shared { area, schedule, start, .. } = *self.shared;
        let mut own = (self.index as u64..self.shared.chunks()).step_by(schedule.coordinators);
        let count = own.clone().count();
        for turn in 0..count + CHUNKS_IN_FLIGHT {
            if self.shared.is_cancelled.load(Relaxed) {
                return Err(Stop::Abandoned);
            }
            let hashed = (turn >= CHUNKS_IN_FLIGHT).then(|| self.collect()).transpose()?;
            let (old, labels) = hashed.unzip();
            let written = old.as_ref().map(|chunk| chunk.position);
            let mut transfer = Transfer { batch: None, chunk: None, reads: Vec::new(), labels };
            if let Some(number) = own.next() {
                let allocate =
                    || area.runtime.allocate(schedule.read_buffer_bytes(), MemoryKind::Host);
                let pages = old.map_or_else(allocate, |chunk| Ok(chunk.pages))?;
                let position = start + number * schedule.chunk_nodes;
                let sources = self.find_parents(position, &mut transfer.reads);
                transfer.chunk = Some(Chunk { position, sources, pages });
            }
            self.submit(transfer, written)?;
            if self.transfers.len() > CHUNKS_BEING_READ {
                self.finish_oldest_transfer()?;
            }
        }
        (0..self.transfers.len()).try_for_each(|_| self.finish_oldest_transfer())
    }

    /// Says where each parent of the chunk at `first` will be, and lists the pages to read.
    fn find_parents(&self, first: u64, reads: &mut Vec<u64>) -> Vec<[Source; PARENTS]> {
        let Shared { area, graph, schedule, start, .. } = *self.shared;
        let (layout, cached) = (&area.layout, schedule.cached_nodes);
        let (layer, first_node) = (layout.layer_of(first), first % layout.nodes);
        let (layer_start, page_positions) = (first - first_node, layout.page_positions());
        let block = graph.block(first_node / graph.block_nodes());
        let block = &block[(first_node % graph.block_nodes()) as usize..];
        let mut all = vec![[Source::default(); PARENTS]; schedule.chunk_nodes as usize];
        reads.reserve(all.len() * PARENTS);
        for ((position, sources), parents) in (first..).zip(&mut all).zip(block) {
            let (slot, reach) = (position % cached, cached.min(position - start));
            for at in 0..parents_used(layer, position - layer_start) {
                let back = if at < BASE_PARENTS { 0 } else { layout.nodes };
                let parent = layer_start - back + u64::from(parents[at]);
                let distance = position - parent;
                sources[at] = if distance <= reach {
                    Source((slot + if distance > slot { cached } else { 0 } - distance) as u32)
                } else {
                    let within = parent & (page_positions - 1);
                    let index = reads.len() as u64 * page_positions + within;
                    reads.push(parent - within);
                    Source(Source::READ | index as u32)
                };
            }
        }
        all
    }

    fn submit(&mut self, mut transfer: Transfer, written: Option<u64>) -> Result<()> {
        let (area, page_bytes) = (self.shared.area, self.shared.area.layout.page_bytes());
        let mut requests = Vec::with_capacity(transfer.reads.len() + 1);
        if let Some(Chunk { pages, .. }) = &transfer.chunk {
            requests.extend(transfer.reads.iter().enumerate().map(|(index, &position)| {
                let range = index * page_bytes..(index + 1) * page_bytes;
                area.request(Direction::Read, position, pages, range).with_checksum()
            }));
        }
        if let Some((labels, position)) = transfer.labels.as_ref().zip(written) {
            requests.push(area.request(Direction::Write, position, labels, 0..labels.len()));
        }
        let batch = (!requests.is_empty()).then(|| area.runtime.submit(&requests)).transpose()?;
        transfer.batch = batch;
        self.transfers.push_back(transfer);
        Ok(())
    }

    /// Waits for it, checks what was read, and hands its chunk to the workers.
    fn finish_oldest_transfer(&mut self) -> Result<(), Stop> {
        let Transfer { batch, chunk, reads, labels } =
            self.transfers.pop_front().expect("one is in flight");
        if let Some(outcome) = batch.map(|batch| batch.wait()) {
            let area = self.shared.area;
            if let Some((index, error)) = outcome.failures().next() {
                let write_failed = || error.clone().context("cannot write a layer");
                return Err(reads
                    .get(index)
                    .map_or_else(write_failed, |&it| area.read_failed(it, error))
                    .into());
            }
            for (index, &position) in reads.iter().enumerate() {
                area.verify(position, outcome.checksum(index))?;
            }
        }
        self.spare_write_buffers.extend(labels);
        if let Some(chunk) = chunk.map(Arc::new) {
            for (chunks, _) in &self.workers {
                chunks.send(chunk.clone()).map_err(|_| Stop::Abandoned)?;
            }
            self.being_hashed.push_back(chunk);
        }
        Ok(())
    }

    /// Waits for the labels of the oldest chunk, and returns it and them, as pages to be written.
    fn collect(&mut self) -> Result<(Chunk, Memory), Stop> {
        let Shared { area, schedule, start, sectors_per_worker, phase, .. } = *self.shared;
        let allocate = || area.runtime.allocate(schedule.write_buffer_bytes(), MemoryKind::Host);
        let mut buffer = self.spare_write_buffers.pop().map_or_else(allocate, Ok)?;
        let shares =
            self.workers.iter().map(|(_, labels)| labels.recv().map_err(|_| Stop::Abandoned));
        let shares = shares.collect::<Result<Vec<_>, _>>()?;
        let chunk = self.being_hashed.pop_front().and_then(Arc::into_inner);
        let chunk = chunk.expect("a worker drops a chunk before it returns the labels");

        let (layout, labels) = (&area.layout, buffer.bytes_mut()?.as_chunks_mut().0);
        let page_positions = layout.page_positions() as usize;
        for (page, labels) in labels.chunks_mut(layout.page_labels()).enumerate() {
            for (node, labels) in (page * page_positions..).zip(labels.chunks_mut(layout.stride)) {
                let (labels, padding) = labels.split_at_mut(layout.sectors);
                for (part, share) in labels.chunks_mut(sectors_per_worker).zip(&shares) {
                    part.copy_from_slice(&share[node * part.len()..][..part.len()]);
                }
                padding.fill([0; NODE_BYTES]);
            }
            area.stamp(chunk.position + (page * page_positions) as u64, labels);
        }

        phase.advance(schedule.chunk_nodes);
        let lag = (schedule.write_lag() - 1) * schedule.chunk_nodes;
        let written_end = chunk.position.saturating_sub(lag);
        if written_end > start && written_end.is_multiple_of(layout.nodes) {
            let layers = layout.layer_of(written_end) - 1;
            self.written_layers.send(layers).map_err(|_| Stop::Abandoned)?;
        }
        Ok((chunk, buffer))
    }
}
