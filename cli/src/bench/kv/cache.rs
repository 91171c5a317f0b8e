//! The KV cache of one round: its chunks in storage, and its tensors scattered in memory.

use tutti::{Direction, Request, Result};

use super::pipeline::Layer;
use crate::bench::data::{POISON, Pattern, shuffled};
use crate::bench::pool::{Place, Pool};
use crate::bench::rig::{Object, Rig};

/// Tensors are numbered in the order in which they are stored: by chunk, then K or V, then layer.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub(super) layers: usize,
    pub(super) chunks: usize,
    /// The first chunks hit, as a prefix does.
    pub(super) hits: usize,
    pub(super) tensor_bytes: usize,
}

impl Shape {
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
    rig: &'a Rig,
    shape: Shape,
    chunks: Vec<Object<'a>>,
    /// What each chunk holds, or will once it has been written.
    contents: Vec<Pattern>,
    pool: Pool,
    /// The tensor in each slot of the pool.
    tenants: Vec<usize>,
}

impl<'a> Cache<'a> {
    /// Makes every chunk, and writes those that hit.
    pub(super) fn new(rig: &'a Rig, shape: Shape, place: Place) -> Result<Self> {
        let pool = Pool::new(&rig.runtime, place, shape.tensors(), shape.tensor_bytes)?;
        let create = |chunk| rig.create(&format!("kvlw_{chunk}"), shape.chunk_bytes());
        let chunks = (0..shape.chunks).map(create).collect::<Result<Vec<_>>>()?;
        let contents: Vec<_> = chunks.iter().map(|_| Pattern::random()).collect();
        for (chunk, &pattern) in chunks.iter().zip(&contents).take(shape.hits) {
            rig.store(chunk, pattern)?;
        }
        Ok(Self { rig, shape, chunks, contents, pool, tenants: shuffled(shape.tensors()) })
    }

    /// Poisons what will be read and renews what will be written, so that no pass can get by on the
    /// work of an earlier one.
    pub(super) fn prepare(&mut self) -> Result<()> {
        self.contents[self.shape.hits..].fill_with(Pattern::random);
        self.pool.fill(|slot, bytes| match self.shape.locate(self.tenants[slot]) {
            (chunk, _) if chunk < self.shape.hits => bytes.fill(POISON),
            (chunk, offset) => self.contents[chunk].at(offset).fill(bytes),
        })
    }

    pub(super) fn layers(&self) -> Vec<Layer<'_>> {
        let mut slots = vec![0; self.tenants.len()];
        self.tenants.iter().enumerate().for_each(|(slot, &tensor)| slots[tensor] = slot);
        let mut layers = vec![Layer::default(); self.shape.layers];
        for (tensor, slot) in slots.into_iter().enumerate() {
            let (chunk, offset) = self.shape.locate(tensor);
            let layer = &mut layers[tensor % self.shape.layers];
            let (direction, batch) = match chunk < self.shape.hits {
                true => (Direction::Read, &mut layer.reads),
                false => (Direction::Write, &mut layer.writes),
            };
            let (target, pool) = (&self.chunks[chunk].target, &self.pool);
            batch.push(Request::new(direction, target, offset, &pool.memory, pool.range(slot)));
        }
        layers
    }

    /// Compares all of the memory, and all of the chunks that were written.
    pub(super) fn verify(&self) -> Result<()> {
        self.pool.check(|slot, bytes| {
            let tensor = self.tenants[slot];
            let (chunk, offset) = self.shape.locate(tensor);
            self.contents[chunk].at(offset).check(bytes, || self.shape.name(tensor) + " in memory")
        })?;
        let tensor_bytes = self.shape.tensor_bytes;
        self.chunks.iter().zip(&self.contents).skip(self.shape.hits).try_for_each(|(chunk, all)| {
            self.rig.verify(chunk, tensor_bytes, |index| all.at((index * tensor_bytes) as u64))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chunk_holds_every_k_and_then_every_v() {
        let shape = Shape { layers: 3, chunks: 2, hits: 1, tensor_bytes: 1024 };
        assert_eq!((shape.name(8), shape.locate(8)), ("K of layer 2 of chunk 1".into(), (1, 2048)));
        assert_eq!((shape.name(4), shape.locate(4)), ("V of layer 1 of chunk 0".into(), (0, 4096)));
    }
}
