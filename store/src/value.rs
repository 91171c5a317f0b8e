//! Where a value's bytes are in memory.

use std::ops::Range;
use std::sync::Arc;

use tutti::{Code, Memory, MemoryKind, Result, StorageRuntime};

use crate::format::entry::PARTS_MAX;

/// A range of a [`Memory`], which it keeps alive.
#[derive(Clone, Debug)]
pub struct Span {
    pub(crate) memory: Arc<Memory>,
    pub(crate) range: Range<usize>,
}

impl Span {
    /// `range` of `memory`. The call that it is passed to checks the range.
    pub fn new(memory: &Arc<Memory>, range: Range<usize>) -> Self {
        Self { memory: memory.clone(), range }
    }

    pub(crate) fn len(&self) -> usize {
        self.range.len()
    }

    /// The range of the memory that starts `skip` bytes into this span and is `bytes` long.
    pub(crate) fn cut(&self, skip: usize, bytes: usize) -> Range<usize> {
        self.range.start + skip..self.range.start + skip + bytes
    }

    fn check(&self, runtime: &StorageRuntime, has_stream: bool) -> Result<()> {
        if !runtime.owns(&self.memory) {
            return Err(Code::InvalidArgument.error(
                "the memory is registered with another runtime or store; register it with this one",
            ));
        }
        let (range, length) = (&self.range, self.memory.len());
        if range.start > range.end || range.end > length {
            return Err(Code::OutOfRange.error(format!(
                "the span {range:?} is not inside its memory's {length} bytes; fix the range"
            )));
        }
        if !has_stream && is_on_device(&self.memory) {
            return Err(Code::Unsupported.error(
                "GPU memory needs a stream to order its I/O; use `submit_put_on` or `submit_get_on`",
            ));
        }
        Ok(())
    }
}

/// The memory of one value: a list of parts, such as layers, each gathered from any spans.
///
/// A put stores a checksum for each part, so that a get can fetch some parts only. A get fills the
/// spans in order, however they are grouped.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Value {
    pub(crate) spans: Vec<Span>,
    /// For each part, how many spans are in it and the parts before.
    part_ends: Vec<usize>,
}

impl Value {
    /// A value with no parts yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Appends a part.
    pub fn part(mut self, spans: impl IntoIterator<Item = Span>) -> Self {
        self.spans.extend(spans);
        self.part_ends.push(self.spans.len());
        self
    }

    pub(crate) fn parts(&self) -> impl ExactSizeIterator<Item = &[Span]> {
        let mut start = 0;
        self.part_ends.iter().map(move |&end| &self.spans[std::mem::replace(&mut start, end)..end])
    }

    pub(crate) fn bytes(&self) -> u64 {
        bytes(&self.spans)
    }

    /// Checks that a journal entry can describe its parts.
    pub(crate) fn check_parts(&self) -> Result<()> {
        let parts = self.parts().len();
        if !(1..=PARTS_MAX).contains(&parts) {
            return Err(Code::InvalidArgument
                .error(format!("the value has {parts} parts; give it 1 to {PARTS_MAX}")));
        }
        match self.parts().map(bytes).find(|&bytes| bytes > u32::MAX.into()) {
            None => Ok(()),
            Some(bytes) => Err(Code::OutOfRange
                .error(format!("a part has {bytes} bytes; cut it into parts below 4 GiB"))),
        }
    }
}

/// A value of one part.
impl From<Span> for Value {
    fn from(span: Span) -> Self {
        Self { spans: vec![span], part_ends: vec![1] }
    }
}

pub(crate) fn is_on_device(memory: &Memory) -> bool {
    !matches!(memory.kind(), MemoryKind::Host | MemoryKind::Pinned)
}

pub(crate) fn bytes(spans: &[Span]) -> u64 {
    spans.iter().map(|span| span.len() as u64).sum()
}

/// Checks that there is one value for each key, that each value's spans are usable, and that `more`
/// accepts each index.
pub(crate) fn check_values(
    runtime: &StorageRuntime,
    keys: usize,
    values: &[Value],
    has_stream: bool,
    more: impl Fn(usize) -> Result<()>,
) -> Result<()> {
    if keys != values.len() {
        return Err(Code::InvalidArgument.error(format!(
            "there are {keys} keys and {} values; pass one value for each key",
            values.len()
        )));
    }
    values.iter().enumerate().try_for_each(|(index, value)| {
        let checked = value.spans.iter().try_for_each(|span| span.check(runtime, has_stream));
        checked
            .and_then(|()| more(index))
            .map_err(|error| error.context(format_args!("key {index}")))
    })
}

/// Refuses destinations that share bytes: one could be verified, and then overwritten by the other.
pub(crate) fn check_disjoint(values: &[Value]) -> Result<()> {
    let mut ranges = Vec::with_capacity(values.len());
    for (index, value) in values.iter().enumerate() {
        ranges.extend(value.spans.iter().filter(|span| span.len() > 0).map(|span| {
            let start = span.memory.as_ptr() as usize + span.range.start;
            (start, start + span.len(), index)
        }));
    }
    ranges.sort_unstable();
    match ranges.windows(2).find(|pair| pair[0].1 > pair[1].0) {
        None => Ok(()),
        Some(pair) => Err(Code::InvalidArgument.error(format!(
            "buffers of keys {} and {} overlap; give each part of each key memory of its own",
            pair[0].2, pair[1].2
        ))),
    }
}
