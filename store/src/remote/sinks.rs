//! Where downloaded values go: to a get's memory, or only into a call's results.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix_futex_sync::Mutex;
use tutti::{Copier, CopyRange, Direction, Result, Staging, StreamMark};

use super::Remote;
use super::download::Sink;
use crate::format::object::IndexedValue;
use crate::pending::Promise;
use crate::read::{Parts, select_parts};
use crate::value::{Value, is_on_device};

/// Bytes reach the GPU through one pinned buffer of this size, as pinning each object's would be slower.
const PINNED_BYTES: usize = 8 << 20;

/// Copies out of the buffers that objects are read into.
#[derive(Default)]
pub(super) struct Deliverer(Mutex<Option<(Copier, Staging)>>);

impl Deliverer {
    pub(super) fn release(&self) {
        self.0.lock().take();
    }
}

impl Remote {
    /// Calls `copy` until all `ranges` of `buffer` have reached host memory, or device memory.
    pub(crate) fn deliver(
        &self,
        buffer: &mut Staging,
        ranges: &[CopyRange],
        to_device: bool,
        mut copy: impl FnMut(&mut Copier, &mut Staging, &[CopyRange]) -> Result<()>,
    ) -> Result<()> {
        if !to_device {
            return copy(&mut self.runtime.copier(false)?, buffer, ranges);
        }
        let mut slot = self.deliverer.0.lock();
        if slot.is_none() {
            let pinned = self.runtime.staging(1, PINNED_BYTES, true)?.remove(0);
            *slot = Some((self.runtime.copier(true)?, pinned));
        }
        let ((copier, pinned), bytes) = (slot.as_mut().expect("it was set"), buffer.bytes_mut()?);
        let (mut batch, mut filled) = (Vec::new(), 0);
        for &(mut range) in ranges {
            while range.bytes > 0 {
                let piece = range.bytes.min(PINNED_BYTES - filled);
                pinned.bytes_mut()?[filled..][..piece]
                    .copy_from_slice(&bytes[range.staged_at..][..piece]);
                batch.push(CopyRange { staged_at: filled, bytes: piece, ..range });
                (range.staged_at, range.at) = (range.staged_at + piece, range.at + piece);
                (range.bytes, filled) = (range.bytes - piece, filled + piece);
                if filled == PINNED_BYTES {
                    copy(copier, pinned, &std::mem::take(&mut batch))?;
                    filled = 0;
                }
            }
        }
        if batch.is_empty() { Ok(()) } else { copy(copier, pinned, &batch) }
    }
}

/// Fills the memory of a get's misses. The fields drop in order, so the memory is released first.
pub(crate) struct Values {
    /// Each comes with its index in the get.
    pub(crate) values: Vec<(usize, Value)>,
    pub(crate) parts: Parts,
    /// Where the get's stream was, which must be done with the memory before it is filled.
    pub(crate) after: Option<StreamMark>,
    pub(crate) is_cancelled: Arc<AtomicBool>,
    pub(crate) promise: Arc<Promise<bool>>,
}

impl Values {
    fn fill(
        &self,
        remote: &Remote,
        value: &Value,
        stored: &IndexedValue,
        (buffer, at): (&mut Staging, usize),
    ) -> Result<()> {
        let sizes = stored.parts.iter().map(|part| part.bytes).collect();
        let mut staged_at = at + select_parts(sizes, self.parts, value)?.0 as usize;
        self.after.iter().try_for_each(StreamMark::wait)?;
        let memories = value.spans.iter().map(|span| &*span.memory);
        let borrowed = remote.runtime.borrow_memory(memories, Direction::Read)?;
        let mut ranges = [Vec::new(), Vec::new()];
        for (memory, span) in value.spans.iter().enumerate().filter(|(_, span)| span.len() > 0) {
            let range = CopyRange { staged_at, memory, at: span.range.start, bytes: span.len() };
            ranges[usize::from(is_on_device(&span.memory))].push(range);
            staged_at += span.len();
        }
        let mut kinds = [false, true].into_iter().zip(ranges).filter(|(_, it)| !it.is_empty());
        kinds.try_for_each(|(to_device, ranges)| {
            remote.deliver(buffer, &ranges, to_device, |copier, from, ranges| {
                copier.copy(&borrowed, [(from, ranges)].into_iter())
            })
        })
    }
}

impl Sink for Values {
    fn is_cancelled(&self) -> bool {
        self.is_cancelled.load(Relaxed)
    }

    fn size_hint(&self, key: usize) -> Option<u64> {
        Some(self.values[key].1.bytes())
    }

    fn found(
        &self,
        remote: &Remote,
        key: usize,
        stored: &IndexedValue,
        bytes: Option<(&mut Staging, usize)>,
    ) {
        let (position, value) = &self.values[key];
        let filled = bytes.map(|bytes| self.fill(remote, value, stored, bytes).map(|()| true));
        self.promise.set(*position, filled.unwrap_or(Ok(false)));
    }
}

/// Gives the sizes of each value's parts.
pub(crate) struct PartSizes(pub(crate) Promise<Option<Vec<u64>>>);

impl Sink for PartSizes {
    fn needs_bytes(&self) -> bool {
        false
    }

    fn found(
        &self,
        _: &Remote,
        key: usize,
        value: &IndexedValue,
        _: Option<(&mut Staging, usize)>,
    ) {
        self.0.set(key, Ok(Some(value.parts.iter().map(|part| part.bytes.into()).collect())));
    }
}

/// Says which keys the drives have in the end.
pub(crate) struct Presence(pub(crate) Promise<bool>);

impl Sink for Presence {
    fn stored(&self, key: usize) {
        self.0.set(key, Ok(true));
    }
}
