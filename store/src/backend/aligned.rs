//! Short-lived host memory that is aligned for direct I/O.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use tutti::{Result, StorageRuntime};

use crate::format::BLOCK_BYTES;
use crate::value::{Span, is_on_device};

/// Bytes that start on a block boundary. They come from the heap, which unlike a new mapping costs
/// no page faults once it is warm.
pub(crate) struct AlignedBuffer {
    /// Never grows past its first capacity, so it never moves.
    bytes: Vec<u8>,
    start: usize,
}

impl AlignedBuffer {
    pub(crate) fn with_capacity(capacity: usize) -> Self {
        let mut bytes = Vec::<u8>::with_capacity(capacity + BLOCK_BYTES as usize);
        let address = bytes.as_ptr() as usize;
        // Starting a block in, rather than at 0, means that the vector is never empty.
        let start = (address + 1).next_multiple_of(BLOCK_BYTES as usize) - address;
        bytes.resize(start, 0);
        Self { bytes, start }
    }

    pub(crate) fn zeroed(runtime: &StorageRuntime, length: usize) -> Result<Span> {
        let mut buffer = Self::with_capacity(length);
        buffer.push_zeros(length);
        buffer.register(runtime)
    }

    pub(crate) fn len(&self) -> usize {
        self.bytes.len() - self.start
    }

    pub(crate) fn push_zeros(&mut self, length: usize) -> &mut [u8] {
        let at = self.bytes.len();
        assert!(length <= self.bytes.capacity() - at);
        self.bytes.resize(at + length, 0);
        &mut self.bytes[at..]
    }

    /// Appends `range` of a span's memory, and returns the copy.
    ///
    /// It avoids `Memory::bytes`, which fails while any other range of that memory is being read into,
    /// and would make such reads fail in turn.
    pub(crate) fn push_from(&mut self, span: &Span, range: Range<usize>) -> &[u8] {
        let (memory, at, length) = (&span.memory, self.bytes.len(), range.len());
        assert!(!is_on_device(memory));
        assert!(range.start <= range.end && range.end <= memory.len());
        assert!(length <= self.bytes.capacity() - at);
        // SAFETY: both ranges were just checked. The span keeps its memory mapped, and its share of
        // the `Arc` rules out a mutable view. The copy tolerates a request that fills the source,
        // and initialises all that `set_len` adds.
        unsafe {
            let (from, to) = (memory.as_ptr().add(range.start), self.bytes.as_mut_ptr().add(at));
            tutti::copy_shared(from, to, length);
            self.bytes.set_len(at + length);
        }
        &self.bytes[at..]
    }

    pub(crate) fn register(self, runtime: &StorageRuntime) -> Result<Span> {
        let range = self.start..self.bytes.len();
        Ok(Span { memory: Arc::new(runtime.register(self.bytes)?), range })
    }
}
