//! Planning the requests that write a group of values, and computing each part's checksum from theirs.
//!
//! A drive must read a block to write part of it. So host bytes that share a block with others are
//! first gathered into whole blocks, and the rest go straight from the caller's memory.

use std::ops::Range;

use tutti::{Error, Outcome, Request, Result, StorageRuntime, Target};

use crate::backend::aligned::AlignedBuffer;
use crate::format::entry::Part;
use crate::format::{BLOCK_BYTES, crc32c};
use crate::value::{self, Span, Value};

/// A span with unaligned ends is copied whole, unless its whole blocks come to at least this much.
const DIRECT_BYTES_MIN: usize = 32 << 10;

pub(crate) struct WritePlan<'a> {
    /// In the order of their offsets, with no gaps.
    writes: Vec<Write<'a>>,
    runs: Vec<ChecksumRun>,
    /// Gathered bytes and padding.
    gathered: Option<Span>,
}

struct Write<'a> {
    offset: u64,
    /// The caller's memory, or `None` for the gathered bytes.
    span: Option<&'a Span>,
    range: Range<usize>,
}

/// A run of one part's bytes that one request writes.
struct ChecksumRun {
    bytes: usize,
    request: usize,
    /// Set if the bytes were gathered. Otherwise the runtime computes it for the request.
    crc: Option<u32>,
}

struct Planner<'a> {
    writes: Vec<Write<'a>>,
    runs: Vec<ChecksumRun>,
    buffer: Option<AlignedBuffer>,
    offset: u64,
    end: u64,
}

impl<'a> Planner<'a> {
    /// Plans the write of the next `bytes` of the gather buffer, which the caller then appends.
    fn gather(&mut self, bytes: usize) -> &mut AlignedBuffer {
        let most = (self.end - self.offset) as usize;
        let buffer = self.buffer.get_or_insert_with(|| AlignedBuffer::with_capacity(most));
        match self.writes.last_mut() {
            Some(Write { span: None, range, .. }) => range.end += bytes,
            _ => {
                let range = buffer.len()..buffer.len() + bytes;
                self.writes.push(Write { offset: self.offset, span: None, range });
            }
        }
        self.offset += bytes as u64;
        buffer
    }

    fn pad_to(&mut self, offset: u64) {
        let bytes = (offset - self.offset) as usize;
        if bytes > 0 {
            self.gather(bytes).push_zeros(bytes);
        }
    }

    fn add(&mut self, span: &'a Span, range: Range<usize>, copies: bool) {
        let (bytes, mut crc) = (range.len(), None);
        if bytes == 0 {
            return;
        } else if copies {
            crc = Some(crc32c(&[self.gather(bytes).push_from(span, range)]));
        } else {
            self.writes.push(Write { offset: self.offset, span: Some(span), range });
            self.offset += bytes as u64;
        }
        self.runs.push(ChecksumRun { bytes, request: self.writes.len() - 1, crc });
    }

    fn add_gathering(&mut self, span: &'a Span) {
        let (length, block) = (span.len(), BLOCK_BYTES as usize);
        let head = length.min((self.offset.next_multiple_of(BLOCK_BYTES) - self.offset) as usize);
        let middle = (length - head) / block * block;
        if middle < length && middle < DIRECT_BYTES_MIN {
            return self.add(span, span.range.clone(), true);
        }
        self.add(span, span.cut(0, head), true);
        self.add(span, span.cut(head, middle), false);
        self.add(span, span.cut(head + middle, length - head - middle), true);
    }
}

impl<'a> WritePlan<'a> {
    /// Plans the writes of `values`, each at its offset. `gathers` must be false on a stream, which has
    /// yet to fill the memory.
    pub(crate) fn new(
        runtime: &StorageRuntime,
        values: &'a [(u64, Value)],
        extent: &Range<u64>,
        gathers: bool,
    ) -> Result<Self> {
        let (writes, runs, buffer) = Default::default();
        let mut planner = Planner { writes, runs, buffer, offset: extent.start, end: extent.end };
        for (offset, value) in values {
            planner.pad_to(*offset);
            for span in &value.spans {
                match gathers {
                    true => planner.add_gathering(span),
                    false => planner.add(span, span.range.clone(), false),
                }
            }
        }
        planner.pad_to(extent.end);
        let Planner { writes, runs, buffer, .. } = planner;
        let gathered = buffer.map(|buffer| buffer.register(runtime)).transpose()?;
        Ok(Self { writes, runs, gathered })
    }

    pub(crate) fn requests<'b>(&'b self, target: &'b Target) -> Vec<Request<'b>> {
        let request = |write: &Write<'b>| match (write.span, &self.gathered) {
            (Some(span), _) => {
                Request::write(target, write.offset, &span.memory, write.range.clone())
                    .with_checksum()
            }
            (None, gathered) => {
                let gathered = gathered.as_ref().expect("gathering makes the buffer");
                let range = gathered.cut(write.range.start, write.range.len());
                Request::write(target, write.offset, &gathered.memory, range)
            }
        };
        self.writes.iter().map(request).collect()
    }

    pub(crate) fn into_checksums(self) -> ChecksumPlan {
        ChecksumPlan(self.runs)
    }
}

/// What is needed to compute the parts' checksums once the batch has ended.
pub(crate) struct ChecksumPlan(Vec<ChecksumRun>);

impl ChecksumPlan {
    /// The parts of each value, or why it was not stored. `first` is the index in the batch of the
    /// plan's first request.
    pub(crate) fn finish(
        self,
        outcome: &Outcome,
        first: usize,
        values: &[(u64, Value)],
    ) -> Vec<Result<Vec<Part>>> {
        let (results, mut runs) = (outcome.results().collect::<Vec<_>>(), self.0.into_iter());
        let values = values.iter().map(|(_, value)| {
            let mut failure = None::<&Error>;
            let parts = value.parts().map(|spans| {
                let bytes = value::bytes(spans) as usize;
                let (mut done, mut crc) = (0, 0);
                while done < bytes {
                    let run = runs.next().expect("every byte is in a run");
                    failure = failure.or(results[first + run.request].err());
                    let next =
                        run.crc.or_else(|| outcome.checksum(first + run.request)).unwrap_or(0);
                    (done, crc) = (done + run.bytes, tutti::join_checksums(crc, next, run.bytes));
                }
                Part { bytes: bytes as u32, crc }
            });
            let parts = parts.collect();
            failure.cloned().map_or(Ok(parts), Err)
        });
        values.collect()
    }
}
