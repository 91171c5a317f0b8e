//! The KV cache of one round: its chunks in storage, and its tensors scattered in memory.

use tutti::{Direction, Request, Result};

use super::pipeline::Layer;
use crate::commands::bench::block_pool::{BlockPool, MemoryType};
use crate::commands::bench::harness::{BenchObject, Harness};
use crate::commands::bench::pattern::{POISON, Pattern, shuffled};

/// Tensors are numbered in the order in which they are stored: by chunk, then K or V, then layer.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    pub(super) layers: usize,
    pub(super) chunks: usize,
    /// How many chunks are hits. They are the first ones, as with a cached prefix.
    pub(super) hits: usize,
    pub(super) tensor_bytes: usize,
}

impl Layout {
    fn tensors_per_chunk(self) -> usize {
        2 * self.layers
    }

    pub(super) fn tensors(self) -> usize {
        self.chunks * self.tensors_per_chunk()
    }

    pub(super) fn chunk_bytes(self) -> usize {
        self.tensors_per_chunk() * self.tensor_bytes
    }

    pub(super) fn bytes(self) -> usize {
        self.chunks * self.chunk_bytes()
    }

    /// A tensor's chunk, and its offset in that chunk's object.
    fn locate(self, tensor: usize) -> (usize, u64) {
        let (chunk, index) = (tensor / self.tensors_per_chunk(), tensor % self.tensors_per_chunk());
        (chunk, (index * self.tensor_bytes) as u64)
    }

    fn name(self, tensor: usize) -> String {
        let half = if tensor % self.tensors_per_chunk() < self.layers { 'K' } else { 'V' };
        format!("{half} of layer {} of chunk {}", tensor % self.layers, self.locate(tensor).0)
    }
}

pub(super) struct Cache<'a> {
    harness: &'a Harness,
    layout: Layout,
    chunks: Vec<BenchObject<'a>>,
    /// What each chunk holds, or will once it has been written.
    contents: Vec<Pattern>,
    pool: BlockPool,
    tensor_in_slot: Vec<usize>,
}

impl<'a> Cache<'a> {
    /// Creates every chunk, and fills those that are hits.
    pub(super) fn new(harness: &'a Harness, layout: Layout, memory: MemoryType) -> Result<Self> {
        let pool = BlockPool::new(&harness.runtime, memory, layout.tensors(), layout.tensor_bytes)?;
        let create = |chunk| harness.create(&format!("kvlw_{chunk}"), layout.chunk_bytes());
        let chunks = (0..layout.chunks).map(create).collect::<Result<Vec<_>>>()?;
        let contents: Vec<_> = chunks.iter().map(|_| Pattern::random()).collect();
        for (chunk, &pattern) in chunks.iter().zip(&contents).take(layout.hits) {
            harness.fill(chunk, pattern)?;
        }
        let tensor_in_slot = shuffled(layout.tensors());
        Ok(Self { harness, layout, chunks, contents, pool, tensor_in_slot })
    }

    /// Poisons the slots to be read and puts new data in those to be written, so that a pass cannot
    /// verify because of an earlier pass's I/O.
    pub(super) fn prepare(&mut self) -> Result<()> {
        self.contents[self.layout.hits..].fill_with(Pattern::random);
        self.pool.fill(&|slot, bytes| match self.layout.locate(self.tensor_in_slot[slot]) {
            (chunk, _) if chunk < self.layout.hits => bytes.fill(POISON),
            (chunk, offset) => self.contents[chunk].at(offset).fill(bytes),
        })
    }

    pub(super) fn layers(&self) -> Vec<Layer<'_>> {
        let mut slots = vec![0; self.tensor_in_slot.len()];
        self.tensor_in_slot.iter().enumerate().for_each(|(slot, &tensor)| slots[tensor] = slot);
        let mut layers = vec![Layer::default(); self.layout.layers];
        for (tensor, slot) in slots.into_iter().enumerate() {
            let (chunk, offset) = self.layout.locate(tensor);
            let layer = &mut layers[tensor % self.layout.layers];
            let (direction, batch) = match chunk < self.layout.hits {
                true => (Direction::Read, &mut layer.reads),
                false => (Direction::Write, &mut layer.writes),
            };
            let (target, pool) = (&self.chunks[chunk].target, &self.pool);
            batch.push(Request::new(direction, target, offset, &pool.memory, pool.range(slot)));
        }
        layers
    }

    /// Verifies all of the memory, and every chunk that was written.
    pub(super) fn verify(&self) -> Result<()> {
        self.pool.check(&|slot, bytes| {
            let tensor = self.tensor_in_slot[slot];
            let (chunk, offset) = self.layout.locate(tensor);
            self.contents[chunk].at(offset).check(bytes, || self.layout.name(tensor) + " in memory")
        })?;
        let tensor_bytes = self.layout.tensor_bytes;
        for (chunk, contents) in self.chunks.iter().zip(&self.contents).skip(self.layout.hits) {
            let expected = |index| contents.at((index * tensor_bytes) as u64);
            self.harness.verify(chunk, tensor_bytes, &expected)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chunk_holds_every_k_and_then_every_v() {
        let layout = Layout { layers: 3, chunks: 2, hits: 1, tensor_bytes: 1024 };
        assert_eq!(layout.name(8), "K of layer 2 of chunk 1");
        assert_eq!(layout.name(4), "V of layer 1 of chunk 0");
        assert_eq!((layout.locate(8), layout.locate(4)), ((1, 2048), (0, 4096)));
    }
}
