//! A reference model: real objects and memories, each with a copy of the bytes that it must hold.
//!
//! All start as random bytes and are compared whole, so a stray write to any byte is caught.

use crc_fast::{CrcAlgorithm::Crc32Iscsi, checksum};
use tutti::{Batch, Direction, Memory, MemoryKind, Outcome, Request, Stream, Target};

use crate::assert::{Result, ensure, same_bytes};
use crate::fixture::Fixture;

/// A request that names its object and its memory by their indexes in a [`Model`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct Op {
    pub(crate) direction: Direction,
    pub(crate) object: usize,
    pub(crate) offset: usize,
    pub(crate) memory: usize,
    /// The position in the memory.
    pub(crate) at: usize,
    pub(crate) length: usize,
    pub(crate) checksum: bool,
}

impl Op {
    /// A request on the first object and the first memory.
    pub(crate) fn new(direction: Direction, offset: usize, at: usize, length: usize) -> Self {
        Self { direction, object: 0, offset, memory: 0, at, length, checksum: false }
    }

    pub(crate) fn read(offset: usize, at: usize, length: usize) -> Self {
        Self::new(Direction::Read, offset, at, length)
    }

    pub(crate) fn write(offset: usize, at: usize, length: usize) -> Self {
        Self::new(Direction::Write, offset, at, length)
    }

    pub(crate) fn object(self, object: usize) -> Self {
        Self { object, ..self }
    }

    pub(crate) fn memory(self, memory: usize) -> Self {
        Self { memory, ..self }
    }

    pub(crate) fn with_checksum(self) -> Self {
        Self { checksum: true, ..self }
    }
}

pub(crate) struct Model<'a> {
    pub(crate) fixture: &'a Fixture,
    pub(crate) targets: Vec<Target>,
    pub(crate) memories: Vec<Memory>,
    /// What each target must hold.
    pub(crate) object_bytes: Vec<Vec<u8>>,
    /// What each memory must hold.
    pub(crate) memory_bytes: Vec<Vec<u8>>,
}

impl<'a> Model<'a> {
    /// One object and one memory, both of `size` bytes.
    pub(crate) fn pair(fixture: &'a Fixture, kind: MemoryKind, size: usize) -> Result<Self> {
        Self::new(fixture, &[size], &[(kind, size)])
    }

    pub(crate) fn new(
        fixture: &'a Fixture,
        sizes: &[usize],
        memories: &[(MemoryKind, usize)],
    ) -> Result<Self> {
        let (targets, object_bytes, memory_bytes) = Default::default();
        let mut model = Self { fixture, targets, memories: Vec::new(), object_bytes, memory_bytes };
        for &size in sizes {
            let bytes = fixture.random_bytes(size);
            let name = format!("model-{:016x}", fixture.rng().u64(..));
            model.targets.push(fixture.object_with(&name, &bytes)?);
            model.object_bytes.push(bytes);
        }
        for &(kind, length) in memories {
            model.memories.push(fixture.runtime.allocate(length, kind)?);
            model.memory_bytes.push(vec![0; length]);
        }
        model.randomize_memory()?;
        Ok(model)
    }

    /// Refills the memories with random bytes, so that a transfer that does nothing cannot pass.
    pub(crate) fn randomize_memory(&mut self) -> Result {
        for (memory, expected) in self.memories.iter_mut().zip(&mut self.memory_bytes) {
            *expected = self.fixture.random_bytes(expected.len());
            memory.copy_from(0, expected)?;
        }
        Ok(())
    }

    pub(crate) fn request(&self, op: &Op) -> Request<'_> {
        let Op { direction, offset, at, length, .. } = *op;
        let (target, memory) = (&self.targets[op.object], &self.memories[op.memory]);
        let request = Request::new(direction, target, offset as u64, memory, at..at + length);
        if op.checksum { request.with_checksum() } else { request }
    }

    pub(crate) fn requests(&self, ops: &[Op]) -> Vec<Request<'_>> {
        ops.iter().map(|op| self.request(op)).collect()
    }

    /// Applies `op` to the expected bytes, and returns the checksum that it must report.
    pub(crate) fn apply(&mut self, op: &Op) -> Option<u32> {
        let stored = &mut self.object_bytes[op.object][op.offset..][..op.length];
        let in_memory = &mut self.memory_bytes[op.memory][op.at..][..op.length];
        match op.direction {
            Direction::Read => in_memory.copy_from_slice(stored),
            Direction::Write => stored.copy_from_slice(in_memory),
        }
        op.checksum.then(|| checksum(Crc32Iscsi, stored) as u32)
    }

    /// Requires that every one of `ops` succeeded with the right checksum, and applies them.
    #[track_caller]
    pub(crate) fn apply_outcome(&mut self, ops: &[Op], outcome: &Outcome) -> Result {
        outcome.status()?;
        let results = outcome.results().len();
        ensure!(results == ops.len(), "{} requests gave {results} results", ops.len());
        for (index, op) in ops.iter().enumerate() {
            let (found, expected) = (outcome.checksum(index), self.apply(op));
            ensure!(found == expected, "{op:?} has the CRC32C {found:x?}, not {expected:x?}");
        }
        Ok(())
    }

    /// Runs `ops` as one batch, on `stream` if there is one, and then verifies every byte.
    #[track_caller]
    pub(crate) fn run_and_verify(&mut self, stream: Option<&Stream>, ops: &[Op]) -> Result {
        let (runtime, requests) = (&self.fixture.runtime, self.requests(ops));
        let batch = match stream {
            Some(stream) => runtime.submit_on(stream, &requests)?,
            None => runtime.submit(&requests)?,
        };
        self.wait_and_verify(ops, &batch)
    }

    /// Waits for `batch`, which consists of `ops`, and then verifies every byte.
    #[track_caller]
    pub(crate) fn wait_and_verify(&mut self, ops: &[Op], batch: &Batch) -> Result {
        self.apply_outcome(ops, &batch.wait())?;
        self.verify()
    }

    #[track_caller]
    pub(crate) fn verify(&self) -> Result {
        for (memory, expected) in self.memories.iter().zip(&self.memory_bytes) {
            same_bytes(format_args!("{:?} memory", memory.kind()), &contents(memory)?, expected)?;
        }
        for (target, bytes) in self.targets.iter().zip(&self.object_bytes) {
            self.fixture.verify(target, bytes)?;
        }
        Ok(())
    }
}

/// A copy of all the bytes of a memory of any kind.
pub(crate) fn contents(memory: &Memory) -> tutti::Result<Vec<u8>> {
    let mut bytes = vec![0; memory.len()];
    memory.copy_to(0, &mut bytes).map(|()| bytes)
}
