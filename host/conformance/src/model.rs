//! Objects and memories beside plain copies of what each must hold.
//!
//! Both start as noise and are compared whole, so every byte that no request covers is a guard.

use crc_fast::{CrcAlgorithm::Crc32Iscsi, checksum};
use tutti::{Direction, Memory, MemoryKind, Outcome, Request, Stream, Target};

use crate::fault::{Checked, ensure, same_bytes};
use crate::fixture::Fixture;

/// A request, in terms of a [`Model`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct Move {
    pub(crate) direction: Direction,
    pub(crate) object: usize,
    pub(crate) offset: usize,
    pub(crate) memory: usize,
    /// The position in the memory.
    pub(crate) at: usize,
    pub(crate) length: usize,
    pub(crate) checksum: bool,
}

impl Move {
    /// On the first object and the first memory.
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
    pub(crate) objects: Vec<Vec<u8>>,
    /// What each memory must hold.
    pub(crate) images: Vec<Vec<u8>>,
}

impl<'a> Model<'a> {
    /// One object and one memory, both of `size` bytes.
    pub(crate) fn pair(fixture: &'a Fixture, kind: MemoryKind, size: usize) -> Checked<Self> {
        Self::new(fixture, &[size], &[(kind, size)])
    }

    pub(crate) fn new(
        fixture: &'a Fixture,
        sizes: &[usize],
        memories: &[(MemoryKind, usize)],
    ) -> Checked<Self> {
        let mut model =
            Self { fixture, targets: vec![], memories: vec![], objects: vec![], images: vec![] };
        for &size in sizes {
            let bytes = fixture.noise(size);
            let name = format!("model-{:016x}", fixture.rng().u64(..));
            model.targets.push(fixture.object_with(&name, &bytes)?);
            model.objects.push(bytes);
        }
        for &(kind, length) in memories {
            model.memories.push(fixture.runtime.allocate(length, kind)?);
            model.images.push(vec![0; length]);
        }
        model.scramble()?;
        Ok(model)
    }

    /// Fills the memories with new noise, so that a transfer that does nothing cannot look right.
    pub(crate) fn scramble(&mut self) -> Checked {
        for (memory, image) in self.memories.iter_mut().zip(&mut self.images) {
            *image = self.fixture.noise(image.len());
            memory.copy_from(0, image)?;
        }
        Ok(())
    }

    pub(crate) fn request(&self, step: &Move) -> Request<'_> {
        let Move { direction, offset, at, length, .. } = *step;
        let (target, memory) = (&self.targets[step.object], &self.memories[step.memory]);
        let request = Request::new(direction, target, offset as u64, memory, at..at + length);
        if step.checksum { request.with_checksum() } else { request }
    }

    pub(crate) fn requests(&self, moves: &[Move]) -> Vec<Request<'_>> {
        moves.iter().map(|step| self.request(step)).collect()
    }

    /// Does to the copies what `step` must have done, and gives the checksum that it must report.
    pub(crate) fn apply(&mut self, step: &Move) -> Option<u32> {
        let stored = &mut self.objects[step.object][step.offset..][..step.length];
        let held = &mut self.images[step.memory][step.at..][..step.length];
        match step.direction {
            Direction::Read => held.copy_from_slice(stored),
            Direction::Write => stored.copy_from_slice(held),
        }
        step.checksum.then(|| checksum(Crc32Iscsi, stored) as u32)
    }

    /// Requires that every one of `moves` succeeded with the right checksum, and applies them.
    #[track_caller]
    pub(crate) fn settle(&mut self, moves: &[Move], outcome: &Outcome) -> Checked {
        outcome.status()?;
        let results = outcome.results().len();
        ensure!(results == moves.len(), "{} requests gave {results} results", moves.len());
        for (index, step) in moves.iter().enumerate() {
            let (found, expected) = (outcome.checksum(index), self.apply(step));
            ensure!(found == expected, "{step:?} has the CRC32C {found:x?}, not {expected:x?}");
        }
        Ok(())
    }

    /// Submits `moves` as one batch, on `stream` if there is one, and compares everything.
    #[track_caller]
    pub(crate) fn perform(&mut self, stream: Option<&Stream>, moves: &[Move]) -> Checked {
        let (runtime, requests) = (&self.fixture.runtime, self.requests(moves));
        let batch = match stream {
            Some(stream) => runtime.submit_on(stream, &requests)?,
            None => runtime.submit(&requests)?,
        };
        self.settle(moves, &batch.wait())?;
        self.verify()
    }

    #[track_caller]
    pub(crate) fn verify(&self) -> Checked {
        for (memory, image) in self.memories.iter().zip(&self.images) {
            let mut found = vec![0; image.len()];
            memory.copy_to(0, &mut found)?;
            same_bytes(format_args!("{:?} memory", memory.kind()), &found, image)?;
        }
        for (target, bytes) in self.targets.iter().zip(&self.objects) {
            self.fixture.expect(target, bytes)?;
        }
        Ok(())
    }
}
