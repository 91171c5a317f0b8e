//! Removing evicted segments. A filesystem can take as long to remove a segment as to write one, so
//! the removal runs on a thread beside the writes to the head.
//!
//! A removal is not synced, as that would flush the drive's cache. So a power cut may bring an
//! evicted segment back, and each flush records in the label that it is no longer part of the store.

use std::sync::Arc;
use std::thread::JoinHandle;

use tutti::Result;
use tutti_os::thread::spawn;

use crate::backend::SegmentFile;
use crate::state::StoreCore;

/// The segments that have left the index, and may still be on the drives.
pub(super) struct Removal {
    core: Arc<StoreCore>,
    /// The number and the footprint of the segment that is being removed.
    current: Option<(u64, u64)>,
    /// Its file, until its removal has started.
    waiting: Option<Arc<SegmentFile>>,
    thread: Option<JoinHandle<Result<()>>>,
    /// Segments that were still being read when they were evicted. The label disowns them, so newer
    /// segments can be removed first.
    deferred: Vec<Arc<SegmentFile>>,
}

impl Removal {
    pub(super) fn new(core: Arc<StoreCore>) -> Self {
        Self { core, current: None, waiting: None, thread: None, deferred: Vec::new() }
    }

    /// The capacity that [`finish`](Self::finish) will free.
    pub(super) fn footprint(&self) -> u64 {
        self.current.map_or(0, |(_, footprint)| footprint)
    }

    /// Waits until nothing reads a segment, and makes it the one to remove next. The previous removal
    /// must have finished.
    pub(super) fn schedule(&mut self, file: Arc<SegmentFile>) {
        drop(self.core.wait_until(|_| is_unused(&file)));
        self.current = Some((file.number, self.core.backend.space.footprint(file.bytes)));
        self.waiting = Some(file);
    }

    /// Starts removing the current segment in the background.
    pub(super) fn start(&mut self) {
        let Some(file) = self.waiting.take() else { return };
        let (core, number) = (self.core.clone(), file.number);
        let remove = move || {
            // An object that is open keeps its space.
            drop(file);
            core.backend.remove_evicted(number)
        };
        // If no thread can start, `finish` removes it.
        self.thread = spawn("tutti-store-rm", remove).ok();
    }

    /// Returns once the current segment is gone. After a failure, the next call tries again.
    pub(super) fn finish(&mut self) -> Result<()> {
        let Some((number, footprint)) = self.current else { return Ok(()) };
        self.start();
        let ended = self.thread.take().and_then(|thread| thread.join().ok());
        ended.unwrap_or_else(|| self.core.backend.remove_evicted(number))?;
        let counts = &mut self.core.state().counts;
        (counts.used_bytes, self.current) = (counts.used_bytes.saturating_sub(footprint), None);
        Ok(())
    }

    /// Whether `file` may be deferred. Deferred segments take capacity from live values, so together
    /// they get at most a quarter of it.
    pub(super) fn can_defer(&self, file: &SegmentFile) -> bool {
        let bytes = self.deferred.iter().map(|other| other.bytes).sum::<u64>() + file.bytes;
        bytes <= self.core.sizing.segment_bytes_max / 4
    }

    pub(super) fn defer(&mut self, file: Arc<SegmentFile>) {
        self.deferred.push(file);
    }

    /// Removes the deferred segments that are no longer read, and waits for others while it `must_wait`.
    pub(super) fn remove_deferred(&mut self, must_wait: impl Fn() -> bool) -> Result<()> {
        loop {
            let unused = self.deferred.iter().position(is_unused);
            let oldest = || (!self.deferred.is_empty() && must_wait()).then_some(0);
            let Some(index) = unused.or_else(oldest) else { return Ok(()) };
            self.finish()?;
            let file = self.deferred.remove(index);
            self.schedule(file);
            self.finish()?;
        }
    }
}

/// Whether this is the only handle on a segment that has left the index, so that no I/O can use it.
pub(super) fn is_unused(file: &Arc<SegmentFile>) -> bool {
    Arc::strong_count(file) == 1
}

impl Drop for Removal {
    fn drop(&mut self) {
        drop(self.thread.take().map(JoinHandle::join));
    }
}
